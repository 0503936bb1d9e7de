"""How far a float32 run may plausibly be from a `Net`'s values. It is an estimate, and no proof rests on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from propc.compiler import net
from propc.compiler.evaluation import Evaluator, function_value
from propc.speclang.numbers import Floats

_DEVIATIONS = 64
_EPSILON, _TINY, _HUGE = 2.0**-23, 2.0**-126, 2.0**127
_ABSOLUTE_ERROR = ("sigmoid", "tanh", "sin", "cos", "log")  # Runtimes approximate these to a fixed number of places.


def float32_tolerance(network: net.Net, values: Sequence[Floats]) -> Floats:
    """For each output of a forward pass. Errors add in quadrature, since worst cases explode in a deep net."""
    squares = {name: network.magnitude(name) ** 2 for name in network.weights}
    squared = Evaluator(replace(network, weights=squares), np.float64)
    variances = [np.zeros_like(values[0])]
    for node, value in zip(network.nodes[1:], values[1:], strict=True):
        operands = [values[source] for source in net.sources(node)]
        inherited = [variances[source] for source in net.sources(node)]
        if isinstance(node, net.Index | net.Max):
            variance = squared.apply(node, inherited)
        elif isinstance(node, net.Relu):
            variance = np.where(operands[0] < -_DEVIATIONS * np.sqrt(inherited[0]), 0, inherited[0])
        elif isinstance(node, net.Function):
            variance = _function_variance(node, operands[0], value, inherited[0])
        elif isinstance(node, net.Product):
            variance = inherited[0] * (operands[1] ** 2 + inherited[1]) + inherited[1] * operands[0] ** 2
            variance = variance + (_EPSILON * value) ** 2
        else:
            # Everything is scaled up by `unit`, so that a squared bias counts as one rounding of it.
            unit, terms = _EPSILON**-2, _squared_roundings(node, network)
            noise = [unit * own + terms * operand**2 for own, operand in zip(inherited, operands, strict=True)]
            variance = squared.apply(node, noise) / unit
        variances.append(np.where(np.abs(value) < _HUGE, variance + _TINY**2, np.inf))
    return np.asarray(_DEVIATIONS * np.sqrt(variances[-1]))


def _squared_roundings(node: net.Node, network: net.Net) -> int:
    errors = [network.inexact[name] for name in net.weight_names(node) if name in network.inexact]
    return net.terms(node, network.weights) + sum(error.roundings + error.at_once**2 for error in errors)


def _function_variance(node: net.Function, argument: Floats, value: Floats, inherited: Floats) -> Floats:
    reach = _DEVIATIONS * np.sqrt(inherited)
    change = np.maximum(*(np.abs(function_value(node, argument + side) - value) for side in (reach, -reach)))
    if node.name in ("floor", "sign"):
        return np.asarray(change**2)
    if node.name in ("sin", "cos"):
        change = reach
    if node.name == "reciprocal":  # Past its pole, the ends say nothing of what lies between.
        change = np.where(reach < np.abs(argument), change, np.inf)
    own = _EPSILON * (np.abs(value) + (node.name in _ABSOLUTE_ERROR))
    return np.asarray((change / _DEVIATIONS) ** 2 + own**2)
