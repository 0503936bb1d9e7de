"""The tensors of a graph while it is imported: computed from the input, or known."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from propc.compiler.enclosure import Enclosure
from propc.compiler.net import WeightError
from propc.speclang.numbers import Array

Shape = tuple[int, ...]
Run = Callable[[Sequence[Array | None], Mapping[str, Any]], list[Array]]  # One node alone, in ONNX Runtime.
LARGEST_WHOLE = 2**24  # Up to here, float32 holds every whole number.
# The defaults of attributes, which are float32.
DEFAULT_LEAK = float(np.float32(0.01))
DEFAULT_HARD_SLOPE = float(np.float32(0.2))
DEFAULT_EPSILON = float(np.float32(1e-5))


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
    """A constant. It is exact unless it has an `error`, and then `array` is in float64."""

    array: Array
    name: str | None = None  # The file's name for it, as long as it is unchanged.
    error: WeightError | None = None
    as_run: Array | None = None  # What ONNX Runtime made of an inexact tensor of the graph.

    @staticmethod
    def of(enclosure: Enclosure, as_run: Array | None = None) -> Known:
        return Known(enclosure.value, None, enclosure.error, as_run)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def in_runtime(self) -> Array:
        return self.array if self.as_run is None else self.as_run

    @property
    def enclosure(self) -> Enclosure:
        return Enclosure.of(self.array, self.error)

    @property
    def ends(self) -> list[Array]:
        """The least and the most that it may be, in the runtime's type, or just itself if it is exact."""
        if not self.error:
            return [self.array]
        dtype, radius = self.in_runtime.dtype, self.enclosure.radius
        outward = [(self.array - radius, -np.inf), (self.array + radius, np.inf)]
        return [
            np.where(radius > 0, np.nextafter(end.astype(dtype), dtype.type(limit)), self.in_runtime)
            for end, limit in outward
        ]

    def changed(self, change: Callable[[Array], Array]) -> Known:
        """After a change that rounds nothing: a rearrangement, or a change of sign."""
        error = self.error
        if error and error.magnitude is not None:
            error = WeightError(error.roundings, np.abs(change(error.magnitude)))
        return Known(np.asarray(change(self.array)), None, error)

    def shaped(self, shape: Shape) -> Known:
        return self if shape == self.shape else self.changed(lambda array: array.reshape(shape))


Value = Computed | Known


def is_computed_integer(value: Value) -> bool:
    return isinstance(value, Computed) and value.whole is not None and not value.whole.is_float


def number(value: float) -> Known:
    return Known(np.array(value, np.float64))


def known(value: Value, role: str) -> Known:
    if isinstance(value, Computed):
        raise Unsupported(f"its {role} depends on the input, or comes from an operator that is not folded")
    return value


def exact(value: Value, role: str) -> Array:
    constant = known(value, role)
    if constant.error:
        raise Unsupported(f"its {role} is the result of rounding")
    return constant.array


@cache
def keyword_parameters(rule: Callable[..., Any]) -> frozenset[str]:
    """A rule honours the attributes that it takes by keyword."""
    parameters = inspect.signature(rule).parameters.values()
    return frozenset(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)


def numbered(shape: Shape, start: int = 0) -> Array:
    return np.arange(start, start + math.prod(shape)).reshape(shape)
