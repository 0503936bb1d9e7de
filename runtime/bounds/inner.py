"""CROWN's bounds on inner neurons, for the pairs of a box and a neuron that intervals leave unstable.

The pairs are bounded in small chunks and nothing is kept. The backward pass bounds again just those whose
gradient is not zero, so memory stays small and neurons that turned out stable cost nothing more.

On a GPU, a small net has all its neurons bounded at once. That is quicker than waiting to learn which are unstable.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from propc.runtime.bounds import relaxations
from propc.runtime.bounds.backward import Relaxed
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.pairs import Pairs
from propc.runtime.bounds.relaxations import lowest
from propc.speclang.numbers import Ints

_CHUNK_ENTRIES = {"cpu": 1 << 20}
_LARGE_CHUNK_ENTRIES = 1 << 26
_MOST_ENTRIES_AT_ONCE = 1 << 27


def tightened(relaxed: Relaxed, box: Interval, place: int, interval: Interval) -> Interval:
    """`interval` is the node's, from its sources'."""
    lower, upper = interval.lower.detach(), interval.upper.detach()
    is_wanted = ((lower < 0) & (upper > 0)) | (place in relaxed.graph.before_max)
    if not relaxations.is_fused(lower) and len(lower) * relaxed.graph.inner_entries <= _MOST_ENTRIES_AT_ONCE:
        count, size = lower.shape
        rows = _signed_rows(torch.arange(size, device=lower.device), size, lower)
        ends = _lowest(relaxed, box, place, rows, Pairs.grid(count, 2 * size, shares_rows=True)).view(count, size, 2)
        least, negated_most = ends.unbind(2)
        return Interval(torch.where(is_wanted, least, lower), torch.where(is_wanted, -negated_most, upper))
    neurons, boxes = np.nonzero(is_wanted.T.cpu().numpy())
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
    rows = _signed_rows(torch.from_numpy(distinct).to(box.centre.device), relaxed.graph.nodes[place].size, box.centre)
    pairs = Pairs(np.repeat(boxes, 2), (2 * which[:, None] + np.arange(2)).ravel())
    return _lowest(relaxed, box, place, rows, pairs).view(-1, 2)


def _signed_rows(neurons: Tensor, size: int, like: Tensor) -> Tensor:
    """For each of the neurons, the row that picks it, and then the negative of that."""
    picks = like.new_zeros(len(neurons), size).scatter_(1, neurons[:, None], 1)
    return torch.stack([picks, -picks], 1).flatten(0, 1)


def _lowest(relaxed: Relaxed, box: Interval, place: int, rows: Tensor, pairs: Pairs) -> Tensor:
    on_input, offsets = relaxed.to_input({place: rows}, pairs)
    return offsets + lowest(on_input, pairs, box)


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
