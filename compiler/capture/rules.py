"""How each torch operator lowers to `Net` nodes.

A rule gets the operator's arguments by name, with each tensor as `Computed` or `Known`. It returns the
element numbers of the result, in its order. `NotImplementedError` says why it cannot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from propc.compiler import net
from propc.compiler.capture.builder import Builder, fixed
from propc.compiler.capture.weights import Cast, Recipe, Rounded
from propc.speclang.numbers import Ints


@dataclass(frozen=True, slots=True, eq=False)
class Computed:
    """A tensor that depends on the input."""

    numbers: Ints


@dataclass(frozen=True, slots=True)
class Known:
    recipe: Recipe
    shape: tuple[int, ...]


Operand = Computed | Known | float
Rule = Callable[..., Ints]
RULES: dict[str, Rule] = {}
_NEAR_EDGE = 100


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def numbers_of(build: Builder, value: Operand) -> Ints:
    if isinstance(value, Computed):
        return value.numbers
    return build.constant(value.recipe, value.shape) if isinstance(value, Known) else build.number(value)


def _known(value: Operand) -> Known:
    if isinstance(value, Computed):
        raise NotImplementedError("its factor or weight depends on the input")
    return value if isinstance(value, Known) else Known(fixed(np.array([value])), ())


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
    return build.scale(numbers_of(build, value), factor.recipe, factor.shape)


@_rule("div")
def _div(build: Builder, self: Operand, other: Operand, rounding_mode: str | None = None) -> Ints:
    divisor = _known(other)
    if rounding_mode:
        raise NotImplementedError("it rounds")
    return build.scale(numbers_of(build, self), Rounded(lambda cast: 1 / divisor.recipe(cast), 2), divisor.shape)


@_rule("mm", "bmm", "mv", "dot")
def _product(build: Builder, self: Operand, bias: Known | None = None, **named: Operand) -> Ints:
    (other,) = named.values()
    is_left = isinstance(self, Computed)
    value, matrix = numbers_of(build, self if is_left else other), _known(other if is_left else self)
    if len(matrix.shape) == 3:
        slices = (Known(lambda cast, k=k: matrix.recipe(cast)[k], matrix.shape[1:]) for k in range(len(value)))  # type: ignore[misc]
        pairs = (
            (Computed(part), own) if is_left else (own, Computed(part)) for part, own in zip(value, slices, strict=True)
        )
        return np.stack([_product(build, left, other=right) for left, right in pairs])
    if len(matrix.shape) == 1:
        return build.dense(value, lambda cast: matrix.recipe(cast)[:, None], 1)
    if is_left:
        return build.dense(value, matrix.recipe, matrix.shape[1], bias.recipe if bias else None)
    return build.dense(value.T, lambda cast: matrix.recipe(cast).T, matrix.shape[0]).T


@_rule("addmm")
def _addmm(build: Builder, self: Operand, mat1: Operand, mat2: Operand, beta: float = 1, alpha: float = 1) -> Ints:
    if isinstance(self, Known) and isinstance(mat2, Known) and self.shape == mat2.shape[1:] and beta == alpha == 1:
        return _product(build, mat1, self, mat2=mat2)
    return build.sum(build.times(_product(build, mat1, mat2=mat2), alpha), build.times(numbers_of(build, self), beta))


@_rule("convolution")
def _convolution(build: Builder, input: Operand, weight: Operand, bias: Operand | None, **named: Any) -> Ints:
    kernel, numbers, offsets = _known(weight), numbers_of(build, input), bias and _known(bias).recipe
    if named["transposed"] or numbers.ndim > 4:
        raise NotImplementedError("it is transposed, or has three dimensions")
    is_flat = numbers.ndim == 3
    stride, padding, dilation = (
        (first, named[key][0]) if is_flat else _pair(named[key])
        for key, first in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    shape, extent = (
        (numbers.shape[1], 1 if is_flat else numbers.shape[2], numbers.shape[-1]),
        (1, *kernel.shape[2:])[-2:],
    )
    height, width = (
        (size + 2 * pad - spread * (k - 1) - 1) // step + 1
        for size, pad, spread, k, step in zip(shape[1:], padding, dilation, extent, stride, strict=True)
    )
    names = (
        build.weight(lambda cast: kernel.recipe(cast).reshape(*kernel.shape[:2], *extent)),
        offsets and build.weight(offsets),
    )
    result = kernel.shape[0], height, width
    geometry = shape, result, stride, padding, dilation, named["groups"]
    size = math.prod(result)
    return np.stack([build.add(net.Conv(size, build.node(sample), *names, *geometry), result) for sample in numbers])  # type: ignore[arg-type]


def _pair(sizes: Sequence[int]) -> tuple[int, int]:
    return sizes[0], sizes[-1]


@_rule("native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm")
def _batch_norm(build: Builder, input: Computed, weight: Known | None, bias: Known | None, **named: Any) -> Ints:
    if named.get("training"):
        raise NotImplementedError("it uses the batch's own statistics")
    mean, variance, epsilon = (
        _known(named["running_mean"]),
        _known(named["running_var"]),
        named["eps" if "eps" in named else "epsilon"],
    )
    shape = mean.shape + (1,) * (input.numbers.ndim - 2)

    def factor(cast: Any) -> torch.Tensor:
        inverse: torch.Tensor = (variance.recipe(cast) + epsilon).rsqrt()
        return (inverse if weight is None else inverse * _known(weight).recipe(cast)).reshape(shape)

    def shift(cast: Any) -> torch.Tensor:
        return (-mean.recipe(cast).reshape(shape) * factor(cast)).expand(input.numbers.shape)

    # The shift and the bias stay apart, since the rounding of each counts even where they cancel.
    terms = [
        build.scale(input.numbers, Rounded(factor, 6), shape),
        build.constant(Rounded(shift, 7), input.numbers.shape),
    ]
    if bias is not None:
        terms.append(
            build.constant(
                lambda cast: _known(bias).recipe(cast).reshape(shape).expand(input.numbers.shape), input.numbers.shape
            )
        )
    return build.sum(*terms)


@_rule("relu")
def _relu(build: Builder, self: Computed) -> Ints:
    return build.relu(self.numbers)


@_rule("leaky_relu")
def _leaky_relu(build: Builder, self: Computed, negative_slope: float = 0.01) -> Ints:
    rest = Rounded(fixed(np.array([1 - negative_slope])), 2)
    return build.sum(build.times(self.numbers, negative_slope), build.scale(build.relu(self.numbers), rest, ()))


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
            is_near = not isinstance(limit, Computed) and _known(limit).recipe(Cast()).abs().max() <= _NEAR_EDGE
            base, other = (edge, numbers) if is_near else (numbers, edge)
            excess = build.relu(build.sum(build.times(other, sign), build.times(base, -sign)))
            numbers = build.sum(base, build.times(excess, sign))
    return numbers


@_rule("hardtanh")
def _hardtanh(build: Builder, self: Computed, min_val: float = -1, max_val: float = 1) -> Ints:
    return _clamp(build, self, min_val, max_val)


def _reduced(numbers: Ints, dim: int | Sequence[int] | None) -> Ints:
    """With the axes `dim`, or all, joined as the first."""
    axes = [dim] if isinstance(dim, int) else list(dim or range(numbers.ndim))
    moved = np.moveaxis(numbers, axes, range(len(axes)))
    return moved.reshape(-1, *moved.shape[len(axes) :])


def _extremum(sign: int) -> Rule:
    def rule(
        build: Builder, self: Operand, other: Operand | None = None, dim: Any = None, keepdim: bool = False
    ) -> Ints:
        numbers = numbers_of(build, self)
        stacked = (
            _reduced(numbers, dim)
            if other is None
            else np.stack(np.broadcast_arrays(numbers, numbers_of(build, other)))
        )
        return build.times(build.maximum(build.times(stacked, sign)), sign)

    return rule


_rule("maximum", "amax", "max")(_extremum(1))
_rule("minimum", "amin", "min")(_extremum(-1))


def _summed(build: Builder, stacked: Ints, factor: float) -> Ints:
    weights = fixed(np.full((len(stacked), 1), factor))
    return build.dense(np.moveaxis(stacked, 0, -1), weights if factor == 1 else Rounded(weights, 2), 1)


@_rule("sum")
def _sum(build: Builder, self: Computed, dim: Any = None, **_: Any) -> Ints:
    return _summed(build, _reduced(self.numbers, dim), 1)


@_rule("mean")
def _mean(build: Builder, self: Computed, dim: Any = None, **_: Any) -> Ints:
    stacked = _reduced(self.numbers, dim)
    return _summed(build, stacked, 1 / len(stacked))


def _windows(numbers: Ints, kernel_size: Any, stride: Any = (), padding: Any = (0,), **named: Any) -> Ints:
    """Window elements by positions, with -1 for padding."""
    (height, width), (down, across), (top, left) = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding)
    rows, columns = _pair(named.get("dilation", (1,)))
    if named.get("ceil_mode") or named.get("divisor_override"):
        raise NotImplementedError("it has `ceil_mode` or `divisor_override`")
    padded = np.pad(numbers, [(0, 0)] * (numbers.ndim - 2) + [(top, top), (left, left)], constant_values=-1)
    extent = (height - 1) * rows + 1, (width - 1) * columns + 1
    views = np.lib.stride_tricks.sliding_window_view(padded, extent, (-2, -1))
    return _reduced(views[..., ::down, ::across, ::rows, ::columns], (-2, -1))


@_rule("max_pool2d_with_indices", "max_pool2d")
def _max_pool(build: Builder, self: Computed, **named: Any) -> Ints:
    windows = _windows(self.numbers, **named)
    # Padding repeats one of the window's own elements.
    return build.maximum(np.where(windows < 0, windows.max(axis=0), windows))


@_rule("avg_pool2d")
def _avg_pool(build: Builder, self: Computed, count_include_pad: bool = True, **named: Any) -> Ints:
    windows = _windows(self.numbers, **named)
    counts = (windows >= 0).sum(axis=0)
    if (windows < 0).any():
        windows = np.where(windows < 0, build.number(0), windows)
    if count_include_pad:
        return _summed(build, windows, 1 / len(windows))
    return build.scale(_summed(build, windows, 1)[..., 0], Rounded(fixed(1 / counts), 2), counts.shape)


@_rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(build: Builder, self: Computed, output_size: Sequence[int]) -> Ints:
    kernel, rest = np.divmod(self.numbers.shape[-2:], output_size)
    if rest.any():
        raise NotImplementedError("its windows differ in size")
    return _avg_pool(build, self, kernel_size=kernel.tolist())
