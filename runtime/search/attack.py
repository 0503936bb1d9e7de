"""Looks for counterexamples: by sampling, and by projected gradient descent or, without a `Net`, local search.

Here every point is a column.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np

from propc.compiler import net
from propc.compiler.circuit import Circuit
from propc.compiler.evaluation import Evaluator, function_slope
from propc.runtime.search.problem import Problem
from propc.runtime.search.witness import Witnesses
from propc.speclang.numbers import Array, Bools, Floats, Ints

_FIRST_SECONDS, _MOST_SECONDS = 0.04, 0.3  # Of one run, by the estimates below.
_PRODUCT_SECONDS, _VALUE_SECONDS, _NODE_SECONDS = 4e-11, 2e-9, 1e-5
_WEIGHT_SECONDS = 4e-10  # Reading a weight, once for a whole batch.
_PASSES_PER_STEP = 2.5
_FIRST_SAMPLES, _MOST_SAMPLES, _SAMPLES_PER_START = 256, 4096, 16
_MOST_VALUES = 1 << 24  # In one batch.
_WIDE = 32  # With more free inputs than this, sampling finds little and descent needs many steps.
_HUGE = 1e30


class Attack:
    """Each run is larger than the last, up to a limit, so that easy cases stay quick."""

    def __init__(self, problem: Problem, witnesses: Witnesses) -> None:
        self._problem, self._witnesses = problem, witnesses
        self._random = np.random.default_rng(0)
        self._runs = self._rounds = 0
        self._search = _LocalSearch(problem, witnesses, self._random) if problem.no_rule else None
        self._surface: _Surface | None = None
        self._descent: _Descent | None = None
        self._is_wide = bool((problem.upper - problem.lower > 1e-12).sum(axis=1).max() > _WIDE)

    def run(self, goals: Bools, hints: tuple[Floats, Floats, Ints] | None = None) -> None:
        """Attack `goals`. `hints` are open parts of the region: lower and upper ends, and the box of each."""
        seconds, problem = min(_MOST_SECONDS, _FIRST_SECONDS * 2 ** min(self._runs, 8)), self._problem
        self._runs += 1
        if self._search:
            self._search.run(goals, seconds)
            return
        if self._descent is None or not self._descent.has_work(goals):
            whole = problem.lower, problem.upper, np.arange(len(problem.lower))
            self._descent = self._start(
                goals, hints if hints and len(hints[2]) and self._rounds % 2 == 0 else whole, seconds
            )
        if self._descent:
            self._descent.advance(goals, seconds)

    def descend_from(self, points: Array, boxes: Ints, goals: Bools) -> None:
        """A short descent from the rows of `points`, which lie in the region's `boxes`. Give the likeliest first."""
        if not (len(points) and _open(goals, self._witnesses).any()):
            return
        if self._search:
            self._search.try_points(points, boxes, goals, perf_counter() + _FIRST_SECONDS)
            return
        surface, steps = self._get_surface(), 12
        count = min(len(points), surface.affordable(2 * _FIRST_SECONDS, steps * _PASSES_PER_STEP))
        starts, boxes = points[:count].T.astype(surface.dtype), boxes[:count]
        _, clauses, margins = surface.probe(starts, boxes, goals)
        remaining = np.flatnonzero(_open(goals, self._witnesses))
        if len(remaining):
            targets = remaining[margins[remaining].argmin(axis=0)]
            active = _active_clauses(clauses, margins[targets, np.arange(count)])
            plan = _Plan(steps, 10 ** self._random.uniform(-2.5, -0.7, count), self._is_wide)
            _Descent(surface, starts, boxes, targets, active, plan, self._random).advance(goals, _MOST_SECONDS)

    def _get_surface(self) -> "_Surface":
        self._surface = self._surface or _Surface(self._problem, self._witnesses)
        return self._surface

    def _start(self, goals: Bools, parts: tuple[Floats, Floats, Ints], seconds: float) -> "_Descent | None":
        """Sample `parts`, and set out from the best samples."""
        surface, random, level = self._get_surface(), self._random, min(self._rounds, 8)
        self._rounds += 1
        samples = min(_MOST_SAMPLES, _FIRST_SAMPLES << level, surface.affordable(seconds, 4))
        steps = min(10 << level // 2 + (level > 0), 160) if self._is_wide else min(6 + 6 * level, 24)
        # A later descent may go on over several runs.
        count = surface.affordable(seconds * (1 + level), steps * _PASSES_PER_STEP)
        count = min(count, max((_FIRST_SAMPLES << min(level, 4)) // _SAMPLES_PER_START, int(goals.sum())))
        if self._is_wide:
            count = min(count, max(4 << level, int(goals.sum())), max(32, int(goals.sum())))
            samples = min(samples, 2 * count)
        chosen = random.integers(len(parts[2]), size=samples)
        points, boxes = _sample(parts[0][chosen], parts[1][chosen], random).astype(surface.dtype), parts[2][chosen]
        if not level:
            points[:, 0] = (parts[0][chosen[0]] + parts[1][chosen[0]]) / 2
        _, clauses, _ = surface.probe(points, boxes, goals)
        remaining = random.permutation(np.flatnonzero(_open(goals, self._witnesses)))[:count]
        if not len(remaining):
            return None
        targets, aims, picked = self._share_out(remaining, clauses, count, level)
        strides = random.uniform(-0.9, -0.3, len(aims)) if self._is_wide else random.uniform(-2, -0.5, len(aims))
        plan = _Plan(steps, 10**strides, self._is_wide)
        return _Descent(surface, points[:, picked], boxes[picked], targets, aims, plan, random)

    def _share_out(self, goals: Ints, clauses: Array, count: int, level: int) -> tuple[Ints, Ints, Ints]:
        """A goal, a clause under it and a sample for each start. Clauses that are close to failing get most."""
        lowest, starts = clauses.min(axis=1), []
        for goal in goals.tolist():
            own = np.flatnonzero(self._problem.clauses.under((np.arange(len(self._problem.case.goals)) == goal)[None]))
            own, share = own[np.argsort(lowest[own])], count // len(goals)
            ranks = (np.arange(share) + self._random.random() * (level > 0)) / share
            reach = len(own) if level % 2 else min(len(own), share)
            places, repeats = np.unique(
                (ranks ** (1 + level % 2 + (level == 0)) * reach).astype(np.int64), return_counts=True
            )
            for clause, times in zip(own[places].tolist(), repeats.tolist(), strict=True):
                starts += [(goal, clause, sample) for sample in np.resize(np.argsort(clauses[clause]), times).tolist()]
        targets, aims, samples = np.array(starts).T
        return targets, aims, samples


def _open(goals: Bools, witnesses: Witnesses) -> Bools:
    remaining = goals.copy()
    remaining[list(witnesses.found)] = False
    return remaining


def _sample(lower: Floats, upper: Floats, random: np.random.Generator) -> Floats:
    """A column for each box, of every kind from uniform to corners, since extremes often lie on or near the faces."""
    place = random.random(lower.shape, np.float32) * 2 - 1
    stretch = random.choice(np.array([1, 1, 1.2, 2, 100], np.float32), (len(lower), 1))
    return np.asarray((lower + upper) / 2 + (upper - lower) / 2 * np.clip(place * stretch, -1, 1)).T


def _active_clauses(clauses: Array, margins: Array) -> Ints:
    """A goal's margin is always that of one clause."""
    return np.asarray(np.abs(clauses - margins).argmin(axis=0))


class _Surface:
    """The margins as the attack sees them: quickly, in the model's own type, and with slopes where it is flat."""

    def __init__(self, problem: Problem, witnesses: Witnesses) -> None:
        self.problem, self.witnesses, self.dtype = problem, witnesses, problem.system.dtype
        network = _without_last_softmax(problem.system.net, problem.circuit)
        self._evaluator = Evaluator(network, self.dtype)
        products, self._values = 0, len(problem.circuit.entry_rows) + sum(map(len, problem.clauses.rows))
        for node in network.nodes:
            self._values += node.size
            if isinstance(node, net.Dense):
                products += node.size * network.weights[node.weight].shape[int(node.transposed)]
            elif isinstance(node, net.Conv):
                reads = node.size * network.weights[node.weight][0].size
                products, self._values = (
                    products + reads,
                    self._values + reads * node.groups // node.output_shape[0] // 2,
                )
        self._point_seconds = products * _PRODUCT_SECONDS + self._values * _VALUE_SECONDS
        weights = sum(weight.size for weight in network.weights.values())
        self._batch_seconds = len(network.nodes) * _NODE_SECONDS + weights * _WEIGHT_SECONDS

    def seconds(self, count: int) -> float:
        """An estimate for one pass. Unlike the clock, it makes the same attack every time."""
        return self._batch_seconds + count * self._point_seconds

    def affordable(self, seconds: float, passes: float) -> int:
        """How many points can make `passes` in that time. A batch is never so small that it mostly reads weights."""
        left = max(seconds / passes - self._batch_seconds, self._batch_seconds)
        return max(1, min(int(left / self._point_seconds), _MOST_VALUES // self._values))

    def forward(self, points: Array) -> tuple[Array, list[Array]]:
        outputs, values = self._evaluator.forward(points)
        return self.problem.rows.at(points, outputs), values

    def probe(self, points: Array, boxes: Ints, goals: Bools) -> tuple[Array, Array, Array]:
        """Offer `points` as witnesses. Returns the margins of the rows, the clauses and the goals."""
        rows = self.forward(points)[0]
        margins = self.problem.from_clauses(clauses := self.problem.clause_margins(rows))
        self.witnesses.offer(points.T, boxes, margins, goals)
        return rows, clauses, margins

    def gradient(self, values: list[Array], on_rows: Array, softness: Array) -> Array:
        on_inputs, on_outputs = self.problem.rows.gradients(on_rows)
        return np.asarray(on_inputs + self._evaluator.gradient(values, on_outputs, partial(_soft_slope, softness)))


def _soft_slope(softness: Array, node: net.Function, argument: Array, result: Array) -> Array:
    """`softness`, from 0 to 1 for each point, says how far to smooth what has no useful slope."""
    if node.name == "sign":
        width = np.abs(argument).mean(axis=0) * (0.15 + 0.5 * softness) + 1 / _HUGE
        return np.asarray(1 / (1 + (argument / width) ** 2) / width)
    # Half of the points keep the true slope, which is right where a floor only reduces an angle.
    slope, is_soft = function_slope(node, argument, result), softness > 0.5
    if node.name == "floor":
        return np.asarray(slope + is_soft)
    if node.name in ("sigmoid", "tanh"):
        return np.asarray(np.maximum(slope, 1 / (1 + np.abs(argument)) * 1e-6))
    if node.name == "reciprocal":  # The slope of its logarithm, where a softmax has saturated.
        return np.where(argument > 1e6, -1 / np.minimum(argument, _HUGE) * np.where(is_soft, 1, result), slope)
    return slope


def _without_last_softmax(network: net.Net, circuit: Circuit) -> net.Net:
    """Where the rows only compare the results of a softmax, its arguments keep their order and never saturate."""
    match network.nodes[-3:]:
        case [
            net.Function(name="exp") as powers,
            net.Dense(size=size) as total,
            net.Function(name="reciprocal") as last,
        ]:
            is_chain = (total.source, last.source) == (len(network.nodes) - 3, len(network.nodes) - 2)
            entries, columns = circuit.entries.nearest, circuit.entry_columns - circuit.input_size
            if (
                not is_chain
                or powers.size % size
                or not np.array_equal(circuit.entry_rows, np.arange(2 * len(circuit.offsets)) // 2)
            ):
                return network
            width = powers.size // size + 1
            is_order = (entries[::2] == -entries[1::2]) & (columns[::2] // width == columns[1::2] // width)
            if is_order.all() and (columns >= 0).all() and not circuit.offsets.nearest.any():
                # The exponentials are of each argument's differences from the others.
                nodes = (*network.nodes[:-3], net.Dense(size, powers.source, "mean", False))
                return replace(
                    network, nodes=nodes, weights={**network.weights, "mean": np.full((width - 1, 1), -1 / width)}
                )
    return network


@dataclass(frozen=True, slots=True)
class _Plan:
    steps: int
    strides: Floats  # Each point's first step, as a share of its box.
    is_annealed: bool  # Whether strides shrink on a schedule, and not by their success.


class _Descent:
    """Points that each lower one clause of one goal, by signed steps with momentum."""

    def __init__(
        self,
        surface: _Surface,
        points: Array,
        boxes: Ints,
        targets: Ints,
        aims: Ints,
        plan: _Plan,
        random: np.random.Generator,
    ) -> None:
        problem, dtype, count = surface.problem, surface.dtype, len(boxes)
        self._surface, self._boxes, self._targets, self._aims, self._plan = surface, boxes, targets, aims, plan
        self._lower, self._upper = (np.ascontiguousarray(end[boxes].T, dtype) for end in (problem.lower, problem.upper))
        self._widths, self._points = self._upper - self._lower, np.ascontiguousarray(points)
        self._strides, self._velocity = plan.strides.astype(dtype), np.zeros_like(self._points)
        self._momentum = random.choice(np.array([0.5, 0.7, 0.85] if plan.is_annealed else [0, 0, 0.5], dtype), count)
        self._softness = random.random(count).astype(dtype)
        self._best, self._best_margins = self._points.copy(), np.full((len(problem.case.goals), count), np.inf)
        self._lowest, self._steps_done = np.full(count, np.inf), 0
        self._members = self._rows_of_aims()

    def has_work(self, goals: Bools) -> bool:
        return self._steps_done < self._plan.steps and bool(_open(goals, self._surface.witnesses)[self._targets].any())

    def advance(self, goals: Bools, seconds: float) -> None:
        offer = partial(self._surface.witnesses.offer, self._best.T, self._boxes, self._best_margins, goals)
        has_offered = False
        for _ in range(math.ceil(seconds / _PASSES_PER_STEP / self._surface.seconds(len(self._boxes)))):
            self._step()
            if not has_offered and (self._best_margins[goals] < 0).any():
                offer()
                has_offered = True
            elif self._steps_done < self._plan.steps:
                continue
            if not self.has_work(goals):
                break
        offer()

    def _rows_of_aims(self) -> Ints:
        """Rows by points. A short clause repeats its rows."""
        clauses = [self._surface.problem.clauses.rows[aim] for aim in self._aims.tolist()]
        width = max(map(len, clauses))
        return np.array([clause + clause[:1] * (width - len(clause)) for clause in clauses]).T

    def _step(self) -> None:
        problem, columns = self._surface.problem, np.arange(len(self._boxes))
        rows, values = self._surface.forward(self._points)
        margins = problem.from_clauses(clauses := problem.clause_margins(rows))
        own, aimed = margins[self._targets, columns], clauses[self._aims, columns]
        improved = own < self._best_margins[self._targets, columns]
        self._best[:, improved], self._best_margins[:, improved] = self._points[:, improved], margins[:, improved]
        self._steps_done += 1
        if self._steps_done == self._plan.steps:
            return
        if (is_spent := (aimed < 0) & (own > 0)).any():  # The goal needs other clauses to fail too.
            self._aims = np.where(is_spent, _active_clauses(clauses, own), self._aims)
            self._members, aimed = self._rows_of_aims(), np.where(is_spent, own, aimed)
        if self._plan.is_annealed:
            strides = self._strides * (1 - (self._steps_done - 1) / self._plan.steps) ** 2
        else:
            self._strides *= np.where(aimed < self._lowest, 1.1, 0.55)
            strides, self._lowest = self._strides, np.minimum(self._lowest, aimed)
        # Every row of a clause must fail, so those near the highest share the gradient.
        on_rows = np.zeros(rows.shape, self._points.dtype)
        spread = np.abs(aimed) * self._softness + 1 / _HUGE
        on_rows[self._members, columns] = np.exp((rows[self._members, columns] - aimed) / spread)
        gradient = self._surface.gradient(values, on_rows, self._softness) * self._widths
        gradient[~np.isfinite(gradient)] = 0
        self._velocity *= self._momentum
        self._velocity += gradient / np.maximum(np.abs(gradient).max(axis=0), np.finfo(gradient.dtype).tiny)
        moved = self._points - strides * self._widths * np.sign(self._velocity)
        self._points = np.minimum(np.maximum(moved, self._lower), self._upper)


class _LocalSearch:
    """For models that can only be run: spreads points evenly, and varies each goal's best point."""

    def __init__(self, problem: Problem, witnesses: Witnesses, random: np.random.Generator) -> None:
        self._problem, self._witnesses, self._random = problem, witnesses, random
        self._free = np.flatnonzero((problem.upper - problem.lower > 1e-12 * np.abs(problem.upper)).any(axis=0))
        # The generalised golden ratio, whose powers make a sequence that leaves no large gap.
        ratio = 2.0
        for _ in range(30):
            ratio = (1 + ratio) ** (1 / (max(len(self._free), 1) + 1))
        self._leaps = ratio ** -np.arange(1.0, len(self._free) + 1)
        if len(self._free) > _WIDE:
            self._leaps = random.random(len(self._free))
        self._tries = self._spread = 0

    def run(self, goals: Bools, seconds: float) -> None:
        end = perf_counter() + seconds
        while (remaining := np.flatnonzero(_open(goals, self._witnesses))).size and perf_counter() < end:
            self._tries += 1
            # With few inputs, spreading can cover the region. With many, only variation gets anywhere.
            is_spread = self._tries == 1 or (self._tries % 4 == 0) == (len(self._free) > _WIDE)
            point, box = self._next_spread() if is_spread else self._varied(int(self._random.choice(remaining)))
            self._try(point, box, goals)

    def try_points(self, points: Array, boxes: Ints, goals: Bools, end: float) -> None:
        for point, box in zip(points, boxes.tolist(), strict=True):
            self._try(point, box, goals)
            if perf_counter() > end:
                return

    def _try(self, point: Array, box: int, goals: Bools) -> None:
        self._witnesses.offer(point[None], np.array([box]), self._problem.margins(point[None]), goals)

    def _next_spread(self) -> tuple[Floats, int]:
        turn, box = divmod(self._spread, len(self._problem.lower))
        self._spread += 1
        lower, upper = self._problem.lower[box], self._problem.upper[box]
        shares = np.full(len(lower), 0.5)
        shares[self._free] = np.clip(1.02 * ((0.5 + turn * self._leaps) % 1) - 0.01, 0, 1)
        return lower + shares * (upper - lower), box

    def _varied(self, goal: int) -> tuple[Floats, int]:
        """A run of neighbouring inputs, or a scattered set, moves by anything from a little to the whole box."""
        (point, box), random, size = self._witnesses.lowest_at[goal], self._random, len(self._free)
        lower, upper = self._problem.lower[box], self._problem.upper[box]
        count = min(size, math.ceil(max(size, 1) ** random.random() - random.random()))
        if random.random() < 0.5:
            moved, noise = np.roll(self._free, random.integers(size + 1))[:count], random.normal(size=1)
        else:
            moved, noise = random.choice(self._free, count, replace=False), random.normal(size=count)
        point = point.astype(np.float64)
        point[moved] += noise * (upper - lower)[moved] * 10 ** random.uniform(-2.5 if size <= _WIDE else -0.5, 0.7)
        return np.clip(point, lower, upper), box
