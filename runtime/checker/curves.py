"""Lines around a function of one variable. The slopes are guesses, and a grid proves the offsets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from propc.runtime.checker.network import Nonlinear
from propc.speclang.numbers import Floats

# A runtime's result may be this many unit roundoffs from the true one: of 1 where `Curve.is_bounded`, and of its size.
ALLOWANCE = 32
_NUMPY_ERROR = 2.0**-46  # The same for NumPy's own functions, with the sums below.
_CELLS = 16

_Function = Callable[[Floats], Floats]


class Curve(NamedTuple):
    value: _Function
    bend: _Function  # The second derivative. On an interval, its extremes of either sign lie at the ends or `peaks`.
    peaks: tuple[float, ...] = ()
    is_bounded: bool = False
    is_monotone: bool = False  # Only then does it lie between its values at two neighbouring points of the grid.
    bend_slope: float = 0.0  # In place of `peaks`: a bound on the third derivative.
    limit: float = np.inf  # A bound on its absolute value.


def _sigmoid_bend(z: Floats) -> Floats:
    tail = np.exp(-np.abs(z))
    return np.asarray(np.sign(z) * tail * np.expm1(-np.abs(z)) / (1 + tail) ** 3)


_PEAK = float(np.log(2 + np.sqrt(3)))
CURVES = {
    "sigmoid": Curve(lambda z: 0.5 + 0.5 * np.tanh(z / 2), _sigmoid_bend, (-_PEAK, _PEAK), True, is_monotone=True),
    "tanh": Curve(np.tanh, lambda z: 8 * _sigmoid_bend(2 * z), (-_PEAK / 2, _PEAK / 2), True, is_monotone=True),
    "exp": Curve(np.exp, np.exp, is_monotone=True),
    "log": Curve(np.log, lambda z: -1 / (z * z), is_bounded=True, is_monotone=True),
    "sqrt": Curve(np.sqrt, lambda z: -0.25 / (z * np.sqrt(z)), is_monotone=True),
    "reciprocal": Curve(lambda z: 1 / z, lambda z: 2 / (z * z * z), is_monotone=True),
    "sin": Curve(np.sin, lambda z: -np.sin(z), is_bounded=True, bend_slope=1, limit=1),
    "cos": Curve(np.cos, lambda z: -np.cos(z), is_bounded=True, bend_slope=1, limit=1),
}


def _curve(step: Nonlinear) -> Curve:
    p = step.exponent
    if step.kind == "power" and p >= 2:
        return Curve(lambda z: z**p, lambda z: p * (p - 1) * z ** (p - 2))
    if step.kind not in CURVES:
        raise NotImplementedError(f"the checker has no entry for the function `{step.kind}`")
    return CURVES[step.kind]


def curve_lines(step: Nonlinear, lower: Floats, upper: Floats, unit: float, own: float) -> tuple[Floats, ...]:
    """The slopes below and above, their offsets, and the ends of the result. NaN where it may be undefined."""
    if step.kind == "sign":
        return 0 * lower, 0 * lower, np.sign(lower), np.sign(upper), np.sign(lower), np.sign(upper)
    if step.kind == "floor":
        low, high = np.floor(lower), np.floor(upper)
        slope = np.where(high - low > 1, 1.0, 0.0)
        slack = own * (np.abs(low) + np.abs(high) + 1)
        return slope, slope, np.where(slope, -1, low) - slack, np.where(slope, 0, high) + slack, low, high
    p = step.exponent
    curve = _curve(step)
    if step.kind == "reciprocal":
        lower = np.where((lower > 0) | (upper < 0), lower, np.nan)
    grid = np.minimum(lower + (upper - lower) * np.linspace(0, 1, _CELLS + 1)[:, None, None], upper)
    grid[-1] = upper
    values, left, right = curve.value(grid), grid[:-1], grid[1:]

    # On a cell of width h, the function is within h^2 / 8 times its bend of its chord.
    at_ends = curve.bend(grid)
    bends = [at_ends[:-1], at_ends[1:], *(curve.bend(np.clip(peak, left, right)) for peak in curve.peaks)]
    drift = curve.bend_slope * (right - left + _NUMPY_ERROR) + 1e-300  # A bend may have underflowed.
    sag, bulge = (
        np.maximum(np.max(side, axis=0) + drift, 0) * (right - left) ** 2 * 0.12501
        for side in (bends, np.negative(bends))
    )
    least, most = np.minimum(values[:-1], values[1:]), np.maximum(values[:-1], values[1:])
    if step.kind == "power":  # It is monotone on either side of zero.
        least = np.where((left < 0) & (right > 0), np.minimum(least, 0), least)
    elif not curve.is_monotone:
        least, most = np.maximum(least - sag, -curve.limit), np.minimum(most + bulge, curve.limit)

    def offset(slope: Floats, values: Floats, sag: Floats, least: Floats) -> Floats:
        line, rest = slope * grid, values - slope * grid
        by_cell = np.fmax(np.minimum(rest[:-1], rest[1:]) - sag, least - np.maximum(line[:-1], line[1:]))
        return np.asarray((by_cell - error).min(axis=0) - (own + _NUMPY_ERROR) * np.abs(line).max(axis=0))

    size = np.maximum(np.abs(least), np.abs(most)) + curve.is_bounded
    error = ((ALLOWANCE + p) * unit + own + _NUMPY_ERROR) * size + (2.0**-120 if unit else 1e-290)
    below, above = _envelope_slope(values, upper - lower), -_envelope_slope(-values, upper - lower)
    floor, ceiling = offset(below, values, sag, least), -offset(-above, -values, bulge, -most)
    return below, above, floor, ceiling, (least - error).min(axis=0), (most + error).max(axis=0)


def _envelope_slope(values: Floats, width: Floats) -> Floats:
    """That of the chord across the middle that is lowest there."""
    half = _CELLS // 2
    best, slope = np.full(width.shape, np.inf), np.zeros(width.shape)
    for start in (0, half // 2, half - 2, half - 1):
        for end in (half + 1, half + 2, half + half // 2, _CELLS):
            rise = (values[end] - values[start]) / (end - start)
            middle = values[start] + rise * (half - start)
            best, slope = np.minimum(best, middle), np.where(middle < best, rise, slope)
    return np.where(width > 1e-12, slope * _CELLS / width, 0)
