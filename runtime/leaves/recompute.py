"""Recomputes a leaf artifact's bounds with the checker, and says whether a spec follows from them."""

from dataclasses import replace

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.system import Models, ModelSources
from propc.runtime.checker.audit import Audit
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.lines import LOWER, NOISE
from propc.runtime.checker.logic import Logic, both_ways
from propc.runtime.checker.subject import Subject
from propc.runtime.checker.walk import Effort
from propc.runtime.leaves.artifact import Artifact
from propc.runtime.leaves.leaf_check import MARGIN_TOLERANCE, check_leaves
from propc.runtime.leaves.verdict import COVERAGE_EFFORT, Verdict
from propc.runtime.search.branching import Branching
from propc.runtime.verdicts.judge import Judge
from propc.speclang.errors import PropcError
from propc.speclang.formula import TRUE, And, Atom, Bounds, Formula, Not, fold
from propc.speclang.numbers import Bools, Floats
from propc.speclang.printer import format_formula
from propc.speclang.spec import Variant

DOMAINS_PER_LEAF = 2000
_BATCH, _MOST_INPUTS_TO_SPLIT = 256, 16


def _comparisons(requirement: Formula) -> list[Atom]:
    """In the order of writing, each as it must hold, and only once. The formula is as `both_ways` gives it."""

    def combine(node: Formula, terms: list[list[Atom]]) -> list[Atom]:
        if isinstance(node, Atom | Bounds):
            return [node] if isinstance(node, Atom) else list(node.atoms())
        if isinstance(node, Not):
            return [Atom(-atom.margin, not atom.strict) for atom in terms[0]]
        return list({(atom.margin, atom.strict): atom for term in terms for atom in term}.values())

    return [atom for atom in fold([And((requirement,))], combine)[0] if atom.margin.terms]


class Entries:
    """A spec as a leaf artifact sees it: entry i bounds the margin of its requirement's comparison i.

    Boxes are by leaf, end and input, in the numbers that the model sees. All else is by leaf and entry.
    """

    def __init__(self, spec: CompiledSpec, model: ModelSources) -> None:
        if len(spec.properties) != 1:
            raise PropcError("a leaf artifact is about one property", hint="pick one with `--property`")
        prop, models = spec.properties[0].statement, Models(spec, model)
        if prop.family or len(prop.signature.runs) > 1:
            raise PropcError(f"a leaf artifact cannot express `{prop.name}`, which is a family or has several runs")
        if np.inf in prop.rounding_error:
            raise PropcError(f"no bound covers the rounding in the assertions of `{prop.name}`")
        requirement = both_ways(prop.variants[0].requirement)[0]
        self.comparisons = _comparisons(requirement)
        if not self.comparisons:
            raise PropcError(f"`{prop.name}` requires no comparison, so a leaf has nothing to bound")
        self._judge = Judge(spec, models)
        self.whole = self._judge.subject(self._judge.entries[0].key)
        # Each comparison is a goal of its own, on boxes that are given later.
        claim = Claim(replace(prop, ranges=TRUE, variants=(Variant(TRUE, And(tuple(self.comparisons))),)), 0)
        self._subject = Subject(claim, models, spec.arithmetic)
        self._rows = np.array([claim.logic.clauses[goal[0]][0] for goal in claim.logic.goals])
        self._formula = Logic([requirement], claim.regions.rewritten)
        entry_of = {claim.logic.rows[row]: entry for entry, row in enumerate(self._rows.tolist())}
        self._entry_of_row = np.array([entry_of[row] for row in self._formula.rows], np.int64)

    def text(self, entry: int) -> str:
        return format_formula(self.comparisons[entry], self.whole.claim.signature)

    def region(self) -> Floats:
        """The ends of a box around the spec's region."""
        ends = self.whole.claim.root_ends[:, :, self.whole.claim.shared]
        return np.stack([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)])

    def follows(self, holds: Bools) -> Bools:
        """By leaf: whether the requirement follows from the comparisons that hold."""
        by_clause = np.array([holds[:, self._entry_of_row[rows]].any(axis=1) for rows in self._formula.clauses])
        return np.asarray(self._formula.floors(np.where(by_clause, 0, -np.inf).reshape(-1, len(holds)))[0] >= 0)

    def _audit(self, boxes: Floats, targets: Floats) -> Audit:
        """Its roots are `boxes`, and its goals say that the margins exceed `targets`."""
        subject, roots = self._subject, np.zeros(len(boxes), np.int64)
        offsets = subject.claim.offsets[:, roots]
        offsets[self._rows] = np.nextafter(offsets[self._rows] - targets.T, -np.inf)
        claim = subject.claim.on_boxes(boxes, roots, offsets)
        # Fractions would read the spec's own constants.
        return Audit(claim, subject.network, subject.arithmetic, np.arange(len(boxes)), has_fractions=False)

    def replay_fault(self) -> str:
        """Why the model itself contradicts a proof of the spec, if it does."""
        (entry,) = self._judge.entries
        self._judge.replay([entry])
        return self._judge.objection(entry)

    def rough_bounds(self, boxes: Floats) -> Floats:
        """Lower bounds on the margins, of any sign, from intervals."""
        parts = []
        for own in np.split(boxes, range(_BATCH, len(boxes), _BATCH)):
            audit = self._audit(own, np.zeros((len(own), len(self._rows))))
            ends = audit.ends(audit.roots)
            ends[NOISE] = 0
            with np.errstate(all="ignore"):
                rows = audit.walk.tightened(ends, Effort(0))[LOWER, -len(self._rows) :] + audit.claim.offsets
            parts.append(np.nextafter(rows[self._rows].T, -np.inf))
        return np.concatenate(parts)

    def excess(self, boxes: Floats, targets: Floats, wanted: Bools, domains: int) -> Floats:
        """By how much the margins are shown to exceed `targets`, with about `domains` for each box; else below zero."""
        parts, evaluator = [], Evaluator(self._subject.system.net, np.float64)
        for own in (slice(start, start + _BATCH) for start in range(0, len(boxes), _BATCH)):
            audit = self._audit(boxes[own], targets[own])
            branching = Branching(audit, evaluator, boxes.shape[2] <= _MOST_INPUTS_TO_SPLIT, "cpu", 1)
            branching.wanted &= wanted[own]
            while not branching.is_exhausted:
                had_new_roots = branching.has_new_roots
                with np.errstate(all="ignore"):
                    branching.step()
                branching.wanted &= ~branching.unprovable & (branching.spent <= domains)[:, None]
                if had_new_roots and not branching.has_new_roots:
                    branching.release(np.ones(len(self.comparisons), np.bool_))
            parts.append(audit.result())
        return np.concatenate(parts)


