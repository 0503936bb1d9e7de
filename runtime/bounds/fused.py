"""The walk's elementwise steps as single passes on the CPU, forward and backward, in numba.

Each has a plain torch form in `relaxations.py`, which other devices use and tests compare with.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from propc.runtime.bounds.jit import jit
from propc.speclang.numbers import Array, Ints

_compiled = jit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@_compiled
def _relu(centre: Array, radius: Array, out: Array, with_lines: bool) -> None:
    zero, half, one = centre.dtype.type(0), centre.dtype.type(0.5), centre.dtype.type(1)
    for i in range(len(centre)):
        lower, upper = centre[i] - radius[i], centre[i] + radius[i]
        lower, upper = zero if lower < 0 else lower, zero if upper < 0 else upper
        out[0, i], out[1, i] = (upper + lower) * half, (upper - lower) * half
    for i in range(len(centre) if with_lines else 0):
        lower, upper = centre[i] - radius[i], centre[i] + radius[i]
        floor = one if centre[i] > 0 else zero
        is_stable = (lower >= 0) | (upper <= 0)
        chord = upper / (upper - lower)
        out[2, i], out[3, i], out[4, i] = floor if is_stable else chord, zero if is_stable else -chord * lower, floor


@_compiled
def _relu_backward(centre: Array, radius: Array, to_centre: Array, to_radius: Array, out: Array) -> None:
    zero, half = centre.dtype.type(0), centre.dtype.type(0.5)
    for i in range(len(centre)):
        to_lower = (to_centre[i] - to_radius[i]) * half if centre[i] - radius[i] > 0 else zero
        to_upper = (to_centre[i] + to_radius[i]) * half if centre[i] + radius[i] > 0 else zero
        out[0, i], out[1, i] = to_upper + to_lower, to_upper - to_lower


@_compiled
def _lines_backward(centre: Array, radius: Array, to_chord: Array, to_intercept: Array, out: Array) -> None:
    zero = centre.dtype.type(0)
    for i in range(len(centre)):
        lower, upper = centre[i] - radius[i], centre[i] + radius[i]
        inverse = centre.dtype.type(1) / (upper - lower)
        chord, through_chord = upper * inverse, (to_chord[i] - to_intercept[i] * lower) * inverse
        to_lower, to_upper = (through_chord - to_intercept[i]) * chord, -through_chord * lower * inverse
        is_stable = (lower >= 0) | (upper <= 0)
        out[0, i] += zero if is_stable else to_upper + to_lower
        out[1, i] += zero if is_stable else to_upper - to_lower


class Relu(Function):
    """From the input's centre and radius to the result's and, `with_lines`, to chord, intercept and floor."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, radius: Tensor, with_lines: bool) -> tuple[Tensor, ...]:
        ctx.inputs = [array.reshape(-1) for array in _arrays(centre, radius)]
        out = np.empty((5 if with_lines else 2, *centre.shape), ctx.inputs[0].dtype)
        _relu(*ctx.inputs, out.reshape(len(out), -1), with_lines)
        results = tuple(map(torch.from_numpy, out))
        ctx.mark_non_differentiable(*results[4:])
        ctx.set_materialize_grads(False)
        ctx.shape = centre.shape
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        out = (np.zeros if gradients[0] is gradients[1] is None else np.empty)(
            (2, len(ctx.inputs[0])), ctx.inputs[0].dtype
        )
        for kernel, pair in ((_relu_backward, gradients[:2]), (_lines_backward, gradients[2:4])):
            if any(gradient is not None for gradient in pair):
                given = [np.zeros_like(out[0]) if g is None else _arrays(g)[0].reshape(-1) for g in pair]
                kernel(*ctx.inputs, *given, out)
        return *(torch.from_numpy(part.reshape(ctx.shape)) for part in out), None


@_compiled
def _step(
    which: Ints,
    boxes: Ints,
    rows: Array,
    chord: Array,
    intercept: Array,
    floor: Array,
    bias: Array,
    out: Array,
    offsets: Array,
) -> None:
    zero = rows.dtype.type(0)
    for i in range(len(which)):
        row, box, total = np.uintp(which[i]), np.uintp(boxes[i]), zero
        for j in range(rows.shape[1]):
            value = rows[row, j]
            negative = value if value < 0 else zero
            out[i, j] = passed = (value - negative) * floor[box, j] + negative * chord[box, j]
            total += negative * intercept[box, j] + passed * bias[j]
        offsets[i] = total


