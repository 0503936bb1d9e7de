"""Keeps the books of one proof. Its open domains always cover its roots, and each knows only what was recomputed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, assert_never
from uuid import UUID, uuid4

import numpy as np

from propc.runtime.checker.claims import Claim
from propc.runtime.checker.lines import DEFAULT, LOWER, MOST, NOISE, UPPER
from propc.runtime.checker.network import Linear, Network, fractions
from propc.runtime.checker.passes import Pass
from propc.runtime.checker.steps import SLOPE_SCALE, Close, Delegate, Prove, ProveExactly, Split, Step, Tighten
from propc.runtime.checker.walk import TINY, Effort, Walk
from propc.runtime.clock import Deadline
from propc.speclang.frozen import Sealed, frozen
from propc.speclang.numbers import Array, Bools, Floats, Ints
from propc.speclang.spec import Arithmetic

MOST_PASSES = 64
MOST_ENTRIES = 1 << 22  # Variables times domains in one step, unless it has one domain.
_MOST_EXACT_WEIGHTS = 1 << 19


class InvalidStep(ValueError):
    pass


@dataclass(slots=True)
class _Domain:
    """The runs of the model from a root's box whose variables keep `ends` and `cuts`. Arrays are never changed."""

    root: int
    ends: Floats | None  # LOWER, UPPER and NOISE by variable.
    cuts: tuple[tuple[int, int, float], ...]  # An end, its variable and its value, for splits since `ends` were found.
    floors: Floats  # By clause: a lower bound on its margin if it is shown, else minus infinity.
    duties: Bools  # The goals that it answers for.


class Books(NamedTuple):
    """All that an audit has found on some lent domains, for another audit of the same roots."""

    loan: UUID | None
    open: dict[int, _Domain]
    total: int  # Of the domains, open or not.
    closed: Floats
    log: Sequence[Step]


