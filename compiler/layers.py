"""Folds a `Net` into dense ReLU layers, keeping track of the rounding that folding brings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, assert_never

import numpy as np

from propc.compiler import net
from propc.compiler.circuit import check_entries
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Floats, Ints

_FLOOR = 1e-280


@dataclass(frozen=True)
class Layer:
    """`weight @ values[first:first + weight.shape[1]] + bias`, where the values are the inputs and then
    each ReLU layer's results.

    The `sizes` are the same products over absolute values. Each entry is within `roundings` float64
    roundings of its size from the exact one, which is what lets bounds allow for folding.
    """

    first: int
    weight: Floats
    bias: Floats
    weight_sizes: Floats
    bias_sizes: Floats
    roundings: int

    @property
    def columns(self) -> slice:
        return slice(self.first, self.first + self.weight.shape[1])

    @cached_property
    def extents(self) -> Ints:
        """For each row, the range of values outside which it has no weight."""
        used = self.weight_sizes != 0
        ends = np.stack([used.argmax(axis=1), used.shape[1] - used[:, ::-1].argmax(axis=1)], axis=1)
        return np.asarray(self.first + ends)


@dataclass(frozen=True, slots=True)
class Layers:
    """Every layer but the last is followed by a ReLU."""

    input_size: int
    layers: tuple[Layer, ...]

    @property
    def value_count(self) -> int:
        return self.input_size + sum(len(layer.bias) for layer in self.layers[:-1])

    def astype(self, dtype: type[np.floating[Any]]) -> Layers:
        layers = (
            Layer(a.first, a.weight.astype(dtype), a.bias.astype(dtype), a.weight_sizes, a.bias_sizes, a.roundings)
            for a in self.layers
        )
        return Layers(self.input_size, tuple(layers))

    def forward(self, points: Array) -> tuple[Array, Array]:
        """Outputs and all values, with a column for each column of `points`."""
        values = np.empty((self.value_count, points.shape[1]), self.layers[0].weight.dtype)
        values[: (end := self.input_size)] = points
        for layer in self.layers[:-1]:
            result = values[end : (end := end + len(layer.bias))]
            np.matmul(layer.weight, values[layer.columns], out=result)
            result += layer.bias[:, None]
            np.maximum(result, 0, out=result)
        last = self.layers[-1]
        return last.weight @ values[last.columns] + last.bias[:, None], values

    def gradient(self, values: Array, on_outputs: Array) -> Array:
        """The gradient by the inputs of `sum(on_outputs * outputs)`, at the `values` of a forward pass."""
        slopes, end = np.zeros_like(values), len(values)
        slopes[self.layers[-1].columns] = self.layers[-1].weight.T @ on_outputs
        for layer in reversed(self.layers[:-1]):
            own = slice(end - len(layer.bias), end)
            slopes[layer.columns] += layer.weight.T @ (slopes[own] * (values[own] > 0))
            end = own.start
        return slopes[: self.input_size]

    def followed_by(self, on_inputs: Floats | None, on_outputs: Floats, offsets: Floats) -> Layers:
        """The network whose outputs are `on_inputs @ x + on_outputs @ y + offsets`."""
        last = self.layers[-1]
        block = {last.first: np.stack([last.weight, last.weight_sizes])}
        form = _Form(block, np.stack([last.bias, last.bias_sizes]), last.roundings).times(on_outputs)
        rest = _Form({} if on_inputs is None else {0: _with_sizes(on_inputs)}, _with_sizes(offsets), 1)
        return Layers(self.input_size, (*self.layers[:-1], _layer([form, rest])))


def _with_sizes(array: Floats) -> Floats:
    return np.stack([array, np.abs(array)])


def _floored(product: Floats, *factors: Floats) -> Floats:
    """Rounding is relative only above underflow, so where that is near, every size gets a floor."""
    if math.prod(float(np.min(factor[1], initial=1.0, where=factor[1] > 0)) for factor in factors) < _FLOOR:
        product[1] += _FLOOR
    return product


def _check_size(rows: int, columns: int) -> None:
    check_entries(rows, columns, "a layer")


def _matrix(block: Floats) -> Floats:
    if block.ndim == 3:
        return block
    _check_size(block.shape[1], block.shape[1])
    return block[:, :, None] * np.eye(block.shape[1])


@dataclass(frozen=True, slots=True)
class _Form:
    """An affine map of earlier values. Every array's first axis holds the entries, then their sizes."""

    blocks: dict[int, Floats]  # By first value read: a matrix, or a vector that stands for a diagonal one.
    offset: Floats
    roundings: int

    @staticmethod
    def identity(first: int, size: int) -> _Form:
        return _Form({first: np.ones((2, size))}, np.zeros((2, size)), 0)

    @staticmethod
    def constant(values: Floats) -> _Form:
        return _Form({}, _with_sizes(values), 0)

    def times(self, matrix: Floats) -> _Form:
        """`matrix` applied to each consecutive group of as many elements as it has columns."""
        pair, width = _with_sizes(matrix), matrix.shape[1]
        groups = self.offset.shape[1] // width

        def product(block: Floats) -> Floats:
            if block.ndim == 2 and groups == 1:
                return _floored(pair * block[:, None, :], pair, block)
            _check_size(groups * len(matrix), block.shape[-1])
            grouped = _matrix(block).reshape(2, groups, width, -1)
            return _floored((pair[:, None] @ grouped).reshape(2, groups * len(matrix), -1), pair, block)

        blocks = {first: product(block) for first, block in self.blocks.items()}
        return _Form(blocks, product(self.offset[:, :, None])[:, :, 0], self.roundings + width + 1)

    def scaled(self, factors: Floats) -> _Form:
        pair = _with_sizes(factors)
        blocks = {
            first: _floored(b * (pair if b.ndim == 2 else pair[:, :, None]), pair, b)
            for first, b in self.blocks.items()
        }
        roundings = self.roundings + 5  # A factor may be a rounded quotient.
        return _Form(blocks, _floored(self.offset * pair, pair, self.offset), roundings)

    def picked(self, picks: Array) -> _Form:
        """The elements at `picks`, and zero wherever a pick is out of range."""
        inside = (picks >= 0) & (picks < self.offset.shape[1])
        picks = np.where(inside, picks, 0)
        blocks = {}
        for first, block in self.blocks.items() if inside.any() else ():
            _check_size(len(picks), block.shape[-1])
            if block.ndim == 2:
                blocks[first] = np.zeros((2, len(picks), block.shape[1]))
                blocks[first][:, np.arange(len(picks)), picks] = block[:, picks] * inside
            else:
                blocks[first] = block[:, picks] * inside[:, None]
        return _Form(blocks, self.offset[:, picks] * inside, self.roundings)


