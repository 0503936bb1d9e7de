"""Disjunctive programming: the lowest value of a variable over an and/or formula of linear constraints in a box.

It is branch and bound. A subproblem has chosen a branch of some `or`s and ignores the others, so it is a linear
program. Its bound is the Lagrangian `x[-1] - multipliers @ rows`, minimised over the box, which is valid for any
multipliers >= 0. The arithmetic is plain float64, and tolerances are relative to the size of a row's terms.
"""

import heapq
from typing import NamedTuple

import numpy as np

from propc.runtime.bounds.constraints import Program
from propc.runtime.bounds.jit import jit
from propc.runtime.bounds.simplex import dual_simplex
from propc.speclang.numbers import Bools, Floats, Ints

_ROUNDING = 2.0**-46  # A value this close to zero is a tie.
_POINT_TOLERANCE = 2.0**-40  # A point may miss a constraint by this much, and must clear a strict one by as much.
_STRICT_CLEARANCE = 2.0**-38  # What a linear program asks of a strict constraint.
_BOUND_BUDGET = 256  # Linear programs for one bound. The bound so far is valid, only looser.
_POINT_BUDGET = 4096
_CLIP_ROUNDS = 2
_compiled = jit(error_model="numpy")


class Values(NamedTuple):
    """A program's numbers. The functions without an underscore take them with a first axis of cells."""

    entries: Floats  # [entries]
    offsets: Floats  # [rows]
    strict: Bools  # [rows]
    magnitudes: Floats  # [variables]: positive, and at least each variable's absolute value.


@_compiled
def minimise(
    program: Program, values: Values, cells: Ints, roots: Ints, lower: Floats, upper: Floats, wants_point: bool
) -> tuple[Floats, Floats, Floats]:
    """Problem k minimises `x[-1]` where formula `roots[k]` holds on cell `cells[k]`, in box `k`.

    Returns lower bounds [problems], which are infinite where there is no such point, minimisers [problems, variables]
    and the multipliers of the model's rows [problems, model rows]. The search is best-first. With `wants_point` it is
    depth-first: its point meets the formula, but may not be the lowest, and its bound only tells that there is one.
    """
    bounds, points = np.zeros(len(cells)), lower.copy()
    multipliers = np.zeros((len(cells), len(program.row_starts) - 1 - program.first_model_row))
    for k, cell in enumerate(cells):
        nodes = program.below[program.below_starts[roots[k]] : program.below_starts[roots[k] + 1]]
        own = _of_cell(values, cell)
        bounds[k] = _search(program, own, nodes, lower[k], upper[k], wants_point, points[k], multipliers[k])
    return bounds, points, multipliers


@_compiled
def truths(program: Program, values: Values, nodes: Ints, asked: Ints, points: Floats) -> Bools:
    """[cells, asked]: which nodes hold at each cell's point. `nodes` has all that lie below them, ascending."""
    result = np.zeros((len(points), len(asked)), np.bool_)
    for cell in range(len(points)):
        distances = _distances(program, _of_cell(values, cell), nodes, points[cell])
        for place, node in enumerate(asked):
            result[cell, place] = distances[node] == 0
    return result


@_compiled
def _of_cell(values: Values, cell: int) -> Values:
    return Values(values.entries[cell], values.offsets[cell], values.strict[cell], values.magnitudes[cell])


@_compiled
def _search(
    program: Program, values: Values, nodes: Ints, lower: Floats, upper: Floats, is_depth_first: bool,
    point: Floats, multipliers: Floats,
) -> float:  # fmt: skip
    """Returns the bound, and fills `point` and `multipliers` from the subproblem that gives it."""
    possible = _possible(program, values, nodes, lower, upper)
    if not possible[nodes[-1]]:
        return np.inf
    tree = [(-1, -1, -1)]  # By subproblem: its parent, the `or` that it decides, and the branch that it takes.
    # By level, then by bound. On ties the newest comes first, and then the nearest to its parent's minimiser.
    queue = [(0, lower[-1], 0, 0.0, 0)]
    lowest = lower[-1]
    for step in range(_POINT_BUDGET if is_depth_first else _BOUND_BUDGET):
        if not queue:
            break
        level, inherited, age, distance, subproblem = heapq.heappop(queue)
        required, undecided = _required(program, nodes, possible, tree, subproblem)
        bound, minimiser, duals = _relaxation(program, values, required, lower, upper)
        if bound == np.inf:
            continue
        bound = max(bound, inherited)
        rival = queue[0][1] if queue and queue[0][0] == level and step < _BOUND_BUDGET else np.inf
        if bound > rival + _STRICT_CLEARANCE * values.magnitudes[-1]:
            heapq.heappush(queue, (level, bound, age, distance, subproblem))
            continue

        lowest = min(bound, rival)
        _copy(minimiser, point)
        _copy(duals[program.first_model_row :], multipliers)
        if not len(undecided):
            return float(lowest)
        distances = _distances(program, values, nodes, minimiser)
        broken = -1
        for gate in undecided:
            if distances[gate] > 0:
                broken = max(broken, gate)  # The requirement's gates come last, and matter most to the bound.
        if broken < 0:
            return float(lowest)
        for branch in _children(program, broken):
            if possible[branch]:
                heapq.heappush(queue, (level - 1 if is_depth_first else 0, bound, -step, distances[branch], len(tree)))
                tree.append((subproblem, broken, branch))
    return float(lowest) if queue else np.inf


