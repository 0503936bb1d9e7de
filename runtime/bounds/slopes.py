"""Interval bounds on a net's gradient over boxes, in torch."""

import torch
from torch import Tensor

from propc.compiler import net
from propc.runtime.bounds import linear
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.propagation import Walk


def gradient_interval(walk: Walk, rows: Tensor) -> Interval:
    """Boxes by rows by inputs: where the gradient of `rows @ y` lies."""
    nodes, weights = walk.relaxed.graph.nodes, walk.relaxed.weights
    rows = rows.expand(len(walk.box.centre), -1, -1)
    slopes = {len(nodes) - 1: Interval.around(rows, torch.zeros_like(rows))}
    while (place := max(slopes, default=0)) > 0:
        node, own = nodes[place], slopes.pop(place)
        if isinstance(node, net.Relu):
            inside = walk.intervals[node.source]
            passed = [_gated(own, inside.lower >= 0, inside.upper > 0)]
        elif isinstance(node, net.Max):
            copies = nodes[node.source].size // node.size
            lower, upper = own.lower.clamp_max(0), own.upper.clamp_min(0)
            passed = [Interval(lower.repeat(1, 1, copies), upper.repeat(1, 1, copies))]
        elif isinstance(node, net.Input | net.Constant):
            passed = []
        else:
            centres = linear.transpose(nodes, node, weights, own.centre)
            radii = linear.transpose(nodes, node, weights, own.radius, absolute=True)
            passed = list(map(Interval.around, centres, radii, strict=True))
        for source, part in zip(net.sources(node), passed, strict=True):
            known = slopes.get(source)
            slopes[source] = Interval.around(known.centre + part.centre, known.radius + part.radius) if known else part
    nothing = rows.new_zeros(*rows.shape[:2], nodes[0].size)
    return slopes.get(0, Interval(nothing, nothing))


def _gated(slopes: Interval, is_active: Tensor, is_alive: Tensor) -> Interval:
    """Times a factor that is 1 where active, 0 where dead, and otherwise anywhere between."""
    is_active, is_alive = is_active[:, None], is_alive[:, None]
    return Interval(
        torch.where(is_active, slopes.lower, slopes.lower.clamp_max(0) * is_alive),
        torch.where(is_active, slopes.upper, slopes.upper.clamp_min(0) * is_alive),
    )
