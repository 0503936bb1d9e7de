"""The walk's back-substitution as compiled loops, for a narrow chain of dense layers on many domains.

It computes what `Pass` and `_climb` do, up to the order of sums. It is quicker because each domain drops its own
dead neurons.
"""

from typing import NamedTuple

import numba
import numpy as np

from propc.runtime.checker.lines import ABOVE, CEILING, DEFAULT, FLOOR, LEAST, LOWER, MOST, NOISE, UPPER
from propc.runtime.checker.network import Linear, Network, times
from propc.speclang.numbers import Bools, Floats, Ints

_WIDEST = 128


class Chain(NamedTuple):
    """Layer 0 is the input. The variables of layer k are `weights[k]` times the results before, plus `biases[k]`."""

    firsts: Ints  # Each layer's first variable, and last the end.
    weights: Floats
    biases: Floats


def as_chain(network: Network) -> Chain | None:
    """The layers from the input on, for as long as each reads only the one before."""
    if max(step.size for step in network.steps[:-2]) > _WIDEST:
        return None
    firsts, layers = [0], [np.zeros((_WIDEST, _WIDEST + 1))]
    maps: dict[int, Floats] = {}  # Steps that are affine in the last layer's results, with the constant last.
    for place, step in enumerate(network.steps[:-2]):
        if not all(source in maps for source in step.sources) or getattr(step, "kind", "") == "product":
            break
        if isinstance(step, Linear):
            maps[place] = np.zeros((step.size, _WIDEST + 1))
            maps[place][:, -1] = 0 if step.bias is None else step.bias
            for source, matrix in zip(step.sources, step.matrices, strict=True):
                maps[place] += times(matrix, maps[source])
        else:
            layers += [np.pad(maps[source], [(0, _WIDEST - step.size), (0, 0)]) for source in step.sources]
            firsts.append(step.first + step.size)
            maps = {k: own for k, own in maps.items() if not own[:, :-1].any()} | {
                place: np.eye(step.size, _WIDEST + 1)
            }
    joined = np.array(layers)
    return Chain(np.array(firsts), joined[:, :, :-1].copy(), joined[:, :, -1].copy())


@numba.njit(cache=True, nogil=True, error_model="numpy")
def substitute(chain: Chain, top: int, table: Floats, wanted: Bools, rates: Floats, bounds: Floats) -> None:
    """Lower bounds on the `wanted` variables of the layer `top` and on their negatives, before their own noise."""
    for domain in range(table.shape[2]):
        picks = np.flatnonzero(wanted[:, domain])
        count = 2 * len(picks)
        if not count:
            continue
        # The elements that matter, layer by layer, with their lines, weights and biases.
        elements, starts = np.empty(chain.firsts[top] + count, np.int64), np.zeros(top + 2, np.int64)
        lines, size = np.empty((chain.firsts[top], len(table))), 0
        for layer in range(top):
            for variable in range(chain.firsts[layer], chain.firsts[layer + 1]):
                for field in range(len(table)):
                    lines[size, field] = table[field, variable, domain]
                elements[size], is_dead = variable - chain.firsts[layer], True
                for field in range(LEAST, CEILING + 1):
                    is_dead &= lines[size, field] == 0
                size += not is_dead
            starts[layer + 1] = size
        weights = [np.empty((0, 0))]
        for layer in range(1, top):
            matrix = np.empty((starts[layer + 1] - starts[layer], starts[layer] - starts[layer - 1]))
            for row in range(matrix.shape[0]):
                for column in range(matrix.shape[1]):
                    matrix[row, column] = chain.weights[
                        layer, elements[starts[layer] + row], elements[starts[layer - 1] + column]
                    ]
            weights.append(matrix)

        on_results, slopes, passed = np.empty((size, count)), np.empty((size, count)), np.empty((size, count))
        bound = np.empty(count)
        for e in range(size):
            for k in range(count):
                slopes[e, k] = lines[e, DEFAULT]
        for e in range(starts[top - 1], size):
            for k in range(len(picks)):
                on_results[e, 2 * k] = chain.weights[top, picks[k], elements[e]]
                on_results[e, 2 * k + 1] = -on_results[e, 2 * k]
        for step in range(len(rates) + 1):
            for k in range(len(picks)):
                bound[2 * k], bound[2 * k + 1] = chain.biases[top, picks[k]], -chain.biases[top, picks[k]]
            for layer in range(top - 1, -1, -1):
                for e in range(starts[layer], starts[layer + 1]):
                    above, floor, ceiling, noise = lines[e, ABOVE], lines[e, FLOOR], lines[e, CEILING], lines[e, NOISE]
                    bias = chain.biases[layer, elements[e]]
                    for k in range(count):
                        weight, slope = on_results[e, k], slopes[e, k]
                        passed[e, k] = own = weight * (slope if weight > 0 else above)
                        bound[k] += weight * (floor if weight > 0 else ceiling) + own * bias - abs(own) * noise
                if layer:
                    _product(
                        weights[layer].T,
                        passed[starts[layer] : starts[layer + 1]],
                        on_results[starts[layer - 1] : starts[layer]],
                    )
            for k in range(count):
                if bounds[k % 2, picks[k // 2], domain] < bound[k] < np.inf:
                    bounds[k % 2, picks[k // 2], domain] = bound[k]

            # The rest only improves the slopes. `passed` now holds the values where each bound is attained.
            for layer in range(top if step < len(rates) else 0):
                if layer:
                    _product(
                        weights[layer],
                        passed[starts[layer - 1] : starts[layer]],
                        passed[starts[layer] : starts[layer + 1]],
                    )
                for e in range(starts[layer], starts[layer + 1]):
                    above, floor, ceiling = lines[e, ABOVE], lines[e, FLOOR], lines[e, CEILING]
                    least, most, bias = lines[e, LEAST], lines[e, MOST], chain.biases[layer, elements[e]]
                    rate = rates[step] / (lines[e, UPPER] - lines[e, LOWER] + 1e-100)
                    for k in range(count):
                        value, slope, is_below = passed[e, k] + bias, slopes[e, k], on_results[e, k] > 0
                        passed[e, k] = slope * value + floor if is_below else above * value + ceiling
                        slopes[e, k] = min(max(slope + rate * value, least), most) if is_below else slope


@numba.njit(cache=True, nogil=True)
def _product(left: Floats, right: Floats, result: Floats) -> None:
    if left.size:
        np.dot(left, right, result)
    else:
        result[:] = 0


def load_loops() -> None:
    """Load the machine code, or compile and cache it the first time after installing."""
    cube = np.zeros((1, 1, 0))
    substitute(Chain(np.zeros(1, np.int64), cube, cube[0]), 0, cube, cube[0] > 0, np.zeros(0), cube)
