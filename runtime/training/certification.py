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
from propc.runtime.bounds.propagation import Method
from propc.runtime.clock import Deadline
from propc.runtime.search.decide import Options, decide
from propc.runtime.search.outcomes import Progress, worst
from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.runtime.training.cells import Cells, DatasetCells, Partition, Refinement
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import Draw, sound_margins
from propc.speclang.formula import Bounds
from propc.speclang.numbers import Floats, Rationals
from propc.speclang.spec import scalings

_NOISE = 1e-11  # A float64 bound this close to zero may be zero.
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


def is_certified(margins: Floats) -> Any:
    return (np.isfinite(margins) & (margins > _NOISE)).all(axis=-1)


def refined(cells: Partition, method: Method, batch_size: int, limits: Refinement) -> Partition:
    """A copy, split until every cell is certified or at a limit."""
    cells, limits = Partition(cells.targets, cells.splits), replace(limits, split_count=1 << 30)
    while True:
        lowest = [np.nan_to_num(m.min(axis=1), nan=-1) - _NOISE for _, m in cell_margins(cells, method, batch_size)]
        if not cells.refine(np.concatenate(lowest), limits):
            return cells


def cell_report(draw: Draw, margins: Floats, models: Models, is_own_box: bool, timeout: float | None) -> dict[str, Any]:
    """On the one cell of `draw`. With a `timeout`, the search decides what the bounds leave open."""
    target, member = draw.target, int(draw.target.members[draw.members[0]])
    shared = np.concatenate(target.system.feeds)
    lower, upper = draw.lower[0, shared], draw.upper[0, shared]
    report = {"property": target.property.member_name(member), "lower": lower.tolist(), "upper": upper.tolist()}
    report |= {"lower_bounds": margins.tolist(), "graph": "the module's own operations", "witness": None}
    if is_certified(margins):
        return report | {"outcome": "certified", "decided_by": "bounds"}
    spec = _on_cell(draw, member, lower, upper, is_own_box)
    if timeout is None:
        found = _broken_at_the_middle(spec, models)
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
    cell = Bounds(np.tile(np.arange(size), 2), np.repeat([False, True], size), np.zeros(2 * size, np.bool_), ends)
    (case,) = prop.cases
    parts = [[cell]] if is_own_box else [[cell, box.bounds()] for box in case.region.boxes]
    boxes = tuple(box for box in (Box.meeting(part, size) for part in parts) if not box.empty_inputs().any())
    return CompiledSpec((replace(prop, cases=(Case(replace(case.region, boxes=boxes), case.requirements),)),), None, ())


def _broken_at_the_middle(spec: CompiledSpec, models: Models) -> list[float] | None:
    (prop,) = spec.properties
    if not prop.cases[0].region.boxes:
        return None
    problem = Problem(spec, prop, models)
    witnesses = Witnesses(problem)
    witnesses.replay((problem.lower[0] + problem.upper[0]) / 2, 0)
    return next((witness.model_input.tolist() for witness in witnesses.found.values()), None)


def certify_cells(own: Cells, models: Models, method: Method, batch_size: int, timeout: float | None) -> dict[str, Any]:
    cells, lowest, is_dataset = [], np.inf, isinstance(own, DatasetCells)
    for draw, margins in cell_margins(own, method, batch_size):
        lowest = min(lowest, float(np.nan_to_num(margins, nan=-np.inf).min()))
        for place, row in enumerate(margins):
            cells.append(cell_report(draw.part(slice(place, place + 1)), row, models, is_dataset, timeout))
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
