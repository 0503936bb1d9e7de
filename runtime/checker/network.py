"""A network as steps that are linear or not, node for node: no two are folded into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, assert_never

import numpy as np

from propc.compiler import net
from propc.runtime.checker.convolution import Convolution, Side
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.frozen import frozen, frozen_property
from propc.speclang.numbers import Array, Floats, Ints

# None is the identity, a vector is a diagonal, and the rest are dense or sparse, outputs by inputs.
Matrix = Any
Kind = Literal["input", "same", "relu", "product"] | net.FunctionName

_LARGEST_DENSE = 1 << 14  # Entries of a matrix that is mostly zeros.
_LARGEST_SPARSE = 1 << 23  # Entries of a convolution. Up to here, leaving out dead neurons beats dense products.


@dataclass(frozen=True, eq=False)
class Linear:
    """The sum of `bias` and each matrix times its source. A runtime rounds `roundings` times more on the way.

    Those errors are relative to the same sum over absolute values. If a weight is itself a sum that cancels, they are
    relative to `envelope`, which has the magnitudes of the weights in their place.
    """

    size: int
    sources: tuple[int, ...]
    matrices: tuple[Matrix, ...]
    bias: Array | None = None
    roundings: int = 0
    envelope: Linear | None = None

    @frozen_property
    def magnitudes(self) -> tuple[Matrix, ...]:
        return tuple(None if matrix is None else abs(matrix) for matrix in self.matrices)

    @cached_property
    def _gains(self) -> list[Any]:
        return [1 if m is None else (m if m.ndim == 1 else m.sum(axis=1)).max(initial=1) for m in self.magnitudes]

    def reach(self, before: Sequence[Array], magnitudes: Array) -> Any:
        """By domain, from the sources' reaches: a bound on any product of some of the factors since the last
        nonlinear step. A runtime may fold or reorder those, so any may overflow, or magnify an underflow.
        """
        if self.envelope:
            return self.envelope.reach(before, magnitudes)
        start = 1 if self.bias is None else 1 + np.abs(self.bias).max()
        return start + sum(gain * reach for gain, reach in zip(self._gains, before, strict=True))


@dataclass(frozen=True, eq=False)
class Nonlinear:
    """Works element by element. What it reads from each source is a run of variables, numbered from `first`."""

    size: int
    sources: tuple[int, ...]
    kind: Kind
    first: int
    exponent: int = 0

    @property
    def operands(self) -> list[slice]:
        starts = (self.first + k * self.size for k in range(len(self.sources) or 1))
        return [slice(start, start + self.size) for start in starts]

    def reach(self, before: Sequence[Array], magnitudes: Array) -> Any:
        """A factor may also move across a product."""
        return before[0] * before[1] if self.kind == "product" else 1 + magnitudes.max(axis=0, initial=0)


@dataclass(frozen=True, eq=False)
class Network:
    """The first step is the input, whose elements are the first variables."""

    steps: tuple[Linear | Nonlinear, ...]
    variables: int
    is_exact: bool  # Whether the weights are the model's own, and all steps rational.

    def with_rows(self, rows: Sequence[Affine], exactly: bool = False) -> Network:
        """Followed by the terms of `rows` on inputs and outputs, whose values are the last variables."""
        sources, draft = (0, len(self.steps) - 1), _Draft(list(self.steps), self.variables, self.is_exact)
        matrices = []
        for side, source in enumerate(sources):
            terms = [
                (r, v % FIRST_OUTPUT, w)
                for r, row in enumerate(rows)
                for v, w in row.terms
                if v // FIRST_OUTPUT == side
            ]
            places = np.array([t[:2] for t in terms], np.int64).reshape(-1, 2).T
            weights = np.array([weight for _, _, weight in terms], object if exactly else np.float64)
            matrices.append(_matrix(weights, places[0], places[1], (len(rows), self.steps[source].size)))
        if exactly:
            draft.steps = [frozen(_in_fractions(step)) if isinstance(step, Linear) else step for step in self.steps]
        draft.nonlinear("same", len(rows), draft.linear(Linear(len(rows), sources, tuple(matrices))))
        return draft.finished()


@dataclass
class _Draft:
    """A network while it is built. Adding a step returns its place."""

    steps: list[Linear | Nonlinear] = field(default_factory=list)
    variables: int = 0
    is_exact: bool = True

    def linear(self, step: Linear) -> int:
        self.steps.append(frozen(step))
        return len(self.steps) - 1

    def nonlinear(self, kind: Kind, size: int, *sources: int, exponent: int = 0) -> int:
        self.steps.append(step := Nonlinear(size, sources, kind, self.variables, exponent))
        self.variables = step.operands[-1].stop
        return len(self.steps) - 1

    def finished(self) -> Network:
        return Network(tuple(self.steps), self.variables, self.is_exact)


def lowered(model: net.Net) -> Network:
    """It ends in a step whose variables are the model's outputs."""
    draft, places = _Draft(is_exact=not model.inexact), list[int]()
    for node in model.nodes:
        places.append(_lower(draft, model, node, tuple(places[source] for source in net.sources(node))))
    draft.nonlinear("same", model.nodes[-1].size, places[-1])
    return draft.finished()


