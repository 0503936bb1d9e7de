"""For each kind of nonlinear step, lines below and above it.

A table has these fields, each by variable and domain. On a domain, a variable lies from LOWER to UPPER, and within
NOISE of what its linear steps give exactly. A step's result is at most CEILING plus ABOVE times its variables. It is
at least FLOOR plus any slope from LEAST to MOST times them. Both offsets are kept with the first operand.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from propc.runtime.checker.curves import curve_lines
from propc.runtime.checker.network import Nonlinear
from propc.speclang.numbers import Array

LOWER, UPPER, NOISE, LEAST, MOST, DEFAULT, ABOVE, FLOOR, CEILING = range(FIELDS := 9)

_simplest = np.frompyfunc(lambda slope: Fraction(slope).limit_denominator(1 << 32), 1, 1)


class Rounding(NamedTuple):
    """All are floats, or all exact."""

    unit: Any  # The model's unit roundoff, or zero over the reals.
    own: Any  # Bounds the relative error of all the checker's own sums together.
    floor: Any  # Added to magnitudes, so that a relative error covers underflow too.
    limit: float  # A magnitude from here on may overflow.


def draw(step: Nonlinear, table: Array, rounding: Rounding) -> tuple[Array, Array]:
    """Fill in the lines of `step` from the ends of its variables. Returns the ends of its result."""
    own = table[:, step.operands[0]]
    lower, upper = own[LOWER], own[UPPER]
    if step.kind == "input":
        own[FLOOR], own[CEILING] = lower, upper
        return lower, upper
    if step.kind == "same":
        own[LEAST:FLOOR] = 1
        return lower, upper
    if step.kind == "relu":
        return _relu(own, rounding)
    if step.kind == "product":
        return _product(own, table[:, step.operands[1]], rounding)
    below, own[ABOVE], own[FLOOR], own[CEILING], low, high = curve_lines(
        step, lower, upper, rounding.unit, rounding.own
    )
    own[LEAST:ABOVE] = below
    return low, high


def _relu(own: Array, rounding: Rounding) -> tuple[Array, Array]:
    lower, upper = own[LOWER], own[UPPER]
    unstable = ~((lower >= 0) | (upper <= 0))
    own[LEAST], own[MOST] = np.where(lower >= 0, 1, 0), np.where(unstable | (lower >= 0), 1, 0)
    own[DEFAULT] = np.where(upper > -lower, own[MOST], own[LEAST])
    chord = upper / np.where(unstable, upper - lower, 1)
    # Any slope will do, since relu is convex and the line is lifted above both ends.
    own[ABOVE] = slope = np.where(unstable, _simplest(chord) if own.dtype == object else chord, own[LEAST])
    own[CEILING] = np.where(unstable, np.maximum(-slope * lower, (1 - slope) * upper) * (1 + rounding.own), 0)
    return np.maximum(lower, 0), np.maximum(upper, 0)


def _product(left: Array, right: Array, rounding: Rounding) -> tuple[Array, Array]:
    """For any a and b, x y = b x + a y - a b + (x - a) (y - b)."""
    a, b = ((side[LOWER] + side[UPPER]) * (Fraction(1, 2) if side.dtype == object else 0.5) for side in (left, right))
    radii = [np.maximum(side[UPPER] - middle, middle - side[LOWER]) for side, middle in ((left, a), (right, b))]
    corners = np.array([x * y for x in left[:NOISE] for y in right[:NOISE]])
    slack = 4 * rounding.own * np.abs(corners).max(axis=0)
    left[LEAST:FLOOR], right[LEAST:FLOOR] = b, a
    left[FLOOR], left[CEILING] = -a * b - radii[0] * radii[1] - slack, -a * b + radii[0] * radii[1] + slack
    return corners.min(axis=0) - slack, corners.max(axis=0) + slack
