"""Tests whether a region is empty as a mixed-integer program in HiGHS, where exact arithmetic is too slow.

The answer is a floating-point one. It may refuse a spec, and is never part of a proof.
"""

from collections.abc import Sequence
from time import monotonic

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from propc.compiler.boxes import Box
from propc.speclang.formula import And, Atom, Formula, Or, nodes

_SECONDS = 10.0
_INFEASIBLE = 2  # A status of `milp`.


def seems_empty(condition: Formula, boxes: Sequence[Box]) -> bool:
    """Whether HiGHS finds that no point of the `boxes` comes within its tolerance of the `condition` on inputs."""
    end = monotonic() + _SECONDS
    return all(_is_infeasible(condition, box, end - monotonic()) for box in boxes)


def _is_infeasible(condition: Formula, box: Box, seconds: float) -> bool:
    """The big-M encoding: each node has a binary variable that may be 1 only where the node holds."""
    lower, upper = box.lower.nearest, box.upper.nearest
    if seconds <= 0 or not np.isfinite(upper - lower).all():
        return False
    column_of = {node: len(lower) + place for place, node in enumerate(nodes([condition]))}
    rows: list[dict[int, float]] = []
    floors: list[float] = []
    for node, holds in column_of.items():
        if isinstance(node, Atom):
            scale = max((abs(weight) for _, weight in node.margin.terms), default=1)
            weights = {variable: float(weight / scale) for variable, weight in node.margin.terms}
            least = sum(min(weight * lower[k], weight * upper[k]) for k, weight in weights.items())
            rows.append(weights | {holds: min(0.0, least + float(node.margin.constant / scale))})
            floors.append(least)
        else:
            assert isinstance(node, And | Or)
            groups = [(term,) for term in node.terms] if isinstance(node, And) else [node.terms]
            rows += [{column_of[term]: 1.0 for term in group} | {holds: -1.0} for group in groups]
            floors += [0.0] * len(groups)
    rows.append({column_of[condition]: 1.0})
    floors.append(1.0)

    size = len(lower) + len(column_of)
    entries = [(weight, place, column) for place, row in enumerate(rows) for column, weight in row.items()]
    weights_of, row_of, columns = zip(*entries, strict=True)
    result = milp(
        np.zeros(size),
        integrality=np.arange(size) >= len(lower),
        bounds=Bounds(np.pad(lower, (0, len(column_of))), np.pad(upper, (0, len(column_of)), constant_values=1)),
        constraints=LinearConstraint(coo_array((weights_of, (row_of, columns)), (len(rows), size)), floors),
        options={"time_limit": seconds},
    )
    return bool(result.status == _INFEASIBLE)
