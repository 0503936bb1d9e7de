"""Certifies a trained module cell by cell: with fresh bounds, and then with the search if asked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from propc.compiler.boxes import Box
from propc.compiler.compiled import CompiledSpec, compile_spec
from propc.compiler.system import Models
from propc.compiler.torch_model import TorchModel
from propc.runtime.bounds.propagation import Method
from propc.runtime.clock import Deadline
from propc.runtime.outside.handover import decide_and_hand_over
from propc.runtime.search.decide import Options
from propc.runtime.search.outcomes import Progress, Verdict, worst
from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.runtime.training.cells import Cells, DatasetCells, Partition, Refinement
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import Draw, View, sound_margins
from propc.speclang.affine import FIRST_DATUM, Affine
from propc.speclang.family import Family, Table
from propc.speclang.formula import TRUE, And, Atom, Formula
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Arithmetic, Spec, Variant, scalings

_NOISE = 2.0**-46  # A float64 bound this close to zero, relative to its terms, may be zero.
_CHECK_SECONDS = 60  # For each cell, at the most.
_FLOAT64 = torch.float64, torch.device("cpu")


def cell_margins(cells: Cells, method: Method, batch_size: int) -> Iterator[tuple[Draw, Floats]]:
    """In float64, unless auto_LiRPA computes them."""
    return ((draw, sound_margins(draw, method, batch_size, _FLOAT64)) for draw in cells.every())


def member_margins(spec: CompiledSpec, models: Models, method: Method) -> dict[str, Floats]:
    """In declared units, on each member's whole boxes."""
    found: dict[str, Floats] = {}
    cells = Partition(list(targets_of(spec, models, Engine(), in_model_units=False)))
    for draw, margins in cell_margins(cells, method, 64):
        for member, row in zip(draw.target.members[draw.members].tolist(), margins, strict=True):
            name = draw.target.property.member_name(member)
            found[name] = np.minimum(found.get(name, np.inf), row)
    return found


@torch.no_grad()
def _clearances(draw: Draw, margins: Floats) -> Floats:
    """By cell: how far its worst bound is above what rounding could explain."""
    lowest = np.where(np.isfinite(margins), margins, -np.inf).min(axis=1)
    noise: Floats = _NOISE * View(draw, _FLOAT64).magnitudes().numpy()
    return np.where(np.isfinite(noise), lowest - noise, -np.inf)


def refined(cells: Partition, method: Method, batch_size: int, limits: Refinement) -> Partition:
    """A copy, split until every cell is certified or at a limit."""
    cells, limits = Partition(cells.targets, cells.splits), replace(limits, split_count=1 << 30)
    while True:
        lowest = [_clearances(*part) for part in cell_margins(cells, method, batch_size)]
        if not cells.refine(np.concatenate(lowest), limits):
            return cells


def _search(spec: CompiledSpec, models: Models, timeout: float, options: Options) -> list[list[Verdict]]:
    progress: list[Progress] = []
    deadline = Deadline(timeout)
    deadline.run(lambda: decide_and_hand_over(spec, models, progress, deadline, options))
    return [entry.verdicts for entry in progress] or [[]] * spec.properties[0].member_count


def _left_open(spec: CompiledSpec, models: Models, timeout: float | None, options: Options) -> dict[str, Any]:
    """On one cell that its bounds do not prove. With a `timeout`, the search decides it."""
    if timeout is None:
        found = _witness_at_a_glance(spec, models)
        return {"outcome": "violated" if found else "unknown", "decided_by": "bounds", "witness": found}
    (verdicts,) = _search(spec, models, timeout, options)
    witness = next((verdict.witness.model_input.tolist() for verdict in verdicts if verdict.witness), None)
    cell: dict[str, Any] = {"outcome": worst(v.outcome for v in verdicts), "decided_by": "search", "witness": witness}
    if said := next((verdict.outside for verdict in verdicts if verdict.outside), None):
        cell["solver"] = {"name": said.solver, "answer": said.answer, "reason": said.reason}
        cell["solver"] |= {"graph_sha256": said.graph_sha256, "folder": said.folder and str(said.folder)}
    return cell


