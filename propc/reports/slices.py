"""Where a property is proved, violated or open, on a slice of its region along two inputs."""

from collections.abc import Iterator, Sequence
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
from propc.speclang.numbers import Bools, Floats, Ints
from propc.speclang.spec import Signature

PROOF_SECONDS = 2.0  # For one picture.
_LEVELS, _MOST_VARIABLES = 6, 4000
_TIE = 1e-12  # The checker rounds a margin's constant down, so one of zero comes out below it.

State = Literal["proved", "violated", "open"]
_UNPROVED: tuple[State, State] = ("violated", "open")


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


def nearest_root(prop: PropertyReport, subject: Subject, point: Floats | None) -> int | None:
    """The box of the property's region that `point` lies deepest in, or else its first."""
    roots = np.flatnonzero(subject.claim.root_members == prop.entry.member)
    if point is None or not len(roots):
        return next(iter(roots.tolist()), None)
    lower, upper = subject.claim.root_ends[roots].swapaxes(0, 1)
    return int(roots[np.maximum(lower - point, point - upper).max(axis=1).argmin()])


def slice_of(prop: PropertyReport, names: Sequence[str], seconds: float = PROOF_SECONDS) -> Slice | None:
    """Through the counterexample, or else the middle. None unless two inputs are free and the model is small."""
    subject, signature = prop.entry.subject, prop.entry.property.signature
    try:
        if subject is None or subject.network.variables > _MOST_VARIABLES:
            return None
    except NoRule:
        return None
    found, shared = next((r.counterexample for r in prop.requirements if r.counterexample), None), subject.claim.shared
    marked = found.model_input * (shared == np.arange(len(shared))) if found else None
    if (root := nearest_root(prop, subject, marked)) is None:
        return None
    box = subject.claim.root_ends[root]
    widths = np.round(box[1] - box[0], 12)
    widest = np.argsort(-widths, kind="stable")[:2].tolist()
    chosen = [int(shared[input_named(name, signature)]) for name in names] or widest
    if len(set(chosen)) != 2 or not (np.isfinite(widths).all() and widths[chosen].all()):
        return None
    first, second = chosen if names else sorted(chosen)
    picture = Slice((first, second), box[:, [first, second]], box.mean(axis=0) if marked is None else marked, [])
    if prop.outcome == "certified":
        return picture._replace(cells=[("proved", 0.0, 0.0, 1.0)])
    with np.errstate(all="ignore"):
        _fill(picture, subject, root, Deadline(seconds), has_ties=any(r.margin == 0 for r in prop.requirements))
    return picture


def _fill(picture: Slice, subject: Subject, root: int, clock: Deadline, has_ties: bool) -> None:
    """Quarter the cells that are not proved. At the last level, the model is run at the middle of each."""
    corners, side = np.zeros((1, 2)), 1.0
    quarters, (lower, upper) = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), picture.ends
    evaluator = Evaluator(subject.system.net, np.float64)
    for _ in range(_LEVELS):
        corners, side = (corners[:, None] + quarters * side / 2).reshape(-1, 2), side / 2
        boxes = np.tile(picture.through, (len(corners), 2, 1))
        boxes[:, :, picture.axes] = lower + (upper - lower) * np.stack([corners, corners + side], axis=1)
        claim = subject.claim.on_boxes(boxes, np.full(len(boxes), root))
        audit = Audit(claim, subject.network, subject.arithmetic, np.arange(len(boxes)))
        points = boxes.mean(axis=1).T
        fails = np.any(goal_margins(audit, points, evaluator.outputs(points), audit.roots) < -_TIE, axis=0)
        is_proved = _proved(audit, subject, evaluator, np.flatnonzero(~fails), clock, has_ties)
        picture.cells.extend(("proved", x, y, side) for x, y in corners[is_proved].tolist())
        corners, fails = corners[~is_proved], fails[~is_proved]
        if not len(corners):
            return
    for state, own in zip(_UNPROVED, (corners[fails], corners[~fails]), strict=True):
        picture.cells.extend((state, *square) for square in _joined(own, side))


def _joined(corners: Floats, side: float) -> Iterator[tuple[float, float, float]]:
    """Squares of one `side`, with any four that make up a larger one joined."""
    while len(corners):
        parents = corners // (2 * side) * (2 * side)
        _, first, family, sizes = np.unique(parents @ [1, 1j], True, True, True)
        yield from ((x, y, side) for x, y in corners[sizes[family] < 4].tolist())
        corners, side = parents[first[sizes == 4]], 2 * side


def _proved(
    whole: Audit, subject: Subject, evaluator: Evaluator, roots: Ints, clock: Deadline, has_ties: bool
) -> Bools:
    is_proved = np.zeros(len(whole.roots), np.bool_)
    if len(roots):
        # Fractions take longer than all the rest of a picture.
        audit = Audit(whole.claim, subject.network, subject.arithmetic, roots, has_fractions=has_ties)
        branching = Branching(audit, evaluator, True, "cpu", 1)
        while branching.has_new_roots and not clock.passed:
            branching.step()
        is_proved[roots] = (audit.result() >= 0).all(axis=1)
    return is_proved
