"""CROWN's bounds on inner neurons, for the pairs of a box and a neuron that intervals leave unstable.

The pairs are bounded in small chunks and nothing is kept. The backward pass bounds again just those whose
gradient is not zero, so memory stays small and neurons that turned out stable cost nothing more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from propc.runtime.bounds.backward import Relaxed
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.relaxations import lowest
from propc.speclang.numbers import Ints

_CHUNK_ENTRIES = {"cpu": 1 << 20}
_LARGE_CHUNK_ENTRIES = 1 << 26


def tightened(relaxed: Relaxed, box: Interval, place: int, interval: Interval) -> Interval:
    """`interval` is the node's, from its sources'."""
    lower, upper = interval.lower.detach(), interval.upper.detach()
    is_before_max = place in relaxed.graph.before_max
    neurons, boxes = np.nonzero((((lower < 0) & (upper > 0)) | is_before_max).T.cpu().numpy())
    if not len(boxes):
        return Interval(lower, upper)
    tensors = [*relaxed.weights.values(), *(tensor for bound in relaxed.bounds.values() for tensor in bound)]
    kept = Relaxed(relaxed.graph, relaxed.weights, dict(relaxed.bounds))
    ends = _Ends.apply(kept, box, place, neurons, boxes, *tensors)
    pairs = tuple(torch.from_numpy(axis).to(lower.device) for axis in (boxes, neurons))
    return Interval(lower.index_put(pairs, ends[:, 0]), upper.index_put(pairs, -ends[:, 1]))


def _chunks(relaxed: Relaxed, count: int, device: torch.device) -> Iterator[slice]:
    step = max(8, _CHUNK_ENTRIES.get(device.type, _LARGE_CHUNK_ENTRIES) // (2 * relaxed.graph.widest))
    return (slice(start, start + step) for start in range(0, count, step))


def _ends(relaxed: Relaxed, box: Interval, place: int, neurons: Ints, boxes: Ints) -> Tensor:
    """Pairs by two: lower bounds on the neuron and on its negative. `neurons` is ascending."""
    distinct, which = np.unique(neurons, return_inverse=True)
    picks = np.zeros((len(distinct), 2, relaxed.graph.nodes[place].size), np.float32)
    picks[np.arange(len(distinct)), :, distinct] = 1, -1
    rows = torch.from_numpy(picks).flatten(0, 1).to(box.centre)
    which, boxes = (2 * which[:, None] + np.arange(2)).ravel(), np.repeat(boxes, 2)
    on_input, offsets = relaxed.to_input({place: rows}, which, boxes)
    return (offsets + lowest(on_input, boxes, box)).view(-1, 2)


class _Ends(Function):
    @staticmethod
    def forward(
        ctx: Any, relaxed: Relaxed, box: Interval, place: int, neurons: Ints, boxes: Ints, *_: Tensor
    ) -> Tensor:
        ctx.arguments = relaxed, box, place, neurons, boxes
        chunks = _chunks(relaxed, len(boxes), box.centre.device)
        return torch.cat([_ends(relaxed, box, place, neurons[chunk], boxes[chunk]) for chunk in chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_ends: Tensor) -> tuple[Tensor | None, ...]:
        relaxed, box, place, neurons, boxes = ctx.arguments
        leaves: list[Tensor] = []

        def leaf(tensor: Tensor) -> Tensor:
            leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
            return leaves[-1]

        weights = {name: leaf(weight) for name, weight in relaxed.weights.items()}
        again = Relaxed(relaxed.graph, weights, {k: b._make(map(leaf, b)) for k, b in relaxed.bounds.items()})
        used = np.flatnonzero(to_ends.any(1).cpu().numpy())
        with torch.enable_grad():
            for chunk in _chunks(relaxed, len(used), to_ends.device):
                ends = _ends(again, box, place, neurons[used[chunk]], boxes[used[chunk]])
                if ends.requires_grad:
                    ends.backward(to_ends[used[chunk]])
        return *[None] * 5, *(tensor.grad for tensor in leaves)