def _on_cells(draw: Draw, is_own_box: bool, arithmetic: Arithmetic | None) -> CompiledSpec:
    """A family with a member for each of the cells: the property on the part of its region that lies in the cell,
    or on the cell alone if that `is_own_box`.
    """
    compiled, shared = draw.target.property, draw.target.system.shared
    prop, members = compiled.statement, draw.target.members[draw.members]
    blocks = [block[members] for block in prop.family.table.blocks] if prop.family else []
    first, limits = FIRST_DATUM + sum(block.shape[1] for block in blocks), list[Formula]()
    for variable, (mean, std) in enumerate(scalings(prop.signature.inputs)):
        seen = (Affine.variable(variable) - Affine((), mean)).scaled(1 / std)
        lower, upper = (Affine.variable(first + variable + side * len(shared)) for side in (0, 1))
        limits += [Atom(seen - lower, strict=False), Atom(upper - seen, strict=False)]
    variants = []
    for variant, case in zip(prop.variants, compiled.cases, strict=True):
        anywhere = replace(case.region, boxes=(Box.meeting([], len(shared)),))
        assumed = anywhere.formula() if is_own_box else And((prop.ranges, variant.assumption))
        variants.append(Variant(And((assumed, *limits)), variant.requirement))
    table = Table((*blocks, np.hstack([draw.lower[:, shared], draw.upper[:, shared]])))
    family = Family(table, prop.family.variant_of[members] if prop.family else 0 * members)
    return compile_spec(Spec((replace(prop, variants=tuple(variants), ranges=TRUE, family=family),), arithmetic))


def _only(spec: CompiledSpec, places: Ints) -> CompiledSpec:
    (prop,) = spec.properties
    assert prop.family
    family = Family(Table(tuple(block[places] for block in prop.family.table.blocks)), prop.family.variant_of[places])
    return replace(spec, properties=(replace(prop, family=family, source=replace(prop.statement, family=family)),))


def _checked(spec: CompiledSpec, places: Ints, models: Models) -> set[int]:
    """Those of the members at `places` for which the checker accepts a proof."""
    if not len(places):
        return set()
    found = _search(_only(spec, places), models, _CHECK_SECONDS * len(places), Options(is_query=True))
    outcomes = (worst(verdict.outcome for verdict in verdicts) for verdicts in found)
    return {place for place, outcome in zip(places.tolist(), outcomes, strict=True) if outcome == "certified"}


def _witness_at_a_glance(spec: CompiledSpec, models: Models) -> list[float] | None:
    prop = spec.properties[0].member(0)
    if not prop.cases[0].region.boxes:
        return None
    problem = Problem(spec, prop, models)
    witnesses = Witnesses(problem)
    for point in ((problem.lower[0] + problem.upper[0]) / 2, problem.lower[0], problem.upper[0]):
        witnesses.replay(point, 0)
    return next((witness.model_input.tolist() for witness in witnesses.found.values()), None)


def certify_cells(
    own: Cells,
    models: Models,
    method: Method,
    batch_size: int,
    timeout: float | None,
    arithmetic: Arithmetic | None,
    options: Options,
) -> dict[str, Any]:
    """A cell whose bounds are positive counts as certified once the checker has accepted a proof on it."""
    cells, lowest, is_dataset, covered = [], np.inf, isinstance(own, DatasetCells), arithmetic
    for draw, margins in cell_margins(own, method, batch_size):
        lowest, target = min(lowest, float(np.nan_to_num(margins, nan=-np.inf).min())), draw.target
        for model in target.system.models:
            if isinstance(model, TorchModel):
                model.check_certifiable()
        covered = covered or ("float32" if target.system.net.dtype == np.float32 else "float64")
        spec = _on_cells(draw, is_dataset, arithmetic)
        proved = _checked(spec, np.flatnonzero(_clearances(draw, margins) > 0), models)
        for place, row in enumerate(margins):
            ends = (end[place, target.system.shared].tolist() for end in (draw.lower, draw.upper))
            cell: dict[str, Any] = {"property": target.property.member_name(int(target.members[draw.members[place]]))}
            cell |= dict(zip(("lower", "upper"), ends, strict=True)) | {"lower_bounds": row.tolist()}
            cell |= {"graph": "the module's own operations"}
            if place in proved:
                cells.append(cell | {"outcome": "certified", "decided_by": "bounds", "witness": None})
            else:
                cells.append(cell | _left_open(_only(spec, np.array([place])), models, timeout, options))
    count = sum(cell["outcome"] == "certified" for cell in cells)
    return {
        "certified": count == len(cells),
        "method": method,
        "arithmetic": f"the lower bounds are floating-point; certified cells are checked for {covered} arithmetic",
        "certified_count": count,
        "total_boxes": len(cells),
        "certified_fraction": count / len(cells),
        "minimum_lower_bound": lowest,
        "cells": cells,
    }
