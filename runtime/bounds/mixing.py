"""Bounds a disjunction of rows by a convex mix of their linear bounds, which a maximum is never below."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.jit import jit
from propc.runtime.bounds.propagation import concretise
from propc.speclang.numbers import Array, Bools, Floats, Ints

_SWEEPS, _HALVINGS = 3, 16
_CANCELLED = 1e-3  # Of the rows' coefficients, a mix that keeps less than this share has cancelled them.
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


def mixed_bounds(
    box: Interval, on_input: Tensor, offsets: Tensor, clauses: Sequence[Sequence[int]], on_outputs: Tensor
) -> Tensor:
    """Boxes by clauses, from the rows' linear bounds. The mix is held constant in the backward pass."""
    with torch.no_grad():
        spreads = (on_input * box.radius[:, None]).cpu().numpy()
        centres = (offsets + (on_input * box.centre[:, None]).sum(2)).cpu().numpy()
    shares = np.zeros((len(centres), len(clauses), centres.shape[1]))
    _best_shares(spreads, centres, np.cumsum([0, *map(len, clauses)]), np.concatenate(clauses), shares)
    mix = torch.from_numpy(shares).to(offsets)
    bounds = concretise(box, mix @ on_input, (mix @ offsets[:, :, None])[:, :, 0])
    return leading_gradient(bounds, shares, on_outputs, box, on_input, offsets)


def leading_gradient(
    bounds: Tensor, shares: Floats, on_outputs: Tensor, box: Interval, on_input: Tensor, offsets: Tensor
) -> Tensor:
    """`bounds` [boxes, mixes], with the gradient of the best row wherever a failing mix no longer reads the outputs.

    `abs(y) >= 1` has the margin -1 wherever `y` crosses zero, and no small change of the weights alters that. The way
    out is to move `y` to one side. `shares` is [boxes, mixes, rows], and `on_outputs` [1 or boxes, rows, outputs].
    """
    if not bounds.requires_grad:
        return bounds
    is_stuck = _cancels(shares, on_outputs.numpy(force=True), bounds.numpy(force=True))
    if not is_stuck.any():
        return bounds
    is_mixed = torch.from_numpy(shares > _CANCELLED).to(bounds.device)
    leaders = torch.where(is_mixed, concretise(box, on_input, offsets)[:, None], -torch.inf).max(2).values
    return bounds + gradient_only(torch.where(torch.from_numpy(is_stuck).to(bounds.device), leaders, 0))


@_compiled
def _cancels(shares: Floats, on_outputs: Array, bounds: Array) -> Bools:
    result, mixed = np.zeros(bounds.shape, np.bool_), np.empty(on_outputs.shape[2])
    for box, mix in np.ndindex(bounds.shape):
        if bounds[box, mix] > 0:
            continue
        mixed.fill(0.0)
        rows, before, after = on_outputs[box % len(on_outputs)], 0.0, 0.0
        for row, share in enumerate(shares[box, mix]):
            for output in range(len(mixed) if share > _CANCELLED else 0):
                mixed[output] += share * rows[row, output]
                before += share * abs(rows[row, output])
        for coefficient in mixed:
            after += abs(coefficient)
        result[box, mix] = after < _CANCELLED * before
    return result


def gradient_only(value: Tensor) -> Tensor:
    """Zero with the gradient of `value`, and NaN where that is not finite."""
    return value - value.detach()
