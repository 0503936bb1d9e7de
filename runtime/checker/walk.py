"""Bounds on every variable of a network, for a batch of domains."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.forms import CENTRE, RADIUS, bent, of_inputs, spread, through
from propc.runtime.checker.lines import DEFAULT, FIELDS, LEAST, LOWER, MOST, NOISE, UPPER, Rounding, draw
from propc.runtime.checker.network import Linear, Network, Nonlinear
from propc.runtime.checker.passes import Pass, needed_elements
from propc.runtime.clock import Deadline
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Array, Bools, Floats, Ints
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.runtime.checker.chains import Chain

TINY = 1e-100  # Taken off every bound in floats, for the checker's own underflow.
_HUGE = 1e200
_FORMATS = {
    "real": (0.0, 1e-290, _HUGE),
    "float32": (2.0**-24, 2.0**-100, 2.0**127),
    "float64": (2.0**-53, 1e-290, _HUGE),
}
_CHUNK_ENTRIES, _FEWEST_ROWS = 1 << 16, 192
_SMALL_STEP = 128
SIZE = 2


class Effort(NamedTuple):
    """How hard to work on bounds. Any effort is sound."""

    passes: int  # 0 for forward bounds alone. Each pass after the first improves the slopes.
    on_stable: bool = False  # Whether to bound active ReLUs too, which lessens the noise.
    on_rows: bool = False  # Whether to bound the rows from below as well, which is all that an easy clause needs.

    def rates(self) -> Floats:
        return np.asarray((3.0 if self.passes < 4 else 1.0) * 0.75 ** np.arange(self.passes - 1))


class Walk(Sealed):
    def __init__(self, network: Network, arithmetic: Arithmetic, exactly: bool = False) -> None:
        self.network, (unit, floor, limit) = network, _FORMATS[arithmetic]
        self._is_compiled = False
        self._is_narrow = all(step.size <= _SMALL_STEP for step in network.steps[:-2])
        terms = sum(s.size * (1 + len(s.sources)) + getattr(s, "roundings", 0) for s in network.steps)
        if exactly:
            self.rounding = Rounding(Fraction(unit), 0, Fraction(floor) if unit else 0, limit)
        else:
            self.rounding = Rounding(unit, (terms + 64) * 2.0**-50, floor, limit)

    @property
    def is_compiled(self) -> bool:
        return self._is_compiled

    def use_compiled_loops(self) -> None:
        """For when there are enough domains to repay loading them."""
        self._is_compiled = True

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
        intervals: dict[int, Array] = {}  # With a third part, SIZE: the same sums over absolute values.
        reaches: list[Array] = []
        first = None if ends.dtype == object else of_inputs(table[:NOISE, : steps[0].size], rounding.own)
        forms = {} if first is None or (self._is_narrow and effort.passes) else {0: first}
        for place, step in enumerate(steps):
            sources, affine = [intervals[s] for s in step.sources], [forms[s] for s in step.sources if forms]
            if isinstance(step, Linear):
                value = intervals[place] = through(step, sources, 3, slice(RADIUS, SIZE + 1), ends)
                if step.envelope:
                    value[:, SIZE] = through(step.envelope, sources, 3, slice(RADIUS, SIZE + 1), ends)[:, SIZE]
                bias = (step.envelope or step).bias
                value[:, SIZE] += 0 if bias is None else np.abs(bias)[:, None]
                if forms:
                    forms[place] = through(step, affine, forms[0].shape[1], slice(RADIUS, RADIUS + 1), ends)
            else:
                for source, operand in zip(step.sources, step.operands, strict=False):
                    own, share = table[:, operand], max(self._roundings[source], step.kind != "same") * rounding.unit
                    finite &= share < 0.25
                    noise = (share + 2 * share * share + rounding.own) * intervals[source][:, SIZE]
                    own[NOISE] = np.where(finite, np.maximum(own[NOISE], noise), np.inf)
                    _narrow(own, intervals[source][:, CENTRE], intervals[source][:, RADIUS])
                    if forms:
                        _narrow(own, forms[source][:, CENTRE], spread(forms[source]))
                    is_wanted = step.kind != "same" or (effort.on_rows and step is steps[-1])
                    if effort.passes and is_wanted and self._mixings[source] > 1:
                        self._substitute(step, source, own, table, alive, effort, deadline)
                low, high = draw(step, table, rounding)
                value = intervals[place] = np.stack(
                    [(low + high) * half, (high - low) * half, np.maximum(-low, high)], 1
                )
                alive[step.operands[0]] = (table[MOST, step.operands[0]] != 0).any(axis=1)
                if affine:
                    forms[place] = bent(step, affine, table, rounding.own)
            reaches.append(reach := step.reach([reaches[source] for source in step.sources], value[:, SIZE]))
            value[:, SIZE] += rounding.floor * reach
            finite &= (value[:, SIZE] < rounding.limit).all(axis=0) & (reach < rounding.limit)
            for source in {source for source in step.sources if source and last_use[source] == place}:
                intervals.pop(source), forms.pop(source, None)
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
        """Improve the ends in `own`. In a large step, the end that may show a ReLU to be stable goes first."""
        is_lower = np.array([True, False])[:, None, None]
        first = (own[LOWER] + own[UPPER] > 0) == is_lower
        turns = [first | True] if step.size <= _SMALL_STEP else [first, ~first]
        for sides in [(first | True) & is_lower] if step.kind == "same" else turns:
            wanted = np.isfinite(own[NOISE]) & (own[UPPER] - own[LOWER] > 4 * own[NOISE])
            if step.size > _SMALL_STEP:
                wanted &= self._is_relevant[step.operands[0], None]
            if step.kind == "relu":
                wanted &= (own[UPPER] > 0) & ((own[LOWER] < 0) | effort.on_stable)
            bounds, rates = np.full(sides.shape, -np.inf), effort.rates()
            if self.is_compiled and (chain := self._chain) and step.first in chain.firsts[:-1]:
                from propc.runtime.checker.chains import substitute

                substitute(chain, int(np.searchsorted(chain.firsts, step.first)), table, wanted, rates, bounds)
            else:
                for picks, domains, side in self._chunks(source, sides & wanted):
                    if deadline and deadline.passed:
                        break
                    elements, places = np.unique(picks, return_inverse=True)
                    objective = np.zeros((len(elements), *picks.shape))
                    objective[places.reshape(picks.shape), *np.indices(picks.shape, sparse=True)] = 1 - 2 * side
                    earlier = table if len(domains) == table.shape[2] else table[:, : step.first].take(domains, axis=2)
                    backward = Pass.of(self.network, earlier, alive, source, elements)
                    bounds[side, picks, domains] = _climb(backward, objective, rates)
            bounds = np.where(sides & wanted & np.isfinite(bounds), bounds - own[NOISE] - TINY, -np.inf)
            own[LOWER], own[UPPER] = np.fmax(own[LOWER], bounds[LOWER]), np.fmin(own[UPPER], -bounds[UPPER])

    def _chunks(self, source: int, wanted: Bools) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Elements, domains and sides, to be bounded together. Unwanted ones fill up a domain's last chunk."""
        order = np.argsort(self._positions[source], kind="stable")
        width = max(step.size for step in self.network.steps[: source + 1])
        ranked = np.argsort(~wanted[:, order].swapaxes(0, 1).reshape(2 * len(order), -1), axis=0, kind="stable")
        counts, stop = wanted.sum(axis=(0, 1)), 0
        while len(domains := np.flatnonzero(counts > stop)):
            room = max(_FEWEST_ROWS // len(domains), _CHUNK_ENTRIES // (width * len(domains)), 4)
            start, stop = stop, min(stop + room, int(counts.max()))
            places, side = np.divmod(ranked[start:stop, domains], 2)
            yield order[places], domains, side

    @cached_property
    def _is_relevant(self) -> Bools:
        """By variable: whether any row depends on it."""
        everything, top = np.ones(self.network.variables, np.bool_), len(self.network.steps) - 1
        needed = needed_elements(self.network, everything, top, np.arange(self.network.steps[top].size), None)[0]
        is_relevant = ~everything
        for place, elements in needed.items():
            if isinstance(step := self.network.steps[place], Nonlinear):
                is_relevant[step.first + elements] = True
        return is_relevant

    @cached_property
    def _chain(self) -> Chain | None:
        from propc.runtime.checker.chains import as_chain

        return as_chain(self.network)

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
                elif isinstance(matrix, Convolution):
                    position = np.resize(found[source][matrix.reads.max(axis=0)], step.size)
                elif not isinstance(matrix, np.ndarray):
                    rows = np.flatnonzero(np.diff(matrix.indptr))
                    position[rows] = np.maximum(position[rows], found[source][matrix.indices[matrix.indptr[rows]]])
            found.append(position)
        return found


def _narrow(own: Array, centre: Array, radius: Array) -> None:
    radius = radius + own[NOISE]
    is_known = np.abs(centre) + radius < np.inf
    own[LOWER] = np.where(is_known, np.maximum(own[LOWER], centre - radius), own[LOWER])
    own[UPPER] = np.where(is_known, np.minimum(own[UPPER], centre + radius), own[UPPER])


def _climb(backward: Pass, objective: Floats, rates: Floats) -> Floats:
    table = backward.table
    slopes = table[DEFAULT]
    best = (result := backward.run(objective, slopes)).bounds
    for rate in rates if (table[LEAST] < table[MOST]).any() else ():
        change = backward.worst_point(result, slopes)[0]
        change *= rate / (table[UPPER] - table[LOWER] + TINY)
        change *= backward.weights(result) > 0
        slopes = (slopes + change).clip(table[LEAST], table[MOST])
        best = np.fmax(best, (result := backward.run(objective, slopes)).bounds)
    return best
