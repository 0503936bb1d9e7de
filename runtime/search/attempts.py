"""Tries to show the open clauses of some domains, and finds out what to do where that fails."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from propc.compiler.evaluation import Evaluator
from propc.runtime.checker.audit import MOST_ENTRIES, Audit
from propc.runtime.checker.lines import LOWER, NOISE, UPPER
from propc.runtime.checker.steps import Prove, ProveExactly
from propc.runtime.checker.walk import Effort
from propc.runtime.replay import samples
from propc.runtime.search.hints import Columns, Hints, Start
from propc.runtime.search.programs import solved
from propc.runtime.search.scores import best_neurons, input_scores, slack, worst_inputs
from propc.speclang.numbers import Bools, Floats, Ints, are_free

_STEPS, _MOST_COLUMNS = 21, 1024
_EXACT_FAILURES = 24  # Fractions are slow, so they get only this many tries in vain.
_STALLED = 0.97  # A bound that keeps more of its parent's miss than this.
_NEAR = 8  # A value within this many times the rounding allowance may be a tie.


@dataclass(slots=True)
class Node:
    domain: int
    root: int
    goals: Bools  # Those still to prove here.
    share: float  # Of the region, counting each split as a half.
    effort: Effort | None  # For its bounds, unless it keeps those that it has.
    parent_bound: float = -np.inf
    guide: int = -1
    guided_leaves: int = 0  # Those below the last ancestor that was bounded.
    cuts: tuple[tuple[int, int], ...] = ()  # The neurons split so far, each with 1 if it is above the cut, else -1.
    starts: dict[int, Start] = field(default_factory=dict)  # By clause.


def domains_of(nodes: Sequence[Node]) -> Ints:
    return np.array([node.domain for node in nodes], np.int64)


def goal_margins(audit: Audit, inputs: Floats, outputs: Floats, roots: Ints) -> Floats:
    """Goals by points, each in one of the claim's `roots`."""
    return samples.goal_margins(audit.claim, audit.walk.network, inputs, outputs, roots)


class Setback(NamedTuple):
    """A point at which no bound shows a goal."""

    margin: float  # Of the imported network there.
    rounding_error: float  # What the bound gives away for rounding. Infinite if it cannot rule out an overflow.


@dataclass(slots=True)
class Failure:
    node: Node
    bound: float
    probe: Floats  # Where the weakest clause is likeliest to fail.
    margins: Floats  # By goal, at the probe.
    hopeless: Bools  # The goals that no bound can get past the probe.
    rounding_error: float = 0.0
    is_noisy: bool = False  # Whether rounding has a real share in the miss.
    is_changed: bool = False  # Whether the clause has been shown after all.
    variable: int = -1  # Where to split, if anywhere.
    cut: float = 0.0


