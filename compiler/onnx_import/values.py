"""The tensors of a graph while it is imported: computed from the input, or known."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from propc.speclang.numbers import Array

Shape = tuple[int, ...]
LARGEST_WHOLE = 2**24  # Up to here, float32 holds every whole number.


class Unsupported(Exception):
    """Says what keeps the node at hand from being lowered."""


@dataclass(frozen=True, slots=True)
class Whole:
    """The range of a tensor that holds only whole numbers, and whether its type is a float's all the same."""

    low: float
    high: float
    is_float: bool


@dataclass(frozen=True, slots=True)
class Computed:
    """A tensor that depends on the model's input."""

    node: int
    shape: Shape
    whole: Whole | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Known:
    """A constant. Where `roundings` is not 0, `array` is in float64, and inexact in the sense of `Net.inexact`."""

    array: Array
    name: str | None = None  # The file's name for it, as long as it is unchanged.
    roundings: int = 0
    as_run: Array | None = None  # What ONNX Runtime made of an inexact tensor of the graph.

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def in_runtime(self) -> Array:
        return self.array if self.as_run is None else self.as_run

    def changed(self, change: Callable[[Array], Array]) -> Known:
        """After a change that rounds nothing."""
        return Known(np.asarray(change(self.array)), None, self.roundings)

    def shaped(self, shape: Shape) -> Known:
        return self if shape == self.shape else self.changed(lambda array: array.reshape(shape))


Value = Computed | Known


def is_computed_integer(value: Value) -> bool:
    return isinstance(value, Computed) and value.whole is not None and not value.whole.is_float


def number(value: float) -> Known:
    return Known(np.array(value, np.float64))


def known(value: Value, role: str) -> Known:
    if isinstance(value, Computed):
        raise Unsupported(f"its {role} depends on the input")
    return value


def exact(value: Value, role: str) -> Array:
    constant = known(value, role)
    if constant.roundings:
        raise Unsupported(f"its {role} is the result of rounding")
    return constant.array


def numbered(shape: Shape, start: int = 0) -> Array:
    return np.arange(start, start + math.prod(shape)).reshape(shape)
