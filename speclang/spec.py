"""A specification as the front ends deliver it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal

import numpy as np

from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT, ONE, ZERO, Affine
from propc.speclang.errors import PropcError, Span
from propc.speclang.family import Family
from propc.speclang.formula import TRUE, Formula
from propc.speclang.numbers import Floats

# A query's `initialized` input has the model's own value. So it is a hidden tensor, whose name is this and its place.
INITIALIZED_INPUT = "propc/initialized_input_"


def initialized_input(hidden: str) -> int | None:
    """The place among the model's inputs that the name of a hidden tensor stands for, if any."""
    place = hidden.removeprefix(INITIALIZED_INPUT)
    return int(place) if place != hidden and place.isdecimal() else None


@dataclass(frozen=True, slots=True)
class Tensor:
    """A declared input or output. The model sees `(value - mean) / std`."""

    name: str
    shape: tuple[int, ...]
    labels: tuple[str, ...] = ()
    unit: str | None = None
    mean: tuple[Fraction, ...] = (ZERO,)  # One for all elements, or one each.
    std: tuple[Fraction, ...] = (ONE,)
    hidden: str | None = None  # The ONNX name of an inner tensor, which then counts as an output.
    run: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_normalized(self) -> bool:
        return (self.mean, self.std) != ((ZERO,), (ONE,))

    def scaling(self, element: int) -> tuple[Fraction, Fraction]:
        return self.mean[element % len(self.mean)], self.std[element % len(self.std)]

    def element_name(self, element: int) -> str:
        if not self.shape:
            return self.name
        if self.labels:
            return f"{self.name}[{self.labels[element]}]"
        return f"{self.name}[{', '.join(str(index) for index in np.unravel_index(element, self.shape))}]"


@dataclass(frozen=True, slots=True)
class Run:
    """One evaluation of a model. The only run has no name, nor has the only model."""

    name: str = ""
    model: str = ""
    isomorphic_to: str | None = None
    # VNN-LIB 2.0 matches a network's tensors with the model's by position, and gives each of them a type.
    is_vnnlib_network: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Signature:
    """The inputs and the outputs of every run, each flattened and joined in order."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    runs: tuple[Run, ...] = (Run(),)

    def of_run(self, run: int) -> Signature:
        inputs, outputs = (
            tuple(replace(tensor, run=0) for tensor in side if tensor.run == run)
            for side in (self.inputs, self.outputs)
        )
        return Signature(inputs, outputs, (Run(is_vnnlib_network=self.runs[run].is_vnnlib_network),))

    def qualifier(self, tensor: Tensor) -> str:
        name = self.runs[tensor.run].name
        return name and f"{name}."

    @property
    def input_size(self) -> int:
        return sum(tensor.size for tensor in self.inputs)

    @property
    def output_size(self) -> int:
        return sum(tensor.size for tensor in self.outputs)

    def locate(self, variable: int) -> tuple[Tensor, int]:
        """The tensor that holds `variable`, and its flat place there."""
        element = variable % FIRST_OUTPUT
        for tensor in self.inputs if variable < FIRST_OUTPUT else self.outputs:
            if element < tensor.size:
                return tensor, element
            element -= tensor.size
        raise IndexError(variable)

    def name(self, variable: int) -> str:
        tensor, element = self.locate(variable)
        return self.qualifier(tensor) + tensor.element_name(element)

    def for_model(self, form: Affine) -> Affine:
        """The same quantity, written over the numbers that the model sees."""
        if not any(tensor.is_normalized for tensor in (*self.inputs, *self.outputs)):
            return form
        terms, constant = [], form.constant
        for variable, coefficient in form.terms:
            mean, std = self.scaling(variable) if variable < FIRST_DATUM else (ZERO, ONE)
            terms.append((variable, coefficient * std))
            constant += coefficient * mean
        return Affine(tuple(terms), constant)

    def scaling(self, variable: int) -> tuple[Fraction, Fraction]:
        tensor, element = self.locate(variable)
        return tensor.scaling(element)


def scalings(tensors: Sequence[Tensor]) -> list[tuple[Fraction, Fraction]]:
    """`(mean, std)` of every element of `tensors`."""
    return [tensor.scaling(element) for tensor in tensors for element in range(tensor.size)]


@dataclass(frozen=True, slots=True)
class Variant:
    """`requirement` must hold wherever `assumption` does, within the declared ranges."""

    assumption: Formula
    requirement: Formula


@dataclass(frozen=True, slots=True)
class Property:
    """It has one variant, unless it is a family: then one for each way in which its members' formulas differ."""

    name: str
    signature: Signature
    variants: tuple[Variant, ...]
    ranges: Formula = TRUE
    family: Family | None = None
    description: str = ""
    span: Span | None = None
    # A query of floats rounds in its assertions. That moves a margin by at most the first of these times the largest
    # input or output, plus the second.
    rounding_error: tuple[float, float] = (0.0, 0.0)


Arithmetic = Literal["real", "float32", "float64"]
ARITHMETICS: tuple[Arithmetic, ...] = ("real", "float32", "float64")
# Whether the model's flat inputs and outputs meet a query's assertions, in the query's own arithmetic.
# Only a query of floats whose assertions compute has one; the exact formulas then just approximate it.
Replay = Callable[[Floats, Floats], bool]


def check_exportable(arithmetic: Arithmetic | None, replay: Replay | None) -> None:
    if replay:
        message = f"this query's assertions compute in {arithmetic}, and no export can keep that rounding"
        raise PropcError(message, hint="`--arithmetic real` reads them over the reals")


@dataclass(frozen=True, slots=True)
class Spec:
    properties: tuple[Property, ...]
    arithmetic: Arithmetic | None = None  # None where the spec does not say.
    spellings: Mapping[Fraction, str] = field(default_factory=dict)  # How the source wrote its numbers.
    unused: Mapping[str, Span] = field(default_factory=dict)
    vnnlib_version: int | None = None
    replay: Replay | None = None

    def with_arithmetic(self, arithmetic: Arithmetic | None) -> Spec:
        if arithmetic in (None, self.arithmetic):
            return self
        properties = tuple(replace(prop, rounding_error=(0.0, 0.0)) for prop in self.properties)
        return replace(self, properties=properties, arithmetic=arithmetic, replay=None)
