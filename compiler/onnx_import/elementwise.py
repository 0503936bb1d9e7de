"""Rules for operators that act on each element."""

from collections.abc import Callable

import numpy as np

from propc.compiler import enclosure, net
from propc.compiler.enclosure import Enclosure
from propc.compiler.onnx_import.builder import Builder
from propc.compiler.onnx_import.values import (
    DEFAULT_EPSILON,
    DEFAULT_HARD_SLOPE,
    DEFAULT_LEAK,
    Computed,
    Known,
    Unsupported,
    Value,
    exact,
    known,
    number,
    numbered,
)

_FUNCTIONS: list[net.FunctionName] = [
    "sigmoid",
    "tanh",
    "exp",
    "log",
    "sqrt",
    "reciprocal",
    "sin",
    "cos",
    "floor",
    "sign",
]
_LARGEST_EXPONENT = 64
_POW_ROUNDINGS = 8  # A library's `pow` is less accurate than a square root or a quotient.
_FACTOR_ROUNDINGS = 4  # Of batch normalisation: a sum, a root, a reciprocal and a product.


def _function(name: net.FunctionName) -> Callable[..., Value]:
    return lambda build, value: build.function(name, value)


def _ceil(build: Builder, value: Value) -> Value:
    return build.negated(build.function("floor", build.negated(value)))


def _mean(build: Builder, *terms: Value) -> Value:
    return build.divide(build.sum(*terms), number(len(terms)))


def _power(build: Builder, base: Value, exponent: Value) -> Value:
    exponents = np.unique(exact(exponent, "exponent")).tolist()
    if len(exponents) != 1:
        raise Unsupported("its exponent differs between elements")
    size = abs(exponents[0])
    if size != 0.5 and not (1 <= size <= _LARGEST_EXPONENT and size == int(size)):
        raise Unsupported(f"its exponent is {exponents[0]}")
    result = build.broadcast(base, np.broadcast_shapes(base.shape, exponent.shape))
    if size != 1:
        result = build.function("sqrt", result) if size == 0.5 else build.function("power", result, int(size))
    if exponents[0] < 0:
        result = build.function("reciprocal", result)
    return result if exponents[0] >= 2 else build.rounded(result, _POW_ROUNDINGS)


def _parametric_relu(build: Builder, value: Value, slope: Value) -> Value:
    """With one ReLU, since two would be relaxed apart."""
    if isinstance(slope, Computed) or slope.error:
        return build.subtract(build.relu(value), build.multiply(build.relu(build.negated(value)), slope))
    leak = slope.array.astype(np.float64)
    rest = np.asarray(1 - leak)
    is_exact = bool(((1 - rest == leak) & (rest + leak == 1)).all())
    factor = Known(rest, None, None if is_exact else net.WeightError(1))
    return build.sum(build.multiply(value, slope), build.multiply(build.relu(value), factor))


def _leaky_relu(build: Builder, value: Value, *, alpha: float = DEFAULT_LEAK) -> Value:
    return _parametric_relu(build, value, number(alpha))


def _at_least(build: Builder, value: Value, floor: Value) -> Value:
    is_zero = isinstance(floor, Known) and not floor.error and not floor.array.any()
    if is_zero and floor.size == 1 and len(floor.shape) <= len(value.shape):
        return build.relu(value)
    # A floor that is far away then costs no accuracy.
    return build.sum(value, build.relu(build.subtract(floor, value)))


def _excess(build: Builder, value: Value, ceiling: Value) -> Value:
    return build.relu(build.subtract(value, ceiling))


def _clip(
    build: Builder,
    value: Value,
    floor: Value | None = None,
    ceiling: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    floor, ceiling = floor if min is None else number(min), ceiling if max is None else number(max)
    if isinstance(floor, Known) and (floor.array == -np.inf).all():
        floor = None
    if isinstance(ceiling, Known) and (ceiling.array == np.inf).all():
        ceiling = None
    raised = _at_least(build, value, build.reshaped(floor, ())) if floor else value
    if not ceiling:
        return raised
    is_ordered = (
        isinstance(floor, Known)
        and isinstance(ceiling, Known)
        and not (floor.error or ceiling.error)
        and bool((floor.array <= ceiling.array).all())
    )
    # Two ReLUs side by side bound more tightly than one after the other.
    return build.subtract(raised, _excess(build, value if is_ordered else raised, build.reshaped(ceiling, ())))


def _hard_sigmoid(build: Builder, value: Value, *, alpha: float = DEFAULT_HARD_SLOPE, beta: float = 0.5) -> Value:
    return _clip(build, build.sum(build.multiply(value, number(alpha)), number(beta)), min=0, max=1)


def _hard_swish(build: Builder, value: Value) -> Value:
    return build.multiply(value, _clip(build, build.sum(build.divide(value, number(6)), number(0.5)), min=0, max=1))


def _max(build: Builder, *values: Value) -> Value:
    if len(values) == 2 and any(isinstance(value, Known) for value in values):
        return _at_least(build, *sorted(values, key=lambda value: isinstance(value, Known)))
    shape = np.broadcast_shapes(*(value.shape for value in values))
    fitted = [build.broadcast(value, shape) for value in values]
    return build.max_of_last_axis(build.pick(fitted, np.moveaxis(numbered((len(values), *shape)), 0, -1)))


def _min(build: Builder, *values: Value) -> Value:
    return build.negated(_max(build, *map(build.negated, values)))


def _batch_normalization(
    build: Builder,
    value: Value,
    *statistics: Value,
    epsilon: float = DEFAULT_EPSILON,
    momentum: float = 0.0,  # It acts only in training.
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or not spatial:
        raise Unsupported(f"its attribute `{'training_mode' if training_mode else 'spatial'}` is not the default")
    per_channel = (-1, *[1] * (len(value.shape) - 2))
    scale, bias, mean, variance = (
        known(item, "scale, bias, mean or variance").shaped(per_channel) for item in statistics
    )
    spread = variance.enclosure + Enclosure.of(epsilon)
    if not (spread.value - spread.radius > np.finfo(np.float32).tiny).all():
        raise Unsupported("its variance is not positive")
    if scale.error or variance.error:
        factor = Known.of((scale.enclosure / enclosure.apply("sqrt", spread)).rounded(_FACTOR_ROUNDINGS))
    else:
        factor = Known(scale.array / np.sqrt(spread.value), None, net.WeightError(_FACTOR_ROUNDINGS))
    # A runtime may compute `x * factor + (bias - mean * factor)`, which rounds the two constants once more.
    centred = build.subtract(value, build.rounded(mean, 1))
    return build.sum(build.multiply(centred, factor), build.rounded(bias, 1))


def _dropout(
    build: Builder,
    value: Value,
    _ratio: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0,
    seed: int = 0,
) -> Value:
    if training and known(training, "mode").array.any():
        raise Unsupported("it is in training mode")
    return value


RULES: dict[str, Callable[..., Value]] = {name.capitalize(): _function(name) for name in _FUNCTIONS} | {
    "Abs": lambda build, value: _parametric_relu(build, value, number(-1)),
    "Add": Builder.sum,
    "BatchNormalization": _batch_normalization,
    "Ceil": _ceil,
    "Clip": _clip,
    "Div": Builder.divide,
    "Dropout": _dropout,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "LeakyRelu": _leaky_relu,
    "Max": _max,
    "Mean": _mean,
    "Min": _min,
    "Mul": Builder.multiply,
    "Neg": Builder.negated,
    "Pow": _power,
    "PRelu": _parametric_relu,
    "Relu": Builder.relu,
    "Sub": Builder.subtract,
    "Sum": Builder.sum,
}
