"""The compiled spec: the one form that the back ends and the runtime read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from propc.compiler.circuit import Circuit
from propc.compiler.passes import Simplifier
from propc.compiler.regions import Box, split_assumption
from propc.speclang.errors import PropcError, Span, did_you_mean
from propc.speclang.formula import TRUE, Formula, Or, complement, conjuncts
from propc.speclang.spec import Arithmetic, Property, Signature, Spec


@dataclass(frozen=True, slots=True)
class Requirement:
    formula: Formula
    span: Span | None = None


@dataclass(frozen=True)
class CompiledProperty:
    """The region is the points of `boxes`, in declared units, that meet `condition`."""

    name: str
    description: str
    boxes: tuple[Box, ...]
    condition: Formula
    requirements: tuple[Requirement, ...]
    span: Span | None = None

    @cached_property
    def goals(self) -> tuple[Formula, ...]:
        """What must hold on every box: each requirement, or the condition's failure."""
        formulas = tuple(requirement.formula for requirement in self.requirements)
        if self.condition is TRUE:
            return formulas
        simplify, outside = Simplifier(), complement(self.condition)
        return tuple(simplify(Or((outside, formula))) for formula in formulas)


@dataclass(frozen=True)
class CompiledSpec:
    signature: Signature
    properties: tuple[CompiledProperty, ...]
    arithmetic: Arithmetic | None

    @cached_property
    def goals(self) -> tuple[Formula, ...]:
        return tuple(goal for prop in self.properties for goal in prop.goals)

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit.of(self.goals, self.signature)

    def select(self, names: Iterable[str]) -> CompiledSpec:
        """Only the named properties, in the spec's order; all of them if there is no name."""
        wanted, known = list(names), {prop.name: prop for prop in self.properties}
        for name in wanted:
            if name not in known:
                hint = did_you_mean(name, known) or f"it has {', '.join(list(known)[:10])}"
                raise PropcError(f"the spec has no property `{name}`", hint=hint)
        chosen = tuple(prop for prop in self.properties if prop.name in wanted)
        return replace(self, properties=chosen) if wanted else self


def compile_spec(spec: Spec) -> CompiledSpec:
    simplify = Simplifier()
    properties = tuple(_compile(prop, spec.signature, simplify) for prop in spec.properties)
    return CompiledSpec(spec.signature, properties, spec.arithmetic)


def _compile(prop: Property, signature: Signature, simplify: Simplifier) -> CompiledProperty:
    boxes, condition = split_assumption(simplify(prop.assumption, keep_bounds=True), signature.input_size)
    spans: dict[Formula, Span | None] = {}
    for statement in conjuncts(prop.requirement):
        for formula in conjuncts(simplify(statement)):
            spans.setdefault(formula, statement.span)
    requirements = tuple(Requirement(*pair) for pair in spans.items()) or (Requirement(TRUE),)
    return CompiledProperty(prop.name, prop.description, boxes, simplify(condition), requirements, prop.span)
