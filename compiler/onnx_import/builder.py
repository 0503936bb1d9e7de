"""Collects the nodes and weights of a `Net`, with NumPy's broadcasting on top."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from propc.compiler import enclosure, net
from propc.compiler.onnx_import.values import Computed, Known, Shape, Unsupported, Value, number, numbered
from propc.speclang.limits import MAX_TENSOR_SIZE
from propc.speclang.numbers import Array, Floats, FloatType

MAX_NODE_SIZE = 4 * MAX_TENSOR_SIZE


def check_size(size: int) -> None:
    if size > MAX_NODE_SIZE:
        raise Unsupported(f"it takes {size:,} values at once, and the limit is {MAX_NODE_SIZE:,}")


class Builder:
    def __init__(self, opset: int, dtype: FloatType) -> None:
        self.opset, self.dtype = opset, dtype
        self.has_doubles = dtype is np.float64
        self.nodes: list[net.Node] = []
        self.weights: dict[str, Floats] = {}
        self.inexact: dict[str, net.WeightError] = {}

    def add(self, node: net.Node, shape: Shape) -> Computed:
        check_size(node.size)
        self.nodes.append(node)
        return Computed(len(self.nodes) - 1, shape)

    def weight(self, value: Known) -> str:
        name = f"file:{value.name}" if value.name else f"derived:{len(self.weights)}"
        if name not in self.weights:
            self.weights[name] = np.array(value.array, np.float64, order="C")
        if value.error:
            self.inexact[name] = value.error
        return name

    def computed(self, value: Value) -> Computed:
        if isinstance(value, Computed):
            return value
        return self.add(net.Constant(value.size, self.weight(value)), value.shape)

    def pick(self, values: Sequence[Value], picks: Array) -> Computed:
        """The elements at `picks` of the joined `values`. It reads past any `Index`, so that none follows another."""
        check_size(picks.size)
        if not picks.size:
            return self.add(net.Index(0, (), picks.ravel()), picks.shape)
        places = [self.computed(value).node for value in values if value.size]
        starts: dict[int, int] = {}
        end, elements = 0, []
        for place in places:
            node, own = self.nodes[place], []
            for source in node.sources if isinstance(node, net.Index) else (place,):
                if source not in starts:
                    starts[source], end = end, end + self.nodes[source].size
                own.append(numbered((self.nodes[source].size,), starts[source]))
            elements.append(np.concatenate(own)[node.picks] if isinstance(node, net.Index) else own[0])
        flat = np.concatenate(elements)[picks.ravel()]
        sizes = np.array([self.nodes[source].size for source in starts])
        owners = np.searchsorted(np.cumsum(sizes), flat, side="right")
        is_read = np.bincount(owners, minlength=len(sizes)) > 0
        flat -= np.cumsum(sizes * ~is_read)[owners]
        sources = tuple(source for source, read in zip(starts, is_read, strict=True) if read)
        if len(sources) == 1 and np.array_equal(flat, np.arange(self.nodes[sources[0]].size)):
            return Computed(sources[0], picks.shape)
        return self.add(net.Index(flat.size, sources, flat), picks.shape)

    def pick_or_zero(self, value: Value, picks: Array) -> Computed:
        """A pick of -1 gives zero."""
        return self.pick([number(0), value], picks + 1)

    def rearranged(self, value: Value, change: Callable[[Array], Array]) -> Value:
        if isinstance(value, Known):
            return value.changed(change)
        return self.pick([value], change(numbered(value.shape)))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        return value.shaped(shape) if isinstance(value, Known) else Computed(value.node, shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        check_size(math.prod(shape))
        if value.size == math.prod(shape):
            return self.reshaped(value, shape)
        return self.rearranged(value, lambda array: np.broadcast_to(array, shape))

    def _aligned(self, values: Sequence[Value]) -> tuple[tuple[int, ...], Shape]:
        shape = np.broadcast_shapes(*(value.shape for value in values))
        fitted = (value if value.size == math.prod(shape) else self.broadcast(value, shape) for value in values)
        return tuple(self.computed(value).node for value in fitted), shape

    def sum(self, *terms: Value) -> Computed:
        sources, shape = self._aligned(terms)
        return self.add(net.Sum(math.prod(shape), sources), shape) if terms[1:] else Computed(sources[0], shape)

    def negated(self, value: Value) -> Value:
        return value.changed(np.negative) if isinstance(value, Known) else self.multiply(value, number(-1))

    def subtract(self, left: Value, right: Value) -> Computed:
        return self.sum(left, self.negated(right))

    def multiply(self, left: Value, right: Value) -> Computed:
        value, factor = (right, left) if isinstance(left, Known) else (left, right)
        if isinstance(factor, Computed):
            sources, shape = self._aligned([value, factor])
            if sources[0] == sources[1]:  # A square bounds more tightly.
                return self.function("power", Computed(sources[0], shape), 2)
            return self.add(net.Product(math.prod(shape), sources), shape)
        shape = np.broadcast_shapes(value.shape, factor.shape)
        source = self.computed(self.broadcast(value, shape))
        weight = self.weight(factor.changed(lambda array: np.broadcast_to(array, shape).ravel()))
        return self.add(net.Scale(source.size, source.node, weight), shape)

    def divide(self, value: Value, divisor: Value) -> Computed:
        if isinstance(divisor, Computed):
            return self.multiply(value, self.function("reciprocal", divisor))
        if not divisor.array.all():
            raise Unsupported("it divides by zero")
        array = divisor.array.astype(np.float64)
        if not divisor.error and (np.abs(np.frexp(array)[0]) == 0.5).all():  # Powers of two.
            return self.multiply(value, Known(np.asarray(1 / array)))
        return self.multiply(value, Known.of(enclosure.apply("reciprocal", divisor.enclosure)))

    def rounded(self, value: Value, roundings: int) -> Value:
        """The same value, allowing for roundings that a runtime makes and the lowering does not."""
        if isinstance(value, Known):
            return Known.of(value.enclosure.rounded(roundings))
        return self.multiply(value, self.rounded(number(1), roundings))

    def relu(self, value: Value) -> Computed:
        return self.add(net.Relu(value.size, self.computed(value).node), value.shape)

    def function(self, name: net.FunctionName, value: Value, exponent: int = 0) -> Computed:
        return self.add(net.Function(value.size, self.computed(value).node, name, exponent), value.shape)

    def dense(self, value: Value, matrix: Known, transposed: bool = False, bias: Known | None = None) -> Computed:
        """Acts on the last axis."""
        shape = (*value.shape[:-1], matrix.shape[0 if transposed else 1])
        source, shift = self.computed(value).node, self.weight(bias) if bias else None
        return self.add(net.Dense(math.prod(shape), source, self.weight(matrix), transposed, shift), shape)

    def sum_of_last_axis(self, value: Value) -> Computed:
        if value.shape[-1] > 1:
            value = self.dense(value, Known(np.ones((value.shape[-1], 1))))
        return Computed(self.computed(value).node, value.shape[:-1])

    def max_of_last_axis(self, value: Value) -> Computed:
        rows, shape = self.computed(self.rearranged(value, lambda array: np.moveaxis(array, -1, 0))), value.shape[:-1]
        return (
            self.add(net.Max(math.prod(shape), rows.node), shape) if value.shape[-1] > 1 else Computed(rows.node, shape)
        )
