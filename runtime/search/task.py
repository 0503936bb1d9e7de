"""One variant of a property, with the methods that suit its model and its region."""

from functools import cached_property

from propc.compiler import net
from propc.runtime.checker.audit import Audit
from propc.runtime.checker.convolution import Convolution
from propc.runtime.checker.network import Linear
from propc.runtime.clock import Deadline
from propc.runtime.search.branching import Branching
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Key
from propc.speclang.numbers import Ints, are_free
from propc.speclang.spec import Arithmetic

_MOST_INPUTS_TO_SPLIT = 16
_MOST_VARIABLES_A_BOX = 1500  # Past this, input splitting does better with forward bounds alone.
_MOST_WORK = 1e11  # Variables times weights. Past this, forward bounds are tried first.
_MOST_KERNEL_INPUTS, _MOST_KERNEL_NEURONS = 128, 1024


class Task:
    def __init__(self, judge: Judge, key: Key, deadline: Deadline, device: str) -> None:
        self.judge, self.device, self.deadline = judge, device, deadline
        self.subject, self.requirements = judge.subject(key), judge.requirements(key)

    def roots_of(self, member: int) -> Ints:
        return self.subject.claim.roots_of(member)

    def audit(self, roots: Ints, arithmetic: Arithmetic, by_slopes: bool = False) -> Audit:
        return self.subject.audit(roots, arithmetic, by_slopes, self.deadline)

    def branching(self, audit: Audit) -> Branching:
        method = self.has_few_inputs(audit.roots), self.device, self.first_passes(audit.roots)
        return Branching(audit, self.subject.system.evaluator, *method)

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
