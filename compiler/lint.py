"""Finds what is probably a mistake in a spec that compiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, product
from typing import Literal

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.feasibility import can_hold
from propc.compiler.matrices import region_arrays
from propc.compiler.passes import Simplifier
from propc.compiler.regions import Region, to_region
from propc.speclang.affine import Affine
from propc.speclang.errors import PropcError
from propc.speclang.formula import TRUE, And, Atom, Formula, Not
from propc.speclang.numbers import format_number
from propc.speclang.printer import format_formula
from propc.speclang.spec import Property, Spec

_EFFORT = 1_000_000  # For all the requirements of a property together.
_MEMBERS_IN_FULL = 32
_ENDS_TO_CONFIRM = 8


@dataclass(frozen=True, slots=True)
class Finding:
    severity: Literal["error", "warning"]
    diagnostic: PropcError

    def __str__(self) -> str:
        return f"{self.severity}: {self.diagnostic}"


def emptiness(prop: CompiledProperty, exactly: bool = False) -> PropcError | None:
    """The error for a plain property whose region is empty. With `exactly`, only if that is proved."""
    region = prop.cases[0].region
    has_points = bool(region.boxes) and (region.condition is TRUE or can_hold(region.condition, region.boxes))
    if has_points is None and not exactly:
        from propc.compiler.float_feasibility import seems_empty

        has_points = not seems_empty(region.condition, region.boxes)
    if has_points is not False:
        return None
    hint = "no input meets both the declared ranges and the assumptions, so any model would pass"
    return PropcError(f"the region of `{prop.name}` is empty", prop.span, hint)


def unboundedness(prop: CompiledProperty) -> PropcError | None:
    for box in prop.cases[0].region.boxes:
        for side, end in (("lower", box.lower), ("upper", box.upper)):
            for variable in np.flatnonzero(np.isinf(end.nearest))[:1].tolist():
                message = f"in `{prop.name}`, `{prop.signature.name(variable)}` has no {side} bound"
                return PropcError(message, prop.span, "give it a range where it is declared, or assume one")
    return None


def lint(spec: CompiledSpec, source: Spec | None) -> Iterator[Finding]:
    """`source` is what `spec` was compiled from, if that is at hand."""
    for prop in spec.properties:
        reported = set()
        for member in _members_to_examine(spec, prop):
            for kind, finding in _examine(prop.member(member)):
                if kind not in reported:
                    yield finding
                reported.add(kind)
    if source:
        selected = {prop.name for prop in spec.properties}
        for written in source.properties:
            if written.name in selected:
                yield from _cut_assumptions(written)
        for name, span in source.unused.items():
            yield Finding("warning", PropcError(f"`{name}` is never used", span))


def _members_to_examine(spec: CompiledSpec, prop: CompiledProperty) -> list[int]:
    """The first of each case, and those whose box may be empty."""
    if prop.family is None:
        return [0]
    arrays = region_arrays(spec.select([prop.name]))
    lower, upper = arrays["lower"], arrays["upper"]
    with np.errstate(invalid="ignore"):
        room = np.nan_to_num(upper - lower - 1e-9 * (np.abs(lower) + np.abs(upper))).min(axis=1)
    thinnest = [place for place in np.argsort(room)[:_MEMBERS_IN_FULL].tolist() if room[place] <= 0]
    firsts = np.unique(prop.family.variant_of, return_index=True)[1][:_MEMBERS_IN_FULL]
    return sorted({*firsts.tolist(), *arrays["box_member"][thinnest].tolist()})


def _examine(prop: CompiledProperty) -> Iterator[tuple[object, Finding]]:
    if error := emptiness(prop):
        yield "empty", Finding("error", error)
        return
    if error := unboundedness(prop):
        yield "unbounded", Finding("error", error)
    (case,), simplify = prop.cases, Simplifier()
    formulas = [requirement.formula for requirement in case.requirements]

    def is_impossible(*terms: Formula, share: int) -> bool:
        return can_hold(simplify(And((case.region.condition, *terms))), case.region.boxes, _EFFORT // share) is False

    for requirement in case.requirements:
        if is_impossible(Not(requirement.formula), share=2 * len(formulas)):
            text = format_formula(requirement.formula, prop.signature)
            message = f"in `{prop.name}`, `{text}` holds whatever the model does"
            yield requirement.span, Finding("warning", PropcError(message, requirement.span or prop.span))
    if is_impossible(*formulas, share=4):
        needed = list(case.requirements)
        for requirement in case.requirements:
            others = [other for other in needed if other is not requirement]
            if is_impossible(*(other.formula for other in others), share=2 * len(formulas)):
                needed = others
        texts = " and ".join(f"`{format_formula(r.formula, prop.signature)}`" for r in needed[:5])
        problem = "contradict each other" if needed[1:] else "can never hold"
        message = f"in `{prop.name}`, {texts}{' and others' if needed[5:] else ''} {problem}"
        yield (
            "contradiction",
            Finding("error", PropcError(message, needed[-1].span or prop.span, "no model can pass")),
        )


def _cut_assumptions(prop: Property) -> Iterator[Finding]:
    """A warning if the assumptions admit an input that a declared range leaves out."""
    if prop.family or prop.ranges is TRUE:
        return
    assumed = to_region(prop.variants[0].assumption, prop.signature, Simplifier())
    declared = to_region(prop.ranges, prop.signature, Simplifier())
    for box, variable, end, limit in islice(_ends_outside(assumed, declared), _ENDS_TO_CONFIRM):
        name = prop.signature.name(variable)
        end_text, limit_text = _told_apart(end, limit)
        if assumed.condition is TRUE:
            message = f"`{prop.name}` assumes `{name}` out to {end_text}, but its range ends at {limit_text}"
        else:
            # The box only encloses the assumptions, so its end may be one that no assumed input reaches.
            excess = Affine.variable(variable) - Affine((), limit)
            is_outside = Atom(excess if end > limit else -excess, strict=True)
            if not can_hold(Simplifier()(And((assumed.condition, is_outside))), [box], _EFFORT // _ENDS_TO_CONFIRM):
                continue
            message = f"`{prop.name}` assumes `{name}` past {limit_text}, where its range ends"
        yield Finding("warning", PropcError(message, prop.span, "nothing is checked outside a declared range"))
        return


def _ends_outside(assumed: Region, declared: Region) -> Iterator[tuple[Box, int, Fraction, Fraction]]:
    """The box, the input, the end and the declared limit, for each finite end that lies past its limit."""
    for box, limits in product(assumed.boxes, declared.boxes):
        for ends, limit, outward in ((box.lower, limits.lower, -1), (box.upper, limits.upper, 1)):
            is_outside = (ends.compare(limit) == outward) & np.isfinite(ends.nearest)
            for variable in np.flatnonzero(is_outside).tolist():
                yield box, variable, ends.exact(variable), limit.exact(variable)


def _told_apart(first: Fraction, second: Fraction) -> tuple[str, str]:
    """Two different numbers, rounded only if they still differ."""
    rounded = f"{float(first):.12g}", f"{float(second):.12g}"
    return rounded if rounded[0] != rounded[1] else (format_number(first), format_number(second))
