"""Interval arithmetic on a `Net`."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from propc.compiler import net
from propc.runtime.bounds import linear


class Interval:
    """Boxes by elements. Affine nodes use centre and radius and the others the ends, so each is made on demand."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        self.lower, self.upper = lower, upper

    @staticmethod
    def around(centre: Tensor, radius: Tensor) -> Interval:
        interval = Interval.__new__(Interval)
        interval.centre, interval.radius = centre, radius
        return interval

    @cached_property
    def lower(self) -> Tensor:
        return self.centre - self.radius

    @cached_property
    def upper(self) -> Tensor:
        return self.centre + self.radius

    @cached_property
    def centre(self) -> Tensor:
        return torch.lerp(self.lower, self.upper, 0.5)

    @cached_property
    def radius(self) -> Tensor:
        return self.upper - self.centre


def through(
    node: linear.PiecewiseLinear, weights: linear.Weights, operands: Sequence[Interval], boxes: int
) -> Interval:
    """The interval of a constant or an affine node, from its sources'."""
    assert not isinstance(node, net.Input | net.Relu | net.Max)
    if isinstance(node, net.Constant):
        value = weights[node.weight].flatten().expand(boxes, -1)
        return Interval.around(value, value.new_zeros(()).expand_as(value))
    return Interval.around(
        linear.apply(node, weights, [operand.centre for operand in operands]),
        linear.apply(node, weights, [operand.radius for operand in operands], absolute=True),
    )
