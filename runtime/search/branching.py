"""Branch and bound on the checker's own domains, over inputs or over neurons, a batch at a time and depth first."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from propc.compiler.evaluation import Evaluator
from propc.runtime.checker.audit import MOST_ENTRIES, Audit
from propc.runtime.checker.steps import Close, Delegate, Split, Tighten
from propc.runtime.checker.subject import Loan as AuditLoan
from propc.runtime.checker.subject import Subject
from propc.runtime.checker.walk import Effort
from propc.runtime.search.attempts import Attempts, Failure, Node, Setback, domains_of
from propc.runtime.search.devices import free_bytes
from propc.runtime.search.tree import Guide
from propc.speclang.numbers import Bools, Floats, Ints

_BATCH_SECONDS, _LARGEST_BATCH = 0.25, 512
_MOST_BYTES = 2 << 30  # For the open domains and the steps of the proof.
_BYTES_PER_ENTRY = 1000  # Of a batch, for each variable of each domain, with room to spare.
_MOST_GLANCES = 128  # Clauses.
_GUIDED_SHRINK = 8  # A guide's inner node is bounded once it has this many times fewer leaves than the last that was.


class Probes(NamedTuple):
    """A point in each domain that a step left open."""

    points: Floats
    roots: Ints


class Loan(NamedTuple):
    """Open domains, for another branching on the same roots to work on."""

    nodes: list[Node]
    domains: AuditLoan
    wanted: Bools
    passes: int


class Repayment(NamedTuple):
    """The nodes that stay open, and what the borrower's counts have gained."""

    nodes: list[Node]
    domains: AuditLoan
    open_domains: Ints
    unprovable: Bools
    setbacks: dict[int, Setback]
    spent: Ints
    share_closed: float


