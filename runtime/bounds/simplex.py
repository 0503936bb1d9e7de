"""The dual simplex method with bounded variables, for the many small linear programs of one training step.

A solver library takes longer to set one of these up than this takes to solve it. Nothing rests on its accuracy:
callers compute their bounds from the multipliers, and any multipliers give a valid bound.
"""

from typing import NamedTuple

import numpy as np

from propc.runtime.bounds.jit import jit
from propc.speclang.numbers import Floats, Ints

_FEASIBILITY_TOLERANCE = 2.0**-43
_PIVOT_TOLERANCE = 2.0**-40
_PERTURBATION = 2.0**-40
_GOLDEN_RATIO = 0.6180339887498949
_compiled = jit(error_model="numpy")


class _State(NamedTuple):
    """The variables are the columns, followed by one slack for each row."""

    tableau: Floats  # [rows, columns]: how each basic variable moves with each nonbasic one.
    costs: Floats  # [columns]: the reduced costs.
    basic: Ints  # [rows]
    nonbasic: Ints  # [columns]
    values: Floats  # [variables]
    lower: Floats  # [variables]
    upper: Floats  # [variables]


@_compiled
def dual_simplex(matrix: Floats, offsets: Floats, lower: Floats, upper: Floats) -> tuple[bool, Floats, Floats]:
    """Minimise `x[-1]` subject to `matrix @ x + offsets >= 0` and `lower <= x <= upper`.

    Rows and variables should be scaled to about 1. `matrix` is overwritten. Returns whether the program seems
    infeasible, `x`, and a multiplier for each row: the dual solution, or else a Farkas certificate.
    """
    rows, columns = matrix.shape
    state = _initial_state(matrix, offsets, lower, upper)
    multipliers = np.zeros(rows)
    for _ in range(20 * (rows + 5)):
        row, shortfall = _most_violated(state)
        if row < 0:
            break
        column = _ratio_test(state, row, shortfall)
        if column < 0:
            # This row is still violated with every other variable at its most helpful bound.
            _copy_multipliers(state, state.tableau[row], -np.sign(shortfall), multipliers)
            if state.basic[row] >= columns:
                multipliers[state.basic[row] - columns] = 1.0
            return True, state.values[:columns], multipliers
        _pivot(state, row, column, shortfall > 0)
    _copy_multipliers(state, state.costs, 1.0, multipliers)
    return False, state.values[:columns], multipliers


@_compiled
def _initial_state(matrix: Floats, offsets: Floats, lower: Floats, upper: Floats) -> _State:
    """With positive costs and every column at its lower bound, the start is dual feasible."""
    rows, columns = matrix.shape
    state = _State(
        matrix,
        np.zeros(columns),
        np.arange(columns, columns + rows),
        np.arange(0, columns),
        np.zeros(columns + rows),
        np.zeros(columns + rows),
        np.zeros(columns + rows),
    )
    for column in range(columns):
        # Tiny costs that all differ keep the method from cycling.
        state.costs[column] = _PERTURBATION * (1 + column * _GOLDEN_RATIO % 1)
        state.values[column] = state.lower[column] = lower[column]
        state.upper[column] = upper[column]
    state.costs[-1] = 1.0
    for row in range(rows):
        slack = offsets[row]
        for column in range(columns):
            slack += matrix[row, column] * lower[column]
        state.values[columns + row] = slack
        state.upper[columns + row] = np.inf
    return state


@_compiled
def _most_violated(state: _State) -> tuple[int, float]:
    """The row whose basic variable is furthest out of bounds, or -1, and the signed move that brings it back."""
    worst, largest = -1, _FEASIBILITY_TOLERANCE
    for row, variable in enumerate(state.basic):
        value = state.values[variable]
        shortfall = min(max(value, state.lower[variable]), state.upper[variable]) - value
        if abs(shortfall) > abs(largest):
            worst, largest = row, shortfall
    return worst, largest


@_compiled
def _ratio_test(state: _State, row: int, shortfall: float) -> int:
    """The bound-flipping ratio test: the column that enters the basis, or -1.

    Columns make up the shortfall, cheapest first. One that reaches its other bound before that is left there.
    """
    ratios, rooms = np.zeros(len(state.costs)), np.zeros(len(state.costs))
    columns, count = np.arange(0, len(state.costs)), 0
    for column, variable in enumerate(state.nonbasic):
        slope = state.tableau[row, column]
        bound = state.upper[variable] if slope * shortfall > 0 else state.lower[variable]
        rooms[column] = bound - state.values[variable]
        if abs(slope) > _PIVOT_TOLERANCE and rooms[column] != 0:
            ratios[count] = abs(state.costs[column] / slope)
            columns[count] = column
            count += 1
    remaining = abs(shortfall)
    for place in np.argsort(ratios[:count]):
        column = columns[place]
        remaining -= abs(state.tableau[row, column] * rooms[column])
        if remaining <= _FEASIBILITY_TOLERANCE:
            return int(column)
        variable = state.nonbasic[column]
        _move(state, column, state.upper[variable] if rooms[column] > 0 else state.lower[variable])
    return -1


@_compiled
def _move(state: _State, column: int, value: float) -> None:
    """Set a nonbasic variable, and let the basic ones follow."""
    change = value - state.values[state.nonbasic[column]]
    state.values[state.nonbasic[column]] = value
    for row, variable in enumerate(state.basic):
        state.values[variable] += state.tableau[row, column] * change


@_compiled
def _pivot(state: _State, row: int, column: int, leaves_at_lower: bool) -> None:
    tableau, leaving, entering = state.tableau, state.basic[row], state.nonbasic[column]
    pivot = tableau[row, column]
    bound = state.lower[leaving] if leaves_at_lower else state.upper[leaving]
    _move(state, column, state.values[entering] + (bound - state.values[leaving]) / pivot)
    state.values[leaving] = bound

    # Solve the row for the entering variable, and substitute that into the other rows and the costs.
    solved = tableau[row]
    for other in range(len(solved)):
        solved[other] /= -pivot
    solved[column] = 1 / pivot
    for other in range(len(tableau)):
        if other != row and tableau[other, column] != 0:
            _substitute(tableau[other], column, solved)
    _substitute(state.costs, column, solved)
    state.basic[row], state.nonbasic[column] = entering, leaving


@_compiled
def _substitute(target: Floats, column: int, solved: Floats) -> None:
    factor = target[column]
    target[column] = 0.0
    for other in range(len(target)):
        target[other] += factor * solved[other]


@_compiled
def _copy_multipliers(state: _State, by_column: Floats, sign: float, multipliers: Floats) -> None:
    """A row's multiplier is the coefficient of its slack."""
    for column, variable in enumerate(state.nonbasic):
        if variable >= len(by_column):
            multipliers[variable - len(by_column)] = max(0.0, sign * by_column[column])