def _total(forms: Iterable[_Form]) -> _Form:
    terms = list(forms)
    blocks: dict[int, Floats] = {}
    for form in terms:
        for first, block in form.blocks.items():
            if (known := blocks.get(first)) is not None:
                block = known + block if known.ndim == block.ndim else _matrix(known) + _matrix(block)
            blocks[first] = block
    offset = np.sum([form.offset for form in terms], axis=0)
    return _Form(blocks, offset, max(form.roundings for form in terms) + len(terms))


def _layer(forms: list[_Form]) -> Layer:
    """The layer that computes the sum of `forms`."""
    blocks = [(first, _matrix(block)) for form in forms for first, block in form.blocks.items()]
    first = min((start for start, _ in blocks), default=0)
    end = max((start + block.shape[2] for start, block in blocks), default=1)
    offset = np.sum([form.offset for form in forms], axis=0)
    _check_size(offset.shape[1], end - first)
    weight = np.zeros((2, offset.shape[1], end - first))
    for start, block in blocks:
        weight[:, :, start - first : start - first + block.shape[2]] += block
    roundings = max(form.roundings for form in forms) + len(forms)
    return Layer(first, weight[0], offset[0], weight[1], offset[1], roundings)


def _as_matrix(node: net.Conv, weight: Floats) -> Floats:
    _check_size(node.size, math.prod(node.input_shape))
    matrix, (channels, height, width) = np.zeros(node.output_shape + node.input_shape), node.output_shape
    channel, row, column, depth, down, across = np.ix_(*map(np.arange, (*node.output_shape, *weight.shape[1:])))
    source = channel // (channels // node.groups) * weight.shape[1] + depth
    y = row * node.stride[0] - node.padding[0] + down * node.dilation[0]
    x = column * node.stride[1] - node.padding[1] + across * node.dilation[1]
    *places, values = np.broadcast_arrays(channel, row, column, source, y, x, weight[:, None, None])
    inside = (places[4] >= 0) & (places[4] < node.input_shape[1]) & (places[5] >= 0) & (places[5] < node.input_shape[2])
    matrix[tuple(axis[inside] for axis in places)] = values[inside]
    return matrix.reshape(channels * height * width, -1)


def fold_layers(network: net.Net) -> Layers:
    forms: dict[int, _Form] = {}
    layers: list[Layer] = []
    last_use = {source: place for place, node in enumerate(network.nodes) for source in net.sources(node)}
    weights, end = network.weights, network.nodes[0].size

    def relu(form: _Form) -> _Form:
        nonlocal end
        layers.append(_layer([form]))
        size = len(layers[-1].bias)
        end += size
        return _Form.identity(end - size, size)

    def maximum(form: _Form, size: int) -> _Form:
        """By halves, as `a + relu(b - a)`."""
        while (rows := form.offset.shape[1] // size) > 1:
            picks = np.arange((rows + 1) // 2 * size)
            left, right = form.picked(picks), form.picked(picks + rows // 2 * size)
            form = _total([left, relu(_total([right, left.scaled(-np.ones(len(picks)))]))])
        return form

    for place, node in enumerate(network.nodes):
        match node:
            case net.Input():
                forms[place] = _Form.identity(0, node.size)
            case net.Relu():
                forms[place] = relu(forms[node.source])
            case net.Max():
                forms[place] = maximum(forms[node.source], node.size)
            case net.Constant():
                forms[place] = _Form.constant(weights[node.weight].ravel())
            case net.Dense():
                weight = weights[node.weight]
                forms[place] = forms[node.source].times(weight if node.transposed else weight.T)
                if node.bias:
                    forms[place] = _total([forms[place], _Form.constant(np.resize(weights[node.bias], node.size))])
            case net.Conv():
                forms[place] = forms[node.source].times(_as_matrix(node, weights[node.weight]))
                if node.bias:
                    bias = np.repeat(weights[node.bias], node.size // node.output_shape[0])
                    forms[place] = _total([forms[place], _Form.constant(bias)])
            case net.Scale():
                forms[place] = forms[node.source].scaled(network.weights[node.weight])
            case net.Sum():
                forms[place] = _total(forms[source] for source in node.sources)
            case net.Index():
                starts = np.cumsum([0, *(network.nodes[source].size for source in node.sources)])
                parts = zip(node.sources, starts, strict=False)
                forms[place] = _total(forms[source].picked(node.picks - start) for source, start in parts)
            case net.Function() | net.Product():
                raise PropcError("only a piecewise-linear network folds into ReLU layers")
            case _:
                assert_never(node)
        for source in set(net.sources(node)):
            if last_use[source] == place:
                del forms[source]
    return Layers(network.nodes[0].size, (*layers, _layer([forms[len(network.nodes) - 1]])))
