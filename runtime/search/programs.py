"""Decides a clause by linear programming, on a domain where the network is linear."""

import numpy as np

from propc.runtime.checker.lines import CEILING, DEFAULT, FLOOR
from propc.runtime.search.hints import Columns, Hints
from propc.speclang.numbers import Floats, Ints


def solved(column: Columns, cuts: Ints, signs: Floats, centre: Floats) -> tuple[Hints, Floats] | None:
    """The best hints for one column, and the input where its bound is attained.

    `cuts` are the variables that splits have bounded: from below where `signs` is 1, and from above where it is -1.
    Each gives a function that is at most zero on the domain. The program minimises the largest of these and the
    clause's rows, and its dual values are the mix and the multipliers.
    """
    import highspy

    backward, rows = column.backward, np.flatnonzero(column.mask[:, 0])
    if backward.stages[-1].step:
        return None
    table, slot, count = backward.table, backward.stages[-1].slots[0], len(rows) + len(cuts)
    objective, multipliers = np.zeros((len(column.rows), count, 1)), np.zeros((len(backward.variables), count, 1))
    objective[rows, np.arange(len(rows))] = 1
    multipliers[:, len(rows) :, 0] = (backward.variables[:, None] == cuts) * signs
    result = backward.run(objective, table[DEFAULT], multipliers)
    weights, lower, upper = result.weights[0][:, :, 0].T, table[FLOOR, slot, 0, 0], table[CEILING, slot, 0, 0]
    constants = result.bounds[:, 0] - np.minimum(weights * lower, weights * upper).sum(axis=1)
    constants[: len(rows)] += column.offsets[rows, 0]
    if not (count and np.isfinite(weights).all() and np.isfinite(constants).all()):
        return None

    solver, matrix = highspy.Highs(), np.hstack([weights, -np.ones((count, 1))])  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.addVars(len(lower) + 1, np.append(lower, -np.inf), np.append(upper, np.inf))
    solver.changeColCost(len(lower), 1.0)
    starts, places = np.arange(count, dtype=np.int32) * matrix.shape[1], np.indices(matrix.shape, np.int32)[1]
    solver.addRows(count, np.full(count, -np.inf), -constants, matrix.size, starts, places.ravel(), matrix.ravel())
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    solution, point = solver.getSolution(), centre.copy()
    duals = np.abs(solution.row_dual)
    point[backward.variables[slot]] = np.clip(solution.col_value[:-1], lower, upper)
    return Hints(
        table[DEFAULT, :, 0], multipliers[:, :, 0] @ duals[:, None], objective[:, :, 0] @ duals[:, None]
    ), point