@_compiled
def _required(
    program: Program, nodes: Ints, possible: Bools, tree: list[tuple[int, int, int]], subproblem: int
) -> tuple[Ints, Ints]:
    """The rows that must hold in a subproblem, and the `or`s that must hold and still have a choice."""
    chosen = np.zeros(len(possible), np.int64) - 1
    while subproblem > 0:
        subproblem, gate, branch = tree[subproblem]
        chosen[gate] = branch
    is_required = np.zeros(len(possible), np.bool_)
    is_required[nodes[-1]] = True
    rows, row_count = np.zeros(len(nodes), np.int64), 0
    undecided, undecided_count = np.zeros(len(nodes), np.int64), 0
    for node in nodes[::-1]:
        if not is_required[node]:
            continue
        if node < len(program.row_starts) - 1:
            rows[row_count] = node
            row_count += 1
        elif chosen[node] >= 0:
            is_required[chosen[node]] = True
        elif program.is_or[node] and _possible_children(program, node, possible) > 1:
            undecided[undecided_count] = node
            undecided_count += 1
        else:
            for child in _children(program, node):
                is_required[child] |= possible[child]
    return rows[:row_count], undecided[:undecided_count]


@_compiled
def _relaxation(
    program: Program, values: Values, rows: Ints, lower: Floats, upper: Floats
) -> tuple[float, Floats, Floats]:
    """The linear program with these `rows`: its bound, its minimiser, and a multiplier for each of the program's."""
    scales = values.magnitudes
    sizes, offsets, matrix = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((len(rows), len(lower)))
    for place, row in enumerate(rows):
        sizes[place] = _size(program, values, row)
        offsets[place] = values.offsets[row] / sizes[place] - (_STRICT_CLEARANCE if values.strict[row] else 0.0)
        for entry in range(program.row_starts[row], program.row_starts[row + 1]):
            column = program.columns[entry]
            matrix[place, column] = values.entries[entry] * scales[column] / sizes[place]
    seems_infeasible, scaled_point, scaled_duals = dual_simplex(matrix, offsets, lower / scales, upper / scales)

    # Sum the rows with their multipliers, from the original numbers.
    duals, slopes = np.zeros(len(values.offsets)), np.zeros(len(lower))
    constant, size, is_strict = 0.0, 0.0, False
    for place, row in enumerate(rows):
        duals[row] = scaled_duals[place] / sizes[place] * scales[-1]
        constant += duals[row] * values.offsets[row]
        size += duals[row] * sizes[place]
        is_strict |= values.strict[row] and duals[row] > 0
        for entry in range(program.row_starts[row], program.row_starts[row + 1]):
            slopes[program.columns[entry]] += duals[row] * values.entries[entry]
    if not seems_infeasible:
        slopes[-1] -= 1
    highest, point = constant, np.zeros(len(lower))
    for column in range(len(lower)):
        highest += max(slopes[column] * lower[column], slopes[column] * upper[column])
        point[column] = min(max(scaled_point[column] * scales[column], lower[column]), upper[column])
    if not seems_infeasible:
        return -highest, point, duals
    # By Farkas' lemma there is no point if the sum fails everywhere. Otherwise nothing is known.
    return -np.inf if _can_hold(highest, size, is_strict) else np.inf, point, np.zeros(len(duals))


@_compiled
def _possible(program: Program, values: Values, nodes: Ints, lower: Floats, upper: Floats) -> Bools:
    """By node: false where interval arithmetic shows that it fails on the whole box."""
    possible = np.zeros(len(program.is_or), np.bool_)
    for node in nodes:
        if node < len(program.row_starts) - 1:
            highest = _highest(program, values, node, lower, upper)
            possible[node] = _can_hold(highest, _size(program, values, node), values.strict[node])
        else:
            needed = 1 if program.is_or[node] else len(_children(program, node))
            possible[node] = _possible_children(program, node, possible) >= needed
    return possible


