"""Forward bounds. A form is an array by element, part and domain. Its parts are a centre, a radius, and a coefficient
for each generator, which is an input scaled to [-1, 1]. The value lies within the radius of the rest. With no
generators, a form is an interval.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from propc.runtime.checker.lines import ABOVE, CEILING, FLOOR, LEAST, LOWER, MOST, NOISE, UPPER
from propc.runtime.checker.network import Linear, Nonlinear, times
from propc.speclang.numbers import Array, Floats

CENTRE, RADIUS, GENERATORS = 0, 1, slice(2, None)
_MOST_GENERATORS = 16


def through(step: Linear, sources: Sequence[Array], parts: int, unsigned: slice, like: Array) -> Array:
    """The form of a linear step. The `unsigned` parts go through the absolute values of its matrices."""
    form = np.zeros((step.size, parts, like.shape[2]), like.dtype)
    for source, matrix, magnitudes in zip(sources, step.matrices, step.magnitudes, strict=True):
        if matrix is None:
            form += source
        else:
            form[:, CENTRE] += times(matrix, source[:, CENTRE])
            form[:, unsigned] += times(magnitudes, source[:, unsigned])
            form[:, unsigned.stop :] += times(matrix, source[:, unsigned.stop :])
    if step.bias is not None:
        form[:, CENTRE] += step.bias[:, None]
    return form


def of_inputs(ends: Floats, own: float) -> Floats | None:
    """None unless each domain has few inputs that are not pinned."""
    lower, upper = ends
    radii, size = (upper - lower) / 2, np.maximum(-lower, upper)
    is_free = radii > 1e-12 * size + 1e-200
    if not 0 < (count := is_free.sum(axis=0).max()) <= _MOST_GENERATORS:
        return None
    form, (inputs, domains) = np.zeros((len(lower), 2 + count, lower.shape[1])), np.nonzero(is_free)
    form[:, CENTRE], form[:, RADIUS] = (lower + upper) / 2, np.abs(radii) * ~is_free + own * size
    form[inputs, 1 + is_free.cumsum(axis=0)[inputs, domains], domains] = radii[inputs, domains]
    return form


def spread(form: Floats) -> Any:
    return form[:, RADIUS] + np.abs(form[:, GENERATORS]).sum(axis=1)


def bent(step: Nonlinear, sources: Sequence[Floats], table: Floats, own: float) -> Floats:
    """The form of a nonlinear step. Its radius covers the rounding here and in all sums up to the next such step."""
    form, (low, high) = np.zeros_like(sources[0]), table[[FLOOR, CEILING], step.operands[0]]
    size = np.abs(low) + np.abs(high)
    for source, operand in zip(sources, step.operands, strict=True):
        lines = table[:, operand]
        slope, below = lines[ABOVE], lines[ABOVE].clip(lines[LEAST], lines[MOST])
        low = low + np.minimum((below - slope) * lines[LOWER], (below - slope) * lines[UPPER])
        form += source * slope[:, None]
        form[:, RADIUS] += np.abs(slope) * (source[:, RADIUS] + lines[NOISE]) - slope * source[:, RADIUS]
        extent = np.abs(source[:, CENTRE]) + spread(source) + lines[NOISE] + np.maximum(-lines[LOWER], lines[UPPER])
        size = size + (np.abs(slope) + np.abs(below)) * extent
    form[:, CENTRE] += (low + high) / 2
    form[:, RADIUS] += (high - low) / 2 + 2 * own * size
    return form
