"""Bounds a disjunction of rows by a convex mix of their linear bounds, which a maximum is never below."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from propc.runtime.bounds.jit import jit
from propc.runtime.bounds.propagation import Walk
from propc.speclang.numbers import Array, Floats, Ints

_SWEEPS, _HALVINGS = 3, 16
_compiled = jit(fastmath={"reassoc", "contract"})


@_compiled
def _best_shares(spreads: Array, centres: Array, starts: Ints, members: Ints, shares: Floats) -> None:
    """A mix's bound is `centre - sum(abs(spread))`. From the best row, move towards each row as far as that helps."""
    spread = np.empty(spreads.shape[2])
    for box in range(len(centres)):
        for clause in range(len(starts) - 1):
            rows, share = members[starts[clause] : starts[clause + 1]], shares[box, clause]
            first, best = rows[0], -np.inf
            for row in rows:
                bound = centres[box, row]
                for k in range(len(spread)):
                    bound -= abs(spreads[box, row, k])
                if bound > best:
                    first, best = row, bound
            share[first], centre = 1.0, float(centres[box, first])
            for k in range(len(spread)):
                spread[k] = spreads[box, first, k]
            for turn in range(_SWEEPS * len(rows) if len(rows) > 1 else 0):
                row, low, high = rows[turn % len(rows)], 0.0, 1.0
                for _ in range(_HALVINGS):
                    middle, slope = (low + high) / 2, centres[box, row] - centre
                    for k in range(len(spread)):
                        change = spreads[box, row, k] - spread[k]
                        slope -= change if spread[k] + middle * change > 0 else -change
                    low, high = (middle, high) if slope > 0 else (low, middle)
                centre += low * (centres[box, row] - centre)
                for k in range(len(spread)):
                    spread[k] += low * (spreads[box, row, k] - spread[k])
                for other in rows:
                    share[other] *= 1 - low
                share[row] += low


def mixed_bounds(walk: Walk, on_input: Tensor, offsets: Tensor, clauses: Sequence[Sequence[int]]) -> Tensor:
    """Boxes by clauses, from the rows' linear bounds. The mix is held constant in the backward pass."""
    with torch.no_grad():
        spreads = (on_input * walk.box.radius[:, None]).cpu().numpy()
        centres = (offsets + (on_input * walk.box.centre[:, None]).sum(2)).cpu().numpy()
    shares = np.zeros((len(centres), len(clauses), centres.shape[1]))
    _best_shares(spreads, centres, np.cumsum([0, *map(len, clauses)]), np.concatenate(clauses), shares)
    mix = torch.from_numpy(shares).to(offsets)
    return walk.concrete(mix @ on_input, (mix @ offsets[:, :, None])[:, :, 0])