def check_leaves_against(
    artifact: Artifact, entries: Entries, *, coverage: bool = False, effort: int = COVERAGE_EFFORT
) -> Verdict:
    """Recompute every entry that clears its threshold. With `coverage`, a pass proves the spec."""
    region, count = entries.region(), len(entries.comparisons)
    if len(artifact.root.lo) != region.shape[1]:
        raise PropcError(f"the artifact has {len(artifact.root.lo)} inputs, but the spec has {region.shape[1]}")
    for number, leaf in enumerate(artifact.leaves):
        if len(leaf.lb) != count:
            hint = f"give one for each comparison, in order: the first is `{entries.text(0)}`"
            raise PropcError(f"leaf {number} has {len(leaf.lb)} bound(s), but the spec has {count}", hint=hint)
    root = np.array([artifact.root.lo, artifact.root.hi])
    boxes = np.array([[leaf.box.lo, leaf.box.hi] for leaf in artifact.leaves])
    # A file cannot hold a decimal end. Where the root misses one by a rounding, its leaves are stretched to it.
    gaps = (root - region) * [[1], [-1]]
    is_near = (gaps > 0) & (gaps <= 2.0**-23 * np.abs(root) + 1e-12)
    boxes = np.where(is_near & (boxes == root), region, boxes)

    with np.errstate(over="ignore"):
        claimed = np.array([np.subtract(leaf.lb, leaf.threshold) for leaf in artifact.leaves])
    excess = entries.excess(boxes, np.maximum(claimed - MARGIN_TOLERANCE, 0), claimed > 0, DOMAINS_PER_LEAF)
    objections = [
        "; ".join(f"lb[{entry}] is not borne out for `{entries.text(entry)}`" for entry in np.flatnonzero(own).tolist())
        for own in (claimed > 0) & ~(excess >= 0)
    ]
    verdict = check_leaves(
        artifact, coverage=coverage, effort=effort, recompute=lambda _: [o or None for o in objections]
    )
    if verdict.level != "proved with coverage":
        return verdict
    if len(short := np.flatnonzero(((gaps > 0) & ~is_near).any(axis=0))):
        fault = f"the root does not contain the spec's region at coordinate {short[0]}"
    elif len(unproved := np.flatnonzero(~entries.follows(claimed > 0))):
        fault = f"the requirement does not follow from the bounds of leaf {unproved[0]}"
    elif not (fault := entries.replay_fault()):
        return replace(verdict, summary=f"{verdict.summary}; `{entries.whole.claim.property.name}` holds")
    return replace(verdict, outcome="rejected", level="recomputed", summary=fault)
