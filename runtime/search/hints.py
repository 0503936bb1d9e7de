"""Finds the slopes, multipliers and mixes with which the checker can show a clause."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from propc.runtime.checker.audit import Audit
from propc.runtime.checker.lines import DEFAULT, LEAST, LOWER, MOST, NOISE, UPPER
from propc.runtime.checker.passes import Pass, Result
from propc.runtime.checker.steps import SLOPE_SCALE, Prove
from propc.runtime.search.devices import Runner
from propc.speclang.numbers import Array, Bools, Floats, Ints

_SLOPE_RATE, _MULTIPLIER_RATE, _MIX_RATE, _DECAY = 0.2, 0.6, 0.15, 0.92
_REVIEW_STEPS, _PATIENCE = 5, 4  # A column goes on while it would reach zero in this many more reviews.
_MOST_TRIED_ALONE = 16


class Hints(NamedTuple):
    """With a column for each pair of a domain and a clause."""

    slopes: Array  # By variable of the pass.
    multipliers: Array
    mixes: Array  # By row of the pass.

    def take(self, columns: Ints | Bools) -> Hints:
        return Hints._make(hint[:, columns] for hint in self)


class Start(NamedTuple):
    """One column's hints, compactly, for its children to start from."""

    sloped: Ints
    slopes: Array
    multiplied: Ints
    multipliers: Array
    mix: Array


