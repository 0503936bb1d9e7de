"""The arrays that the kernel reads and writes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from propc.compiler.layers import Layers
from propc.runtime.native import WIDTH
from propc.speclang.errors import PropcError
from propc.speclang.limits import MAX_MATRIX_ENTRIES
from propc.speclang.numbers import Array, Bools, Floats, Ints

UNSTABLE, ACTIVE, DEAD = 0, 1, 2
TILE = 4  # Rows of a product that are summed at once, in registers.
ERROR, LEAST, MOST, DEFAULT, RATE = range(5)  # The columns of `Scratch.relus`.
HUGE = 1e200  # A larger bound may come from an overflow.
TINY = 1e-100  # Added to every error, to cover underflow.

_MOST_GAPS = 1024  # Further unstable ReLUs are bounded as plain intervals.


class Network(NamedTuple):
    """Values are numbered inputs first, then neurons layer by layer, and last the spec's rows."""

    ends: Ints  # Layer k holds the values ends[k] to ends[k + 1].
    reads: Ints  # Value v has no weight outside the values reads[v, 0] to reads[v, 1].
    layer_reads: Ints  # The range that each layer's matrix covers.
    weights: Floats  # One long row: value v's weight on value s is at weights_at[v] + s.
    weights_at: Ints
    sizes: Floats  # That weight's size, in a layer k of n values, is at sizes_at[k] + s * n + v.
    sizes_at: Ints
    biases: Floats  # Two rows, by value: the bias and its size.
    rounding: float  # Bounds the relative error of any one sum, folding included.
    clause_starts: Ints  # A clause is a disjunction of rows.
    clause_rows: Ints


class Values(NamedTuple):
    """A thread's working memory, by value."""

    forms: Floats
    lengths: Ints  # How much of each form is filled in; the rest counts as zero.
    limits: Floats  # Three rows: rounding error, lower bound and upper bound.
    ranges: Floats  # Two rows, by generator: its centre and its radius.
    alive: Ints  # The values so far that are not dead, ascending.
    alive_before: Ints  # How many of them come before each value.
    targets: Ints  # The values being worked on.


class Generators(NamedTuple):
    """A thread's working memory, with a row for each generator. From `objective` on, a column is a lane."""

    level_ends: Ints  # Level 0 is the constant and the inputs. Each layer with gaps adds a level.
    inner: Floats  # For a gap, the form of its ReLU's input.
    relus: Floats
    objective: Floats
    coefficients: Floats
    slopes: Floats  # A gap is at least its slope times its ReLU's input.
    pushes: Floats
    point: Floats


class Mixes(NamedTuple):
    """A thread's working memory for one clause."""

    shares: Floats  # By row of the clause and lane.
    row_values: Floats
    result: Floats  # One row of lanes.
    best: Floats  # Rows of coefficients: this clause's best bound, the box's weakest, and the even mix.


class Batch(NamedTuple):
    """The kernel's arguments and results, with a row for each box."""

    lower: Floats
    upper: Floats
    wanted: Bools  # By clause: whether to bound it.
    states: Array  # By value, updated in place: what is stable on a box is stable on its parts.
    bounds: Floats  # By clause, raised in place: a lower bound on its margin.
    corners: Floats  # Where the weakest bound is lowest.
    scores: Floats  # By input: how much of the weakest bound's slack is due to its width.
    errors: Floats  # What the weakest bound gives away for rounding.


def pack(layers: Layers, clauses: Sequence[Sequence[int]]) -> Network:
    """`layers` must end in the spec's rows, which `clauses` number from 0."""
    parts, before, after = layers.layers, np.zeros(layers.input_size), np.zeros(WIDTH)
    ends = np.cumsum([layers.input_size, *(len(layer.bias) for layer in parts)])
    starts = np.cumsum([0, *(layer.weight.size for layer in parts[:-1])])
    reads = np.array([[layer.columns.start, layer.columns.stop] for layer in parts])
    weights_at = [
        start - layer.first + np.arange(len(layer.bias)) * layer.weight.shape[1]
        for start, layer in zip(starts, parts, strict=True)
    ]
    # A sum has a term for each value, or for each generator and each row of a clause, at the most.
    terms = 4 * int(ends[-1]) + max(layer.roundings for layer in parts) + 32
    return Network(
        ends=ends,
        reads=np.concatenate([np.zeros((len(before), 2), np.int64), *(layer.extents for layer in parts)]),
        layer_reads=reads,
        weights=np.concatenate([layer.weight.ravel() for layer in parts])[None],
        weights_at=np.concatenate([before.astype(np.int64), *weights_at]),
        sizes=np.concatenate([*(layer.weight_sizes.T.ravel() for layer in parts), after])[None],
        sizes_at=starts - reads[:, 0] * np.diff(ends) - ends[:-1],
        biases=np.stack(
            [
                np.concatenate([before, *(layer.bias for layer in parts), after]),
                np.concatenate([before, *(layer.bias_sizes for layer in parts), after]),
            ]
        ),
        rounding=terms * 2.0**-52,
        clause_starts=np.cumsum([0, *map(len, clauses)]),
        clause_rows=np.array([row for clause in clauses for row in clause], np.int64) + ends[-2],
    )


def scratch(network: Network) -> tuple[Values, Generators, Mixes]:
    inputs, count = int(network.ends[0]), int(network.ends[-1])
    width = -(-(1 + inputs + min(int(network.ends[-2]) - inputs, _MOST_GAPS)) // WIDTH) * WIDTH
    if count * width > MAX_MATRIX_ENTRIES:
        raise PropcError(f"{inputs} inputs and {count - inputs} neurons are too many for input splitting")
    ranges = np.full((2, width), 0.5)
    ranges[:, 0], ranges[0, 1 : inputs + 1], ranges[1, 1 : inputs + 1] = (1, 0), 0, 1
    lengths, *indices = np.zeros((4, count + 2 * TILE), np.int64)
    values = Values(np.zeros((count, width)), lengths, np.zeros((3, count + WIDTH)), ranges, *indices)
    by_generator = np.zeros((6, width + TILE, WIDTH))
    generators = Generators(np.zeros(len(network.ends), np.int64), np.zeros((width + 1, width)), *by_generator)
    shares, row_values = np.zeros((2, np.diff(network.clause_starts).max(), WIDTH))
    return values, generators, Mixes(shares, row_values, np.zeros((1, WIDTH)), np.zeros((3, width)))
