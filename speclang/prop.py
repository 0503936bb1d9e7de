"""The `.prop` front end: statements and declarations."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError, Source, did_you_mean
from propc.speclang.expressions import CONSTANTS, Evaluator, Function, Node, Scope
from propc.speclang.formula import And, Bounds, Formula, reads_outputs
from propc.speclang.limits import MAX_TENSOR_AXES, MAX_TENSOR_SIZE
from propc.speclang.numbers import Rationals
from propc.speclang.parsing import grammar, parse, span_of
from propc.speclang.spec import Arithmetic, Property, Signature, Spec, Tensor
from propc.speclang.tensors import Quantity, tensor

# Reserved now, so that a spec which works today keeps its meaning when they gain one.
_RESERVED = frozenset({"data", "hidden", "isomorphic", "model", "of", "runs", "to"})


def parse_prop(source: Source, defines: Mapping[str, str] | None = None) -> Spec:
    """Read a spec. `defines` gives new values, as expressions, to its `param`s."""
    return _Reader(source, defines or {}).read(_parse(source, "start"))


def _parse(source: Source, start: str) -> Any:
    lark = grammar("prop.lark", ("start", "expression"), propagate_positions=True)
    return parse(lark, source, start, partial(_screen, source))


def _screen(source: Source, tokens: Iterable[Token]) -> Iterator[Token]:
    depth, line = 0, None
    for token in tokens:
        depth += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
        if token.type == "ADDITIVE" and depth == 0 and line not in (None, token.line):
            hint = f"add the missing `require`, or end the line above with the `{token}`"
            raise PropcError(f"outside brackets, a line cannot start with `{token}`", span_of(source, token), hint)
        if token.type == "NAME" and token in _RESERVED:
            hint = "data sets, several runs and several models are not supported"
            raise PropcError(f"`{token}` is a reserved word", span_of(source, token), hint)
        line = token.line
        yield token


def _unquote(token: Token | None) -> str:
    return re.sub(r'\\(["\\])', r"\1", token[1:-1]) if token else ""


class _Reader:
    def __init__(self, source: Source, defines: Mapping[str, str]) -> None:
        self.evaluator = Evaluator(source)
        self.span = self.evaluator.span
        self.defines = defines
        self.parameters: list[str] = []
        self.scope: Scope = ChainMap({}, CONSTANTS)
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.ranges: list[Formula] = []

    def read(self, tree: Node) -> Spec:
        properties: dict[str, Property] = {}
        arithmetic: Arithmetic | None = None
        for statement in tree.children:
            name = statement.children[0]
            if statement.data == "declaration":
                if properties:
                    hint = "move it above the first `property`"
                    raise PropcError("this declaration follows a property", self.span(statement), hint)
                self._declaration(statement)
            elif statement.data == "param":
                self._parameter(*statement.children)
            elif statement.data == "arithmetic":
                if name != "real":
                    raise PropcError("propc proves over the reals alone: write `real`", self.span(name))
                arithmetic = "real"
            elif statement.data == "property":
                if name in properties:
                    raise PropcError(f"there is already a property `{name}`", self.span(name))
                properties[name] = self._property(statement)
            else:
                self._let(statement, self.scope)
        for name in self.defines.keys() - self.parameters:
            raise PropcError(f"the spec has no `param {name}`", hint=did_you_mean(name, self.parameters))
        for keyword, found in (("input", self.inputs), ("output", self.outputs), ("property", properties)):
            if not found:
                raise PropcError(f"{self.evaluator.source.name} has no `{keyword}`")
        signature = Signature(tuple(self.inputs), tuple(self.outputs))
        return Spec(signature, tuple(properties.values()), arithmetic)

    def _bind(self, name: Token, value: Any, scope: Scope) -> None:
        if name in scope:
            raise PropcError(f"`{name}` is already defined", self.span(name))
        scope[str(name)] = value

    def _let(self, statement: Node, scope: Scope) -> None:
        name, *parameters, body = statement.children
        if statement.data == "let":
            self._bind(name, self.evaluator.value(body, scope), scope)
        elif len(set(parameters)) < len(parameters):
            raise PropcError(f"`{name}` names a parameter twice", self.span(name))
        else:
            self._bind(name, Function(tuple(map(str, parameters)), body, scope), scope)

    def _parameter(self, name: Token, expression: Node) -> None:
        evaluator = self.evaluator
        if name in self.defines:
            evaluator = Evaluator(Source(f"-D {name}", self.defines[name]))
            expression = _parse(evaluator.source, "expression")
        value = evaluator.quantity(expression, self.scope)
        value.constants(evaluator.span(expression))
        self._bind(name, value, self.scope)
        self.parameters.append(str(name))

    def _property(self, statement: Node) -> Property:
        name, description, *body = statement.children
        scope = self.scope.new_child()
        assumed, required = list(self.ranges), []
        for line in body:
            if line.data == "require":
                required.append(self.evaluator.formula(line.children[0], scope))
            elif line.data == "assume":
                assumed.append(self.evaluator.formula(line.children[0], scope))
                if reads_outputs(assumed[-1]):
                    hint = "write `require condition implies ...` for a condition on outputs"
                    raise PropcError("an assumption may read only inputs", self.span(line), hint)
            else:
                self._let(line, scope)
        if not required:
            raise PropcError(f"property `{name}` requires nothing", self.span(name), "add a `require`")
        formulas = And(tuple(assumed)), And(tuple(required))
        return Property(str(name), *formulas, _unquote(description), self.span(name))

    def _declaration(self, statement: Node) -> None:
        keyword, name, axes, unit, limits, normalized = statement.children
        siblings = self.inputs if keyword == "input" else self.outputs
        shape, labels = self._axes(axes) if axes else ((), ())
        scaling = self._scaling(normalized, shape) if normalized else ()
        declared = Tensor(str(name), shape, labels, _unquote(unit) or None, *scaling)
        first = sum(sibling.size for sibling in siblings) + (0 if keyword == "input" else FIRST_OUTPUT)
        variables = np.arange(first, first + declared.size)
        self.evaluator.algebra.charge(declared.size, self.span(name))
        elements = tensor([Affine.variable(variable) for variable in variables.tolist()], shape)
        self._bind(name, Quantity(elements, declared.unit), self.scope)
        siblings.append(declared)
        if not limits:
            return
        if keyword == "output":
            raise PropcError("only inputs have a range", self.span(limits), "`require` it in a property")
        for is_upper, end in zip((False, True), limits.children, strict=True):
            values = Rationals.of(self._spread(end, shape))
            sides, strict = np.full(declared.size, is_upper), np.full(declared.size, False)
            every = np.arange(declared.size) % len(values)
            self.ranges.append(Bounds(variables, sides, strict, values[every], self.span(limits)))

    def _axes(self, axes: Node) -> tuple[tuple[int, ...], tuple[str, ...]]:
        items, span = axes.children, self.span(axes)
        labels = [item.children[0] for item in items if item.data == "name"]
        labels = [label for label in labels if label not in self.scope]
        if len(labels) == len(items) > 1:
            for index, label in enumerate(labels):
                self._bind(label, Quantity.number(index, is_index=True), self.scope)
            return (len(labels),), tuple(map(str, labels))
        if labels and len(items) > 1:
            hint = "give sizes alone, or labels that are all new names"
            raise PropcError(f"the label `{labels[0]}` is mixed with sizes or defined names", span, hint)
        known_labels = {label for declared in self.inputs + self.outputs for label in declared.labels}
        if any(item.data == "name" and item.children[0] in known_labels for item in items):
            raise PropcError("these labels belong to another tensor", span, "labels must be new names")
        shape = tuple(self.evaluator.integer(item, self.scope) for item in items)
        if min(shape) < 1:
            raise PropcError("every size must be at least 1", span)
        if len(shape) > MAX_TENSOR_AXES or Tensor("", shape).size > MAX_TENSOR_SIZE:
            limits = f"{MAX_TENSOR_AXES} axes and {MAX_TENSOR_SIZE:,} elements"
            raise PropcError(f"a tensor may have at most {limits}", span)
        return shape, ()

    def _scaling(self, normalized: Node, shape: tuple[int, ...]) -> tuple[Any, ...]:
        mean, std, keyword, axis_expression = normalized.children
        axis = None
        if keyword:
            if keyword != "axis":
                raise PropcError(f"`normalized` takes `axis=`, not `{keyword}=`", self.span(keyword))
            axis = self.evaluator.integer(axis_expression, self.scope)
            if not -len(shape) <= axis < len(shape):
                raise PropcError(f"the shape {list(shape)} has no axis {axis}", self.span(axis_expression))
        deviations = self._spread(std, shape, axis)
        if min(deviations) <= 0:
            raise PropcError("a standard deviation must be positive", self.span(std))
        return self._spread(mean, shape, axis), deviations

    def _spread(self, node: Node, shape: tuple[int, ...], axis: int | None = None) -> tuple[Fraction, ...]:
        """A constant as one number for all elements of `shape`, or one for each."""
        values = self.evaluator.quantity(node, self.scope).constants(self.span(node))
        if not values.ndim:
            return (values.item(),)
        written = list(values.shape)
        if axis is not None and values.ndim == 1:
            values = values.reshape((-1,) + (1,) * (len(shape) - 1 - axis % len(shape)))
        try:
            return tuple(np.broadcast_to(values, shape).flat)
        except ValueError:
            raise PropcError(f"the shape {written} does not fit {list(shape)}", self.span(node)) from None