class Audit(Sealed):
    """Domains 0 to `len(roots) - 1` are the roots. Its state changes only through `apply`, which checks each step.

    After `deadline`, a step may find looser bounds. Without `has_fractions`, no tie is proved.
    """

    def __init__(
        self,
        claim: Claim,
        model: Network,
        arithmetic: Arithmetic,
        roots: Ints,
        deadline: Deadline | None = None,
        has_fractions: bool = True,
    ) -> None:
        self.id = uuid4()
        self.claim, self.arithmetic, self.roots, self.deadline = claim, arithmetic, roots.copy(), deadline
        self.walk = Walk(model.with_rows([margin for margin, _ in claim.logic.rows]), arithmetic)
        self._model, self._has_fractions = model, has_fractions
        self._log: list[Step] = []
        floors, duties = np.full(len(claim.logic.clauses), -np.inf), np.ones(len(claim.logic.goals), np.bool_)
        self._open = {root: _Domain(root, None, (), floors, duties) for root in range(len(roots))}
        self._count, self._closed = len(roots), np.full((len(roots), len(duties)), np.inf)
        self._lent: dict[UUID | None, Ints] = {}  # The domains of each loan.
        self._borrowed: UUID | None = None

    def log(self, start: int = 0) -> tuple[Step, ...]:
        """The steps that had an effect."""
        return tuple(self._log[start:])

    def result(self) -> Floats:
        """Roots by goals: a lower bound on the margin, of zero or more, where the goal is proved."""
        result, domains = self._closed.copy(), np.array(list(self._open), np.int64)
        np.minimum.at(result, self.roots_of(domains), self.goal_floors(domains).T)
        return result

    def roots_of(self, domains: Ints) -> Ints:
        return np.array([domain.root for domain in self._find(domains)], np.int64)

    def clause_floors(self, domains: Ints) -> Floats:
        return np.array([d.floors for d in self._find(domains)]).reshape(len(domains), len(self.claim.logic.clauses)).T

    def goal_floors(self, domains: Ints) -> Floats:
        duties = np.array([d.duties for d in self._find(domains)]).reshape(len(domains), self._closed.shape[1]).T
        return np.where(duties, self.claim.logic.floors(self.clause_floors(domains)), np.inf)

    def ends(self, domains: Ints) -> Floats:
        """LOWER, UPPER and NOISE, by variable and domain."""
        network = self.walk.network
        ends = np.empty((len(domains), 3, network.variables))
        for own, domain in zip(ends, self._find(domains), strict=True):
            own[:] = [[-np.inf], [np.inf], [np.inf]] if domain.ends is None else domain.ends
            if domain.ends is None:
                own[:NOISE, : network.steps[0].size] = self.claim.root_ends[self.roots[domain.root]]
                own[NOISE, : network.steps[0].size] = 0
            for end, variable, cut in domain.cuts:
                own[end, variable] = (max if end == LOWER else min)(own[end, variable], cut)
        return np.ascontiguousarray(ends.transpose(1, 2, 0))

    def apply(self, step: Step) -> Ints:
        """Returns the new domains, or for `Prove` the places of the clauses that are shown."""
        if step.domains.ndim != 1:
            raise InvalidStep("its domains are not a list")
        found, count = self._find(step.domains), self._count
        if len(found) > max(1, MOST_ENTRIES // self.walk.network.variables) and isinstance(step, Tighten | Prove):
            raise InvalidStep("it has too many domains")
        match step:
            case Prove():
                return self._prove(step, found)
            case Tighten(domains, effort):
                if effort.shape not in ((2,), (3,)) or not 0 <= effort[0] <= MOST_PASSES:
                    raise InvalidStep("its effort is out of range")
                ends = self._tightened(domains, Effort(int(effort[0]), *map(bool, effort[1:])))
                for domain, own in zip(found, ends.transpose(2, 0, 1), strict=True):
                    domain.ends, domain.cuts = own.copy(), ()
            case Split(domains, variables, cuts):
                if not domains.shape == variables.shape == cuts.shape:
                    raise InvalidStep("a split is misshapen")
                if not np.isfinite(cuts).all() or ((variables < 0) | (variables >= self.walk.network.variables)).any():
                    raise InvalidStep("a split is out of range")
                for number, variable, cut in zip(domains.tolist(), variables.tolist(), cuts.tolist(), strict=True):
                    parent = self._open[number]
                    for end in (UPPER, LOWER):
                        self._add(replace(parent, cuts=(*parent.cuts, (end, variable, cut))))
                    del self._open[number]
            case Delegate(_, goals):
                for parent, is_goal in zip(found, goals.reshape(len(found), self._closed.shape[1]) != 0, strict=True):
                    self._add(replace(parent, duties=parent.duties & is_goal))
                    parent.duties = parent.duties & ~is_goal
            case Close(domains):
                np.minimum.at(self._closed, self.roots_of(domains), self.goal_floors(domains).T)
                for number in domains.tolist():
                    del self._open[number]
            case _:
                assert_never(step)
        if found:
            self._log.append(type(step)._make(frozen(array.copy()) for array in step))
        return np.arange(count, self._count)

    def _lend(self, domains: Ints) -> Books:
        """Books in which only `domains` are open, numbered from 0. Here they stay open until `_take_back`."""
        if len(np.unique(domains)) != len(domains):
            raise InvalidStep("a domain is lent twice")
        copies, loan = [replace(domain) for domain in self._find(domains)], uuid4()
        self._lent[loan] = domains.copy()
        return Books(loan, dict(enumerate(copies)), len(copies), np.full_like(self._closed, np.inf), [])

    def _borrow(self, books: Books) -> None:
        """From here on, `result` is about the lent domains alone."""
        self._borrowed, self._count, self._closed = books.loan, books.total, books.closed.copy()
        self._open = {number: replace(domain) for number, domain in books.open.items()}

    def _books(self) -> Books:
        copies = {number: replace(domain) for number, domain in self._open.items()}
        return Books(self._borrowed, copies, self._count, self._closed.copy(), self.log())

    def _take_back(self, books: Books) -> Ints:
        if books.loan not in self._lent:
            raise InvalidStep("the books are not those of a loan from this audit")
        domains = self._lent.pop(books.loan)
        self._find(domains)
        numbers = np.append(domains, np.arange(self._count, self._count + books.total - len(domains)))
        for number in domains.tolist():
            del self._open[number]
        self._open |= {int(numbers[number]): domain for number, domain in books.open.items()}
        self._count, self._closed = self._count + books.total - len(domains), np.minimum(self._closed, books.closed)
        self._log += [step._replace(domains=numbers[step.domains]) for step in books.log]
        return numbers

    def _find(self, domains: Ints) -> list[_Domain]:
        try:
            return [self._open[number] for number in domains.tolist()]
        except KeyError as error:
            raise InvalidStep(f"domain {error} is not open") from None

    def _add(self, domain: _Domain) -> None:
        self._open[self._count] = domain
        self._count += 1

    def _tightened(self, domains: Ints, effort: Effort) -> Floats:
        ends = self.ends(domains)
        ends[NOISE] = 0
        return self.walk.tightened(ends, effort, self.deadline)[: NOISE + 1]

    def _prove(self, step: Prove, found: Sequence[_Domain]) -> Ints:
        clauses, count = step.clauses, len(found)
        if clauses.shape != (count,) or ((clauses < 0) | (clauses >= len(self.claim.logic.clauses))).any():
            raise InvalidStep("a clause is out of range")
        if not all(
            hint.shape[1:] == (count,) and np.isfinite(hint).all()
            for hint in (step.mixes, step.slopes, step.multipliers)
        ):
            raise InvalidStep("a hint is misshapen or not finite")
        floors = self._floors(step) if count else np.zeros(0)
        shown = np.flatnonzero(floors >= 0)
        for place in shown.tolist():
            found[place].floors = own = found[place].floors.copy()
            own[clauses[place]] = max(own[clauses[place]], floors[place])
        if len(shown):
            hints = (
                step.mixes[:, shown],
                step.sloped.copy(),
                step.slopes[:, shown],
                step.multiplied.copy(),
                step.multipliers[:, shown],
            )
            self._log.append(frozen(type(step)(step.domains[shown], clauses[shown], *hints)))
        return shown

    def _floors(self, step: Prove) -> Floats:
        """A positive mix of a clause's rows is positive only where one of them is."""
        logic, roots = self.claim.logic, self.roots[self.roots_of(step.domains)]
        mixes = np.zeros((len(logic.rows), len(roots)))
        for place, clause in enumerate(step.clauses.tolist()):
            rows = logic.clauses[clause][: len(step.mixes)]
            mixes[rows, place] = np.maximum(step.mixes[: len(rows), place], 0)
        if isinstance(step, ProveExactly):
            return self._exact_floors(step, mixes)
        distinct, places = np.unique(step.domains, return_inverse=True)
        ends, offsets = self.ends(distinct), self.claim.offsets[:, roots]
        offsets = offsets - self.walk.rounding.own * np.abs(offsets) - self._assertion_error(ends)[places]
        bounds = _known_bounds(ends[:, ends.shape[1] - len(mixes) :, places], mixes, offsets) - TINY
        if step.slopes.size or not (bounds > 0).all():
            table = self.walk.with_lines(ends)[:, :, slice(None) if np.array_equal(distinct, step.domains) else places]
            bounds = np.fmax(bounds, _mixed_bounds(self.walk.network, table, step, mixes, offsets) - TINY)
        floors = np.where((bounds > 0) & (bounds < np.inf), bounds / mixes.sum(axis=0) * (1 - 1e-9), -np.inf)
        floors[~np.isfinite(ends[NOISE]).all(axis=0)[places]] = -np.inf
        floors[(ends[LOWER] > ends[UPPER]).any(axis=0)[places]] = np.inf  # No run is in such a domain.
        return floors

    def _assertion_error(self, ends: Floats) -> Floats:
        """By domain: how far a query's own rounding can move a row."""
        share, constant = self.claim.property.rounding_error
        if not (share or constant):
            return np.zeros(ends.shape[2])
        sides = self._model.steps[0].operands[0], self._model.steps[-1].operands[0]  # type: ignore[union-attr]
        error = share * np.max([np.abs(ends[:NOISE, side]).max(axis=(0, 1)) for side in sides], axis=0) + constant
        return np.where(error < 1e30, error, np.inf)  # Beyond, the assertion itself may overflow.

    @cached_property
    def _exact_walk(self) -> Walk | None:
        steps = [step for step in self.walk.network.steps if isinstance(step, Linear)]
        weights = sum(np.prod(np.shape(matrix)) for step in steps for matrix in step.matrices)
        is_rational = self._model.is_exact and not any(self.claim.property.rounding_error)
        if not (self._has_fractions and is_rational) or weights > _MOST_EXACT_WEIGHTS:
            return None
        return Walk(self._model.with_rows([margin for margin, _ in self.claim.logic.rows], True), self.arithmetic, True)

    def _exact_floors(self, step: Prove, mixes: Floats) -> Floats:
        """A bound of zero counts if the mix has a row that is not strict: were all rows false, it would be negative."""
        claim, walk, known = self.claim, self._exact_walk, self.ends(step.domains)
        if walk is None or not np.isfinite(known).all():
            return np.full(len(step.domains), -np.inf)
        ends, offsets, is_empty = fractions(known), fractions(mixes), np.zeros(len(step.domains), np.bool_)
        for place, root in enumerate(self.roots[self.roots_of(step.domains)].tolist()):
            member = int(claim.root_members[root])
            limits = claim.regions.exact_ends(claim.boxes[claim.root_boxes[root]], member)
            for (variable, is_upper), (value, _) in limits.items():
                end = UPPER if is_upper else LOWER
                ends[end, variable, place] = (min if is_upper else max)(ends[end, variable, place], value)
            for (variable, is_upper), (value, strict) in limits.items():
                other = ends[LOWER if is_upper else UPPER, variable, place]
                is_empty[place] |= strict if other == value else (other > value) == is_upper
            offsets[:, place] = [claim.regions.filled(margin, member).constant for margin, _ in claim.logic.rows]
        ends[NOISE] = 0
        table = walk.tightened(ends, Effort(0))
        bounds = _mixed_bounds(walk.network, table, step, fractions(mixes), offsets)
        bounds = np.maximum(bounds, _known_bounds(table, fractions(mixes), offsets))
        if not all(isinstance(number, Fraction | int) for number in (*table.ravel(), *bounds)):
            return np.full(len(step.domains), -np.inf)
        has_weak_row = (mixes[[not strict for _, strict in claim.logic.rows]] > 0).any(axis=0)
        return np.where(is_empty | (bounds > 0) | ((bounds == 0) & has_weak_row), 0.0, -np.inf)


def _mixed_bounds(network: Network, table: Array, step: Prove, mixes: Array, offsets: Array) -> Array:
    """By domain: a lower bound on its mix of the rows."""
    lift = fractions if table.dtype == object else np.asarray
    slopes, multipliers = table[DEFAULT].copy(), np.zeros_like(table[DEFAULT])
    slopes[step.sloped] = lift(step.slopes.astype(np.float64)) / SLOPE_SCALE
    multipliers[step.multiplied] = lift(step.multipliers.astype(np.float64))
    multipliers[: network.steps[0].size] = 0
    rows, kept = np.flatnonzero((mixes != 0).any(axis=1)), (multipliers != 0).any(axis=1)
    backward = Pass.of(network, table, (table[MOST] != 0).any(axis=1), len(network.steps) - 2, rows, kept)
    hints = slopes[backward.variables, None], multipliers[backward.variables, None] if kept.any() else None
    constants = offsets[rows] - table[NOISE, network.variables - len(mixes) + rows]
    return np.asarray(backward.run(mixes[rows, None], *hints).bounds[0] + (mixes[rows] * constants).sum(axis=0))


def _known_bounds(ends: Array, mixes: Array, offsets: Array) -> Array:
    """The same from the rows' own lower ends."""
    own = ends[:, ends.shape[1] - len(mixes) :]
    return np.asarray((mixes * (own[LOWER] - own[NOISE] + offsets)).sum(axis=0))