@_compiled
def _distances(program: Program, values: Values, nodes: Ints, point: Floats) -> Floats:
    """By node: how far `point` is from meeting it, summed over an `and`. It is zero where the node holds."""
    distances = np.zeros(len(program.is_or))
    for node in nodes:
        if node < len(program.row_starts) - 1:
            needed = _POINT_TOLERANCE if values.strict[node] else -_POINT_TOLERANCE
            value = _highest(program, values, node, point, point) / _size(program, values, node)
            distances[node] = max(0.0, needed - value)
        elif program.is_or[node]:
            distances[node] = np.inf
            for child in _children(program, node):
                distances[node] = min(distances[node], distances[child])
        else:
            for child in _children(program, node):
                distances[node] += distances[child]
    return distances


@_compiled
def clip(program: Program, values: Values, nodes: Ints, lower: Floats, upper: Floats) -> None:
    """Shrink each cell's box [cells, variables] around the points where `nodes[-1]` holds, by bound propagation.

    An `and` intersects its children's boxes, and an `or` takes their hull. A box that vanishes is left as it was.
    """
    rows = len(program.row_starts) - 1
    boxes = np.zeros((len(program.is_or) - rows, 2, lower.shape[1]))  # By gate.
    is_alive = np.zeros(len(program.is_or), np.bool_)
    branch = np.zeros((2, lower.shape[1]))
    for cell in range(len(lower)):
        own = _of_cell(values, cell)
        for _ in range(_CLIP_ROUNDS):
            for gate in nodes:
                if gate < rows:
                    continue
                box = boxes[gate - rows]
                _copy(lower[cell], box[0])
                _copy(upper[cell], box[1])
                is_alive[gate] = not program.is_or[gate]
                for child in _children(program, gate):
                    if not program.is_or[gate]:
                        is_alive[gate] &= _restrict(program, own, child, boxes, is_alive, box)
                        continue
                    _copy(lower[cell], branch[0])
                    _copy(upper[cell], branch[1])
                    if _restrict(program, own, child, boxes, is_alive, branch):
                        for column in range(box.shape[1]):
                            is_first = not is_alive[gate]
                            box[0, column] = branch[0, column] if is_first else min(box[0, column], branch[0, column])
                            box[1, column] = branch[1, column] if is_first else max(box[1, column], branch[1, column])
                        is_alive[gate] = True
            if is_alive[nodes[-1]]:
                _copy(boxes[nodes[-1] - rows, 0], lower[cell])
                _copy(boxes[nodes[-1] - rows, 1], upper[cell])


@_compiled
def _restrict(program: Program, values: Values, node: int, boxes: Floats, is_alive: Bools, box: Floats) -> bool:
    """Shrink `box` [2, variables] to a row, or to a gate's box. Returns whether anything is left."""
    rows = len(program.row_starts) - 1
    if node >= rows:
        is_left = bool(is_alive[node])
        for column in range(box.shape[1]):
            box[0, column] = max(box[0, column], boxes[node - rows, 0, column])
            box[1, column] = min(box[1, column], boxes[node - rows, 1, column])
            is_left &= box[0, column] <= box[1, column]
        return is_left
    # No variable can lower the row by more than its highest value.
    slack = _highest(program, values, node, box[0], box[1]) + _POINT_TOLERANCE * _size(program, values, node)
    for entry in range(program.row_starts[node], program.row_starts[node + 1]):
        column, slope = program.columns[entry], values.entries[entry]
        if slope > 0:
            box[0, column] = max(box[0, column], box[1, column] - slack / slope)
        elif slope < 0:
            box[1, column] = min(box[1, column], box[0, column] - slack / slope)
    return bool(slack >= 0)


@_compiled
def _can_hold(highest: float, size: float, is_strict: bool) -> bool:
    return not (highest <= _ROUNDING * size if is_strict else highest < -_ROUNDING * size)


@_compiled
def _highest(program: Program, values: Values, row: int, lower: Floats, upper: Floats) -> float:
    highest: float = values.offsets[row]
    for entry in range(program.row_starts[row], program.row_starts[row + 1]):
        column = program.columns[entry]
        highest += max(values.entries[entry] * lower[column], values.entries[entry] * upper[column])
    return highest


@_compiled
def _size(program: Program, values: Values, row: int) -> float:
    """How large the row's terms can be. It is never zero."""
    size: float = abs(values.offsets[row])
    for entry in range(program.row_starts[row], program.row_starts[row + 1]):
        size += abs(values.entries[entry]) * values.magnitudes[program.columns[entry]]
    return size if size > 0 else 1.0


@_compiled
def _children(program: Program, gate: int) -> Ints:
    return program.children[program.child_starts[gate] : program.child_starts[gate + 1]]


@_compiled
def _possible_children(program: Program, gate: int, possible: Bools) -> int:
    count = 0
    for child in _children(program, gate):
        if possible[child]:
            count += 1
    return count


@_compiled
def _copy(source: Floats, target: Floats) -> None:
    """numba takes seconds to compile a slice assignment."""
    for place in range(len(source)):
        target[place] = source[place]
