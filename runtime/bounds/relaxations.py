"""Bounds on the nodes that are not affine, as steps of the backward walk.

A row of coefficients belongs to one box. Each step gives rows on the node's source and offsets, which
together are at most the rows on the node.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from propc.runtime.bounds import fused
from propc.runtime.bounds.intervals import Interval
from propc.speclang.numbers import Ints


class Lines(NamedTuple):
    """`floor * z <= relu(z) <= chord * z + intercept`, by boxes and elements."""

    chord: Tensor
    intercept: Tensor
    floor: Tensor


class Ceiling(NamedTuple):
    """A maximum is at least its `leader`, and at most the same where that always `wins`, or else `highest`."""

    highest: Tensor
    leader: Tensor
    wins: Tensor


def is_fused(tensor: Tensor) -> bool:
    return tensor.is_cpu


def taken(tensor: Tensor, places: Ints | None) -> Tensor:
    return tensor if places is None else tensor.index_select(0, torch.from_numpy(places).to(tensor.device))


def relu(interval: Interval, with_lines: bool, retention: float = 1) -> tuple[Interval, Lines | None]:
    """The result's interval, and its lines. A `retention` below 1 shrinks unstable ReLUs, which is unsound."""
    if is_fused(interval.centre) and retention == 1:
        centre, radius, *lines = fused.Relu.apply(interval.centre, interval.radius, with_lines)
        return Interval.around(centre, radius), Lines(*lines) if with_lines else None
    lower, upper = interval.lower, interval.upper
    is_stable, floor = (lower >= 0) | (upper <= 0), (interval.centre > 0).to(lower.dtype)
    result = Interval(lower.relu(), torch.where(is_stable, upper.relu(), upper * retention))
    if not with_lines:
        return result, None
    chord = torch.where(is_stable, floor, upper / torch.where(is_stable, 1, upper - lower))
    return result, Lines(chord, torch.where(is_stable, 0, -chord * lower), floor)


def relu_step(
    rows: Tensor, which: Ints | None, boxes: Ints, lines: Lines, bias: Tensor, floors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For `rows[which]`, and on through the `bias` that the ReLU's input has. `floors` are each row's own."""
    if is_fused(rows) and floors is None:
        result: tuple[Tensor, Tensor] = fused.Step.apply(which, boxes, rows, *lines, bias)
        return result
    rows = taken(rows, which)
    negative = torch.where(rows < 0, rows, 0)
    floors = taken(lines.floor, boxes) if floors is None else floors
    passed = (rows - negative) * floors + negative * taken(lines.chord, boxes)
    return passed, (negative * taken(lines.intercept, boxes)).sum(1) + passed @ bias


def maximum(interval: Interval, size: int) -> tuple[Interval, Ceiling]:
    lower, upper = (end.unflatten(1, (-1, size)) for end in (interval.lower, interval.upper))
    (floor, place), highest = lower.max(1), upper.amax(1)
    leader = torch.zeros_like(lower, dtype=torch.bool).scatter_(1, place[:, None], True)
    return Interval(floor, highest), Ceiling(highest, leader, (leader | (upper <= floor[:, None])).all(1))


def max_step(rows: Tensor, boxes: Ints, ceiling: Ceiling) -> tuple[Tensor, Tensor]:
    capped = torch.where((rows < 0) & ~taken(ceiling.wins, boxes), rows, 0)
    passed = (rows - capped)[:, None] * taken(ceiling.leader, boxes)
    return passed.flatten(1), (capped * taken(ceiling.highest, boxes)).sum(1)


def lowest(rows: Tensor, boxes: Ints, interval: Interval) -> Tensor:
    """The lowest value of each row on its box."""
    if is_fused(rows):
        result: Tensor = fused.Lowest.apply(boxes, rows, interval.centre, interval.radius)
        return result
    return (rows * taken(interval.centre, boxes) - rows.abs() * taken(interval.radius, boxes)).sum(1)
