"""Runs a `Net` on a batch in NumPy, forwards and for its gradient. Each point is a column."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, assert_never

import numpy as np

from propc.compiler import net
from propc.speclang.numbers import Array, FloatType

_FUNCTIONS: dict[net.FunctionName, Callable[[Array], Any]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "sign": np.sign,
}
_CHUNK_VALUES = 1 << 21
_LARGEST_DENSE, _SPARSE_SHARE = 1 << 18, 1 / 32  # Entries of a matrix, and the share of them that are not zero.
_STEEPEST = 1e30  # Keeps an overflowed slope from turning a zero into NaN.
# From the argument and the result.
_SLOPES: dict[net.FunctionName, Callable[[Array, Array], Any]] = {
    "sigmoid": lambda _, y: y * (1 - y),
    "tanh": lambda _, y: 1 - y * y,
    "exp": lambda _, y: np.minimum(y, _STEEPEST),
    "log": lambda x, _: 1 / x,
    "sqrt": lambda _, y: np.minimum(0.5 / y, _STEEPEST),
    "reciprocal": lambda _, y: -y * y,
    "sin": lambda x, _: np.cos(x),
    "cos": lambda x, _: -np.sin(x),
    "floor": lambda x, _: np.zeros_like(x),
    "sign": lambda x, _: np.zeros_like(x),
}

Slope = Callable[[net.Function, Array, Array], Array]


def function_value(node: net.Function, argument: Array) -> Array:
    return np.asarray(argument**node.exponent if node.name == "power" else _FUNCTIONS[node.name](argument))


def function_slope(node: net.Function, argument: Array, result: Array) -> Array:
    if node.name == "power":
        return np.asarray(node.exponent * argument ** (node.exponent - 1))
    return np.asarray(_SLOPES[node.name](argument, result))


class Evaluator:
    """A value that does not depend on the input has one column, whatever the batch."""

    def __init__(self, network: net.Net, dtype: FloatType) -> None:
        self.nodes, self._dtype = network.nodes, dtype
        self.weights = {name: weight.astype(dtype, copy=False) for name, weight in network.weights.items()}
        self._varies = [True]
        for node in self.nodes[1:]:
            self._varies.append(any(self._varies[source] for source in net.sources(node)))
        self._repeats: dict[net.Index, bool] = {}
        self._packed: dict[str, tuple[Array, Any]] = {}  # A weight, and the form in which it is multiplied.

    def outputs(self, points: Array) -> Array:
        """A column for each column of `points`, a few at a time."""
        step = max(1, _CHUNK_VALUES // sum(node.size for node in self.nodes))
        return np.hstack([self.forward(points[:, k : k + step])[0] for k in range(0, points.shape[1], step)])

    def forward(self, points: Array) -> tuple[Array, list[Array]]:
        """The outputs, and the value of every node."""
        values = [np.ascontiguousarray(points, self._dtype)]
        with np.errstate(all="ignore"):
            for node in self.nodes[1:]:
                values.append(self.apply(node, [values[source] for source in net.sources(node)]))
        return np.broadcast_to(values[-1], (len(values[-1]), points.shape[1])), values

    def gradient(self, values: Sequence[Array], on_outputs: Array, slope: Slope = function_slope) -> Array:
        """The gradient by the inputs of `sum(on_outputs * outputs)`, at the `values` of a forward pass."""
        pulled = self.pulled(values, on_outputs, slope, keeps_all=False)
        return pulled[0] if 0 in pulled else np.zeros_like(values[0])

    def pulled(
        self, values: Sequence[Array], on_outputs: Array, slope: Slope = function_slope, keeps_all: bool = True
    ) -> dict[int, Array]:
        """The same gradient by the value of each node that it reaches."""
        found = {len(self.nodes) - 1: on_outputs.astype(self._dtype, copy=False)}
        with np.errstate(all="ignore"):
            for place in range(len(self.nodes) - 1, 0, -1):
                if place in found and self._varies[place]:
                    parts = self._pull_back(place, values, found[place] if keeps_all else found.pop(place), slope)
                    for source, part in zip(net.sources(self.nodes[place]), parts, strict=True):
                        if self._varies[source] or keeps_all:
                            found[source] = found[source] + part if source in found else part
        return found

    def weight_gradients(
        self, values: Sequence[Array], pulled: dict[int, Array], names: Sequence[str]
    ) -> dict[str, Array]:
        """By the `names` of some constants, and of weights and biases of dense and convolutional nodes."""
        found = {name: np.zeros_like(self.weights[name]) for name in names}
        for place, above in pulled.items():
            node = self.nodes[place]
            is_reached = self._varies[place] or isinstance(node, net.Constant)
            if not is_reached or found.keys().isdisjoint(net.weight_names(node)):
                continue
            parts = self._by_weights(node, values, above)
            for name, part in zip(net.weight_names(node), parts, strict=False):
                if name in found:
                    found[name] += part.reshape(found[name].shape)
        return found

    def _by_weights(self, node: net.Node, values: Sequence[Array], above: Array) -> list[Array]:
        """The gradient by the node's weight, and then by its bias."""
        count = above.shape[1]
        if isinstance(node, net.Dense):
            height, width = self._matrix(node).shape
            rows, sources = above.reshape(-1, height, count), values[node.source].reshape(-1, width, count)
            matrix = (rows @ sources.swapaxes(1, 2)).sum(axis=0)
            return [matrix if node.transposed else matrix.T, rows.sum(axis=(0, 2))]
        if isinstance(node, net.Conv):
            channels = above.reshape(len(self.weights[node.weight]), -1)
            patches = self._patches(node, values[node.source]).swapaxes(1, 2)
            return [channels.reshape(node.groups, -1, channels.shape[1]) @ patches, channels.sum(axis=1)]
        return [above.sum(axis=1)] if isinstance(node, net.Constant) else []

    def apply(self, node: net.Node, operands: Sequence[Array]) -> Array:
        match node:
            case net.Input():
                raise ValueError("only the first node is an input")
            case net.Constant():
                return self.weights[node.weight].reshape(-1, 1)
            case net.Dense():
                result = _times(self._matrix(node), operands[0])
                if node.bias:
                    result += self.weights[node.bias][:, None]
                return result.reshape(node.size, -1)
            case net.Conv():
                return self._convolve(node, operands[0])
            case net.Index():
                count = max(operand.shape[1] for operand in operands)
                parts = [np.broadcast_to(operand, (len(operand), count)) for operand in operands]
                return np.take(np.concatenate(parts) if parts[1:] else operands[0], node.picks, axis=0)
            case net.Sum():
                return reduce(np.add, operands)
            case net.Product():
                return reduce(np.multiply, operands)
            case net.Scale():
                return np.asarray(operands[0] * self.weights[node.weight].reshape(-1, 1))
            case net.Relu():
                return np.asarray(np.maximum(operands[0], 0))
            case net.Max():
                return np.asarray(operands[0].reshape(-1, node.size, operands[0].shape[1]).max(axis=0))
            case net.Function():
                return function_value(node, operands[0])
            case _:
                assert_never(node)

    def _pull_back(self, place: int, values: Sequence[Array], above: Array, slope: Slope) -> Sequence[Array]:
        node, count = self.nodes[place], above.shape[1]
        match node:
            case net.Input() | net.Constant():
                return []
            case net.Dense():
                return [_times(self._matrix(node).T, above).reshape(-1, count)]
            case net.Conv():
                return [self._convolve_back(node, above)]
            case net.Index():
                ends = np.cumsum([self.nodes[source].size for source in node.sources])
                return np.split(self._scatter(node, above, int(ends[-1])), ends[:-1])
            case net.Sum():
                return [above] * len(node.sources)
            case net.Product():
                return [above * values[source] for source in node.sources[::-1]]
            case net.Scale():
                return [self.apply(node, [above])]
            case net.Relu():
                return [above * (values[place] > 0)]
            case net.Max():
                is_largest = values[node.source].reshape(-1, node.size, count) == values[place]
                return [(is_largest * (above / is_largest.sum(axis=0, dtype=self._dtype))).reshape(-1, count)]
            case net.Function():
                return [above * slope(node, values[node.source], values[place])]
            case _:
                assert_never(node)

    def _matrix(self, node: net.Dense) -> Any:
        """Outputs by inputs. It is sparse if it is large, mostly zeros, and applied to a single run."""
        matrix = weight = self.weights[node.weight]
        if weight.size > _LARGEST_DENSE and weight.size == node.size * self.nodes[node.source].size:
            if self._packed.get(node.weight, [None])[0] is not weight:  # Repair replaces weights.
                self._packed[node.weight] = weight, _packed(weight)
            matrix = self._packed[node.weight][1]
        return matrix if node.transposed else matrix.T

    def _scatter(self, node: net.Index, above: Array, size: int) -> Array:
        count = above.shape[1]
        if node not in self._repeats:
            self._repeats[node] = bool(np.bincount(node.picks).max() > 1)
        if self._repeats[node]:
            places = (node.picks[:, None] * count + np.arange(count)).ravel()
            return np.bincount(places, above.ravel(), size * count).astype(self._dtype).reshape(size, count)
        result = np.zeros((size, count), self._dtype)
        result[node.picks] = above
        return result

    def _patches(self, node: net.Conv, source: Array) -> Array:
        """Groups by a filter's weights by positions and points."""
        weight, count = self.weights[node.weight], source.shape[1]
        padded, inside = _canvas(node, count, self._dtype)
        inside[...] = source.reshape(inside.shape)
        patches = np.empty((len(padded), weight[0, 0].size, *node.output_shape[1:], count), self._dtype)
        for tap, window in enumerate(_taps(node, weight, padded)):
            patches[:, tap] = window
        return patches.reshape(node.groups, weight[0].size, -1)

    def _convolve(self, node: net.Conv, source: Array) -> Array:
        weight, count = self.weights[node.weight], source.shape[1]
        filters = weight.reshape(node.groups, -1, weight[0].size)
        result = (filters @ self._patches(node, source)).reshape(len(weight), -1)
        if node.bias:
            result += self.weights[node.bias][:, None]
        return np.asarray(result.reshape(node.size, count))

    def _convolve_back(self, node: net.Conv, above: Array) -> Array:
        weight, count = self.weights[node.weight], above.shape[1]
        padded, inside = _canvas(node, count, self._dtype)
        filters = weight.reshape(node.groups, -1, weight[0].size)
        patches = filters.swapaxes(1, 2) @ above.reshape(*filters.shape[:2], -1)
        patches = patches.reshape(len(padded), -1, *node.output_shape[1:], count)
        for tap, window in enumerate(_taps(node, weight, padded)):
            window += patches[:, tap]
        return inside.reshape(-1, count)