class Attempts:
    def __init__(self, audit: Audit, evaluator: Evaluator, device: str) -> None:
        self._audit, self._evaluator, self._device = audit, evaluator, device
        logic, self._exact_failures = audit.claim.logic, 0
        below = [{clause} for clause in range(len(logic.clauses))]
        for options in (*logic.choices, *([goal] for goal in logic.goals)):
            below.append(set().union(*(below[item] for option in options for item in option.tolist())))
        self._clauses_of = [np.array(sorted(clauses), np.int64) for clauses in below[-len(logic.goals) :]]
        self._inputs = audit.walk.network.steps[0].size
        self._last: Columns | None = None

    def prove_at_a_glance(self, nodes: Sequence[Node]) -> None:
        """Show the clauses that have a row whose lower end is positive, which takes no backward pass."""
        audit, logic, domains = self._audit, self._audit.claim.logic, domains_of(nodes)
        ends = audit.ends(domains)[:, audit.walk.network.variables - len(logic.rows) :]
        floors = ends[LOWER] - 2 * ends[NOISE] + audit.claim.offsets[:, audit.roots[audit.roots_of(domains)]]
        pairs = [np.zeros((3, 0), np.int64)]  # Each has a domain, a clause, and the place of its best row.
        for clause, is_open in enumerate(audit.clause_floors(domains) < 0):
            own = floors[logic.clauses[clause]]
            if len(places := np.flatnonzero(is_open & (own > 0).any(axis=0))):
                pairs.append(np.stack([domains[places], np.full(len(places), clause), own[:, places].argmax(axis=0)]))
        joined, room = np.hstack(pairs), max(1, MOST_ENTRIES // audit.walk.network.variables)
        for start in range(0, joined.shape[1], room):
            chosen, clauses, rows = joined[:, start : start + room]
            mixes, no_hints = np.arange(rows.max() + 1)[:, None] == rows, (rows[:0], np.zeros((0, len(rows))))
            audit.apply(Prove(chosen, clauses, mixes.astype(np.float32), *no_hints, *no_hints))

    def prove(self, nodes: Sequence[Node], steps: int = _STEPS) -> dict[int, tuple[float, int]]:
        """Returns, by domain, the lowest bound that fell short and its clause."""
        is_open = self._audit.clause_floors(domains_of(nodes)).T < 0
        pairs = [
            (node, clause)
            for node, own in zip(nodes, is_open, strict=True)
            for clause in {c for goal in np.flatnonzero(node.goals) for c in self._clauses_of[goal].tolist() if own[c]}
        ]
        room = max(1, min(_MOST_COLUMNS, MOST_ENTRIES // 2 // self._audit.walk.network.variables))
        left: dict[int, tuple[float, int]] = {}
        for part in (pairs[start : start + room] for start in range(0, len(pairs), room)):
            if self._audit.deadline and self._audit.deadline.passed:
                break
            columns = self._last = self._columns(part)
            hints = columns.first_hints([node.starts.get(clause) for node, clause in part])
            hints, bounds = columns.climb(hints, steps, self._device)
            tried = np.flatnonzero(bounds > 0)
            failed = np.delete(np.arange(len(part)), tried[self._audit.apply(columns.step(hints, tried))])
            for place, start in zip(failed.tolist(), columns.starts(hints, failed), strict=True):
                (node, clause), miss = part[place], min(float(bounds[place]), 0.0)
                node.starts = node.starts | {clause: start}
                left[node.domain] = min((miss, clause), left.get(node.domain, (np.inf, 0)))
        return left

    def _columns(self, pairs: Sequence[tuple[Node, int]]) -> Columns:
        domains, clauses = domains_of([node for node, _ in pairs]), np.array([clause for _, clause in pairs], np.int64)
        distinct, places = np.unique(domains, return_inverse=True)
        table = self._audit.walk.with_lines(self._audit.ends(distinct))
        kept = np.zeros(table.shape[1], np.bool_)
        kept[[variable for node, _ in pairs for variable, _ in node.cuts]] = True
        return Columns(self._audit, table.take(places, axis=2), domains, clauses, kept)

    def examine(
        self, nodes: Sequence[Node], left: dict[int, tuple[float, int]], splits_inputs: bool | None
    ) -> list[Failure]:
        """For each node, by its weakest clause. No split is chosen if `splits_inputs` is None."""
        if not nodes:
            return []
        pairs = [(node, left.get(node.domain, (0.0, 0))[1]) for node in nodes]
        last, self._last = self._last, None
        known = (
            {pair: k for k, pair in enumerate(zip(last.domains.tolist(), last.clauses.tolist(), strict=True))}
            if last
            else {}
        )
        places = [known.get((node.domain, clause), -1) for node, clause in pairs]
        columns = last.take(np.array(places)) if last and min(places) >= 0 else self._columns(pairs)
        hints = columns.first_hints([node.starts.get(clause) for node, clause in pairs])
        bounds, noise, result = columns.bound(hints)
        ends = self._audit.ends(columns.domains)
        lower, upper = ends[LOWER, : self._inputs], ends[UPPER, : self._inputs]
        probes, costs = worst_inputs(columns.backward, result, lower, upper), np.nan_to_num(slack(columns, result))
        is_finite, is_changed = np.isfinite(ends[NOISE]).all(axis=0), np.zeros(len(nodes), np.bool_)
        is_linear = is_finite & ~(costs > 0).any(axis=0)

        for place in np.flatnonzero(is_linear).tolist():
            if nodes[place].cuts or columns.mask[:, place].sum() > 1:
                column, (cuts, signs) = columns.take(np.array([place])), np.reshape(nodes[place].cuts, (-1, 2)).T
                if solution := solved(column, cuts.astype(np.int64), signs.astype(np.float64), probes[:, place]):
                    own, probes[:, place] = solution
                    is_changed[place] = len(self._audit.apply(column.step(own, np.zeros(1, np.int64))))
                    hints.mixes[:, place], hints.multipliers[:, place] = own.mixes[:, 0], own.multipliers[:, 0]
                    bounds[place] = column.bound(own)[0][0]
        roots = self._audit.roots[self._audit.roots_of(columns.domains)]
        margins = goal_margins(self._audit, probes, self._evaluator.forward(probes)[0], roots)
        lowest = np.where(np.array([node.goals for node in nodes]).T, margins, np.inf).min(axis=0)
        near = _NEAR * noise + 1e-90
        is_tie = is_finite & ~is_changed & (lowest >= -near) & ((lowest <= near) | (bounds >= -near))
        is_changed |= self._prove_ties(columns, hints, is_tie)

        hopeless = (margins <= 0) | ((margins <= noise + 1e-90) & (margins - bounds <= 3 * noise + 1e-90) & is_finite)
        if not is_finite.all():
            hopeless[:, ~is_finite] |= self._overflows(probes[:, ~is_finite])
        failures = [
            Failure(
                node,
                bounds[k],
                probes[:, k],
                margins[:, k],
                hopeless[:, k] & ~is_changed[k],
                noise[k] if is_finite[k] else np.inf,
                noise[k] > -0.05 * bounds[k],
                is_changed[k],
            )
            for k, node in enumerate(nodes)
        ]
        if splits_inputs is None:
            return failures
        middles = lower / 2 + upper / 2
        widths = (upper - lower) * ((lower < middles) & (middles < upper))
        scores = input_scores(columns, costs, self._inputs) * (widths > 0) * is_finite if splits_inputs else 0 * widths
        # Scores can keep choosing one input in vain. Then the one that has been cut least gets its turn.
        is_stalled = bounds < _STALLED * np.array([node.parent_bound for node in nodes])
        shares = np.nan_to_num(widths / np.diff(self._audit.claim.root_ends[roots], axis=1)[:, 0].T)
        shares *= (scores > 0) | ~scores.any(axis=0)
        axes = np.where(scores.any(axis=0) & ~is_stalled, scores, shares * (widths > 1e-9 * widths.max(axis=0))).argmax(
            axis=0
        )
        variables, cuts = np.where(widths.any(axis=0), axes, -1), middles[axes, np.arange(len(nodes))]
        if not splits_inputs and (by_neuron := is_finite & ~is_linear).any():
            neurons, own_cuts = best_neurons(columns, hints, result, costs)
            variables, cuts = np.where(by_neuron, neurons, variables), np.where(by_neuron, own_cuts, cuts)
        for failure, variable, cut in zip(failures, variables.tolist(), cuts.tolist(), strict=True):
            failure.variable, failure.cut = variable, cut
        return failures

    def bisections(self, nodes: Sequence[Node]) -> list[Failure] | None:
        """If each node has one free input, there is no choice of split, and so no need for a backward pass."""
        audit, domains = self._audit, domains_of(nodes)
        lower, upper = audit.ends(domains)[:NOISE, : self._inputs]
        if not nodes or ((is_free := are_free(lower, upper)).sum(axis=0) != 1).any():
            return None
        middles, roots = lower / 2 + upper / 2, audit.roots[audit.roots_of(domains)]
        margins, axes = goal_margins(audit, middles, self._evaluator.forward(middles)[0], roots), is_free.argmax(axis=0)
        return [
            Failure(
                node,
                -np.inf,
                middles[:, k],
                margins[:, k],
                margins[:, k] <= 0,
                variable=axes[k],
                cut=middles[axes[k], k],
            )
            for k, node in enumerate(nodes)
        ]

    def _overflows(self, points: Floats) -> Bools:
        ends = np.zeros((3, self._audit.walk.network.variables, points.shape[1]))
        ends[LOWER], ends[UPPER], ends[:NOISE, : self._inputs] = -np.inf, np.inf, points
        return np.asarray(~np.isfinite(self._audit.walk.tightened(ends, Effort(1, True))[NOISE]).all(axis=0))

    def _prove_ties(self, columns: Columns, hints: Hints, is_tie: Bools) -> Bools:
        """A tie needs hints that are exactly right, so round ones are tried: in floats, and then in fractions."""
        shown, deadline = np.zeros_like(is_tie), self._audit.deadline
        if not is_tie.any() or self._exact_failures >= _EXACT_FAILURES:
            return shown
        scale = np.maximum(hints.mixes.max(axis=0, initial=0), 1e-30)
        mixes = [np.rint(hints.mixes / scale * parts) / parts * 60 for parts in (1, 4, 60)]
        multipliers = np.rint(hints.multipliers / scale * 60)
        for slopes in (np.rint(hints.slopes), 0 * hints.slopes, hints.slopes):
            for mix in (*mixes, 60.0 * columns.mask) if columns.mask.sum(axis=0).max() > 1 else mixes[:1]:
                bounds, noise, _ = columns.bound(trial := Hints(slopes, multipliers, mix))
                for place in np.flatnonzero(is_tie & ~shown & (bounds >= -_NEAR * noise - 1e-90))[:, None]:
                    if self._exact_failures < _EXACT_FAILURES and not (deadline and deadline.passed):
                        shown[place] = len(self._audit.apply(columns.step(trial, place, ProveExactly)))
                        self._exact_failures += int(not shown[place[0]])
        return shown
