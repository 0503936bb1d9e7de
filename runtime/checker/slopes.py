"""Proofs on the difference between two runs of one ReLU network, which hold however close the runs are.

Let F(x, e) be the network with the error e added to each variable. From one run's (a, e) to the other's (b, e'), a
row changes by the mean over the segment of its gradient times (b - a, e' - e). The domains cover that segment.
"""

import numpy as np

from propc.runtime.checker.audit import Audit
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.lines import LEAST, MOST, NOISE
from propc.runtime.checker.network import Linear, Network, times
from propc.runtime.checker.passes import Pass
from propc.runtime.checker.steps import Prove
from propc.runtime.checker.walk import TINY, Effort
from propc.runtime.clock import Deadline
from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.formula import And, Atom, Bounds
from propc.speclang.numbers import Floats, Ints, Rationals, exact_texts
from propc.speclang.spec import Arithmetic, Property, Signature, Tensor, Variant


def difference_rows(claim: Claim) -> dict[int, Affine]:
    """The goals of the form c (second outputs - first outputs) + d, each as the row c y + d of one run."""
    outputs, rows = claim.signature.output_size // 2, {}
    for goal, statement in enumerate(claim.statements):
        if isinstance(statement, Atom) and not (statement.margin.reads_data or any(claim.property.rounding_error)):
            row = claim.regions.rewritten(statement.margin)
            second = tuple(term for term in row.terms if term[0] >= FIRST_OUTPUT + outputs)
            if second and row.terms == tuple((variable - outputs, -weight) for variable, weight in second) + second:
                rows[goal] = Affine(tuple((variable - outputs, weight) for variable, weight in second), row.constant)
    return rows


class SlopeAudit(Audit):
    """`model` is one run. The one root is a box around the inputs of both runs, on all of `roots`."""

    def __init__(
        self, claim: Claim, model: Network, arithmetic: Arithmetic, roots: Ints, deadline: Deadline | None
    ) -> None:
        ends, rows = claim.root_ends[roots][:, :, claim.shared], difference_rows(claim)
        (low_a, low_b), (high_a, high_b) = np.split(ends[:, 0].min(axis=0), 2), np.split(ends[:, 1].max(axis=0), 2)
        self._steps = np.stack([low_b - high_a, high_b - low_a])  # The ends of b - a, up to rounding.
        inputs = len(low_a)
        for term in (t for t in claim.conditions if isinstance(t, Atom) and not t.margin.reads_data):
            form = claim.regions.rewritten(term.margin)
            if len(form.terms) == 2 and form.terms[1] == (form.terms[0][0] + inputs, -form.terms[0][1]):
                (first, _), (_, weight) = form.terms
                if first < inputs:
                    side, tighter = (0, max) if weight > 0 else (1, min)
                    self._steps[side, first] = tighter(self._steps[side, first], float(-form.constant / weight))
        self._steps[:, claim.shared[inputs:] == claim.shared[:inputs]] = 0

        hull = np.concatenate([np.minimum(low_a, low_b), np.maximum(high_a, high_b)])
        variant = Variant(
            Bounds.between(Rationals.from_text(exact_texts(hull))), And(tuple(Atom(r, True) for r in rows.values()))
        )
        signature = Signature((Tensor("x", (inputs,)),), (Tensor("y", (claim.signature.output_size // 2,)),))
        one_run = Claim(Property("", signature, (variant,)), 0)
        super().__init__(one_run, model, arithmetic, np.zeros(1, np.int64), deadline)
        self.places, self._shape = np.array(list(rows)), (len(roots), len(claim.statements))
        # A segment crosses domains, so all allow for the errors of the whole box.
        self._noise = super()._tightened(self.roots, Effort(1, on_stable=True))[NOISE]

    def result(self) -> Floats:
        result = np.full(self._shape, -np.inf)
        result[:, self.places] = super().result()
        return result

    def _tightened(self, domains: Ints, effort: Effort) -> Floats:
        ends = self.ends(domains)
        ends[NOISE] = self._noise
        return self.walk.tightened(ends, effort, self.deadline)[: NOISE + 1]

    def _floors(self, step: Prove) -> Floats:
        rows = np.array([self.claim.logic.clauses[clause][0] for clause in step.clauses])
        bounds = self.bounds(self.ends(step.domains), rows)
        return np.where((bounds > 0) & (bounds < np.inf), bounds, -np.inf)

    def bounds(self, ends: Floats, rows: Ints) -> Floats:
        """By domain, for its row. A gradient is an interval, held as its centre and radius."""
        network, own, table = self.walk.network, self.walk.rounding.own, self.walk.with_lines(ends)
        if not all(isinstance(step, Linear) or step.kind in ("input", "same", "relu") for step in network.steps):
            return np.full(len(rows), -np.inf)
        elements, top = np.unique(rows), len(network.steps) - 2
        backward = Pass.of(network, table, (table[MOST] != 0).any(axis=1), top, elements)
        start = (elements[:, None, None] == rows).astype(np.float64)
        pending, offsets = {top: np.concatenate([start, 0 * start], axis=1)}, self.claim.offsets[rows, 0]
        bounds = offsets - own * np.abs(offsets) - TINY
        for stage in backward.stages:
            centre, radius = pending.pop(stage.step).swapaxes(0, 1)
            radius = radius + own * (np.abs(centre) + radius) + TINY
            if stage.step == 0:
                steps = self._steps[:, backward.variables[stage.slots[0]], None]
                products = np.stack([centre - radius, centre + radius])[:, None] * steps
                bounds = bounds + (products.min(axis=(0, 1)) - own * np.abs(products).max(axis=(0, 1))).sum(axis=0)
            elif stage.slots:
                slopes, noise = (backward.table[f, stage.slots[0], 0] for f in (slice(LEAST, MOST + 1), NOISE))
                products = np.stack([centre - radius, centre + radius])[:, None] * slopes
                low, high = products.min(axis=(0, 1)), products.max(axis=(0, 1))
                centre, radius = (low + high) / 2, (high - low) / 2 + own * np.maximum(-low, high)
                bounds = bounds - 2 * (1 + own) * ((np.abs(centre) + radius) * noise).sum(axis=0)
            for link in stage.links:
                magnitudes = None if link.transposed is None else abs(link.transposed)
                part = link.spread(np.stack([times(link.transposed, centre), times(magnitudes, radius)], axis=1))
                pending[link.source] = pending.get(link.source, 0) + part
        return np.where(np.isfinite(ends[NOISE]).all(axis=0), bounds, -np.inf)
