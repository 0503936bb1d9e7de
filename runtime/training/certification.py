"""Certifies a trained module cell by cell: with fresh bounds, and then with the search if asked."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from propc.compiler.boxes import Box
from propc.compiler.compiled import Case, CompiledSpec
from propc.compiler.system import Models
from propc.compiler.torch_model import TorchModel
from propc.runtime.bounds.propagation import Method
from propc.runtime.clock import Deadline
from propc.runtime.search.decide import Options, decide
from propc.runtime.search.outcomes import Progress, worst
from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.runtime.training.cells import Cells, DatasetCells, Partition, Refinement
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import Draw, View, sound_margins
from propc.speclang.formula import Bounds
from propc.speclang.numbers import Bools, Floats, Rationals
from propc.speclang.spec import scalings

_NOISE = 2.0**-46  # A float64 bound this close to zero, relative to its terms, may be zero.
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


@torch.no_grad()
def _passes_replay(draw: Draw) -> Bools:
    """By cell: whether the module itself has positive margins at its middle and two corners."""
    system, view = draw.target.system, View(draw, _FLOAT64)
    passes = np.ones(len(draw.lower), np.bool_)
    for points in ((draw.lower + draw.upper) / 2, draw.lower, draw.upper):
        points = points.astype(system.dtype).astype(np.float64)
        outputs = np.array([system.run(point) for point in points])
        passes &= (view.given(torch.from_numpy(points), torch.from_numpy(outputs))[0] > 0).all(1).numpy()
    return passes


def refined(cells: Partition, method: Method, batch_size: int, limits: Refinement) -> Partition:
    """A copy, split until every cell is certified or at a limit."""
    cells, limits = Partition(cells.targets, cells.splits), replace(limits, split_count=1 << 30)
    while True:
        lowest = [_clearances(*part) for part in cell_margins(cells, method, batch_size)]
        if not cells.refine(np.concatenate(lowest), limits):
            return cells


def _cell_report(
    draw: Draw, margins: Floats, is_proved: bool, models: Models, is_own_box: bool, timeout: float | None
) -> dict[str, Any]:
    """On the one cell of `draw`. With a `timeout`, the search decides what the bounds leave open."""
    target, member = draw.target, int(draw.target.members[draw.members[0]])
    shared = target.system.shared
    lower, upper = draw.lower[0, shared], draw.upper[0, shared]
    report = {"property": target.property.member_name(member), "lower": lower.tolist(), "upper": upper.tolist()}
    report |= {"lower_bounds": margins.tolist(), "graph": "the module's own operations", "witness": None}
    if is_proved:
        return report | {"outcome": "certified", "decided_by": "bounds"}
    spec = _on_cell(draw, member, lower, upper, is_own_box)
    if timeout is None:
        found = _witness_at_a_glance(spec, models)
        return report | {"outcome": "violated" if found else "unknown", "decided_by": "bounds", "witness": found}
    progress: list[Progress] = []
    deadline = Deadline(timeout)
    deadline.run(lambda: decide(spec, models, progress, deadline, Options(is_query=True)))
    verdicts = [verdict for entry in progress for verdict in entry.verdicts]
    witness = next((verdict.witness.model_input.tolist() for verdict in verdicts if verdict.witness), None)
    return report | {
        "outcome": worst(verdict.outcome for verdict in verdicts),
        "decided_by": "search",
        "witness": witness,
    }


def _on_cell(draw: Draw, member: int, lower: Floats, upper: Floats, is_own_box: bool) -> CompiledSpec:
    """The property on the part of its region in the cell, or on the cell alone if that `is_own_box`."""
    prop, size = draw.target.property.member(member), len(lower)
    scaling = scalings(prop.signature.inputs) * 2
    ends = Rationals.of(Fraction(v) * std + mean for v, (mean, std) in zip([*lower, *upper], scaling, strict=True))
    cell = Bounds.between(ends)
    (case,) = prop.cases
    parts = [[cell]] if is_own_box else [[cell, box.bounds()] for box in case.region.boxes]
    boxes = tuple(box for box in (Box.meeting(part, size) for part in parts) if not box.empty_inputs().any())
    return CompiledSpec((replace(prop, cases=(Case(replace(case.region, boxes=boxes), case.requirements),)),), None, ())


def _witness_at_a_glance(spec: CompiledSpec, models: Models) -> list[float] | None:
    (prop,) = spec.properties
    if not prop.cases[0].region.boxes:
        return None
    problem = Problem(spec, prop, models)
    witnesses = Witnesses(problem)
    for point in ((problem.lower[0] + problem.upper[0]) / 2, problem.lower[0], problem.upper[0]):
        witnesses.replay(point, 0)
    return next((witness.model_input.tolist() for witness in witnesses.found.values()), None)


def certify_cells(own: Cells, models: Models, method: Method, batch_size: int, timeout: float | None) -> dict[str, Any]:
    cells, lowest, is_dataset = [], np.inf, isinstance(own, DatasetCells)
    for draw, margins in cell_margins(own, method, batch_size):
        lowest = min(lowest, float(np.nan_to_num(margins, nan=-np.inf).min()))
        for model in draw.target.system.models:
            if isinstance(model, TorchModel):
                model.check_certifiable()
        proved = (_clearances(draw, margins) > 0) & _passes_replay(draw)
        for place, row in enumerate(margins):
            cells.append(
                _cell_report(draw.part(slice(place, place + 1)), row, proved[place], models, is_dataset, timeout)
            )
    count = sum(cell["outcome"] == "certified" for cell in cells)
    return {
        "certified": count == len(cells),
        "method": method,
        "arithmetic": "floating-point bounds, with no directed-rounding proof, on the model as a real function",
        "certified_count": count,
        "total_boxes": len(cells),
        "certified_fraction": count / len(cells),
        "minimum_lower_bound": lowest,
        "cells": cells,
    }
