"""Rules for convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from propc.compiler import net
from propc.compiler.onnx_import.builder import Builder, check_size
from propc.compiler.onnx_import.values import Computed, Known, Shape, Unsupported, Value, known, numbered
from propc.speclang.numbers import Array

Sizes = Sequence[int]


@dataclass(frozen=True, slots=True)
class _Axis:
    """A window that slides along one axis of an image. Padding below zero crops."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        return self.before + self.size + self.after - self.reach

    def count(self, ceil_mode: int = 0) -> int:
        """In ceil mode, a last window may hang over the end, if it starts before the padding there."""
        whole = self.slack // self.stride + 1
        return whole + bool(ceil_mode and self.slack % self.stride and whole * self.stride < self.before + self.size)

    def padded_by(self, total: int, auto_pad: str) -> _Axis:
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)


def _axes(image: Shape, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str) -> list[_Axis]:
    rank = len(image)
    if auto_pad != "NOTSET" and any(pads):
        raise Unsupported("it has both the attributes `auto_pad` and `pads`")
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    settings = zip(image, kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:], strict=True)
    return [_Axis(*setting) for setting in settings]


def _auto_padded(axes: list[_Axis], auto_pad: str) -> list[_Axis]:
    if not auto_pad.startswith("SAME"):
        return axes
    totals = [(a.size - 1) // a.stride * a.stride + a.reach - a.size for a in axes]
    if min(totals) < -1:  # ONNX Runtime then crops, which the standard does not provide for.
        raise Unsupported("its attribute `auto_pad` asks for less than no padding")
    return [axis.padded_by(max(total, 0), auto_pad) for axis, total in zip(axes, totals, strict=True)]


def _at(numbers: Array, axis: int, places: Array) -> Array:
    """The numbers at `places` along `axis`, and -1 for a place outside."""
    check_size(numbers.size // numbers.shape[axis] * places.size)
    edged = np.insert(numbers, numbers.shape[axis], -1, axis)
    return np.take(edged, np.where((places >= 0) & (places < numbers.shape[axis]), places, -1), axis)


def _convolved(
    build: Builder, value: Value, numbers: Array, weight: Known, bias: Value | None, axes: list[_Axis], groups: int
) -> Computed:
    """Convolves the elements of `value` at `numbers`, where -1 stands for zero."""
    if len(axes) > 2:
        raise Unsupported("it has more than two spatial axes")
    (batch, channels), filters = numbers.shape[:2], weight.shape[0]
    shape, shift = (batch, filters, *(axis.count() for axis in axes)), known(bias, "bias") if bias else None
    if len(axes) == 1:
        axes, numbers = [_Axis(1, 1, 1, 1, 0, 0), *axes], numbers[:, :, None]
        weight = weight.changed(lambda array: array[:, :, None])
    if batch > 1:  # Each sample gets groups of its own.
        weight = weight.changed(lambda array: np.tile(array, (batch, 1, 1, 1)))
        shift = shift.changed(lambda array: np.tile(array, batch)) if shift else None
    even = [max(0, min(axis.before, axis.after)) for axis in axes]
    for place, (axis, own) in enumerate(zip(axes, even, strict=True), 2):
        numbers = _at(numbers, place, np.arange(own - axis.before, axis.size + axis.after - own))
    down, across = axes
    node = net.Conv(
        math.prod(shape),
        build.pick_or_zero(value, numbers).node,
        build.weight(weight),
        build.weight(shift) if shift else None,
        (batch * channels, numbers.shape[2], numbers.shape[3]),
        (batch * filters, down.count(), across.count()),
        (down.stride, across.stride),
        (even[0], even[1]),
        (down.dilation, across.dilation),
        batch * groups,
    )
    return build.add(node, shape)


def _conv(
    build: Builder,
    value: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),  # ONNX Runtime has checked it against the weight.
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    axes = _auto_padded(_axes(value.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad), auto_pad)
    return _convolved(build, value, numbered(value.shape), known(weight, "weight"), bias, axes, group)


def _conv_transpose(
    build: Builder,
    value: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    """A convolution, by the mirrored kernel, of the image with zeros between its elements."""
    axes, numbers = _axes(value.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad), numbered(value.shape)
    for place, axis in enumerate(axes):
        extra, spread = output_padding[place] if output_padding else 0, (axis.size - 1) * axis.stride + 1
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[place - len(axes)] if output_shape else axis.size * axis.stride
            total = spread - 1 + extra + axis.reach - wanted
            # Runtimes and opsets differ on which side gets what in these cases.
            if total < (-1 if auto_pad == "NOTSET" else 0) or (total % 2 and build.opset < 11):
                raise Unsupported(f"its attribute `{'output_shape' if output_shape else 'auto_pad'}` is ambiguous")
            axis = axis.padded_by(total, auto_pad)
        check_size(spread)
        steps = np.arange(spread)
        numbers = _at(numbers, place + 2, np.where(steps % axis.stride, -1, steps // axis.stride))
        before, after = axis.reach - 1 - axis.before, axis.reach - 1 - axis.after + extra
        axes[place] = _Axis(spread, axis.kernel, 1, axis.dilation, before, after)

    def mirrored(array: Array) -> Array:
        grouped = np.flip(array, tuple(range(2, array.ndim))).reshape(group, -1, *array.shape[1:])
        return grouped.swapaxes(1, 2).reshape(-1, len(array) // group, *array.shape[2:])

    return _convolved(build, value, numbers, known(weight, "weight").changed(mirrored), bias, axes, group)


def _pool_axes(
    shape: Shape, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> list[_Axis]:
    if auto_pad.startswith("SAME") and max(dilations, default=1) > 1:  # ONNX Runtime departs from the standard here.
        raise Unsupported("it has both the attributes `auto_pad` and `dilations`")
    axes = _auto_padded(_axes(shape[2:], kernel, strides, dilations, pads, auto_pad), auto_pad)
    if any(axis.slack < 0 for axis in axes):
        raise Unsupported("its attribute `kernel_shape` is larger than the image")
    return axes


def _windows(shape: Shape, axes: list[_Axis], ceil_mode: int) -> Array:
    """Element numbers in the result's shape, with each window along one more axis. Padding is -1."""
    numbers = numbered(shape)
    for place, axis in enumerate(axes, 2):
        starts = np.arange(axis.count(ceil_mode)) * axis.stride - axis.before
        numbers = np.moveaxis(
            _at(numbers, place, starts[:, None] + np.arange(axis.kernel) * axis.dilation), place + 1, -1
        )
    windows = numbers.reshape(*numbers.shape[: len(shape)], -1)
    if (windows.max(axis=-1) < 0).any():
        raise Unsupported("its attribute `pads` leaves a window empty")
    return windows


def _max_pool(
    build: Builder,
    value: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,  # It concerns only the indices.
    strides: Sizes = (),
) -> Value:
    windows = _windows(
        value.shape, _pool_axes(value.shape, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode
    )
    # An element that is there twice leaves the maximum as it is.
    return build.max_of_last_axis(build.pick([value], np.where(windows < 0, windows.max(-1, keepdims=True), windows)))


def _average_pool(
    build: Builder,
    value: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    axes = _pool_axes(value.shape, kernel_shape, strides, dilations, pads, auto_pad)
    counted = windows = _windows(value.shape, axes, ceil_mode)
    if count_include_pad:  # What hangs over the padding still does not count.
        padded = [replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0) for axis in axes]
        counted = _windows((1, 1, *(axis.size for axis in padded)), padded, ceil_mode)
        counted = counted[tuple(slice(size) for size in windows.shape)]
    return build.divide(build.sum_of_last_axis(build.pick_or_zero(value, windows)), Known((counted >= 0).sum(axis=-1)))


RULES: dict[str, Callable[..., Value]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda build, value: _average_pool(build, value, kernel_shape=value.shape[2:]),
    "GlobalMaxPool": lambda build, value: _max_pool(build, value, kernel_shape=value.shape[2:]),
    "MaxPool": _max_pool,
}
