"""How each torch operator lowers to `Net` nodes.

A rule gets the operator's arguments by name, with each tensor as `Computed` or as a `Weight`. It returns the
element numbers of the result, in its order. `NotImplementedError` says why it cannot.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from propc.compiler import enclosure, net
from propc.compiler.capture.builder import Builder
from propc.compiler.capture.operators import (
    INDEX_ARGUMENTS,
    MOVES,
    ZERO_FILLING_MOVES,
    Operator,
    name_of,
    replaced,
    unhonoured_argument,
)
from propc.compiler.capture.weights import Literal, Lowered, Moved, Weight, present_value
from propc.compiler.enclosure import Enclosure
from propc.speclang.numbers import Array, Ints


@dataclass(frozen=True, slots=True, eq=False)
class Computed:
    """A tensor that depends on the input."""

    numbers: Ints


Operand = Computed | Weight | float
Axes = int | Sequence[int] | None
Rule = Callable[..., Ints]
RULES: dict[str, Rule] = {}
_NEAR_EDGE = 100
_LARGEST_WHOLE = 2**24  # Up to here, float32 holds every whole number.


def has_rule(operator: Operator) -> bool:
    return name_of(operator) in RULES or name_of(operator) in MOVES


def lower(build: Builder, operator: Operator, named: Mapping[str, Any], dtype: torch.dtype) -> Ints:
    """For an operator whose result has that `dtype`. The index arguments of a move are plain tensors."""
    if name_of(operator) in MOVES:
        return _move(build, operator, named, dtype)
    rule = RULES[name_of(operator)]
    if argument := unhonoured_argument(rule, named):
        raise NotImplementedError(f"there is no rule for its argument `{argument}`")
    return np.asarray(rule(build, **named))


def _move(build: Builder, operator: Operator, named: Mapping[str, Any], dtype: torch.dtype) -> Ints:
    name = name_of(operator)
    if name == "_to_copy":
        return numbers_of(build, named["self"])
    if named.get("accumulate") or name == "put":
        raise NotImplementedError("there is no rule for this operation")
    zero = int(build.number(0)) if name in ZERO_FILLING_MOVES else 0  # Numbers count from here, so 0 stands for it.
    arguments = replaced(dict(named), (Computed, Weight), lambda operand: numbers_of(build, operand) - zero)
    if name in ("constant_pad_nd", "fill", "masked_fill") and not isinstance(named.get("value"), Computed | Weight):
        arguments["value"] = float(build.number(named.get("value", 0)))
    # In the module's own type if that holds the numbers, since a kernel may work out its indices in that type.
    is_small = sum(node.size for node in build.nodes) < _LARGEST_WHOLE
    carrier = torch.float32 if dtype == torch.float32 and is_small else torch.float64
    arguments = replaced(arguments, (np.ndarray, np.integer), lambda numbers: torch.tensor(numbers, dtype=carrier))
    for key in arguments.keys() & INDEX_ARGUMENTS:
        arguments[key] = replaced(arguments[key], Tensor, Tensor.cpu)
    return np.asarray(operator(**arguments).numpy().astype(np.int64) + zero)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def numbers_of(build: Builder, value: Operand) -> Ints:
    return value.numbers if isinstance(value, Computed) else build.constant(_known(value))


def _known(value: Operand) -> Weight:
    if isinstance(value, Computed):
        raise NotImplementedError("its factor or weight depends on the input")
    return value if isinstance(value, Weight) else Literal.of(value)


def _reciprocal(name: str, divisor: Weight) -> Weight:
    return Lowered(name, [divisor], Tensor.reciprocal, lambda exact: enclosure.apply("reciprocal", exact).rounded())


@_rule("add")
def _add(build: Builder, self: Operand, other: Operand, alpha: float = 1) -> Ints:
    return build.sum(numbers_of(build, self), build.times(numbers_of(build, other), alpha))


@_rule("sub")
def _sub(build: Builder, self: Operand, other: Operand, alpha: float = 1) -> Ints:
    return _add(build, self, other, -alpha)


@_rule("rsub")
def _rsub(build: Builder, self: Operand, other: Operand, alpha: float = 1) -> Ints:
    return _add(build, other, self, -alpha)


@_rule("neg")
def _neg(build: Builder, self: Computed) -> Ints:
    return build.times(self.numbers, -1)


@_rule("mul")
def _mul(build: Builder, self: Operand, other: Operand) -> Ints:
    value, factor = (self, _known(other)) if isinstance(self, Computed) else (other, _known(self))
    return build.scale(numbers_of(build, value), factor)


@_rule("div")
def _div(build: Builder, self: Operand, other: Operand, rounding_mode: str | None = None) -> Ints:
    if rounding_mode:
        raise NotImplementedError("it rounds")
    return build.scale(numbers_of(build, self), _reciprocal("div", _known(other)))


@_rule("mm")
def _mm(build: Builder, self: Operand, mat2: Operand) -> Ints:
    if isinstance(self, Computed):
        return build.dense(self.numbers, _known(mat2))
    matrix = _known(self)
    return build.dense(numbers_of(build, mat2).T, Moved(matrix, Tensor.t, matrix.shape[::-1])).T


@_rule("bmm")
def _bmm(build: Builder, self: Computed | Weight, mat2: Computed | Weight) -> Ints:
    return np.stack([_mm(build, *pair) for pair in zip(_slices(self), _slices(mat2), strict=True)])


def _slices(stack: Computed | Weight) -> list[Operand]:
    """Along the first axis."""
    if isinstance(stack, Computed):
        return [Computed(numbers) for numbers in stack.numbers]

    def one(place: int) -> Weight:
        return Moved(stack, lambda tensor: tensor[place], stack.shape[1:])

    return [one(place) for place in range(stack.shape[0])]


def _reshaped(operand: Computed | Weight, shape: tuple[int, ...]) -> Computed | Weight:
    """`shape` has one -1."""
    if isinstance(operand, Computed):
        return Computed(operand.numbers.reshape(shape))
    rest = math.prod(operand.shape) // -math.prod(shape)
    return Moved(operand, lambda tensor: tensor.reshape(shape), [rest if size == -1 else size for size in shape])


@_rule("mv")
def _mv(build: Builder, self: Operand, vec: Computed | Weight) -> Ints:
    return _mm(build, self, _reshaped(vec, (-1, 1)))[:, 0]


@_rule("dot")
def _dot(build: Builder, self: Computed | Weight, tensor: Computed | Weight) -> Ints:
    return _mv(build, _reshaped(self, (1, -1)), tensor)


@_rule("addmm")
def _addmm(build: Builder, self: Operand, mat1: Operand, mat2: Operand, beta: float = 1, alpha: float = 1) -> Ints:
    if isinstance(self, Weight) and isinstance(mat2, Weight) and self.shape == mat2.shape[1:] and beta == alpha == 1:
        return build.dense(numbers_of(build, mat1), mat2, self)
    return build.sum(build.times(_mm(build, mat1, mat2), alpha), build.times(numbers_of(build, self), beta))


@_rule("convolution")
def _convolution(
    build: Builder,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],  # It acts only if `transposed`.
    groups: int,
) -> Ints:
    kernel, numbers = _known(weight), numbers_of(build, input)
    if transposed or numbers.ndim > 4:
        raise NotImplementedError("it is transposed, or has three dimensions")
    if numbers.ndim == 3:  # An image of one row.
        numbers = numbers[:, :, None]
        kernel = Moved(kernel, lambda tensor: tensor.unsqueeze(2), (*kernel.shape[:2], 1, kernel.shape[2]))
        stride, padding, dilation = (1, stride[0]), (0, padding[0]), (1, dilation[0])
    geometry = _pair(stride), _pair(padding), _pair(dilation)
    height, width = (
        (size + 2 * pad - spread * (extent - 1) - 1) // step + 1
        for size, extent, step, pad, spread in zip(numbers.shape[2:], kernel.shape[2:], *geometry, strict=True)
    )
    names = build.weight(kernel), None if bias is None else build.weight(_known(bias))
    result = kernel.shape[0], height, width

    def convolved(image: Ints) -> Ints:
        node = net.Conv(math.prod(result), build.node(image), *names, image.shape, result, *geometry, groups)
        return build.add(node, result)

    return np.stack([convolved(image) for image in numbers])


def _pair(sizes: Sequence[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


@_rule("native_batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(
    build: Builder,
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    momentum: float,  # It acts only in training.
    eps: float,
    training: bool = False,
) -> Ints:
    if training:
        raise NotImplementedError("it uses the batch's own statistics")
    numbers = numbers_of(build, input)
    factor = Lowered(
        "batch_norm",
        [_known(running_var), _known(eps), _known(1.0 if weight is None else weight)],
        lambda variance, epsilon, gain: (variance + epsilon).rsqrt() * gain,
        lambda variance, epsilon, gain: (gain / enclosure.apply("sqrt", variance + epsilon)).rounded(4),
    )
    shift = Lowered("batch_norm", [_known(running_mean), factor], _negated_product, _negated_product)

    def by_channel(channels: Weight) -> Weight:
        column = (-1,) + (1,) * (numbers.ndim - 2)
        return Moved(channels, lambda tensor: tensor.reshape(column).expand(numbers.shape), numbers.shape)

    # The shift and the bias stay apart, since the rounding of each counts even where they cancel.
    terms = [build.scale(numbers, by_channel(factor)), build.constant(by_channel(shift))]
    if bias is not None:
        terms.append(build.constant(by_channel(_known(bias))))
    return build.sum(*terms)


def _negated_product(left: Any, right: Any) -> Any:
    return -left * right


@_rule("cudnn_batch_norm")
def _cudnn_batch_norm(
    build: Builder,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> Ints:
    statistics = running_mean, running_var
    return _batch_norm(build, input, weight, bias, *statistics, exponential_average_factor, epsilon, training)


@_rule("relu")
def _relu(build: Builder, self: Computed) -> Ints:
    return build.relu(self.numbers)


@_rule("leaky_relu")
def _leaky_relu(build: Builder, self: Computed, negative_slope: float = 0.01) -> Ints:
    rest = Lowered(
        "leaky_relu",
        [Literal.of(negative_slope)],
        lambda slope: 1 - slope,
        lambda slope: (Enclosure.of(1.0) - slope).rounded(),
    )
    return build.sum(build.times(self.numbers, negative_slope), build.scale(build.relu(self.numbers), rest))


@_rule("abs")
def _abs(build: Builder, self: Computed) -> Ints:
    return build.relu(build.maximum(np.stack([self.numbers, build.times(self.numbers, -1)])))


@_rule("clamp", "clamp_min", "clamp_max")
def _clamp(build: Builder, self: Operand, min: Operand | None = None, max: Operand | None = None) -> Ints:
    numbers = numbers_of(build, self)
    for limit, sign in ((min, 1), (max, -1)):
        if limit is not None and limit != -sign * math.inf:
            edge = numbers_of(build, limit)
            # `edge + relu(x - edge)` has exact intervals, but a distant edge would swallow `x` in rounding.
            is_near = not isinstance(limit, Computed) and present_value(_known(limit)).abs().max() <= _NEAR_EDGE
            base, other = (edge, numbers) if is_near else (numbers, edge)
            excess = build.relu(build.sum(build.times(other, sign), build.times(base, -sign)))
            numbers = build.sum(base, build.times(excess, sign))
    return numbers


@_rule("hardtanh")
def _hardtanh(build: Builder, self: Computed, min_val: float = -1, max_val: float = 1) -> Ints:
    return _clamp(build, self, min_val, max_val)


def _reduced(numbers: Ints, dim: Axes) -> Ints:
    """With the axes `dim`, or all, joined as the first."""
    numbers = np.atleast_1d(numbers)  # Torch lets a scalar be reduced along axis 0.
    axes = [dim] if isinstance(dim, int) else list(dim or range(numbers.ndim))
    moved = np.moveaxis(numbers, axes, range(len(axes)))
    return moved.reshape(-1, *moved.shape[len(axes) :])


def _extremum(sign: int) -> Rule:
    def rule(
        build: Builder, self: Operand, other: Operand | None = None, dim: Axes = None, keepdim: bool = False
    ) -> Ints:
        numbers = numbers_of(build, self)
        if other is None:
            stacked = _reduced(numbers, dim)
        else:
            stacked = np.stack(np.broadcast_arrays(numbers, numbers_of(build, other)))
        return build.times(build.maximum(build.times(stacked, sign)), sign)

    return rule


_rule("maximum", "amax", "max")(_extremum(1))
_rule("minimum", "amin", "min")(_extremum(-1))


def _summed(build: Builder, stacked: Ints) -> Ints:
    """Along the first axis."""
    return build.dense(np.moveaxis(stacked, 0, -1), Literal.of(np.ones((len(stacked), 1))))[..., 0]


def _averaged(build: Builder, stacked: Ints) -> Ints:
    """Along the first axis."""
    return build.dense(np.moveaxis(stacked, 0, -1), _shares(np.full((len(stacked), 1), len(stacked))))[..., 0]


def _shares(counts: Array) -> Weight:
    return _reciprocal("mean", Literal.of(counts))


@_rule("sum")
def _sum(build: Builder, self: Computed, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Ints:
    return _summed(build, _reduced(self.numbers, dim))


@_rule("mean")
def _mean(build: Builder, self: Computed, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Ints:
    return _averaged(build, _reduced(self.numbers, dim))


def _windows(
    numbers: Ints, kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Ints:
    """Window elements by positions, with -1 for padding."""
    height, width = _pair(kernel_size)
    down, across = _pair(stride or kernel_size)
    top, left = _pair(padding)
    rows, columns = _pair(dilation)
    padded = np.pad(numbers, [(0, 0)] * (numbers.ndim - 2) + [(top, top), (left, left)], constant_values=-1)
    extent = (height - 1) * rows + 1, (width - 1) * columns + 1
    views = np.lib.stride_tricks.sliding_window_view(padded, extent, (-2, -1))
    return _reduced(views[..., ::down, ::across, ::rows, ::columns], (-2, -1))


@_rule("max_pool2d_with_indices", "max_pool2d")
def _max_pool(
    build: Builder,
    self: Computed,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Ints:
    if ceil_mode:
        raise NotImplementedError("it has `ceil_mode`")
    windows = _windows(self.numbers, kernel_size, stride, padding, dilation)
    # Padding repeats one of the window's own elements.
    return build.maximum(np.where(windows < 0, windows.max(axis=0), windows))


@_rule("avg_pool2d")
def _avg_pool(
    build: Builder,
    self: Computed,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Ints:
    if ceil_mode or divisor_override:
        raise NotImplementedError("it has `ceil_mode` or `divisor_override`")
    windows = _windows(self.numbers, kernel_size, stride, padding, dilation=(1,))
    counts = (windows >= 0).sum(axis=0)
    if (windows < 0).any():
        windows = np.where(windows < 0, build.number(0), windows)
    if count_include_pad:
        return _averaged(build, windows)
    return build.scale(_summed(build, windows), _shares(counts))


@_rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(build: Builder, self: Computed, output_size: Sequence[int]) -> Ints:
    kernel, rest = np.divmod(self.numbers.shape[-2:], output_size)
    if rest.any():
        raise NotImplementedError("its windows differ in size")
    return _avg_pool(build, self, kernel.tolist())