class Branching:
    """Goals are the claim's. Roots are bounded first, and split only for the goals that are then released."""

    def __init__(self, audit: Audit, evaluator: Evaluator, splits_inputs: bool, device: str, passes: int) -> None:
        """`passes` is the effort on the roots. With none, their parts get none either, until `retry`."""
        self.passes = passes
        self.audit, self._splits_inputs, self.loans = audit, splits_inputs, 0
        self._attempts = Attempts(audit, evaluator, device)
        roots, goals = len(audit.roots), len(audit.claim.logic.goals)
        self.wanted = np.ones((roots, goals), np.bool_)  # What is cleared here is given up.
        self.open_domains = np.ones((roots, goals), np.int64)
        self.unprovable = np.zeros((roots, goals), np.bool_)  # A point was seen at which a bound is not positive.
        self.setbacks: dict[int, Setback] = {}  # By goal, the first such point.
        self.spent = np.zeros(roots, np.int64)
        self.share_closed = 0.0
        self._is_sweep = False
        self._unbounded = [
            Node(root, root, self.wanted[root].copy(), 1 / roots, Effort(passes)) for root in range(roots)
        ]
        self._parked: list[Node] = []
        self._stack: list[Node] = []
        self._unexplored: list[Node] = []  # Those at which the guide had to stop.
        self._guide: Guide | None = None
        self._most_entries = min(MOST_ENTRIES // 4, free_bytes(device) // _BYTES_PER_ENTRY)
        self._seconds_per_domain, self._log_bytes, self._logged = 0.0, 0, 0

    @property
    def has_new_roots(self) -> bool:
        return bool(self._unbounded)

    @property
    def is_exhausted(self) -> bool:
        return not (self._unbounded or self._stack or self.loans)

    @property
    def is_stuck(self) -> bool:
        return bool((self.unprovable & self.wanted).any())

    @property
    def has_guided(self) -> bool:
        return any(node.guide >= 0 for node in self.nodes)

    @property
    def nodes(self) -> Sequence[Node]:
        """Those that wait for a step."""
        return self._stack

    @property
    def is_full(self) -> bool:
        steps, variables = self.audit.log(self._logged), self.audit.walk.network.variables
        self._log_bytes += sum(array.nbytes for step in steps for array in step)
        self._logged += len(steps)
        return self._log_bytes + len(self._stack) * variables * (24 if self._splits_inputs else 1) > _MOST_BYTES

    def sweep(self) -> None:
        """For many roots that are mostly easy. Their rows are bounded with them, and input splits follow at once."""
        logic = self.audit.claim.logic
        self._is_sweep = max(len(logic.rows), len(logic.clauses)) <= _MOST_GLANCES
        for node in self._unbounded:
            node.effort = Effort(self.passes, on_rows=self._is_sweep)
        if self._splits_inputs:
            self._stack, self._unbounded = self._unbounded, []

    def retry(self, passes: int) -> None:
        """Bound the open roots again."""
        self._unbounded, self._parked = [replace(node, effort=Effort(passes), starts={}) for node in self._parked], []
        self.passes, self._seconds_per_domain = passes, 0.0

    def release(self, goals: Bools, guide: Guide | None = None) -> None:
        """Go on from the roots, first along `guide` if there is one."""
        nodes = [node for node in self._parked if (node.goals & goals & self.wanted[node.root]).any()]
        self._guide = guide or self._guide
        copies = []
        for node in nodes:
            # Each goal has neurons of its own that matter, but input splits serve all.
            own = node.goals & goals
            groups = own[None] if self._splits_inputs else np.flatnonzero(own)[:, None] == np.arange(len(own))
            copies += [replace(node, goals=group, share=node.share / len(groups)) for group in groups]
            node.goals = node.goals & ~goals
        domains = self.audit.apply(Delegate(domains_of(copies), np.array([node.goals for node in copies], np.uint8)))
        for node, domain in zip(copies, domains.tolist(), strict=True):
            node.domain, node.guide = domain, guide.root_of(self._box(node)) if guide else -1
            node.guided_leaves = int(guide.leaves[node.guide]) if guide else 0
        self._push(copies)

    def lend(self, count: int, subject: Subject) -> Loan:
        nodes, self._stack[-count:], self.loans = self._stack[-count:], [], self.loans + 1
        return Loan(nodes, subject.lend(self.audit, domains_of(nodes)), self.wanted.copy(), self.passes)

    def borrow(self, loan: Loan) -> None:
        """In place of the roots. The audit has borrowed the loan's domains."""
        self._unbounded, self._stack = [], [replace(node, domain=k, guide=-1) for k, node in enumerate(loan.nodes)]
        self.wanted, self.passes, self.open_domains[:] = loan.wanted, loan.passes, 0

    def follow(self, guide: Guide) -> None:
        """Go on along a guide whose roots are the waiting nodes."""
        nodes, self._stack, self._guide = self._stack, [], guide
        for place, node in enumerate(nodes):
            node.guide, node.guided_leaves = place, int(guide.leaves[place])
        self._push(nodes)

    def repayment(self, subject: Subject) -> Repayment:
        nodes = [replace(node, guide=-1) for node in (*self._unexplored, *self._stack)]
        counts = self.open_domains, self.unprovable, self.setbacks, self.spent, self.share_closed
        return Repayment(nodes, subject.repay(self.audit), *counts)

    def recall(self, loan: Loan) -> None:
        self._stack += loan.nodes
        self.loans -= 1

    def take_back(self, repaid: Repayment, subject: Subject) -> None:
        numbers = subject.take_back(self.audit, repaid.domains).tolist()
        for node in repaid.nodes:
            node.domain = numbers[node.domain]
        # The largest go to the bottom, which keeps the order depth first.
        self._stack += sorted(repaid.nodes, key=lambda node: -node.share)
        self.open_domains += repaid.open_domains
        self.unprovable |= repaid.unprovable
        self.setbacks = repaid.setbacks | self.setbacks
        self.spent += repaid.spent
        self.share_closed += repaid.share_closed
        self.loans -= 1

    def step(self) -> Probes | None:
        started, is_first = perf_counter(), bool(self._unbounded)
        source = self._unbounded or self._stack
        most = min(_LARGEST_BATCH, max(1, self._most_entries // self.audit.walk.network.variables))
        room = int(np.clip(_BATCH_SECONDS / self._seconds_per_domain, 1, most)) if self._seconds_per_domain else 2
        nodes, source[-room:] = source[-room:], []
        nodes = self._settled(nodes)
        self._tighten(nodes)
        np.add.at(self.spent, [node.root for node in nodes], 1)
        guided = [node for node in nodes if self._is_guided(node)]
        others = [node for node in nodes if not self._is_guided(node)]
        if len(self.audit.claim.logic.clauses) > 1:
            self._attempts.prove(guided, steps=1)
        for node in (guided := self._settled(guided)):
            node.guided_leaves = int(self._guide.leaves[node.guide]) if self._guide else 0
        self._push(self._follow(guided))

        failures = self._attempt(others, is_first)
        failures = [failure for failure in failures if self._settled([failure.node], failure.is_changed)]
        for failure in failures:
            self._despair(failure, failure.hopeless & failure.node.goals)
        failures.sort(key=lambda failure: -failure.bound)  # The worst ends on top of the stack.
        if is_first:
            self._parked += [failure.node for failure in failures]
        else:
            self._push(self._split_failures(failures))
        # A small batch is mostly overhead, so the next may be larger than its time suggests.
        self._seconds_per_domain = (perf_counter() - started) / (len(nodes) + 8 * self._splits_inputs + 1)
        if not failures:
            return None
        return Probes(np.array([f.probe for f in failures]), np.array([f.node.root for f in failures]))

    def _despair(self, failure: Failure, goals: Bools) -> None:
        self.unprovable[failure.node.root] |= goals
        for goal in np.flatnonzero(goals).tolist():
            self.setbacks.setdefault(goal, Setback(float(failure.margins[goal]), float(failure.rounding_error)))

    def _attempt(self, nodes: list[Node], are_roots: bool) -> list[Failure]:
        attempts, clauses = self._attempts, self.audit.claim.logic.clauses
        if nodes and (not self.passes or self._is_sweep) and len(clauses) <= _MOST_GLANCES:
            attempts.prove_at_a_glance(nodes)
            nodes = self._settled(nodes)
        # On forward bounds, halving an input gains more than tuning the slopes of a single row.
        is_brief = self._splits_inputs and not self.passes and max(map(len, clauses), default=0) < 2
        if is_brief and self._is_sweep and (failures := attempts.bisections(nodes)):
            return failures
        left = attempts.prove(nodes, steps=1) if is_brief else attempts.prove(nodes)
        return attempts.examine(self._settled(nodes), left, None if are_roots else self._splits_inputs)

    def _box(self, node: Node) -> Floats:
        return np.asarray(self.audit.claim.root_ends[self.audit.roots[node.root]])

    def _tighten(self, nodes: Sequence[Node]) -> None:
        if stale := [node for node in nodes if node.effort]:
            effort = np.max([node.effort for node in stale if node.effort], axis=0)
            self.audit.apply(Tighten(domains_of(stale), effort.astype(np.int64)))
        for node in stale:
            node.effort = None

    def _settled(self, nodes: Sequence[Node], has_news: bool = True) -> list[Node]:
        """Count what is proved, close the domains that have nothing left to prove, and return the others."""
        if not (nodes and has_news):
            return list(nodes)
        goals, roots = np.array([node.goals for node in nodes]), [node.root for node in nodes]
        proved = goals & (self.audit.goal_floors(domains_of(nodes)).T >= 0)
        np.subtract.at(self.open_domains, roots, proved.astype(np.int64))
        goals &= ~proved & self.wanted[roots]
        for node, own in zip(nodes, goals, strict=True):
            node.goals = own
        is_open = [bool(own.any()) for own in goals]
        done = [node for node, stays in zip(nodes, is_open, strict=True) if not stays]
        self.audit.apply(Close(domains_of(done)))
        self.share_closed += sum(node.share for node in done)
        return [node for node, stays in zip(nodes, is_open, strict=True) if stays]

    def _is_guided(self, node: Node) -> bool:
        return node.guide >= 0 and self._guide is not None and self._guide.children[node.guide] >= 0

    def _push(self, nodes: list[Node]) -> None:
        """Guided nodes that are not worth bounding are split at once."""
        while self._guide and (
            early := [
                node
                for node in nodes
                if self._is_guided(node)
                and (
                    self._guide.leaves[node.guide] * _GUIDED_SHRINK > node.guided_leaves
                    or self._guide.leaves[node.guide] < 4
                )
            ]
        ):
            taken = {node.domain for node in early}
            nodes = [node for node in nodes if node.domain not in taken] + self._follow(early)
        for node in nodes:
            is_unexplored = node.guide >= 0 and self._guide and self._guide.is_unexplored[node.guide]
            (self._unexplored if is_unexplored else self._stack).append(node)

    def _follow(self, nodes: list[Node]) -> list[Node]:
        if not (nodes and (guide := self._guide)):
            return []
        places = np.array([node.guide for node in nodes])
        children = self._split(nodes, guide.axes[places], guide.cuts[places])
        for place, child in enumerate(children):
            child.guide, child.effort = int(guide.children[child.guide]) + place % 2, Effort(2)
        return children

    def _split_failures(self, failures: list[Failure]) -> list[Node]:
        for failure in (failure for failure in failures if failure.variable < 0):
            # It stays counted as open, so its goals are never proved.
            self._despair(failure, failure.node.goals)
        failures = [failure for failure in failures if failure.variable >= 0]
        variables = np.array([failure.variable for failure in failures], np.int64)
        children = self._split([f.node for f in failures], variables, np.array([f.cut for f in failures], np.float64))
        for place, child in enumerate(children):
            failure = failures[place // 2]
            child.guide, child.parent_bound = -1, failure.bound
            if failure.variable < self.audit.walk.network.steps[0].size:
                child.effort = Effort(2 if self.audit.walk.is_compiled else min(self.passes, 1), failure.is_noisy)
            else:
                child.cuts = (*child.cuts, (failure.variable, 1 if place % 2 else -1))
        return children

    def _split(self, nodes: list[Node], variables: Ints, cuts: Floats) -> list[Node]:
        domains = self.audit.apply(Split(domains_of(nodes), variables, cuts)).tolist()
        if nodes:
            np.add.at(self.open_domains, [node.root for node in nodes], np.array([node.goals for node in nodes]))
        return [
            replace(nodes[k // 2], domain=domain, share=nodes[k // 2].share / 2) for k, domain in enumerate(domains)
        ]
