"""The IBP and CROWN certificate checkers. They recompute every bound, and feed no claimed one forward."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from propc.runtime.leaves.affine import Relaxation, affine_step
from propc.runtime.leaves.artifact import endpoint_box
from propc.runtime.leaves.fields import Field, read_json
from propc.runtime.leaves.graph import Graph
from propc.runtime.leaves.intervals import Interval, interval_bounds, refined_bounds
from propc.runtime.leaves.problem import Problem
from propc.runtime.leaves.rounding import round_outward
from propc.runtime.leaves.verdict import ALPHA_BETA_NODE, CROWN_NODE, IBP_NODE, IBP_OUTPUT, Verdict
from propc.speclang.files import StrPath
from propc.speclang.numbers import Array, FloatType, Rationals

_Fault = tuple[int, str]  # A node's number, and what is wrong there.


def check_ibp_output(path: StrPath, problem: Problem, *, node: int | str | None = None, splits: int = 0) -> Verdict:
    """Whether `result` contains the binary64 bounds of one node: that of `node_id` or `node`, or else the output."""
    top, graph, box, faults = _question(path, problem, np.float64)
    number = _claimed_node(top, graph, node)
    faults += _box_faults(number, top["result"], refined_bounds(graph, box, number, splits))
    summary = f"the claim contains the binary64 interval bounds of node {number}"
    checked = {number, *(place for place, _ in faults)}
    return _verdict(IBP_OUTPUT, graph, len(checked), faults, summary, _unread(top, "result", "node_id"))


def check_ibp_nodes(path: StrPath, problem: Problem) -> Verdict:
    """Whether each entry of `ibp` contains its node's binary32 bounds."""
    top, graph, box, faults = _question(path, problem, np.float32)
    faults += _interval_faults(top, interval_bounds(graph, box))
    summary = "every claim contains the binary32 interval bounds"
    return _verdict(IBP_NODE, graph, len(graph.nodes), faults, summary, _unread(top, "ibp"))


def check_crown_nodes(path: StrPath, problem: Problem, *, phases: bool = False) -> Verdict:
    """As `check_ibp_nodes`, and whether each entry of `crown` equals its replay. With `phases`, `beta` is read too."""
    top, graph, box, faults = _question(path, problem, np.float32, needs_context=True)
    boxes, count = interval_bounds(graph, box), len(graph.nodes)
    faults += _interval_faults(top, boxes)
    claims = top["crown"].items(count)
    alphas, betas = _entries(top.optional("alpha"), count), _entries(top.optional("beta") if phases else None, count)
    forms: list[Interval] = []
    for number, node in enumerate(graph.nodes):
        relaxation = Relaxation(_alpha(alphas[number], node.size), _beta(betas[number], node.size))
        if node.kind == "relu" and relaxation.beta is not None:
            faults += _phase_faults(number, relaxation.beta, boxes[node.parents[0]])
        forms.append(affine_step(node, forms, boxes, relaxation))
        faults += _affine_faults(number, claims[number], forms[number])
    summary = "the boxes contain, and the affine bounds equal, their binary32 replay"
    unread = _unread(top, "ibp", "crown", "alpha", *(["beta"] if phases else []))
    return _verdict(ALPHA_BETA_NODE if phases else CROWN_NODE, graph, count, faults, summary, unread)


def _question(
    path: StrPath, problem: Problem, dtype: FloatType, *, needs_context: bool = False
) -> tuple[Field, Graph, Interval, list[_Fault]]:
    """The file, the graph, the input box that the claims are about, and any fault of that box.

    A file with an `input_box` makes its claims on that box. They say something of the spec's only if it lies inside.
    """
    top = read_json(path, exact=True)
    graph, spec_box = problem.in_format(dtype)
    size = len(spec_box.lo)
    if context := top["ctx"] if needs_context else top.optional("ctx"):
        for name, expected in (("inputId", 0), ("inputDim", size)):
            if context[name].natural() != expected:
                raise context[name].error(f"must be {expected} for this model")
    own = top.optional("input_box")
    if own is None:
        return top, graph, spec_box, []
    faults = [(0, f"input_box leaves out part of the spec's box: {why}") for _, why in _box_faults(0, own, spec_box)]
    return top, graph, Interval(*round_outward(own["lo"].decimals(size), own["hi"].decimals(size), dtype)), faults


