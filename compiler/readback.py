"""Proves that an ONNX head is its spec, by reading the graph back as minima and maxima of exact affine forms.

The reading knows ONNX's operators and the identity `a + relu(t) = max(a, a + t)`, and nothing of how
the back end lays a graph out.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from propc.compiler.circuit import Circuit
from propc.speclang.affine import Affine
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array
from propc.speclang.tensors import tensor

_exact = lru_cache(maxsize=4096)(Fraction)


class _Mismatch(Exception):
    pass


def prove_head(model: onnx.ModelProto, circuit: Circuit, origin: str, x: str = "x", y: str = "y") -> None:
    """Raise unless, over the reals, `margin` is the circuit with nearest float32 entries and offsets rounded down."""
    terms = _Terms()
    try:
        margins, choices = _Reader(model, terms, {x: ("x", circuit.input_size), y: ("y", circuit.output_size)}).read()
        expected = _expected(circuit, terms)
        if circuit.members is None and choices is None:
            pairs: Iterable[tuple[int, int]] = zip(range(len(margins)), range(len(expected)), strict=True)
        elif circuit.members is None or choices is None or choices.shape != circuit.members.roots.shape:
            raise _Mismatch("it treats a family's members otherwise")
        else:
            pairs = np.unique(np.stack([choices.ravel(), circuit.members.roots.ravel()]), axis=1).T.tolist()
        for found, wanted in pairs:
            if margins[found] != expected[wanted]:
                raise _Mismatch(f"margin {wanted} is another function")
    except (_Mismatch, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as reason:
        hint = "it was changed after propc wrote it; compile it again from its source"
        raise PropcError(f"the graph of {origin} is not its spec: {reason}", hint=hint) from reason


def head_nodes(graph: onnx.GraphProto, starts: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that compute `margin` from the tensors `starts`, in order."""
    needed, stops, found = {"margin"}, set(starts), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - stops:
            found.append(node)
            needed.update(node.input)
    return found[::-1]


