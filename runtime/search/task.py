"""One variant of a property, as the checker claims it and as the search reports on it."""

from functools import cached_property

import numpy as np

from propc.compiler import net
from propc.compiler.compiled import Case
from propc.compiler.passes import Simplifier
from propc.runtime.checker.audit import Audit
from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.network import Linear
from propc.runtime.checker.subject import Subject
from propc.runtime.clock import Deadline
from propc.runtime.search.attempts import are_free
from propc.runtime.search.branching import Branching
from propc.runtime.search.outcomes import Verdict
from propc.speclang.formula import conjuncts
from propc.speclang.numbers import Array, Bools, Ints
from propc.speclang.spec import Arithmetic

_MOST_INPUTS_TO_SPLIT = 16
_MOST_VARIABLES_A_BOX = 1500  # Past this, input splitting does better with forward bounds alone.
_MOST_WORK = 1e11  # Variables times weights. Past this, forward bounds are tried first.
_MOST_KERNEL_INPUTS, _MOST_KERNEL_NEURONS = 128, 1024


class Task:
    """A requirement counts as proved once every goal of the claim that it stems from is, and every goal that the
    compiler has simplified away. So a fault in the compiler's passes cannot drop a goal.
    """

    def __init__(self, subject: Subject, case: Case, deadline: Deadline, device: str) -> None:
        self.subject, self.device, self.deadline = subject, device, deadline
        self.requirement_count, simplify, places = len(case.requirements), Simplifier(), dict[object, list[int]]()
        for place, requirement in enumerate(case.requirements):
            places.setdefault(simplify(requirement.formula), []).append(place)
        pairs, goals = list[tuple[int, int]](), range(len(subject.claim.statements))
        for goal, statement in zip(goals, subject.claim.statements, strict=True):
            parts = conjuncts(simplify(case.region.with_shared_inputs(statement)))
            own = [place for part in parts for place in places.get(part, [])]
            pairs += [(place, goal) for place in own or range(self.requirement_count)]
        unmatched = set(range(self.requirement_count)) - {place for place, _ in pairs}
        pairs = sorted([*pairs, *((place, goal) for place in unmatched for goal in goals)])
        self._requirements, self._goals = np.array(pairs).T
        self._starts = np.searchsorted(self._requirements, np.arange(self.requirement_count))

    def needed_by(self, requirements: Bools) -> Bools:
        needed = np.zeros(len(self.subject.claim.statements), np.bool_)
        needed[self._goals[requirements[self._requirements]]] = True
        return needed

    def lowest(self, by_goal: Array) -> Array:
        """By requirement: the least value of the goals that it needs."""
        return np.minimum.reduceat(by_goal[..., self._goals], self._starts, axis=-1)

    def roots_of(self, member: int) -> Ints:
        return np.arange(*np.searchsorted(self.subject.claim.root_members, [member, member + 1]))

    def audit(self, roots: Ints, arithmetic: Arithmetic, by_slopes: bool = False) -> Audit:
        audit = self.subject.audit(roots, arithmetic, by_slopes)
        audit.deadline = self.deadline
        return audit

    def branching(self, roots: Ints, arithmetic: Arithmetic) -> Branching:
        method = self.has_few_inputs(roots), self.device, self.first_passes(roots)
        return Branching(self.audit(roots, arithmetic), self.subject.system.evaluator, *method)

    def certified(self, margin: float, seen: float | None = None) -> Verdict:
        subject = self.subject
        return Verdict("certified", margin, seen, arithmetic=subject.arithmetic, allowances=subject.allowances)

    def has_few_inputs(self, roots: Ints) -> bool:
        is_free = are_free(*self.subject.claim.root_ends[roots].swapaxes(0, 1))
        return bool(is_free.sum(axis=1).max() <= _MOST_INPUTS_TO_SPLIT)

    def first_passes(self, roots: Ints) -> int:
        """Back-substitution for every neuron takes time quadratic in their number."""
        network = self.subject.network
        if self.has_few_inputs(roots):
            return int(network.variables < _MOST_VARIABLES_A_BOX)
        matrices = (m for step in network.steps if isinstance(step, Linear) for m in step.matrices if m is not None)
        weights = sum(m.weights.size * m.rows.area if isinstance(m, Convolution) else (m != 0).sum() for m in matrices)
        return int(network.variables * weights < _MOST_WORK)

    @cached_property
    def suits_kernel(self) -> bool:
        nodes = self.subject.system.nodes
        neurons = sum(nodes[node.source].size for node in nodes if isinstance(node, net.Relu | net.Max))
        is_small = nodes[0].size <= _MOST_KERNEL_INPUTS and neurons <= _MOST_KERNEL_NEURONS
        return is_small and not any(isinstance(node, net.Function | net.Product) for node in nodes)