@_compiled
def _step_backward(
    which: Ints, boxes: Ints, rows: Array, chord: Array, intercept: Array, floor: Array, bias: Array,
    to_out: Array, to_offsets: Array, to_rows: Array, to_lines: Array, to_bias: Array, is_shared: bool,
) -> None:  # fmt: skip
    zero, scratch = rows.dtype.type(0), np.empty(rows.shape[1], rows.dtype)
    for i in range(len(which)):
        row, box, weight = np.uintp(which[i]), np.uintp(boxes[i]), to_offsets[i]
        target = scratch if is_shared else to_rows[i]
        # Separate loops, each with few arrays, are what LLVM vectorises.
        for j in range(rows.shape[1]):
            incoming = to_out[i, j] + weight * bias[j]
            above, below = incoming * chord[box, j] + weight * intercept[box, j], incoming * floor[box, j]
            target[j] = above if rows[row, j] < 0 else below
        for j in range(rows.shape[1] if is_shared else 0):
            to_rows[row, j] += scratch[j]
        for j in range(rows.shape[1]):
            negative = rows[row, j] if rows[row, j] < 0 else zero
            to_lines[0, box, j] += negative * (to_out[i, j] + weight * bias[j])
            to_lines[1, box, j] += negative * weight
        for j in range(rows.shape[1]):
            above, below = chord[box, j], floor[box, j]
            to_bias[j] += weight * rows[row, j] * (above if rows[row, j] < 0 else below)


class Step(Function):
    """Result i is `rows[which[i]]` passed back through the ReLUs of `boxes[i]`, and then through `bias`."""

    @staticmethod
    def forward(ctx: Any, which: Ints | None, boxes: Ints, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.is_shared = which is not None
        ctx.inputs = np.arange(len(boxes)) if which is None else which, boxes, *_arrays(*tensors)
        out, offsets = tensors[0].new_empty(len(boxes), tensors[0].shape[1]), tensors[0].new_empty(len(boxes))
        _step(*ctx.inputs, out.numpy(), offsets.numpy())
        return out, offsets

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_out: Tensor, to_offsets: Tensor) -> tuple[Tensor | None, ...]:
        _, _, rows, chord, _, _, bias = ctx.inputs
        to_rows = (np.zeros_like if ctx.is_shared else np.empty_like)(rows)
        to_lines, to_bias = np.zeros((2, *chord.shape), chord.dtype), np.zeros_like(bias)
        _step_backward(*ctx.inputs, *_arrays(to_out, to_offsets), to_rows, to_lines, to_bias, ctx.is_shared)
        return None, None, *map(torch.from_numpy, (to_rows, *to_lines)), None, torch.from_numpy(to_bias)


@_compiled
def _lowest(boxes: Ints, rows: Array, centre: Array, radius: Array, out: Array) -> None:
    for i in range(len(boxes)):
        box, total = np.uintp(boxes[i]), rows.dtype.type(0)
        for j in range(rows.shape[1]):
            total += rows[i, j] * centre[box, j] - abs(rows[i, j]) * radius[box, j]
        out[i] = total


@_compiled
def _lowest_backward(
    boxes: Ints, rows: Array, centre: Array, radius: Array, to_out: Array, to_rows: Array, to_box: Array
) -> None:
    zero = rows.dtype.type(0)
    for i in range(len(boxes)):
        box, weight = np.uintp(boxes[i]), to_out[i]
        for j in range(rows.shape[1]):
            reach = radius[box, j]
            to_rows[i, j] = weight * (
                centre[box, j] - (reach if rows[i, j] > 0 else -reach if rows[i, j] < 0 else zero)
            )
        for j in range(rows.shape[1] if len(to_box) else 0):
            to_box[0, box, j] += weight * rows[i, j]
            to_box[1, box, j] -= weight * abs(rows[i, j])


class Lowest(Function):
    """The lowest value of each row on its box, from the boxes' centres and radii."""

    @staticmethod
    def forward(ctx: Any, boxes: Ints, rows: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
        ctx.inputs = boxes, *_arrays(rows, centre, radius)
        out = rows.new_empty(len(boxes))
        _lowest(*ctx.inputs, out.numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_out: Tensor) -> tuple[Tensor | None, ...]:
        _, rows, centre, _ = ctx.inputs
        to_rows, to_box = (
            to_out.new_empty(rows.shape),
            np.zeros((2 * any(ctx.needs_input_grad[2:]), *centre.shape), rows.dtype),
        )
        _lowest_backward(*ctx.inputs, *_arrays(to_out), to_rows.numpy(), to_box)
        return None, to_rows, *(map(torch.from_numpy, to_box) if len(to_box) else (None, None))