def _lower(network: _Draft, model: net.Net, node: net.Node, sources: tuple[int, ...]) -> int:
    size = node.size
    match node:
        case net.Input():  # The one rounding is the cast.
            return network.linear(Linear(size, (network.nonlinear("input", size),), (None,), roundings=1))
        case net.Constant() | net.Scale() | net.Dense() | net.Conv():
            names = net.weight_names(node)
            step = _weighted(node, sources, [model.weights[name] for name in names])
            if any(model.inexact[name].magnitude is not None for name in names if name in model.inexact):
                envelope = _weighted(node, sources, [model.magnitude(name) for name in names])
                step = replace(step, roundings=envelope.roundings, envelope=envelope)
            return network.linear(replace(step, roundings=step.roundings + model.roundings(node)))
        case net.Sum():
            return network.linear(Linear(size, sources, (None,) * len(sources), roundings=len(sources) - 1))
        case net.Index():
            return _picked(network, sources, node.picks)
        case net.Relu():
            return network.nonlinear("relu", size, *sources)
        case net.Product():
            return network.nonlinear("product", size, *sources)
        case net.Function():
            network.is_exact = False
            return network.nonlinear(node.name, size, *sources, exponent=node.exponent)
        case net.Max():  # By halves, as a + relu(b - a).
            (place,) = sources
            while (rows := network.steps[place].size // size) > 1:
                picks = np.arange((rows + 1) // 2 * size)
                a, b = _picked(network, (place,), picks), _picked(network, (place,), picks + rows // 2 * size)
                excess = network.linear(Linear(len(picks), (b, a), (None, -np.ones(len(picks)))))
                place = network.linear(
                    Linear(len(picks), (a, network.nonlinear("relu", len(picks), excess)), (None, None))
                )
            return place
        case _:
            assert_never(node)


def _weighted(
    node: net.Constant | net.Scale | net.Dense | net.Conv, sources: tuple[int, ...], weights: Sequence[Floats]
) -> Linear:
    """The node's step if its weight, and then its bias, are `weights`."""
    size = node.size
    match node:
        case net.Constant():  # A module's Python number is rounded before use, here and as a factor.
            return Linear(size, (), (), weights[0].ravel(), roundings=1)
        case net.Scale():
            return Linear(size, sources, (weights[0].ravel(),), roundings=2)
        case net.Dense():
            matrix = weights[0] if node.transposed else weights[0].T
            bias = np.resize(weights[1], size) if node.bias else None
            terms = int((matrix != 0).sum(axis=1).max()) + len(weights[1:])
            return Linear(size, sources, (_repeated(matrix, size),), bias, terms)
        case net.Conv():
            bias = np.repeat(weights[1], size // len(weights[0])) if node.bias else None
            terms = weights[0][0].size + len(weights[1:])
            return Linear(size, sources, (_convolution(node, weights[0]),), bias, terms)
        case _:
            assert_never(node)


def _matrix(values: Array, rows: Ints, columns: Ints, shape: tuple[int, int]) -> Matrix:
    """No place may come twice."""
    if values.dtype == object or math.prod(shape) <= _LARGEST_DENSE:
        matrix = np.zeros(shape, values.dtype)
        matrix[rows, columns] = values
        return matrix
    from scipy.sparse import csr_array

    return csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _picked(network: _Draft, sources: tuple[int, ...], picks: Ints) -> int:
    matrices, start = [], 0
    for size in (network.steps[source].size for source in sources):
        rows = np.flatnonzero((start <= picks) & (picks < start + size))
        matrices.append(_matrix(np.ones(len(rows)), rows, picks[rows] - start, (len(picks), size)))
        start += size
    return network.linear(Linear(len(picks), sources, tuple(matrices)))


def _repeated(matrix: Floats, size: int) -> Matrix:
    """`matrix` along the diagonal, as often as gives `size` rows."""
    (height, width), count = matrix.shape, size // len(matrix)
    if count == 1 and (matrix.size <= _LARGEST_DENSE or 16 * np.count_nonzero(matrix) > matrix.size):
        return np.ascontiguousarray(matrix)
    rows, columns = np.nonzero(matrix)
    blocks = np.arange(count)[:, None]
    places = (blocks * height + rows).ravel(), (blocks * width + columns).ravel()
    return _matrix(np.tile(matrix[rows, columns], count), *places, (size, count * width))


def _convolution(node: net.Conv, weight: Floats) -> Matrix:
    (_, height, width), channels = node.input_shape, len(weight)
    row, column, depth, down, across = np.ix_(*map(np.arange, (*node.output_shape[1:], *weight.shape[1:])))
    y = row * node.stride[0] - node.padding[0] + down * node.dilation[0]
    x = column * node.stride[1] - node.padding[1] + across * node.dilation[1]
    if node.groups == 1 and node.size * weight[0].size > _LARGEST_SPARSE:
        reads = np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), y * width + x, -1)
        rows, columns = (
            Side(np.arange(node.size), node.size // channels),
            Side(np.arange(math.prod(node.input_shape)), height * width),
        )
        return Convolution(
            weight.reshape(channels, weight.shape[1], -1).T.copy(), reads.reshape(rows.area, -1).T, rows, columns
        )
    from scipy.sparse import csr_array

    tap = (depth * weight.shape[2] + down) * weight.shape[3] + across
    inside, taps, reads = np.broadcast_arrays(
        (y >= 0) & (y < height) & (x >= 0) & (x < width), tap, (depth * height + y) * width + x
    )
    # Every output channel has the same pattern, moved to its group's input channels.
    group_starts = np.arange(channels) // (channels // node.groups) * (weight.shape[1] * height * width)
    columns = group_starts.astype(np.int32)[:, None] + reads[inside].astype(np.int32)
    starts = np.cumsum(np.append(0, np.tile(inside.sum(axis=(2, 3, 4)).ravel(), channels))).astype(np.int32)
    values = weight.reshape(channels, -1).take(taps[inside], axis=1)
    return csr_array((values.ravel(), columns.ravel(), starts), (node.size, math.prod(node.input_shape)))


def times(matrix: Matrix, values: Array) -> Array:
    """`values` has its elements along the first axis."""
    if matrix is None:
        return values
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    product: Array = matrix[:, None] * flat if matrix.ndim == 1 else matrix @ flat
    return product.reshape(len(product), *values.shape[1:])


def fractions(array: Array) -> Array:
    return np.asarray(np.frompyfunc(Fraction, 1, 1)(array), object)


def _in_fractions(step: Linear) -> Linear:
    dense = (matrix.toarray() if hasattr(matrix, "toarray") else matrix for matrix in step.matrices)
    matrices = tuple(None if matrix is None else fractions(matrix) for matrix in dense)
    return Linear(
        step.size, step.sources, matrices, None if step.bias is None else fractions(step.bias), step.roundings
    )
