"""Decides what each run of the attack tries, and at what cost."""

from functools import partial
from time import perf_counter

import numpy as np

from propc.runtime.replay.problem import WIDE, Problem
from propc.runtime.replay.witness import Witnesses
from propc.runtime.search.attack.descent import PASSES_PER_STEP, Descent, Parts, Plan, active_clauses
from propc.runtime.search.attack.local_search import LocalSearch
from propc.runtime.search.attack.surface import Surface
from propc.speclang.numbers import Array, Bools, Floats, Ints

_FIRST_SECONDS, _MOST_SECONDS = 0.04, 0.3  # Of one run, as `Surface` estimates them.
_FIRST_STARTS, _MOST_SAMPLES = 16, 4096


class Attack:
    """Each run is larger than the last, up to a limit, so that easy cases stay quick."""

    def __init__(self, problem: Problem, witnesses: Witnesses) -> None:
        self._problem, self._witnesses = problem, witnesses
        self._random = np.random.default_rng(0)
        self._runs = self._rounds = 0
        self._search = LocalSearch(problem, witnesses, self._random) if problem.no_rule else None
        self._surface: Surface | None = None
        self._descent: Descent | None = None
        self._is_wide = problem.is_wide

    def run(self, goals: Bools, hints: Parts | None = None) -> None:
        """Attack `goals`. `hints` are open parts of the region: lower and upper ends, and the box of each."""
        seconds = min(_MOST_SECONDS, _FIRST_SECONDS * 2 ** min(self._runs, 8))
        self._runs += 1
        if self._search:
            self._search.run(goals, seconds)
            return
        if self._descent is None or not self._descent.has_work(goals):
            self._descent = self._start(goals, hints, seconds)
        if self._descent:
            self._descent.advance(goals, seconds)

    def descend_from(self, points: Array, boxes: Ints, goals: Bools) -> None:
        """A short descent from the rows of `points`, which lie in the region's `boxes`. Give the likeliest first."""
        if not (len(points) and self._witnesses.unbroken(goals).any()):
            return
        if self._search:
            self._search.try_points(points, boxes, goals, perf_counter() + _FIRST_SECONDS)
            return
        surface, steps = self._get_surface(), 12
        count = min(len(points), surface.affordable(2 * _FIRST_SECONDS, steps * PASSES_PER_STEP))
        starts, boxes = points[:count].T.astype(surface.dtype), boxes[:count]
        clauses, margins = surface.probe(starts, boxes, goals)
        remaining = np.flatnonzero(self._witnesses.unbroken(goals))
        if len(remaining):
            targets = remaining[margins[remaining].argmin(axis=0)]
            active = active_clauses(clauses, margins[targets, np.arange(count)])
            plan = Plan(steps, 10 ** self._random.uniform(-2.5, -0.7, count), self._is_wide, not self._is_wide)
            Descent(surface, starts, boxes, targets, active, plan, self._random).advance(goals, _MOST_SECONDS)

    def _get_surface(self) -> Surface:
        self._surface = self._surface or Surface(self._problem, self._witnesses)
        return self._surface

    def _start(self, goals: Bools, hints: Parts | None, seconds: float) -> Descent | None:
        """Sample, and set out from the best samples."""
        surface, random, turn = self._get_surface(), self._random, self._rounds
        self._rounds += 1
        level = min(turn, 8)
        if self._is_wide:
            steps, most = min(10 << (level + 1) // 2, 120), max(4 << min(level, 3), int(goals.sum()))
        else:
            steps, most = min(6 + 6 * level, 30), max(_FIRST_STARTS << min(level, 4), int(goals.sum()))
        # A later descent may go on over several runs.
        count = min(most, surface.affordable(seconds * (1 + level / 4), steps * PASSES_PER_STEP))
        samples = min(_MOST_SAMPLES, count * (2 if self._is_wide else 16), surface.affordable(seconds, 4))
        (lower, upper, boxes), reach = self._parts(turn, hints)
        chosen = random.integers(len(boxes), size=samples)
        points, boxes = _sample(lower[chosen], upper[chosen], random).astype(surface.dtype), boxes[chosen]
        if not turn:
            points[:, 0] = (lower[chosen[0]] + upper[chosen[0]]) / 2
        clauses, _ = surface.probe(points, boxes, goals)
        remaining, starts = np.flatnonzero(self._witnesses.unbroken(goals)), []
        if not len(remaining):
            return None
        favoured = partial(_favoured, focus=2 + turn % 3, shift=random.random() * (turn > 0))
        lowest = clauses.min(axis=1)
        if turn % 6 == 4 and not self._is_wide:
            # On a plateau the best samples lead nowhere, and a narrow dip lies among the outliers of either side.
            clauses = -np.abs(clauses - np.median(clauses, axis=1, keepdims=True))
        for goal, share in favoured(remaining, self._witnesses.lowest, count):
            own = np.flatnonzero(self._problem.clauses.under((np.arange(len(goals)) == goal)[None]))
            for clause, times in favoured(own, lowest, share):
                starts += [(goal, clause, sample) for sample in np.resize(np.argsort(clauses[clause]), times)]
        targets, aims, picked = np.array(starts).T
        strides = reach * 10 ** random.uniform(*((-0.5, -0.05) if self._is_wide else (-2.0, -0.5)), count)
        plan = Plan(steps, strides, self._is_wide or turn % 4 == 3, not self._is_wide)
        return Descent(surface, points[:, picked], boxes[picked], targets, aims, plan, random)

    def _parts(self, turn: int, hints: Parts | None) -> tuple[Parts, float]:
        """Where to sample: the region, its open parts, or around the last descent's ends. And how far to stride."""
        if turn % 3 == 2 and self._descent:
            reach = 10 ** self._random.uniform(*((-0.7, -0.2) if self._is_wide else (-2, -0.5)))
            return self._descent.surroundings(reach), reach
        if turn % 2 and hints and len(hints[2]):
            return hints, 1
        return (self._problem.lower, self._problem.upper, np.arange(len(self._problem.lower))), 1


def _favoured(items: Ints, values: Array, count: int, focus: int, shift: float) -> list[tuple[int, int]]:
    """Shares `count` among `items`. Those with the lowest values get most, and more so the higher `focus` is."""
    ranked = items[np.argsort(values[items])]
    spare = count - len(items) if count >= 2 * len(items) or (count >= len(items) > WIDE) else count
    draws = (((np.arange(spare) + shift) / spare) ** focus * min(len(items), count**focus)).astype(np.int64)
    shares = np.bincount(draws, minlength=len(items)) + (spare < count)
    return list(zip(ranked[shares > 0].tolist(), shares[shares > 0].tolist(), strict=True))


def _sample(lower: Floats, upper: Floats, random: np.random.Generator) -> Floats:
    """A column for each box, of every kind from uniform to corners, since extremes often lie on or near the faces."""
    place = random.random(lower.shape, np.float32) * 2 - 1
    stretch = random.choice(np.array([1, 1, 1.2, 2, 100], np.float32), (len(lower), 1))
    # In a quarter of them, each input is near an end, near the middle or anywhere, whatever the others do.
    mixed = place[::4]
    mixed *= random.choice(np.array([0.1, 1, 100, 100], np.float32), mixed.shape)
    return np.asarray((lower + upper) / 2 + (upper - lower) / 2 * np.clip(place * stretch, -1, 1)).T
