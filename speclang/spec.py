"""A specification as the front ends deliver it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

import numpy as np

from propc.speclang.affine import FIRST_OUTPUT, ONE, ZERO, Affine
from propc.speclang.errors import Span
from propc.speclang.formula import Formula


@dataclass(frozen=True, slots=True)
class Tensor:
    """A declared input or output. The model sees `(value - mean) / std`."""

    name: str
    shape: tuple[int, ...]
    labels: tuple[str, ...] = ()
    unit: str | None = None
    mean: tuple[Fraction, ...] = (ZERO,)  # One for all elements, or one each.
    std: tuple[Fraction, ...] = (ONE,)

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
class Signature:
    """The model's inputs and outputs, each flattened and joined in order."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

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
        return tensor.element_name(element)

    def for_model(self, form: Affine) -> Affine:
        """The same quantity, written over the numbers that the model sees."""
        terms, constant = [], form.constant
        for variable, coefficient in form.terms:
            tensor, element = self.locate(variable)
            mean, std = tensor.scaling(element)
            terms.append((variable, coefficient if std == 1 else coefficient * std))
            if mean:
                constant += coefficient * mean
        return Affine(tuple(terms), constant)


def scalings(tensors: Sequence[Tensor]) -> list[tuple[Fraction, Fraction]]:
    """`(mean, std)` of every element of `tensors`."""
    return [tensor.scaling(element) for tensor in tensors for element in range(tensor.size)]


@dataclass(frozen=True, slots=True)
class Property:
    """`requirement` must hold wherever `assumption` does. Declared ranges are part of the assumption."""

    name: str
    assumption: Formula
    requirement: Formula
    description: str = ""
    span: Span | None = None


Arithmetic = Literal["real"]


@dataclass(frozen=True, slots=True)
class Spec:
    signature: Signature
    properties: tuple[Property, ...]
    arithmetic: Arithmetic | None = None  # None where the spec does not say.
    spellings: Mapping[Fraction, str] = field(default_factory=dict)  # How the source wrote its numbers.
