"""Bounds on the nodes that are not affine, as steps of the backward walk.

A row of coefficients belongs to one box. Each step gives rows on the node's source and offsets, which
together are at most the rows on the node.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from propc.runtime.bounds import fused
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.pairs import Pairs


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


def relu(interval: Interval, with_lines: bool, retention: float = 1) -> tuple[Interval, Lines | None]:
    """The result's interval, and its lines. A `retention` below 1 shrinks unstable ReLUs, which is unsound."""
    if is_fused(interval.centre) and retention == 1:
        centre, radius, *lines = fused.Relu.apply(interval.centre, interval.radius, with_lines)
        return Interval.around(centre, radius), Lines(*lines) if with_lines else None
    least, most = interval.lower.relu(), interval.upper.relu()
    result = Interval(least, most if retention == 1 else torch.where(interval.lower < 0, most * retention, most))
    if not with_lines:
        return result, None
    depth = least - interval.lower  # How far the interval reaches below zero.
    chord = most / (most + depth).clamp_min(torch.finfo(most.dtype).tiny)
    return result, Lines(chord, chord * depth, (interval.centre > 0).to(chord.dtype))


def relu_step(
    rows: Tensor, pairs: Pairs, lines: Lines, bias: Tensor, floors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For each pair, and on through the `bias` that the ReLU's input has. `floors` are each pair's own."""
    if is_fused(rows) and floors is None:
        result: tuple[Tensor, Tensor] = fused.Step.apply(pairs.rows, pairs.boxes, rows, *lines, bias)
        return result
    rows = pairs.grouped_rows(rows)
    floors = pairs.grouped_boxes(lines.floor) if floors is None else pairs.grouped(floors)
    is_negative = rows < 0
    passed = (rows * torch.where(is_negative, pairs.grouped_boxes(lines.chord), floors)).flatten(0, 1)
    intercepts = (rows * is_negative) @ pairs.grouped_boxes(lines.intercept).mT
    return passed, torch.addmv(intercepts.flatten(), passed, bias)


def maximum(interval: Interval, size: int) -> tuple[Interval, Ceiling]:
    lower, upper = (end.unflatten(1, (-1, size)) for end in (interval.lower, interval.upper))
    (floor, place), highest = lower.max(1), upper.amax(1)
    leader = torch.zeros_like(lower, dtype=torch.bool).scatter_(1, place[:, None], True)
    return Interval(floor, highest), Ceiling(highest, leader, (leader | (upper <= floor[:, None])).all(1))


def max_step(rows: Tensor, pairs: Pairs, ceiling: Ceiling) -> tuple[Tensor, Tensor]:
    """Each pair has its own row."""
    capped = torch.where((rows < 0) & ~pairs.of_boxes(ceiling.wins), rows, 0)
    passed = (rows - capped)[:, None] * pairs.of_boxes(ceiling.leader)
    return passed.flatten(1), (capped * pairs.of_boxes(ceiling.highest)).sum(1)


def lowest(rows: Tensor, pairs: Pairs, interval: Interval) -> Tensor:
    """The lowest value of each pair's own row on its box."""
    if is_fused(rows):
        result: Tensor = fused.Lowest.apply(pairs.boxes, rows, interval.centre, interval.radius)
        return result
    rows = pairs.grouped(rows)
    at_centre = rows @ pairs.grouped_boxes(interval.centre).mT
    return torch.baddbmm(at_centre, rows.abs(), pairs.grouped_boxes(interval.radius).mT, alpha=-1).flatten()