class Columns:
    """Clauses to show, each on the domain with that column of `table`. `kept` variables may get multipliers."""

    def __init__(self, audit: Audit, table: Floats, domains: Ints, clauses: Ints, kept: Bools) -> None:
        network, logic = audit.walk.network, audit.claim.logic
        self.audit, self.domains, self.clauses = audit, domains, clauses
        own = [logic.clauses[clause] for clause in clauses.tolist()]
        self.rows = np.unique(np.concatenate(own))
        self._places = np.full((max(1, *map(len, own)), len(own)), -1)  # Where each row of a clause lies in `rows`.
        for column, rows in enumerate(own):
            self._places[: len(rows), column] = np.searchsorted(self.rows, rows)
        self.mask = self._from_clauses(np.ones(self._places.shape)) > 0
        self.backward = Pass.of(network, table, (table[MOST] != 0).any(axis=1), len(network.steps) - 2, self.rows, kept)
        row_ends = table[: NOISE + 1, network.variables - len(logic.rows) + self.rows]
        self.offsets = audit.claim.offsets[self.rows][:, audit.roots[audit.roots_of(domains)]] - row_ends[NOISE]
        self._row_floors, self._row_noise = row_ends[LOWER] + self.offsets, row_ends[NOISE]
        own_table = self.backward.table[:, :, 0]
        self.tunable = np.flatnonzero((own_table[LEAST] < own_table[MOST]).any(axis=1))
        self.multiplied = np.flatnonzero(kept[self.backward.variables])

    def _from_clauses(self, values: Array) -> Array:
        result = np.zeros((len(self.rows) + 1, values.shape[1]))
        result[self._places, np.arange(values.shape[1])] = values
        return result[:-1]

    def _by_clause(self, mixes: Array, columns: Ints) -> Array:
        places = self._places[:, columns]
        return np.take_along_axis(np.append(mixes, np.zeros((1, len(columns))), axis=0), places, axis=0)

    def bound(self, hints: Hints) -> tuple[Floats, Floats, Result]:
        """The bounds, what they give away for rounding, and the pass's result."""
        multipliers = hints.multipliers[:, None] if len(self.multiplied) else None
        result = self.backward.run(hints.mixes[:, None], hints.slopes[:, None], multipliers)
        bounds = result.bounds[0] + (hints.mixes * self.offsets).sum(axis=0)
        return np.nan_to_num(bounds, nan=-np.inf), result.noise[0] + (hints.mixes * self._row_noise).sum(axis=0), result

    def first_hints(self, starts: list[Start | None]) -> Hints:
        table, variables = self.backward.table, self.backward.variables
        slopes, multipliers = table[DEFAULT, :, 0].copy(), np.zeros_like(table[DEFAULT, :, 0])
        sizes, everything = self.mask.sum(axis=0), np.arange(len(starts))
        mixes = (self._places >= 0) / np.maximum(sizes, 1)
        if sizes.max() > 1 and not all(starts):
            alone = self._by_clause(self._row_floors, everything)
            if len(self._places) <= _MOST_TRIED_ALONE:
                objective = (np.arange(len(self.rows))[:, None, None] == self._places).astype(np.float64)
                alone = self.backward.run(objective, table[DEFAULT]).bounds + self._by_clause(self.offsets, everything)
            alone = np.where(self._places >= 0, np.nan_to_num(alone, nan=-np.inf), -np.inf)
            mixes *= np.where(alone.max(axis=0) > 0, 0, 0.3)
            mixes[alone.argmax(axis=0), everything] += 1 - mixes.sum(axis=0)
        if any(starts):
            place = np.full(self.audit.walk.network.variables, len(variables))
            place[variables] = np.arange(len(variables))
            slopes, multipliers = (
                np.append(hint, np.zeros((1, len(starts))), axis=0) for hint in (slopes, multipliers)
            )
            for column, start in ((column, start) for column, start in enumerate(starts) if start):
                slopes[place[start.sloped], column] = start.slopes / SLOPE_SCALE
                multipliers[place[start.multiplied], column] = start.multipliers
                mixes[: sizes[column], column] = start.mix[: sizes[column]]
            slopes, multipliers = slopes[:-1].clip(table[LEAST, :, 0], table[MOST, :, 0]), multipliers[:-1]
        return Hints(slopes, multipliers, self._from_clauses(mixes))

    def step(self, hints: Hints, columns: Ints, kind: type[Prove] = Prove) -> Prove:
        table, variables, own = self.backward.table[:, :, 0], self.backward.variables, hints.take(columns)
        is_free = (table[LEAST, self.tunable] < table[MOST, self.tunable])[:, columns]
        slopes = (np.rint(own.slopes[self.tunable] * SLOPE_SCALE) * is_free).astype(np.uint8)
        sloped = is_free.any(axis=1)
        multiplied = self.multiplied[(own.multipliers[self.multiplied] != 0).any(axis=1)]
        return kind(
            self.domains[columns],
            self.clauses[columns],
            self._by_clause(own.mixes, columns).astype(np.float32),
            variables[self.tunable[sloped]],
            slopes[sloped],
            variables[multiplied],
            own.multipliers[multiplied].astype(np.float32),
        )

    def starts(self, hints: Hints, columns: Ints) -> list[Start]:
        step = self.step(hints, columns)
        slopes, multipliers, mixes = (np.ascontiguousarray(a.T) for a in (step.slopes, step.multipliers, step.mixes))
        return [
            Start(step.sloped, a, step.multiplied, b, c) for a, b, c in zip(slopes, multipliers, mixes, strict=True)
        ]

    def climb(self, hints: Hints, steps: int, device: str) -> tuple[Hints, Floats]:
        """The best hints that Adam finds, and their bounds. A column stops once it is positive or out of reach."""
        tunable, multiplied, table = self.tunable, self.multiplied, self.backward.table[:, :, 0]
        groups = slice(len(tunable)), slice(len(tunable), end := len(tunable) + len(multiplied)), slice(end, None)
        point = np.concatenate([hints.slopes[tunable], hints.multipliers[multiplied], hints.mixes])
        best, best_bounds, active = point.copy(), np.full(point.shape[1], -np.inf), np.arange(point.shape[1])
        # A row's own lower end may already do, which no line can match where a function is nearly flat.
        floors = np.where(self.mask & (self._row_floors > 0), self._row_floors, 0)
        if (settled := floors.any(axis=0)).any():
            best[groups[2], settled] = (np.arange(len(floors))[:, None] == floors.argmax(axis=0))[:, settled]
            best_bounds[settled] = floors.max(axis=0)[settled]
        runner = Runner(self.backward, tunable, multiplied, device)
        fixed = [*table[LEAST : MOST + 1, tunable], *table[LOWER : UPPER + 1, multiplied], self.mask, self.offsets]
        rates, mean, square = np.zeros((3, *point.shape))
        reviewed, has_choice = best_bounds.copy(), len(self._places) > 1
        for count in range(1, 1 + (steps if end or has_choice else 1)):
            (least, most, lower, upper, mask, offsets), (slopes, multipliers, mixes) = fixed, (point[g] for g in groups)
            bounds = runner.bounds(np.rint(slopes * SLOPE_SCALE) / SLOPE_SCALE, multipliers, mixes)
            bounds = bounds + (mixes * offsets).sum(axis=0)
            better = np.flatnonzero(bounds > best_bounds[active])
            best[:, active[better]], best_bounds[active[better]] = point[:, better], bounds[better]
            going = best_bounds[active] <= 0
            if count % _REVIEW_STEPS == 1:
                going &= best_bounds[active] + _PATIENCE * (best_bounds - reviewed)[active] + (count < 7) * 1e300 > 0
                reviewed = best_bounds.copy()
            if count == steps or not going.any():
                break
            on_slopes, values, rows = runner.gradients()
            ends = np.where(multipliers > 0, lower, np.where(multipliers < 0, upper, values.clip(lower, upper)))
            rows = rows + offsets
            gradient = np.concatenate([on_slopes, ends - values, (rows - (rows * mixes).sum(axis=0)) * mask])
            if count == 1:
                rates[groups[0]], rates[groups[1]] = _SLOPE_RATE, _MULTIPLIER_RATE * runner.weight_scales()
                rates[groups[2]] = _MIX_RATE
            mean, square = 0.6 * mean + 0.4 * gradient, 0.9 * square + 0.1 * gradient * gradient
            if has_choice:  # The rows share one scale, or all that beat the mean would gain alike.
                square[groups[2]] = (square[groups[2]] * ((mixes > 0) | (gradient[groups[2]] > 0))).max(axis=0)
            pace = _DECAY ** (count - 1) * (1 - 0.9**count) ** 0.5 / (1 - 0.6**count)
            point = point + np.nan_to_num(rates * pace * mean / (np.sqrt(square) + 1e-30))
            point[groups[0]] = point[groups[0]].clip(least, most)
            point[groups[1]] *= point[groups[1]] * multipliers >= 0
            point[groups[2]] = shares = np.maximum(point[groups[2]], 0) * mask
            point[groups[2]] /= np.maximum(shares.sum(axis=0), 1e-30)
            if going.mean() < 0.7:
                point, rates, mean, square, *fixed = (a[:, going] for a in (point, rates, mean, square, *fixed))
                active = active[going]
                runner.keep(going)
        slopes, multipliers = hints.slopes.copy(), hints.multipliers.copy()
        slopes[tunable], multipliers[multiplied] = np.rint(best[groups[0]] * SLOPE_SCALE) / SLOPE_SCALE, best[groups[1]]
        return Hints(slopes, multipliers, best[groups[2]]), best_bounds

    def take(self, columns: Ints) -> Columns:
        part = copy(self)
        part.backward = replace(self.backward, table=self.backward.table.take(columns, axis=3))
        for name in ("domains", "clauses", "_places", "mask", "offsets", "_row_floors", "_row_noise"):
            setattr(part, name, getattr(self, name)[..., columns])
        return part
