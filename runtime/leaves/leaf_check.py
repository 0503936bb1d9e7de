"""The leaf checker: three checks on each leaf and, on request, coverage."""

from collections.abc import Callable, Iterable, Iterator

from propc.runtime.leaves.artifact import Artifact, Box, Leaf
from propc.runtime.leaves.coverage import OutOfEffort, find_gap, inner_point
from propc.runtime.leaves.verdict import COVERAGE_EFFORT, LEAF, Level, Verdict
from propc.speclang.arguments import checks_arguments, instance_of

MARGIN_TOLERANCE = 1e-6

# For each leaf in order, why a network does not bear out its bound, or None if it does.
Recompute = Callable[[Artifact], Iterable[str | None]]


def is_pruned(leaf: Leaf) -> bool:
    clears = [lb > threshold for lb, threshold in zip(leaf.lb, leaf.threshold, strict=True)]
    return any(clears) if leaf.witness_idx is None else leaf.witness_idx < len(clears) and clears[leaf.witness_idx]


def margins_agree(claimed: float, actual: float) -> bool:
    """False if either is not finite, as their difference is then infinite or NaN."""
    return abs(claimed - actual) <= MARGIN_TOLERANCE


def _faults(leaf: Leaf, root: Box) -> Iterator[str]:
    index, margin = leaf.witness_idx, leaf.witness_margin
    if not root.contains(leaf.box):
        yield "box is not within the root"
    if not is_pruned(leaf):
        yield (
            "no index has lb > threshold" if index is None else f"witness index {index} does not satisfy lb > threshold"
        )
    if margin is None:
        return
    if index is None or index >= len(leaf.lb):
        yield f"witness_margin {margin} needs a witness index in range"
    elif not margins_agree(margin, actual := leaf.lb[index] - leaf.threshold[index]):
        yield f"witness_margin {margin} is not lb - threshold, which is {actual}"


@checks_arguments(artifact=instance_of("an artifact", Artifact))
def check_leaves(
    artifact: Artifact, *, coverage: bool = False, effort: int = COVERAGE_EFFORT, recompute: Recompute | None = None
) -> Verdict:
    """Check each leaf and then, if all pass and `coverage` is set, that they cover the root."""
    level: Level = "recomputed" if recompute else "structural"
    count, findings = len(artifact.leaves), []
    objections = recompute(artifact) if recompute else [None] * count
    for number, (leaf, objection) in enumerate(zip(artifact.leaves, objections, strict=True)):
        if reasons := [*_faults(leaf, artifact.root), *([] if objection is None else [objection])]:
            findings.append(f"[artifact] leaf {number} rejected: {'; '.join(reasons)}")
    bad = len(findings)
    findings.append(f"[artifact] Checked {count} leaves: ok={count - bad}, bad={bad}")
    if bad:
        return Verdict(LEAF, "rejected", level, f"Artifact failed checks for {bad} leaves", tuple(findings))
    bounds = "bounds were recomputed" if recompute else "bounds were not recomputed"
    if not coverage:
        return Verdict(LEAF, "pass", level, f"{bounds}; coverage was not checked", tuple(findings))
    try:
        gap = find_gap(artifact, effort)
    except OutOfEffort:
        return Verdict(LEAF, "undecided", level, f"coverage is undecided after {effort} steps", tuple(findings))
    if gap:
        findings.append(f"[coverage] no leaf meets the inside of lo={gap.lo}, hi={gap.hi}")
        findings.append(f"[coverage] uncovered point: [{', '.join(inner_point(gap))}]")
        return Verdict(LEAF, "rejected", level, "the leaves do not cover the root", tuple(findings))
    level = "proved with coverage" if recompute else level
    return Verdict(LEAF, "pass", level, f"{bounds}; the leaves cover the root", tuple(findings))