def _claimed_node(top: Field, graph: Graph, asked: int | str | None) -> int:
    stated = top["result"].optional("node_id") or top.optional("node_id")
    if stated is None:
        return graph.find(asked)
    number = graph.find(stated.natural())
    top.require_if_given("node_id", number)
    if asked is not None and graph.find(asked) != number:
        raise stated.error(f"is {number}, but `--node` asks for node {graph.find(asked)}")
    return number


def _unread(top: Field, *read: str) -> list[str]:
    """A pass says nothing of these fields."""
    return [
        name for name, value in top.members().items() if value is not None and name not in ("ctx", "input_box", *read)
    ]


def _verdict(checker: str, graph: Graph, count: int, faults: list[_Fault], summary: str, unread: list[str]) -> Verdict:
    reasons: dict[int, list[str]] = {}
    for number, reason in faults:
        reasons.setdefault(number, []).append(reason)
    findings = [
        f"[certificate] node {number} ({graph.nodes[number].kind}) rejected: {'; '.join(reasons[number])}"
        for number in sorted(reasons)
    ]
    if unread:
        findings.append(f"[certificate] Not checked: {', '.join(map(json.dumps, unread))}")
    findings.append(f"[certificate] Checked {count} nodes: ok={count - len(reasons)}, bad={len(reasons)}")
    if reasons:
        summary = f"Certificate failed checks for {len(reasons)} nodes"
    return Verdict(checker, "rejected" if reasons else "pass", "recomputed", summary, tuple(findings))


def _interval_faults(top: Field, boxes: Sequence[Interval]) -> Iterator[_Fault]:
    for number, claim in enumerate(top["ibp"].items(len(boxes))):
        if claim.value is None:
            yield number, f"{claim.path} is null"
        else:
            yield from _box_faults(number, claim, boxes[number])


def _require_node(claim: Field, number: int) -> None:
    for name in ("id", "node_id"):
        claim.require_if_given(name, number)


def _box_faults(number: int, claim: Field, box: Interval) -> Iterator[_Fault]:
    size = len(box.lo)
    _require_node(claim, number)
    endpoint_box(claim, size)
    low, high = claim["lo"].decimals(size), claim["hi"].decimals(size)
    lo, hi = round_outward(low, high, box.lo.dtype.type)
    for k in np.flatnonzero(~((lo <= box.lo) & (box.hi <= hi)))[:1]:
        yield number, f"[{low[k]}, {high[k]}] does not contain [{box.lo[k]!s}, {box.hi[k]!s}] at coordinate {k}"


def _phase_faults(number: int, beta: Array, box: Interval) -> Iterator[_Fault]:
    for k in np.flatnonzero(((beta == 1) & (box.lo < 0)) | ((beta == -1) & (box.hi > 0)))[:1]:
        yield number, f"phase {beta[k]} of neuron {k} does not follow from [{box.lo[k]!s}, {box.hi[k]!s}]"


def _affine_faults(number: int, claim: Field, forms: Interval) -> Iterator[_Fault]:
    if claim.value is None:
        yield number, f"{claim.path} is null"
        return
    _require_node(claim, number)
    size, inputs = len(forms.lo), forms.lo.shape[1] - 1
    for side, replayed in zip(("lo", "hi"), forms, strict=True):
        matrix = np.array([_nearest(row, inputs) for row in claim[f"{side}A"].items(size)])
        parts = (f"{side}A", matrix, replayed[:, :-1]), (f"{side}C", _nearest(claim[f"{side}C"], size), replayed[:, -1])
        for name, given, ours in parts:
            for place in map(tuple, np.argwhere((given != ours) | ~np.isfinite(ours))[:1]):
                entry = name + "".join(f"[{index}]" for index in place)
                yield number, f"{entry} is {given[place]!s}, but the replay gives {ours[place]!s}"


def _nearest(field: Field, length: int) -> Array:
    return Rationals.from_text(list(map(str, field.decimals(length)))).round_to_nearest(np.float32)


def _entries(field: Field | None, count: int) -> list[Field | None]:
    return [None if entry.value is None else entry for entry in field.items(count)] if field else [None] * count


def _alpha(field: Field | None, size: int) -> Array | None:
    if field is None:
        return None
    for slope in field.items(size):
        if not 0 <= slope.number() <= 1:
            raise slope.error("must lie in [0, 1]")
    return _nearest(field, size)


def _beta(field: Field | None, size: int) -> Array | None:
    if field is None:
        return None
    for phase in field.items(size):
        if isinstance(phase.value, bool) or str(phase.value) not in ("-1", "0", "1"):
            raise phase.error("must be -1, 0 or 1")
    return np.array(list(map(int, field.value)))
