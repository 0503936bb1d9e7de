"""Where a property is proved, violated or open, on a slice of its region along two inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from propc.compiler.evaluation import Evaluator
from propc.compiler.net import NoRule
from propc.report import PropertyReport
from propc.runtime.checker.audit import Audit
from propc.runtime.checker.subject import Subject
from propc.runtime.clock import Deadline
from propc.runtime.search.attempts import goal_margins
from propc.runtime.search.branching import Branching
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.numbers import Bools, Floats
from propc.speclang.spec import Signature

_LEVELS, _SECONDS, _MOST_VARIABLES = 6, 2.0, 4000

State = Literal["proved", "violated", "open"]


class Slice(NamedTuple):
    axes: tuple[int, int]
    ends: Floats  # Lower and upper, by the two axes, in the model's numbers.
    through: Floats  # The point whose other inputs it keeps.
    cells: list[tuple[State, float, float, float]]  # Then the lower corner and the side, as shares of `ends`.


def input_named(name: str, signature: Signature) -> int:
    names = {signature.name(place).replace(" ", ""): place for place in range(signature.input_size)}
    if (key := name.replace(" ", "")) not in names:
        raise PropcError(f"there is no input `{name}` to plot", hint=did_you_mean(key, names))
    return names[key]


def slice_of(prop: PropertyReport, names: Sequence[str]) -> Slice | None:
    """Through the counterexample, or else the middle. None unless two inputs are free and the model is small."""
    subject, signature = prop.entry.subject, prop.entry.property.signature
    if subject is None or not len(roots := np.flatnonzero(subject.claim.root_members == prop.entry.member)):
        return None
    try:
        if subject.network.variables > _MOST_VARIABLES:
            return None
    except NoRule:
        return None
    boxes, shared = subject.claim.root_ends[roots], subject.claim.shared
    found = next((r.counterexample for r in prop.requirements if r.counterexample), None)
    through = found.model_input * (shared == np.arange(len(shared))) if found else boxes[0].mean(axis=0)
    place = np.maximum(boxes[:, 0] - through, through - boxes[:, 1]).max(axis=1).argmin()
    widths = np.round(boxes[place, 1] - boxes[place, 0], 12)
    chosen = [int(shared[input_named(name, signature)]) for name in names] or np.argsort(-widths, kind="stable")[
        :2
    ].tolist()
    if len(set(chosen)) != 2 or not (np.isfinite(widths).all() and widths[chosen].all()):
        return None
    first, second = chosen if names else sorted(chosen)
    picture = Slice((first, second), boxes[place][:, [first, second]], through, [])
    if prop.outcome == "certified":
        return picture._replace(cells=[("proved", 0.0, 0.0, 1.0)])
    with np.errstate(all="ignore"):
        _fill(picture, subject, int(roots[place]))
    return picture


def _fill(picture: Slice, subject: Subject, root: int) -> None:
    """Quarter the cells that are not proved. At the last level, the model is run at the middle of each."""
    corners, side, clock = np.zeros((1, 2)), 1.0, Deadline(_SECONDS)
    quarters, (lower, upper) = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), picture.ends
    for _ in range(_LEVELS):
        corners, side = (corners[:, None] + quarters * side / 2).reshape(-1, 2), side / 2
        boxes = np.tile(picture.through, (len(corners), 2, 1))
        boxes[:, :, picture.axes] = lower + (upper - lower) * np.stack([corners, corners + side], axis=1)
        claim = subject.claim.on_boxes(boxes, np.full(len(boxes), root))
        audit = Audit(claim, subject.network, subject.arithmetic, np.arange(len(boxes)))
        points = boxes.mean(axis=1)
        outputs = np.array([subject.system.run(point) for point in points])
        fails = np.any(goal_margins(audit, points.T, outputs.T, audit.roots) < 0, axis=0)
        is_proved = _proved(audit, subject, np.flatnonzero(~fails), clock)
        picture.cells.extend(("proved", x, y, side) for x, y in corners[is_proved].tolist())
        corners, fails = corners[~is_proved], fails[~is_proved]
        if not len(corners):
            return
    picture.cells.extend(
        ("violated" if bad else "open", x, y, side) for (x, y), bad in zip(corners.tolist(), fails, strict=True)
    )


def _proved(whole: Audit, subject: Subject, roots: np.ndarray, clock: Deadline) -> Bools:
    is_proved = np.zeros(len(whole.roots), np.bool_)
    if len(roots):
        audit = Audit(whole.claim, subject.network, subject.arithmetic, roots)
        branching = Branching(audit, Evaluator(subject.system.net, np.float64), True, "cpu", 1)
        while branching.has_new_roots and not clock.passed:
            branching.step()
        is_proved[roots] = (audit.result() >= 0).all(axis=1)
    return is_proved
