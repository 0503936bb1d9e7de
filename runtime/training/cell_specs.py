"""Cells as a spec for the search and the checker, and the test that they leave no part of the region out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from propc.compiler.boxes import Box
from propc.compiler.compiled import CompiledProperty, compile_spec
from propc.runtime.checker.claims import claims_of
from propc.runtime.leaves.coverage import OutOfEffort, gap_between
from propc.runtime.leaves.verdict import COVERAGE_EFFORT
from propc.runtime.training.draws import Draw
from propc.speclang.affine import FIRST_DATUM, Affine
from propc.speclang.family import Family, Table
from propc.speclang.formula import TRUE, And, Atom, Formula
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Spec, Variant, scalings

_SLACK, _LEAST_SLACK = 2.0**-47, 1e-280


def stretched(draw: Draw) -> Draw:
    """By a few roundings, since the checker's boxes around a region are that much wider than the compiler's."""
    shifts = np.array([abs(float(mean / std)) for mean, std in scalings(draw.target.property.signature.inputs)])
    below, above = (_SLACK * (np.abs(end) + 2 * shifts) + _LEAST_SLACK for end in (draw.lower, draw.upper))
    return Draw(draw.target, draw.lower - below, draw.upper + above, draw.members)


def family_on(draw: Draw, assumptions: Sequence[Formula]) -> CompiledProperty:
    """A family with a member for each cell: the requirement, where the cell meets its case's assumption."""
    prop, shared = draw.target.property.statement, draw.target.system.shared
    members = draw.target.members[draw.members]
    blocks = [block[members] for block in prop.family.table.blocks] if prop.family else []
    first, limits = FIRST_DATUM + sum(block.shape[1] for block in blocks), list[Formula]()
    for variable, (mean, std) in enumerate(scalings(prop.signature.inputs)):
        seen = (Affine.variable(variable) - Affine((), mean)).scaled(1 / std)
        lower, upper = (Affine.variable(first + variable + side * len(shared)) for side in (0, 1))
        limits += [Atom(seen - lower, strict=False), Atom(upper - seen, strict=False)]
    pairs = zip(assumptions, prop.variants, strict=True)
    variants = tuple(Variant(And((assumed, *limits)), variant.requirement) for assumed, variant in pairs)
    table = Table((*blocks, np.hstack([draw.lower[:, shared], draw.upper[:, shared]])))
    family = Family(table, prop.family.variant_of[members] if prop.family else 0 * members)
    return compile_spec(Spec((replace(prop, variants=variants, ranges=TRUE, family=family),))).properties[0]


def as_written(prop: CompiledProperty) -> list[Formula]:
    return [And((prop.statement.ranges, variant.assumption)) for variant in prop.statement.variants]


def without_boxes(prop: CompiledProperty) -> list[Formula]:
    """For cells that take the place of the region's boxes."""
    anywhere = (Box.meeting([], prop.signature.input_size),)
    return [replace(case.region, boxes=anywhere).formula() for case in prop.cases]


def for_proofs(prop: CompiledProperty) -> list[Formula]:
    """Nothing of a plain union, as each cell would meet each of its boxes. Assuming less only proves more."""
    regions = (case.region for case in prop.cases)
    are_unions = (r.boxes[1:] and r.condition is TRUE and r.shared is None and not r.moving for r in regions)
    return [TRUE if is_union else own for is_union, own in zip(are_unions, as_written(prop), strict=True)]


def uncovered_members(prop: CompiledProperty, draws: Sequence[Draw]) -> Ints:
    """Those whose region, as the checker reads it from the source, is not shown to lie in their cells."""
    cells: dict[int, tuple[Draw, list[int]]] = {}
    for draw in (draw for draw in draws if draw.target.property.name == prop.name):
        places = defaultdict(list)
        for place, member in enumerate(draw.target.members[draw.members].tolist()):
            places[member].append(place)
        cells |= {member: (draw, own) for member, own in places.items()}
    uncovered = set()
    for claim in claims_of(prop.statement):
        for member, root in zip(claim.root_members.tolist(), claim.root_ends, strict=True):
            if member not in cells or not _covers(*cells[member], root, claim.shared):
                uncovered.add(member)
    return np.array(sorted(uncovered), np.int64)


def _covers(draw: Draw, places: list[int], root: Floats, shared: Ints) -> bool:
    if not np.array_equal(shared, draw.target.system.shared):
        return False
    read = shared == np.arange(len(shared))
    own = places if len(places) < len(draw.lower) else slice(None)
    try:
        return not gap_between(root[:, read], draw.lower[own][:, read], draw.upper[own][:, read], COVERAGE_EFFORT)
    except OutOfEffort:
        return False
