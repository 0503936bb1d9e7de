"""TorchLean's forward CROWN step in binary32: rounded to nearest, summed in order, with no fused multiply-add."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from propc.runtime.leaves.graph import Node
from propc.runtime.leaves.intervals import Interval
from propc.speclang.numbers import Array

_ZERO, _ONE = np.float32(0), np.float32(1)


@dataclass(frozen=True, slots=True, eq=False)
class Relaxation:
    """A certificate's choices for one ReLU node: lower slopes, and phases of -1, 0 or 1."""

    alpha: Array | None
    beta: Array | None


def _product(weight: Array, forms: Array) -> Array:
    total = np.zeros((len(weight), forms.shape[1]), np.float32)
    for column, form in zip(weight.T, forms, strict=True):
        total += column[:, None] * form
    return total


def _layer(weight: Array, bias: Array, same_side: Array, other_side: Array) -> Array:
    forms = _product(np.maximum(weight, _ZERO), same_side) + _product(np.minimum(weight, _ZERO), other_side)
    forms[:, -1] += bias
    return np.asarray(forms)


def _relu(forms: Interval, box: Interval, relaxation: Relaxation) -> Interval:
    lo, hi = box
    # An interval that starts at exactly zero counts as unstable, unless its phase says otherwise.
    active = lo > 0 if relaxation.beta is None else (lo > 0) | (relaxation.beta == 1)
    unstable = (hi > 0) & ~active
    stable_slope = active.astype(np.float32)
    alpha = np.where(hi > -lo, _ONE, _ZERO) if relaxation.alpha is None else relaxation.alpha
    # An overflowing width would give a flat chord, below the ReLU. NaN matches no claim.
    chord = np.where(np.isfinite(hi - lo), hi / (hi - lo), np.float32(np.nan))
    upper = forms.hi * np.where(unstable, chord, stable_slope)[:, None]
    upper[:, -1] += np.where(unstable, -chord * lo, _ZERO)
    return Interval(forms.lo * np.where(unstable, alpha, stable_slope)[:, None], upper)


@np.errstate(all="ignore")
def affine_step(node: Node, earlier: Sequence[Interval], boxes: Sequence[Interval], relaxation: Relaxation) -> Interval:
    """The lower and upper forms of the node after `earlier`. A row holds the inputs' coefficients, then a constant."""
    inputs = len(boxes[0].lo)
    match node.kind:
        case "input":
            identity = np.eye(inputs, inputs + 1, dtype=np.float32)
            return Interval(identity, identity)
        case "linear" | "matmul":
            (weight, bias), (lower, upper) = node.arrays, earlier[node.parents[0]]
            return Interval(_layer(weight, bias, lower, upper), _layer(weight, bias, upper, lower))
        case "relu":
            return _relu(earlier[node.parents[0]], boxes[node.parents[0]], relaxation)
        case "flatten" | "reshape":
            return earlier[node.parents[0]]
        case _:
            return Interval(*(np.pad(end[:, None], ((0, 0), (inputs, 0))) for end in boxes[len(earlier)]))
