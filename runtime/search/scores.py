"""Chooses where to split a domain on which a clause stays open."""

from dataclasses import replace

import numpy as np

from propc.runtime.checker.lines import ABOVE, CEILING, FLOOR, LEAST, LOWER, MOST, NOISE, UPPER, draw
from propc.runtime.checker.network import Nonlinear
from propc.runtime.checker.passes import Pass, Result
from propc.runtime.search.hints import Columns, Hints
from propc.speclang.numbers import Array, Bools, Floats, Ints

_LINEAR_SHARE = 0.01
_SHORTLIST = 2  # From each of two estimates.


def slack(columns: Columns, result: Result) -> Floats:
    """By variable: how much the gap between its lines may cost the bound."""
    backward, table = columns.backward, columns.backward.table[:, :, 0]
    middle = (table[LOWER] + table[UPPER]) / 2
    gaps = table[CEILING] - table[FLOOR] + (table[ABOVE] - table[LEAST]) * middle
    gaps = np.where(table[LEAST] < table[MOST], table[CEILING], gaps)
    for stage in backward.stages:
        for slot in stage.slots:
            gaps[slot] = gaps[stage.slots[0]] * (stage.step > 0)
    is_wide = table[UPPER] - table[LOWER] > 8 * table[NOISE]
    return np.asarray(np.abs(backward.weights(result)[:, 0]) * gaps * is_wide)


def input_scores(columns: Columns, costs: Floats, inputs: int) -> Floats:
    """Inputs by columns. Each variable's cost is shared among the inputs, in proportion to how far they move it."""
    backward, scores = columns.backward, np.zeros((inputs, costs.shape[1]))
    if backward.stages[-1].step:
        return scores
    table, slot = backward.table, backward.stages[-1].slots[0]
    widths = (table[UPPER, slot] - table[LOWER, slot])[:, 0]
    free = np.flatnonzero(widths.max(axis=1) > 1e-9 * widths.max())
    moves, shares = {0: (np.arange(len(widths))[:, None] == free)[:, :, None] * widths[:, None]}, np.zeros(1)

    def shared(move: Floats, cost: Floats) -> Floats:
        move = np.abs(move)
        return np.asarray(np.einsum("nkd,nd->kd", move, cost / (move.sum(axis=1) + 1e-300)))

    for stage in backward.stages[-2::-1]:
        if not stage.links:
            moves[stage.step] = np.zeros((stage.size, len(free), costs.shape[1]))
            continue
        reads = [link.read(moves[link.source]) for link in stage.links]
        for k, operand in enumerate(stage.slots):
            shares, reads[k] = shares + shared(reads[k], costs[operand]), reads[k] * table[ABOVE, operand]
        moves[stage.step] = sum(reads[1:], reads[0])
    rows = np.abs(moves[backward.stages[0].step]) * columns.mask[:, None]
    scores[backward.variables[slot][free]] = shares + _LINEAR_SHARE * rows.sum(axis=0)
    return np.nan_to_num(scores)


def best_neurons(columns: Columns, hints: Hints, result: Result, costs: Floats) -> tuple[Ints, Floats]:
    """For each column, a variable and a cut: the one from a shortlist whose halves have the best bounds."""
    backward, table, everything = columns.backward, columns.backward.table[:, :, 0], np.arange(costs.shape[1])
    point = backward.worst_point(result, hints.slopes[:, None])[0][:, 0]
    weights, is_relu = backward.weights(result)[:, 0], table[LEAST] < table[MOST]
    # The upper line counts only under a negative weight. The second estimate is its gap at the worst point.
    above = np.where(is_relu, table[ABOVE] * point + table[CEILING] - np.maximum(point, 0), 0)
    estimates = costs * np.where(is_relu & (weights > 0), 1e-3, 1), np.maximum(-weights * above, 0) * (costs > 0)
    count = min(_SHORTLIST, len(costs))
    lists = [np.argpartition(-(e + 1e-6 * costs), count - 1, axis=0)[:count] for e in estimates]
    shortlist = np.concatenate(lists)
    cuts = np.where(is_relu, 0, (table[LOWER] + table[UPPER]) / 2)[shortlist, everything]
    merits = np.zeros(shortlist.shape)
    for merit, places, own in zip(merits, shortlist, cuts, strict=True):
        halves = sum(np.minimum(_bound_after(columns, hints, places, own, end), 0) for end in (LOWER, UPPER))
        merit[:] = np.where(costs[places, everything] > 0, np.nan_to_num(halves), -np.inf)
    best = merits.argmax(axis=0)
    return backward.variables[shortlist[best, everything]], cuts[best, everything]


def _bound_after(columns: Columns, hints: Hints, places: Ints, cuts: Floats, end: int) -> Floats:
    """The bounds if each column's variable had that end. The table is changed for the while."""
    backward, table, saved = columns.backward, columns.backward.table[:, :, 0], []
    for stage in backward.stages:
        if stage.slots and (chosen := _within(places, stage.slots[0].start, stage.slots[-1].stop)).any():
            own, step = np.flatnonzero(chosen), columns.audit.walk.network.steps[stage.step]
            assert isinstance(step, Nonlinear)
            operands = np.concatenate(
                [s.start + (places[own] - stage.slots[0].start) % stage.size for s in stage.slots]
            )
            at = slice(None), operands, np.tile(own, len(stage.slots))
            saved.append((at, table[at]))
            table[end, places[own], own] = cuts[own]
            part = table[at][:, :, None]
            draw(replace(step, size=len(own), first=0), part, columns.audit.walk.rounding)
            table[at] = part[:, :, 0]
    bounds = columns.bound(hints)[0]
    for at, values in saved:
        table[at] = values
    return bounds


def _within(places: Ints, start: int, stop: int) -> Bools:
    return (start <= places) & (places < stop)


def worst_inputs(backward: Pass, result: Result, lower: Floats, upper: Floats) -> Array:
    """Inputs by columns: the corner where each bound is attained."""
    weights = np.zeros_like(lower)
    if 0 in result.weights:
        weights[backward.variables[backward.stages[-1].slots[0]]] = result.weights[0][:, 0]
    return np.where(weights > 0, lower, np.where(weights < 0, upper, lower / 2 + upper / 2))
