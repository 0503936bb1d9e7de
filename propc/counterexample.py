"""A witness in the spec's own names and units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from propc.compiler.compiled import CompiledProperty
from propc.runtime.replay.witness import Witness
from propc.speclang.errors import plain
from propc.speclang.evaluation import holds
from propc.speclang.formula import Formula
from propc.speclang.numbers import Floats
from propc.speclang.spec import Signature, Tensor, scalings

Values = Sequence[Fraction] | Floats

_MOST_LISTED = 24  # Values. Past this, the text gives their count and the first few.


@dataclass(frozen=True)
class Counterexample:
    _witness: Witness = field(repr=False)
    _property: CompiledProperty = field(repr=False)
    _requirement: int = field(repr=False)

    @property
    def model_input(self) -> Floats:
        """The flat values that the model was fed."""
        return self._witness.model_input

    @property
    def pinned(self) -> Mapping[int, Fraction]:
        """By place in `model_input`: the exact values that no float of the model's type can stand for."""
        return self._witness.pinned

    @property
    def model_output(self) -> Floats:
        return self._witness.model_output

    @property
    def inputs(self) -> dict[str, float | Floats]:
        """By the spec's names, in its units."""
        return dict(_by_name(self.signature, self.signature.inputs, self._witness.nearest_x))

    @property
    def outputs(self) -> dict[str, float | Floats]:
        return dict(_by_name(self.signature, self.signature.outputs, self._witness.y))

    @property
    def signature(self) -> Signature:
        return self._property.signature

    @property
    def exact(self) -> tuple[Sequence[Fraction], Sequence[Fraction]]:
        """The flat inputs and outputs, in the spec's units."""
        return self._witness.x, self._witness.y

    @property
    def formula(self) -> Formula:
        return self._property.cases[0].requirements[self._requirement].formula

    def _short_inputs(self) -> Values:
        """The fewest digits that still give the model the same input, and are still a counterexample."""
        witness, case = self._witness, self._property.cases[0]
        fed = witness.model_input
        if len(fed) > _MOST_LISTED or (fed != fed.astype(np.float32)).any():
            return witness.nearest_x
        short = list(witness.x)
        for axis, (mean, std) in enumerate(scalings(self.signature.inputs)):
            twins = np.flatnonzero(case.region.shared == axis) if case.region.shared is not None else [axis]
            for digits in range(1, 17):
                value = Fraction(f"{float(witness.x[axis]):.{digits}g}")
                trial = [value if place in twins else other for place, other in enumerate(short)]
                is_same = np.float32(float((value - mean) / std)) == fed[axis] and case.region.contains(
                    trial, witness.box
                )
                if is_same and not holds(self.formula, trial, witness.y):
                    short = trial
                    break
        return short

    def __str__(self) -> str:
        inputs = _value_lines(self.signature, self.signature.inputs, self._short_inputs(), "")
        return "\n".join([*inputs, *_value_lines(self.signature, self.signature.outputs, self._witness.y, ".9g")])


def _by_name(signature: Signature, tensors: Sequence[Tensor], values: Values) -> Iterator[tuple[str, float | Floats]]:
    start = 0
    for tensor in tensors:
        array = np.array(values[start : (start := start + tensor.size)], np.float64).reshape(tensor.shape)
        yield signature.qualifier(tensor) + tensor.name, array if tensor.shape else float(array)


def _value_lines(signature: Signature, tensors: Sequence[Tensor], values: Values, style: str) -> Iterator[str]:
    for tensor, (name, array) in zip(tensors, _by_name(signature, tensors, values), strict=True):
        unit, flat = f" {tensor.unit}" if tensor.unit else "", np.ravel(array)
        numbers = [format(value, style).removesuffix(".0") for value in flat[:_MOST_LISTED].tolist()]
        if tensor.size > _MOST_LISTED:
            yield plain(f"{name} = [{', '.join(numbers[:4])}, ...]{unit} ({tensor.size} values)")
        else:
            qualifier = signature.qualifier(tensor)
            yield from (plain(f"{qualifier}{tensor.element_name(k)} = {text}{unit}") for k, text in enumerate(numbers))
