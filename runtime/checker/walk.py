"""Bounds on every variable of a network, for a batch of domains."""

from __future__ import annotations

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from propc.runtime.checker.lines import DEFAULT, FIELDS, LEAST, LOWER, MOST, NOISE, UPPER, Rounding, draw
from propc.runtime.checker.network import Linear, Network, Nonlinear, times
from propc.runtime.checker.passes import Pass
from propc.runtime.clock import Deadline
from propc.speclang.numbers import Array, Bools, Floats, Ints
from propc.speclang.spec import Arithmetic

TINY = 1e-100  # Taken off every bound in floats, for the checker's own underflow.
_HUGE = 1e200
_FORMATS = {
    "real": (0.0, 1e-290, _HUGE),
    "float32": (2.0**-24, 2.0**-100, 2.0**127),
    "float64": (2.0**-53, 1e-290, _HUGE),
}
_CHUNK_ENTRIES, _FEWEST_ROWS = 1 << 16, 192
_SLOPE_RATE, _SLOPE_DECAY = 3.0, 0.75


class Effort(NamedTuple):
    """How hard to work on bounds. Any effort is sound."""

    passes: int  # 0 for intervals alone. Each pass after the first improves the slopes.
    on_stable: bool = False  # Whether to bound active ReLUs too, which lessens the noise.