def exact_outputs(network: net.Net, point: Sequence[Fraction]) -> list[Fraction] | None:
    """In fractions. None unless the net is small, and its weights and functions are rational."""
    is_rational = not network.inexact and not any(isinstance(node, net.Function) for node in network.nodes)
    if not is_rational or sum(weight.size for weight in network.weights.values()) > _LARGEST_DENSE:
        return None
    weights = {name: np.asarray(np.frompyfunc(Fraction, 1, 1)(weight)) for name, weight in network.weights.items()}
    evaluator = Evaluator(net.Net(network.nodes, weights), np.object_)  # type: ignore[arg-type]
    return list(map(Fraction, evaluator.forward(np.array(point, object)[:, None])[0][:, 0]))


def _packed(weight: Array) -> Any:
    if np.count_nonzero(is_used := weight != 0) > _SPARSE_SHARE * weight.size:
        return weight
    from scipy.sparse import csr_array

    places = np.divmod(np.flatnonzero(is_used), weight.shape[1])
    return csr_array((weight[places], places), weight.shape)


def _times(matrix: Any, columns: Array) -> Array:
    """`matrix` times each run of as many rows as it has columns: runs by outputs by points."""
    runs = columns.reshape(-1, matrix.shape[1], columns.shape[1])
    if len(runs) == 1:
        return np.asarray(matrix @ runs[0])[None]
    if matrix.shape[1] == 1:
        return np.asarray(matrix * runs)
    if runs.shape[2] == 1:
        return np.asarray(runs[:, :, 0] @ matrix.T)[:, :, None]
    return np.asarray(matrix @ runs)


def _canvas(node: net.Conv, count: int, dtype: FloatType) -> tuple[Array, Array]:
    """Zeros for the padded images, and a view of the images in them."""
    (channels, height, width), (top, left) = node.input_shape, node.padding
    padded = np.zeros((channels, height + 2 * top, width + 2 * left, count), dtype)
    return padded, padded[:, top : top + height, left : left + width]


def _taps(node: net.Conv, weight: Array, padded: Array) -> Iterator[Array]:
    """For each place in the kernel, a view of the elements that it meets."""
    for row, column in np.ndindex(weight.shape[2:]):
        strided = padded[:, row * node.dilation[0] :: node.stride[0], column * node.dilation[1] :: node.stride[1]]
        yield strided[:, : node.output_shape[1], : node.output_shape[2]]
