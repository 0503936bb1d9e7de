"""Certifies a trained module cell by cell: with fresh bounds, and then with the search if asked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.system import Models
from propc.compiler.torch_model import TorchModel
from propc.runtime.bounds.propagation import Method
from propc.runtime.clock import Deadline
from propc.runtime.outside.handover import decide_and_hand_over
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.witness import Witnesses
from propc.runtime.search.options import Options
from propc.runtime.training import cell_specs
from propc.runtime.training.cells import Cells, DatasetCells, Partition, Refinement
from propc.runtime.training.draws import Draw
from propc.runtime.training.targets import Engine, only_members, targets_of
from propc.runtime.training.views import View, sound_margins
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Verdict, worst
from propc.speclang.formula import TRUE
from propc.speclang.numbers import Floats, Ints

Json = dict[str, Any]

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

    def clearances(draw: Draw) -> Floats:
        return _clearances(draw, sound_margins(draw, method, batch_size, _FLOAT64))

    lowest = np.concatenate(list(map(clearances, cells.every())))
    while cells.refine(lowest, limits):
        lowest = cells.updated(lowest, clearances)
    return cells


@dataclass(frozen=True)
class Certification:
    """With a `timeout`, the search gets that long for each cell that its bounds leave open."""

    spec: CompiledSpec
    models: Models
    timeout: float | None
    options: Options

    def report(self, own: Cells, method: Method, batch_size: int) -> Json:
        """The spec is certified once the checker has accepted a proof on each cell, and they cover its regions."""
        cells, draws, lowest, checked = list[Json](), list[Draw](), np.inf, self.spec.arithmetic
        is_dataset = isinstance(own, DatasetCells)
        for draw, margins in cell_margins(own, method, batch_size):
            lowest = min(lowest, float(np.nan_to_num(margins, nan=-np.inf).min()))
            for model in draw.target.system.models:
                if isinstance(model, TorchModel):
                    model.check_certifiable()
            checked = checked or ("float32" if draw.target.system.net.dtype == np.float32 else "float64")
            batch = _Batch(self, draw, is_dataset)
            cells += batch.decided(margins)
            draws += [] if is_dataset else [batch.claimed]
        count = sum(cell["outcome"] == "certified" for cell in cells)
        covered = (is_dataset or self._is_covered(draws)) if count == len(cells) else None
        return {
            "certified": bool(covered),
            "covered": covered,
            "method": method,
            "arithmetic": f"the lower bounds are floating-point; certified cells are checked for {checked} arithmetic",
            "certified_count": count,
            "total_boxes": len(cells),
            "certified_fraction": count / len(cells),
            "minimum_lower_bound": lowest,
            "cells": cells,
        }

    def _is_covered(self, draws: list[Draw]) -> bool:
        """The checker may draw wider boxes than the cells fill. Such a member needs a proof on its whole region."""
        for prop in self.spec.properties:
            members = cell_specs.uncovered_members(prop, draws)
            if len(self.proved(prop, members, _CHECK_SECONDS * len(members))) < len(members):
                return False
        return True

    def search(self, prop: CompiledProperty, members: Ints, seconds: float, options: Options) -> list[list[Verdict]]:
        spec, deadline = (
            CompiledSpec((only_members(prop, members),), self.spec.arithmetic, self.spec.models),
            Deadline(seconds),
        )
        judge = Judge(spec, self.models, options.is_query)
        deadline.run(lambda: decide_and_hand_over(judge, deadline, options))
        return [list(entry.verdicts) for entry in judge.entries]

    def proved(self, prop: CompiledProperty, members: Ints, seconds: float) -> list[int]:
        """Those of the `members` for which the checker accepts a proof."""
        found = self.search(prop, members, seconds, Options(is_query=True)) if len(members) else []
        outcomes = (worst(verdict.outcome for verdict in verdicts) for verdicts in found)
        return [member for member, outcome in zip(members.tolist(), outcomes, strict=True) if outcome == "certified"]


class _Batch:
    """The cells of one draw. A data set's cells take the place of the region's boxes."""

    def __init__(self, run: Certification, draw: Draw, is_dataset: bool) -> None:
        self._run, self._draw, self._is_dataset, self._property = run, draw, is_dataset, draw.target.property
        self.claimed = draw if is_dataset else cell_specs.stretched(draw)
        self._members = draw.target.members[draw.members].tolist()
        self._problem: tuple[int, Problem | None] = -1, None

    @cached_property
    def _exact(self) -> CompiledProperty:
        """A member for each cell, in which a witness is one for the spec."""
        assumed = (cell_specs.without_boxes if self._is_dataset else cell_specs.as_written)(self._property)
        return cell_specs.family_on(self.claimed, assumed)

    @cached_property
    def _for_proofs(self) -> CompiledProperty:
        assumed = cell_specs.for_proofs(self._property)
        if self._is_dataset or TRUE not in assumed:
            return self._exact
        return cell_specs.family_on(self.claimed, assumed)

    def _proved(self, places: Ints, seconds: float, means: str) -> dict[int, Json]:
        proved = self._run.proved(self._for_proofs, places, seconds) if len(places) else []
        return {place: {"outcome": "certified", "decided_by": means, "witness": None} for place in proved}

    def decided(self, margins: Floats) -> Iterator[Json]:
        run, draw = self._run, self._draw
        is_clear = _clearances(draw, margins) > 0
        known = self._proved(np.flatnonzero(is_clear), _CHECK_SECONDS * int(is_clear.sum()), "bounds")
        if run.timeout is not None and np.count_nonzero(~is_clear) > 1:
            # Most are easy, and one search for them all shares its setting up.
            known |= self._proved(np.flatnonzero(~is_clear), run.timeout, "search")
        lower, upper = (end[:, draw.target.system.shared].tolist() for end in (draw.lower, draw.upper))
        for place, (member, row) in enumerate(zip(self._members, margins.tolist(), strict=True)):
            cell = {"property": self._property.member_name(member), "lower": lower[place], "upper": upper[place]}
            cell |= {"lower_bounds": row, "graph": "the module's own operations"}
            yield cell | (known.get(place) or self._left_open(place))

    def _left_open(self, place: int) -> Json:
        run = self._run
        if run.timeout is None:
            found = self._witness_at_a_glance(place)
            return {"outcome": "violated" if found else "unknown", "decided_by": "bounds", "witness": found}
        (verdicts,) = run.search(self._exact, np.array([place]), run.timeout, run.options)
        witness = next((verdict.witness.model_input.tolist() for verdict in verdicts if verdict.witness), None)
        cell: Json = {"outcome": worst(v.outcome for v in verdicts), "decided_by": "search", "witness": witness}
        if said := next((verdict.outside for verdict in verdicts if verdict.outside), None):
            cell["solver"] = {"name": said.solver, "answer": said.answer, "reason": said.reason}
            cell["solver"] |= {"graph_sha256": said.graph_sha256, "folder": said.folder and str(said.folder)}
        return cell

    def _problem_around(self, place: int) -> Problem | None:
        """The last one is kept, as a member may have many cells."""
        prop, member = (self._exact, place) if self._is_dataset else (self._property, self._members[place])
        if self._problem[0] != member:
            plain = prop.member(member)
            self._problem = (
                member,
                Problem(self._run.spec, plain, self._run.models) if plain.cases[0].region.boxes else None,
            )
        return self._problem[1]

    def _witness_at_a_glance(self, place: int) -> list[float] | None:
        """At the cell's middle, or at one of two corners."""
        if not (problem := self._problem_around(place)):
            return None
        lower, upper, witnesses = self._draw.lower[place], self._draw.upper[place], Witnesses(problem)
        points = np.array([lower / 2 + upper / 2, lower, upper])
        (box,), rounded = problem.nearest_boxes(points[:1]).tolist(), points.astype(problem.system.dtype)
        inward = np.nextafter(rounded, np.where(rounded < lower, np.inf, -np.inf).astype(rounded.dtype))
        for point in np.where((rounded < lower) | (rounded > upper), inward, rounded):
            witnesses.replay(point, box)
            if witnesses.found:
                return list(next(iter(witnesses.found.values())).model_input.tolist())
        return None