class _Terms:
    """Numbers everything that is not affine as a variable of its own, equal things alike."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.meanings: list[Any] = []

    def variable(self, *meaning: Hashable) -> Affine:
        if (number := self._numbers.setdefault(meaning, len(self.meanings))) == len(self.meanings):
            self.meanings.append(meaning)
        return Affine.variable(number)

    def extremum(self, is_max: bool, options: Iterable[Affine]) -> Affine:
        kind, flat = "max" if is_max else "min", set[Affine]()
        for option in options:
            is_variable = len(option.terms) == 1 and option.terms[0][1] == 1 and not option.constant
            meaning: Any = self.meanings[option.terms[0][0]] if is_variable else (None, None)
            flat.update(meaning[1] if meaning[0] == kind else [option])
        return flat.pop() if len(flat) == 1 else self.variable(kind, frozenset(flat))

    def settled(self, form: Affine) -> Affine:
        """`rest + relu(t)` as `max(rest, rest + t)`, and `rest - relu(t)` as `min(rest, rest - t)`."""
        relus = [(variable, sign) for variable, sign in form.terms if self.meanings[variable][0] == "relu"]
        if len(relus) != 1 or abs(relus[0][1]) != 1:
            return form
        variable, sign = relus[0]
        rest = Affine(tuple(term for term in form.terms if term[0] != variable), form.constant)
        return self.extremum(sign > 0, [rest, rest + self.meanings[variable][1].scaled(sign)])

    def by_member(self, column: Array) -> Affine:
        return self.variable("member", (column.astype(np.float32) + np.float32(0)).tobytes())


def _expected(circuit: Circuit, terms: _Terms) -> list[Affine]:
    offsets = circuit.offsets.round(np.float32, up=False).tolist()
    parts = [[Affine((), _exact(offset))] for offset in offsets]
    entries = circuit.entries.round_to_nearest(np.float32).tolist()
    for row, column, entry in zip(circuit.entry_rows.tolist(), circuit.entry_columns.tolist(), entries, strict=True):
        side = ("x", column) if column < circuit.input_size else ("y", column - circuit.input_size)
        parts[row].append(terms.variable(*side).scaled(_exact(entry)))
    if circuit.members:
        for row, column in zip(circuit.members.rows, circuit.members.offsets_rounded_down().T, strict=True):
            parts[row].append(terms.by_member(column))
    values = list(map(Affine.total, parts))
    for is_or, children in zip(circuit.gates.is_or, circuit.gates.children, strict=True):
        values.append(terms.extremum(is_or, (values[child] for child in children)))
    return [values[root] for root in circuit.gates.roots]


class _Reader:
    """A tensor that depends on the inputs is an array of forms for one sample, without the batch axis."""

    def __init__(self, model: onnx.ModelProto, terms: _Terms, inputs: Mapping[str, tuple[str, int]]) -> None:
        self._graph, self._terms, self._inputs = model.graph, terms, inputs
        self._weights = {weight.name: weight for weight in model.graph.initializer}
        self._values: dict[str, Array] = {}
        self._choices: dict[str, Array] = {}  # Integer tables that `member` has picked a row of.
        names = [*self._weights, *(value.name for value in model.graph.input)]
        names += [name for node in model.graph.node for name in node.output if name]
        if len(set(names)) < len(names) or model.functions or [o.name for o in model.graph.output] != ["margin"]:
            raise _Mismatch("it defines a name twice, has functions, or has other outputs than `margin`")
        fed = {value.name for value in model.graph.input}
        if any(name in names and name not in fed for name in ("member", *set(inputs) & {"x", "y"})):
            raise _Mismatch("it computes what should be an input")

    def read(self) -> tuple[Sequence[Affine], Array | None]:
        """The margins, and for a family which of them each member takes."""
        rules: dict[tuple[Any, ...], Callable[..., Array]] = {
            ("Gemm", ("transB", 1)): self._gemm,
            ("MatMul",): self._matmul,
            ("Gather", ("axis", 1)): lambda source, picks: self._forms(source)[self._constant(picks, np.int64)],
            ("Concat", ("axis", 1)): lambda *sources: np.concatenate(list(map(self._forms, sources))),
            ("Mul",): self._multiply,
            ("Add",): self._add,
            ("Relu",): lambda source: _each(lambda form: self._terms.variable("relu", form), self._forms(source)),
        }
        for node in head_nodes(self._graph, self._inputs):
            attributes = ((attribute.name, helper.get_attribute_value(attribute)) for attribute in node.attribute)
            kind, (output,) = (node.domain + node.op_type, *attributes), node.output
            if kind == ("Gather",) and node.input[1] == "member":
                self._look_up(node.input[0], output)
            elif kind == ("GatherElements", ("axis", 1)) and output == "margin":
                return self._vector(node.input[0]), self._choices[node.input[1]]
            elif kind in rules:
                self._values[output] = rules[kind](*node.input)
            else:
                raise _Mismatch(f"it has a {node.op_type} node of a kind that no head has")
        return self._vector("margin"), None

    def _forms(self, name: str) -> Array:
        if name in self._inputs and name not in self._values:
            side, size = self._inputs[name]
            self._values[name] = tensor([self._terms.variable(side, index) for index in range(size)], (size,))
        return self._values[name]

    def _vector(self, name: str) -> list[Affine]:
        if self._forms(name).ndim != 1:
            raise _Mismatch(f"`{name}` is not a batch of vectors")
        return list(self._forms(name))

    def _constant(self, name: str, dtype: type = np.float32) -> Array:
        array = numpy_helper.to_array(self._weights[name])
        if array.dtype != dtype:
            raise _Mismatch(f"`{name}` has the type {array.dtype}")
        return array

    def _look_up(self, table: str, output: str) -> None:
        is_choice = self._weights[table].data_type == onnx.TensorProto.INT64
        array = self._constant(table, np.int64 if is_choice else np.float32)
        _, width = array.shape
        if is_choice:
            self._choices[output] = array
        else:
            self._values[output] = tensor(list(map(self._terms.by_member, array.T)), (width,))

    def _like(self, forms: Array, name: str) -> Array:
        """The constant `name`, which must have the shape of one sample."""
        if self._constant(name).shape != forms.shape:
            raise _Mismatch(f"`{name}` has another shape than its operand")
        return self._constant(name)

    def _gemm(self, source: str, weight: str, bias: str) -> Array:
        forms, matrix = self._vector(source), self._constant(weight)
        products = tensor([_dot(forms, row) for row in matrix], (len(matrix),))
        return _each(lambda form, offset: form + Affine((), _exact(offset)), products, self._like(products, bias))

    def _matmul(self, source: str, vector: str) -> Array:
        (count, _), weights = self._forms(source).shape, self._constant(vector)
        return tensor([_dot(row, weights) for row in self._forms(source).tolist()], (count,))

    def _multiply(self, source: str, factors: str) -> Array:
        forms = self._forms(source)
        return _each(lambda form, factor: form.scaled(_exact(factor)), forms, self._like(forms, factors))

    def _add(self, left: str, right: str) -> Array:
        forms = self._forms(left)
        if right in self._weights:
            return _each(lambda form, offset: form + Affine((), _exact(offset)), forms, self._like(forms, right))
        if forms.shape != self._forms(right).shape:
            raise _Mismatch(f"`{left}` and `{right}` differ in shape")
        return _each(lambda a, b: self._terms.settled(a + b), forms, self._forms(right))


def _each(operation: Callable[..., Affine], *arrays: Array) -> Array:
    columns = (array.ravel().tolist() for array in arrays)
    return tensor([operation(*items) for items in zip(*columns, strict=True)], arrays[0].shape)


def _dot(forms: list[Affine], weights: Array) -> Affine:
    if weights.shape != (len(forms),):
        raise _Mismatch("a matrix does not fit its operand")
    (used,) = weights.nonzero()
    factors = map(_exact, weights[used].tolist())
    return Affine.total(forms[place].scaled(factor) for place, factor in zip(used.tolist(), factors, strict=True))
