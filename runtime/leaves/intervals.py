"""Interval bounds at every node, with each operation rounded outward in TorchLean's order."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from propc.runtime.leaves.graph import Graph, Node
from propc.runtime.leaves.rounding import add_down, multiply_down
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array


class Interval(NamedTuple):
    lo: Array
    hi: Array


def _lowest_product(x: Interval, y: Interval) -> Array:
    return reduce(np.minimum, (multiply_down(a, b) for a in x for b in y))


def _negated(x: Interval) -> Interval:
    return Interval(-x.hi, -x.lo)


def _lowest_affine(weight: Array, bias: Array, x: Interval) -> Array:
    """Summed from the first input to the last, and then the bias."""
    terms = multiply_down(weight.T, np.where(weight.T > 0, x.lo[:, None], x.hi[:, None]))
    return add_down(reduce(add_down, terms), bias)


def _layer(node: Node, x: Interval) -> Interval:
    weight, bias = node.arrays
    return Interval(_lowest_affine(weight, bias, x), -_lowest_affine(-weight, -bias, x))


def _sum(x: Interval, y: Interval) -> Interval:
    return Interval(add_down(x.lo, y.lo), -add_down(-x.hi, -y.hi))


def _range_from(lowest: int) -> Callable[[Node, Interval], Interval]:
    """TorchLean bounds these functions by their whole range, as it trusts no library's values for them."""
    return lambda _, x: Interval(np.full_like(x.lo, lowest), np.ones_like(x.hi))


_RULES: dict[str, Callable[..., Interval]] = {
    "const": lambda node: Interval(node.arrays[0], node.arrays[0]),
    "linear": _layer,
    "matmul": _layer,
    "flatten": lambda _, x: x,
    "reshape": lambda _, x: x,
    "concat": lambda node, *parts: Interval(*np.hstack(parts)[:, node.arrays[0]]),
    "add": lambda _, x, y: _sum(x, y),
    "sub": lambda _, x, y: _sum(x, _negated(y)),
    "mulElem": lambda _, x, y: Interval(_lowest_product(x, y), -_lowest_product(_negated(x), y)),
    "maxElem": lambda _, x, y: Interval(*np.maximum(x, y)),
    "minElem": lambda _, x, y: Interval(*np.minimum(x, y)),
    "relu": lambda _, x: Interval(*np.maximum(x, 0)),
    "abs": lambda _, x: Interval(np.maximum(np.maximum(x.lo, -x.hi), 0), np.maximum(-x.lo, x.hi)),
    "sigmoid": _range_from(0),
    "tanh": _range_from(-1),
    "sin": _range_from(-1),
    "cos": _range_from(-1),
}


def interval_bounds(graph: Graph, box: Interval) -> list[Interval]:
    """A box for each node, in the float type that `graph` and `box` share."""
    boxes: list[Interval] = []
    for number, node in enumerate(graph.nodes):
        boxes.append(_RULES[node.kind](node, *(boxes[parent] for parent in node.parents)) if number else box)
        if not np.isfinite(boxes[-1]).all():
            raise PropcError(f"the bounds of node {number} (`{node.name}`) overflow {box.lo.dtype}")
    return boxes


def refined_bounds(graph: Graph, box: Interval, node: int, splits: int) -> Interval:
    """One node's box, from at most `splits` halvings of the widest input, shared evenly between the halves."""
    whole = interval_bounds(graph, box)[node]
    middle = box.lo / 2 + box.hi / 2
    divisible = (box.lo < middle) & (middle < box.hi)
    if splits <= 0 or not divisible.any():
        return whole
    with np.errstate(over="ignore"):
        is_cut = np.arange(len(middle)) == np.where(divisible, box.hi - box.lo, -1).argmax()
    lower = refined_bounds(graph, Interval(box.lo, np.where(is_cut, middle, box.hi)), node, (splits - 1) // 2)
    upper = refined_bounds(graph, Interval(np.where(is_cut, middle, box.lo), box.hi), node, splits // 2)
    lo, hi = np.minimum(lower.lo, upper.lo), np.maximum(lower.hi, upper.hi)
    return Interval(np.maximum(lo, whole.lo), np.minimum(hi, whole.hi))
