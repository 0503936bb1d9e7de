"""Reads one `input`, `output` or `hidden` declaration of a `.prop` file."""

import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from lark import Token

from propc.speclang.errors import PropcError, Span
from propc.speclang.expressions import Evaluator
from propc.speclang.limits import MAX_TENSOR_AXES, MAX_TENSOR_SIZE
from propc.speclang.membership import check_pairs
from propc.speclang.numbers import Array
from propc.speclang.parsing import Node
from propc.speclang.scopes import Scope
from propc.speclang.spec import Tensor
from propc.speclang.tensors import Quantity


@dataclass(frozen=True, slots=True, eq=False)
class Declaration:
    tensor: Tensor
    is_input: bool
    limits: tuple[Array, Array, Span] | None  # Lower and upper ends, which broadcast to the tensor.
    labels: tuple[Token, ...]  # Those that it introduces.


def unquote(token: Token | None) -> str:
    return re.sub(r'\\(["\\])', r"\1", token[1:-1]) if token else ""


def read_declaration(
    evaluator: Evaluator, statement: Node, scope: Scope, known_labels: set[tuple[str, ...]]
) -> Declaration:
    keyword, name, axes, text, limits, normalized = statement.children
    shape, labels, new_labels = _axes(evaluator, axes, scope, known_labels) if axes else ((), (), ())
    tensor = Tensor(str(name), shape, labels, unquote(text) or None)
    if normalized:
        mean, std = _scaling(evaluator, normalized, shape, scope)
        tensor = replace(tensor, mean=mean, std=std)
    if keyword == "hidden":
        if not tensor.unit:
            hint = f'write `hidden {name}[...] "tensor"`'
            raise PropcError("a hidden tensor needs its name in the ONNX graph", evaluator.span(name), hint)
        tensor = replace(tensor, unit=None, hidden=tensor.unit)
    if not limits:
        return Declaration(tensor, keyword == "input", None, new_labels)
    if keyword != "input":
        raise PropcError("only inputs have a range", evaluator.span(limits), "`require` it in a property")
    lower, upper = (_fitting(evaluator, end, shape, scope) for end in limits.children)
    check_pairs(evaluator, [Quantity(end, holds="numbers") for end in (lower, upper)], limits)
    return Declaration(tensor, True, (lower, upper, evaluator.span(limits)), new_labels)


def _axes(
    evaluator: Evaluator, axes: Node, scope: Scope, known_labels: set[tuple[str, ...]]
) -> tuple[tuple[int, ...], tuple[str, ...], tuple[Token, ...]]:
    items, span = axes.children, evaluator.span(axes)
    names = [item.children[0] for item in items if item.data == "name"]
    new = tuple(name for name in names if name not in scope)
    labels = tuple(map(str, names))
    if len(names) == len(items) > 1 and (len(new) == len(names) or labels in known_labels):
        return (len(labels),), labels, new
    if (new and len(items) > 1) or any(name in known for known in known_labels for name in labels):
        hint = "give sizes alone, or labels that are all new names, or another tensor's labels in their order"
        raise PropcError("labels are mixed with sizes or with other names", span, hint)
    shape = tuple(evaluator.integer(item, scope) for item in items)
    if min(shape) < 1:
        raise PropcError("every size must be at least 1", span)
    if len(shape) > MAX_TENSOR_AXES or math.prod(shape) > MAX_TENSOR_SIZE:
        raise PropcError(f"a tensor may have at most {MAX_TENSOR_AXES} axes and {MAX_TENSOR_SIZE:,} elements", span)
    return shape, (), ()


def _scaling(
    evaluator: Evaluator, normalized: Node, shape: tuple[int, ...], scope: Scope
) -> tuple[tuple[Fraction, ...], ...]:
    mean, std, keyword, axis_expression = normalized.children
    axis = None
    if keyword:
        if keyword != "axis":
            raise PropcError(f"`normalized` takes `axis=`, not `{keyword}=`", evaluator.span(keyword))
        axis = evaluator.integer(axis_expression, scope)
        if not -len(shape) <= axis < len(shape):
            raise PropcError(f"the shape {list(shape)} has no axis {axis}", evaluator.span(axis_expression))
    scaling = []
    for node in (mean, std):
        numbers = _fitting(evaluator, node, shape, scope, axis)
        values = np.array([Fraction(number) for number in numbers.ravel().tolist()]).reshape(numbers.shape)
        scaling.append(tuple((values if values.size == 1 else np.broadcast_to(values, shape)).flat))
    if min(scaling[1]) <= 0:
        raise PropcError("a standard deviation must be positive", evaluator.span(std))
    return tuple(scaling)


def _fitting(evaluator: Evaluator, node: Node, shape: tuple[int, ...], scope: Scope, axis: int | None = None) -> Array:
    """The numbers of a constant that broadcasts to `shape`."""
    numbers = evaluator.quantity(node, scope).numbers(evaluator.span(node))
    written = list(numbers.shape)
    if axis is not None and numbers.ndim == 1:
        numbers = numbers.reshape((-1,) + (1,) * (len(shape) - 1 - axis % len(shape)))
    try:
        np.broadcast_to(numbers, shape)
    except ValueError:
        raise PropcError(f"the shape {written} does not fit {list(shape)}", evaluator.span(node)) from None
    return numbers
