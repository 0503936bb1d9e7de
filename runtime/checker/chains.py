"""The walk's back-substitution for a narrow chain of dense layers, where each domain can drop its own dead neurons."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from propc.runtime.checker.lines import FIELDS
from propc.runtime.checker.network import Linear, Network, times
from propc.runtime.native import WIDTH
from propc.runtime.native.loop import Loop
from propc.speclang.numbers import Bools, Floats, Ints

WIDEST = 128


class Chain(NamedTuple):
    """Layer 0 is the input. The variables of layer k are `weights[k]` times the results before, plus `biases[k]`."""

    firsts: Ints  # Each layer's first variable, and last the end.
    weights: Floats  # One long row, by layer, variable and result.
    biases: Floats


class Scratch(NamedTuple):
    """The loops' working memory. From `elements` on there is a row for each element that is not dead."""

    picks: Ints
    starts: Ints  # Each layer's first row.
    sums: Floats
    elements: Ints
    lines: Floats
    on_results: Floats
    slopes: Floats
    passed: Floats


def as_chain(network: Network) -> Chain | None:
    """The layers from the input on, for as long as each reads only the one before."""
    if max(step.size for step in network.steps[:-2]) > WIDEST:
        return None
    firsts, layers = [0], [np.zeros((WIDEST, WIDEST + 1))]
    maps: dict[int, Floats] = {}  # Steps that are affine in the last layer's results, with the constant last.
    for place, step in enumerate(network.steps[:-2]):
        if not (step.size and all(source in maps for source in step.sources)) or getattr(step, "kind", "") == "product":
            break
        if isinstance(step, Linear):
            maps[place] = np.zeros((step.size, WIDEST + 1))
            maps[place][:, -1] = 0 if step.bias is None else step.bias
            for source, matrix in zip(step.sources, step.matrices, strict=True):
                maps[place] += times(matrix, maps[source])
        else:
            layers += [np.pad(maps[source], [(0, WIDEST - step.size), (0, 0)]) for source in step.sources]
            firsts.append(step.first + step.size)
            maps = {k: own for k, own in maps.items() if not own[:, :-1].any()} | {place: np.eye(step.size, WIDEST + 1)}
    joined = np.array(layers)
    return Chain(np.array(firsts), joined[:, :, :-1].flatten()[None], joined[:, :, -1].copy())


def _source() -> Any:
    from propc.runtime.checker.chain_loops import bound_layer

    return bound_layer


_LOOP = Loop(_source, (Path(__file__).with_name(f"{name}.py") for name in ("chains", "chain_loops", "lines")))


def substitute(chain: Chain, top: int, table: Floats, wanted: Bools, rates: Floats, bounds: Floats) -> None:
    """Lower bounds on the `wanted` variables of the layer `top` and on their negatives, before their own noise."""
    size = int(chain.firsts[top])
    lists = (np.zeros(length, np.int64) for length in (len(wanted), top + 1))
    by_element = np.zeros(size, np.int64), np.zeros((size, FIELDS)), *np.zeros((3, size, WIDTH))
    scratch = Scratch._make([*lists, np.zeros((3, WIDTH)), *by_element])
    _LOOP(chain, top, np.ascontiguousarray(table), np.ascontiguousarray(wanted), rates, bounds, scratch)


def load_loops() -> None:
    """Load the machine code, or compile and cache it the first time after installing."""
    cube = np.zeros((1, 1, 0))
    substitute(Chain(np.zeros(1, np.int64), cube[0], cube[0]), 0, cube, cube[0] > 0, np.zeros(0), cube)