class Walk:
    def __init__(self, network: Network, arithmetic: Arithmetic, exactly: bool = False) -> None:
        self.network, (unit, floor, limit) = network, _FORMATS[arithmetic]
        terms = sum(s.size * (1 + len(s.sources)) + getattr(s, "roundings", 0) for s in network.steps)
        self.rounding = Rounding(unit, (terms + 64) * 2.0**-50, floor, limit)
        if exactly:
            self.rounding = Rounding(Fraction(unit), 0, Fraction(floor) if unit else 0, limit)

    def with_lines(self, ends: Array) -> Array:
        """The table for LOWER, UPPER and NOISE as they are."""
        table = np.concatenate([ends, np.zeros((FIELDS - len(ends), *ends.shape[1:]), ends.dtype)])
        for step in self.network.steps:
            if isinstance(step, Nonlinear):
                draw(step, table, self.rounding)
        return table

    def tightened(self, ends: Array, effort: Effort, deadline: Deadline | None = None) -> Array:
        """The table for domains that lie within `ends`. Its NOISE is at least theirs, and infinite from the step on
        where a domain may overflow.
        """
        steps, rounding, count = self.network.steps, self.rounding, ends.shape[2]
        table = np.concatenate([ends, np.zeros((FIELDS - len(ends), *ends.shape[1:]), ends.dtype)])
        half = Fraction(1, 2) if ends.dtype == object else 0.5
        finite, alive = np.ones(count, np.bool_), np.ones(self.network.variables, np.bool_)
        last_use = {source: place for place, step in enumerate(steps) for source in step.sources}
        # By step: centre, radius and magnitude. The last is the same sums over absolute values.
        values: dict[int, Array] = {}
        for place, step in enumerate(steps):
            value = values[place] = np.zeros((step.size, 3, count), ends.dtype)
            if isinstance(step, Linear):
                for source, matrix, magnitudes in zip(step.sources, step.matrices, step.magnitudes, strict=True):
                    value[:, 0] += times(matrix, values[source][:, 0])
                    value[:, 1:] += times(magnitudes, values[source][:, 1:])
                if step.bias is not None:
                    value[:, 0] += step.bias[:, None]
                    value[:, 2] += np.abs(step.bias)[:, None]
            else:
                for source, operand in zip(step.sources, step.operands, strict=False):
                    own, (centre, radius, size) = table[:, operand], values[source].swapaxes(0, 1)
                    share = max(self._roundings[source], step.kind != "same") * rounding.unit
                    finite &= share < 0.25
                    noise = (share + 2 * share * share + rounding.own) * size
                    own[NOISE] = np.where(finite, np.maximum(own[NOISE], noise), np.inf)
                    own[LOWER] = np.where(finite, np.maximum(own[LOWER], centre - radius - own[NOISE]), own[LOWER])
                    own[UPPER] = np.where(finite, np.minimum(own[UPPER], centre + radius + own[NOISE]), own[UPPER])
                    if effort.passes and step.kind != "same" and self._mixings[source] > 1:
                        self._substitute(step, source, own, table, alive, effort, deadline)
                low, high = draw(step, table, rounding)
                value[:, 0], value[:, 1], value[:, 2] = (low + high) * half, (high - low) * half, np.maximum(-low, high)
                alive[step.operands[0]] = (table[MOST, step.operands[0]] != 0).any(axis=1)
            # Underflow may strike a product, an operand, or a weight that a runtime has folded.
            value[:, 2] += rounding.floor * (1 + sum(values[s][:, 2].max(axis=0, initial=0) for s in step.sources))
            finite &= (np.abs(value) < rounding.limit).all(axis=(0, 1))
            for source in {source for source in step.sources if last_use[source] == place}:
                del values[source]
        return table

    def _substitute(
        self,
        step: Nonlinear,
        source: int,
        own: Array,
        table: Array,
        alive: Bools,
        effort: Effort,
        deadline: Deadline | None,
    ) -> None:
        """Improve the ends in `own`. The end that may show a ReLU to be stable goes first, and may spare the other."""
        order, count = np.argsort(self._positions[source], kind="stable"), own.shape[2]
        width = max(other.size for other in self.network.steps[: source + 1])
        first = np.where(own[LOWER] + own[UPPER] > 0, 1.0, -1.0)
        is_small = width * step.size * count <= 2 * _CHUNK_ENTRIES
        for signs in [np.stack([first, -first])] if is_small else [first[None], -first[None]]:
            wanted = np.isfinite(own[NOISE]) & (own[UPPER] - own[LOWER] > 4 * own[NOISE])
            if step.kind == "relu":
                wanted &= (own[UPPER] > 0) & ((own[LOWER] < 0) | effort.on_stable)
            # Each domain's wanted elements come first, in `order`. Others fill up its last chunk.
            counts, ranked = wanted.sum(axis=0), order[np.argsort(~wanted[order], axis=0, kind="stable")]
            stop = 0
            while len(domains := np.flatnonzero(counts > stop)) and not (deadline and deadline.passed):
                room = max(_FEWEST_ROWS // len(domains), _CHUNK_ENTRIES // (width * len(domains) * len(signs)), 2)
                picks = ranked[stop : (stop := min(stop + room, counts.max())), domains]
                sign, picks = np.concatenate(signs[:, picks, domains]), np.tile(picks, (len(signs), 1))
                elements, places = np.unique(picks, return_inverse=True)
                objective = np.zeros((len(elements), *picks.shape))
                objective[places.reshape(picks.shape), *np.indices(picks.shape, sparse=True)] = sign
                earlier = table if len(domains) == count else table[:, : step.first].take(domains, axis=2)
                bounds = _climb(Pass.of(self.network, earlier, alive, source, elements), objective, effort.passes)
                bounds = bounds - own[NOISE, picks, domains] - TINY
                for end, side, better in ((LOWER, 1, np.maximum), (UPPER, -1, np.minimum)):
                    k, d = np.nonzero((sign == side) & np.isfinite(bounds))
                    at = end, picks[k, d], domains[d]
                    own[at] = better(own[at], side * bounds[k, d])

    @cached_property
    def _roundings(self) -> list[int]:
        """By step: how often a term may have been rounded since the last nonlinear step, whatever the order."""
        counts: list[int] = []
        for step in self.network.steps:
            if isinstance(step, Nonlinear):
                counts.append(int(step.kind == "product"))
            else:
                before = [counts[source] for source in step.sources]
                counts.append(step.roundings + (sum(before) if step.roundings else max(before, default=0)))
        return counts

    @cached_property
    def _mixings(self) -> list[int]:
        """By step: how often values have been mixed or bent. Intervals are as good as any bound up to one."""
        counts: list[int] = []
        for step in self.network.steps:
            before = [counts[source] for source in step.sources if counts[source] >= 0]
            mixes = bool(step.sources) and (isinstance(step, Nonlinear) or step.roundings > 2 or len(before) > 1)
            counts.append(max(before) + mixes if before else -isinstance(step, Linear))
        return counts

    @cached_property
    def _positions(self) -> list[Ints]:
        """By step: an input that each element depends on. Elements that are near in this share most of their work."""
        found = [np.arange(self.network.steps[0].size)]
        for step in self.network.steps[1:]:
            position = np.zeros(step.size, np.int64)
            for source, matrix in zip(step.sources, getattr(step, "matrices", [None]), strict=False):
                if matrix is None or matrix.ndim == 1:
                    position = np.maximum(position, found[source])
                elif not isinstance(matrix, np.ndarray):
                    rows = np.flatnonzero(np.diff(matrix.indptr))
                    position[rows] = np.maximum(position[rows], found[source][matrix.indices[matrix.indptr[rows]]])
            found.append(position)
        return found


def _climb(backward: Pass, objective: Floats, passes: int) -> Floats:
    table, best = backward.table, np.full(objective.shape[1:], -np.inf)
    slopes, rate = table[DEFAULT], _SLOPE_RATE if passes < 4 else 1.0
    for remaining in reversed(range(passes if (table[LEAST] < table[MOST]).any() else 1)):
        result = backward.run(objective, slopes)
        best = np.fmax(best, result.bounds)
        if remaining:
            change = backward.worst_point(result, slopes)[0] * (rate / (table[UPPER] - table[LOWER] + TINY))
            change *= backward.weights(result) > 0
            slopes, rate = (slopes + change).clip(table[LEAST], table[MOST]), rate * _SLOPE_DECAY
    return best
