"""Turns a certificate's input splits into a leaf artifact."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.ledger import Ledger
from propc.runtime.checker.steps import Delegate, Split
from propc.runtime.checker.subject import Subject
from propc.runtime.leaves.artifact import Artifact, Box, Leaf
from propc.runtime.leaves.recompute import Entries
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Floats

_DOMAINS_PER_LEAF, _MOST_HALVINGS = 32, 16
_GROWTH, _SPARE_LEAVES = 16, 256  # Limits the leaves that are added to the certificate's.


def export_leaves(proofs: Sequence[Proof], entries: Entries) -> Artifact:
    """A certificate may mix comparisons, and an entry cannot. So some boxes are halved further."""
    subject, claim = entries.whole, entries.whole.claim
    if len(claim.root_ends) > 1 or claim.conditions:
        raise _refusal("its region is not one box")
    own = [proof for proof in proofs if proof.claim == claim.digest and not proof.by_slopes]
    if not (proof := next((proof for proof in own if _proves_all(subject, proof)), None)):
        raise PropcError(f"the certificate does not prove `{claim.property.name}`", hint="`propc check` says why")
    root = entries.region()
    boxes, leaves = _boxes(proof, root, len(claim.statements)), list[Leaf]()
    most = _GROWTH * len(boxes) + _SPARE_LEAVES
    for _ in range(_MOST_HALVINGS):
        zeros = np.zeros((len(boxes), len(entries.comparisons)))
        floors = entries.excess(boxes, zeros, zeros == 0, _DOMAINS_PER_LEAF)
        # Half of what was shown leaves room for a check that splits differently.
        bounds = np.where(floors > 0, floors / 2, np.minimum(entries.rough_bounds(boxes), 0))
        is_done = entries.follows(bounds > 0) & (bounds > 0).any(axis=1) & np.isfinite(bounds).all(axis=1)
        for box, lb in zip(boxes[is_done].tolist(), bounds[is_done].tolist(), strict=True):
            leaves.append(Leaf(Box(*box), lb, [0.0] * len(lb), lb.index(max(lb)), max(lb)))
        if is_done.all():
            return Artifact(Box(*root.tolist()), tuple(leaves))
        boxes = _halved(boxes[~is_done], root)
        if len(boxes) + len(leaves) > most:
            break
    raise _refusal("it rests on a tie or on a mix of comparisons, and an entry is one strict bound")


def _proves_all(subject: Subject, proof: Proof) -> bool:
    ledger = Ledger(subject)
    with suppress(ValueError):
        ledger.enter(subject.rechecked(proof))
    return bool((ledger.margins(0) >= 0).all())


def _refusal(cause: str) -> PropcError:
    return PropcError(f"a leaf artifact cannot express this proof: {cause}")


def _boxes(proof: Proof, root: Floats, goals: int) -> Floats:
    """Those of the goal that has the most. They tile the root."""
    domains, count = {0: (root, np.ones(goals, np.bool_))}, 1
    for step in proof.steps:
        new = []
        if isinstance(step, Split):
            if (step.variables >= root.shape[1]).any():
                raise _refusal("it splits neurons")
            for number, axis, cut in zip(step.domains.tolist(), step.variables, step.cuts, strict=True):
                box, duties = domains.pop(number)
                new += [(half, duties) for half in _cut(box, axis, cut)]
        elif isinstance(step, Delegate):
            for number, handed in zip(step.domains.tolist(), step.goals.reshape(-1, goals) != 0, strict=True):
                box, duties = domains[number]
                domains[number] = box, duties & ~handed
                new.append((box, duties & handed))
        domains.update(enumerate(new, count))
        count += len(new)
    boxes, duties = (np.array(column) for column in zip(*domains.values(), strict=True))
    return np.asarray(boxes[duties[:, duties.sum(axis=0).argmax()] & (boxes[:, 0] <= boxes[:, 1]).all(axis=1)])


def _cut(box: Floats, axis: int, cut: float) -> tuple[Floats, Floats]:
    below, above = box.copy(), box.copy()
    below[1, axis], above[0, axis] = min(cut, box[1, axis]), max(cut, box[0, axis])
    return below, above


def _halved(boxes: Floats, root: Floats) -> Floats:
    widths = root[1] - root[0]
    is_free = widths > 1e-12 * np.abs(root).sum(axis=0) + 1e-200
    axes = ((boxes[:, 1] - boxes[:, 0]) / np.where(is_free, widths, np.inf)).argmax(axis=1)
    return np.array([half for box, k in zip(boxes, axes, strict=True) for half in _cut(box, k, box[:, k].mean())])
