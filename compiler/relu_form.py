"""An and/or DAG as affine maps and ReLUs.

max(a, b) = a + relu(b - a) and min(a, b) = a - relu(a - b). Rounding cannot flip their sign. `a` skips
the ReLU: sent through one, as a plain chain of layers would need, it loosens bounds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from propc.compiler.gates import Gates
from propc.speclang.errors import PropcError
from propc.speclang.limits import MAX_HEAD_LEVELS
from propc.speclang.numbers import Array, Ints


class Sparse(NamedTuple):
    shape: tuple[int, int]
    rows: Ints
    columns: Ints
    entries: Array


class Stage(NamedTuple):
    """Takes `width` values to `values[kept] + steps @ relu(differences @ values)`."""

    width: int
    kept: Ints
    differences: Sparse
    steps: Sparse


def relu_stages(gates: Gates) -> Iterator[Stage]:
    """From the leaves to the roots. There is no stage if there is no gate."""
    levels, roots = gates.schedule
    if len(levels) > MAX_HEAD_LEVELS:
        raise PropcError(f"the graph would be deeper than the limit of {MAX_HEAD_LEVELS} ReLU layers")
    needed: list[Ints] = [roots]  # Which values each level must hand on, from the last level back.
    firsts = gates.leaves + np.cumsum([0, *(len(level.left) for level in levels)])
    for level, first in zip(levels[::-1], firsts[-2::-1], strict=True):
        needed.append(np.unique(np.concatenate([needed[-1][needed[-1] < first], level.left, level.right])))
    held = np.arange(gates.leaves)
    for level, first, wanted in zip(levels, firsts, needed[-2::-1], strict=False):
        count, sign = len(level.left), np.where(level.is_max, 1, -1).astype(np.float32)
        pairs = np.searchsorted(held, np.stack([level.right, level.left], axis=1)).ravel()
        rows, entries = np.repeat(np.arange(count), 2), np.stack([sign, -sign], axis=1).ravel()
        distinct, new = np.repeat(level.left != level.right, 2), np.flatnonzero(wanted >= first)
        bases = wanted.copy()
        bases[new] = level.left[wanted[new] - first]
        yield Stage(
            width=len(held),
            kept=np.searchsorted(held, bases),
            differences=Sparse((count, len(held)), rows[distinct], pairs[distinct], entries[distinct]),
            steps=Sparse((len(wanted), count), new, wanted[new] - first, sign[wanted[new] - first]),
        )
        held = wanted
