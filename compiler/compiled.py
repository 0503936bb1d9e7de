"""The compiled spec: the one form that the back ends and the runtime read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from propc.compiler.passes import Simplifier
from propc.compiler.regions import Region, to_region
from propc.speclang.errors import PropcError, Span, did_you_mean
from propc.speclang.family import Family
from propc.speclang.formula import TRUE, And, Atom, Bounds, Formula, Or, complement, conjuncts, map_leaves
from propc.speclang.spec import Arithmetic, Property, Replay, Signature, Spec, Variant


@dataclass(frozen=True, slots=True)
class Requirement:
    formula: Formula
    span: Span | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """Requirements on a region, in declared units."""

    region: Region
    requirements: tuple[Requirement, ...]

    @cached_property
    def goals(self) -> tuple[Formula, ...]:
        """What must hold on the region's boxes: each requirement, or the failure of the region's condition."""
        formulas = tuple(requirement.formula for requirement in self.requirements)
        if self.region.condition is TRUE:
            return formulas
        simplify, outside = Simplifier(), complement(self.region.condition)
        return tuple(simplify(Or((outside, formula))) for formula in formulas)


@dataclass(frozen=True, slots=True)
class CompiledProperty:
    """It has one case, unless it is a family: then `family.variant_of` gives each member's."""

    name: str
    signature: Signature
    cases: tuple[Case, ...]
    family: Family | None = None
    description: str = ""
    span: Span | None = None
    source: Property | None = None  # What it was compiled from, if that is at hand.

    @property
    def statement(self) -> Property:
        """What the checker starts from: the source, or else the compiled form written out again."""
        if self.source:
            return self.source
        variants = tuple(
            Variant(case.region.formula(), And(tuple(requirement.formula for requirement in case.requirements)))
            for case in self.cases
        )
        return Property(self.name, self.signature, variants, family=self.family)

    @property
    def member_count(self) -> int:
        return len(self.family) if self.family else 1

    @property
    def width(self) -> int:
        """Its number of margins. A member with fewer requirements repeats its last."""
        return max(len(case.requirements) for case in self.cases)

    def case_of(self, member: int) -> Case:
        return self.cases[self.family.variant_of[member] if self.family else 0]

    def member_name(self, member: int) -> str:
        return f"{self.name}[{self.family.member_name(member)}]" if self.family else self.name

    def member(self, member: int) -> CompiledProperty:
        """One member as a plain property, with its data filled in."""
        if self.family is None:
            return self
        case, table, simplify = self.case_of(member), self.family.table, Simplifier()

        def fill(leaf: Atom | Bounds) -> Formula:
            return replace(leaf, margin=table.fill(leaf.margin, member)) if isinstance(leaf, Atom) else leaf

        condition, *formulas = map_leaves([case.region.condition, *(r.formula for r in case.requirements)], fill)
        region = case.region.filled(table, member, simplify(condition))
        requirements = (Requirement(simplify(f), r.span) for f, r in zip(formulas, case.requirements, strict=True))
        cases = (Case(region, tuple(requirements)),)
        return replace(self, name=self.member_name(member), cases=cases, family=None, source=None)


@dataclass(frozen=True, slots=True)
class CompiledSpec:
    properties: tuple[CompiledProperty, ...]
    arithmetic: Arithmetic | None
    models: tuple[str, ...]  # Every model that the source names, whichever properties are selected.
    replay: Replay | None = None

    @property
    def input_size(self) -> int:
        return max(signature.input_size for signature in self._signatures())

    @property
    def output_size(self) -> int:
        return max(signature.output_size for signature in self._signatures())

    def _signatures(self) -> Iterable[Signature]:
        return {id(prop.signature): prop.signature for prop in self.properties}.values()

    def members(self) -> Iterator[CompiledProperty]:
        return (prop.member(member) for prop in self.properties for member in range(prop.member_count))

    def joined(self, others: Sequence[CompiledSpec]) -> CompiledSpec:
        properties = tuple(prop for spec in (self, *others) for prop in spec.properties)
        for name, count in Counter(prop.name for prop in properties).most_common(1):
            if count > 1:
                raise PropcError(f"two properties are named `{name}`")
        models = tuple(dict.fromkeys(model for spec in (self, *others) for model in spec.models))
        return replace(self, properties=properties, models=models)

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
    properties = tuple(_compile(prop, simplify) for prop in spec.properties)
    models = tuple(dict.fromkeys(run.model for prop in properties for run in prop.signature.runs))
    return CompiledSpec(properties, spec.arithmetic, models, spec.replay)


def _compile(prop: Property, simplify: Simplifier) -> CompiledProperty:
    regions: dict[Formula, Region] = {}
    cases = []
    for variant in prop.variants:
        if variant.assumption not in regions:
            regions[variant.assumption] = to_region(And((prop.ranges, variant.assumption)), prop.signature, simplify)
        region = regions[variant.assumption]
        spans: dict[Formula, Span | None] = {}
        for statement in conjuncts(variant.requirement):
            for formula in conjuncts(simplify(region.with_shared_inputs(statement))):
                spans.setdefault(formula, statement.span)
        cases.append(Case(region, tuple(Requirement(*pair) for pair in spans.items()) or (Requirement(TRUE),)))
    return CompiledProperty(prop.name, prop.signature, tuple(cases), prop.family, prop.description, prop.span, prop)
