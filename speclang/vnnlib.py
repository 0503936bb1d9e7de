"""The VNN-LIB 1.0 front end."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from lark import Token, Tree

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import FALSE, TRUE, And, Bounds, Formula, Not, Or, reads_outputs
from propc.speclang.limits import MAX_NESTING, MAX_TENSOR_SIZE
from propc.speclang.numbers import Rationals, parse_number
from propc.speclang.parsing import grammar, parse, span_of
from propc.speclang.piecewise import compare, multiply, reciprocal
from propc.speclang.spec import Property, Signature, Spec, Tensor

OutputSemantics = Literal["unsafe", "safe"]

_VARIABLE = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")


def parse_vnnlib(source: Source, output_semantics: OutputSemantics = "unsafe") -> Spec:
    """Read a query. Its output assertions describe the bad case, unless `output_semantics` is "safe"."""
    if output_semantics not in ("unsafe", "safe"):
        raise PropcError(f"output semantics must be `unsafe` or `safe`, not `{output_semantics}`")
    reader = _Reader(source)
    for command in parse(grammar("vnnlib.lark", ("start",)), source, "start", reader.screen).children:
        reader.read(command)
    signature = Signature((reader.tensor("X"),), (reader.tensor("Y"),))
    name = re.sub(r"[^A-Za-z0-9_]", "_", Path(source.name).name.split(".")[0])
    if not re.match(r"[A-Za-z_].*[0-9_]", name):  # No keyword holds a digit or an underscore.
        name = f"query_{name}".rstrip("_")
    cases = _cases(reader.assertions, output_semantics)
    properties = tuple(
        Property(name if len(cases) == 1 else f"{name}_case_{number}", *case)
        for number, case in enumerate(cases, 1)
    )
    return Spec(signature, properties, "real", reader.spellings)


def _cases(assertions: list[Formula], semantics: OutputSemantics) -> list[tuple[Formula, Formula]]:
    """Assumptions and requirements: one pair, or one for each disjunct that brings its own region."""
    region, outcome = _separate(And(tuple(assertions)))
    own_regions = next(filter(_has_own_regions, outcome), None)
    cases = [(region, outcome)]
    if isinstance(own_regions, Or):
        others = [term for term in outcome if term is not own_regions]
        cases = [(region + extra, others + rest) for extra, rest in map(_separate, own_regions.terms)]
    return [
        (And(tuple(assumed)), And(tuple(stated)) if semantics == "safe" else Not(And(tuple(stated))))
        for assumed, stated in cases
    ]


def _has_own_regions(formula: Formula) -> bool:
    return isinstance(formula, Or) and all(_separate(term)[0] for term in formula.terms)


def _separate(formula: Formula) -> tuple[list[Formula], list[Formula]]:
    """The conjuncts that read inputs alone, and the others."""
    region: list[Formula] = []
    outcome: list[Formula] = []
    pending = [formula]
    while pending:
        node = pending.pop()
        if isinstance(node, And) or (isinstance(node, Or) and len(node.terms) == 1):
            pending.extend(reversed(node.terms))
        else:
            (outcome if reads_outputs(node) else region).append(node)
    return region, outcome


class _Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.declared: set[str] = set()
        self.assertions: list[Formula] = []
        self.spellings: dict[Fraction, str] = {}

    def screen(self, tokens: Iterable[Token]) -> Iterator[Token]:
        depth = 0
        for token in tokens:
            depth += (token.type == "OPEN") - (token.type == "CLOSE")
            if depth > MAX_NESTING:
                raise PropcError(f"brackets nest deeper than the limit of {MAX_NESTING}", self._span(token))
            if depth == 1 and token in ("vnnlib-version", "declare-network"):
                raise PropcError("this is VNN-LIB 2.0, and propc reads 1.0", self._span(token))
            yield token

    def read(self, command: Tree[Token] | Token) -> None:
        if isinstance(command, Token):
            if command.type == "DECLARATION_RUN":
                self._declare(command.split()[1::3], command)
            else:
                self.assertions.append(self._bounds(command))
        elif command.data == "declaration":
            name, sort = command.scan_values(lambda token: isinstance(token, Token) and token.type == "NAME")
            if not _VARIABLE.fullmatch(name):
                hint = "inputs are X_0, X_1, ... and outputs are Y_0, Y_1, ..."
                raise PropcError(f"`{name}` names neither an input nor an output", self._span(name), hint)
            if sort != "Real":
                raise PropcError(f"variables must be `Real`, not `{sort}`", self._span(sort))
            self._declare([str(name)], name)
        elif command.data == "assertion":
            self.assertions.append(self._formula(command.children[1]))

    def tensor(self, letter: str) -> Tensor:
        size = sum(name[0] == letter for name in self.declared)
        if size > MAX_TENSOR_SIZE:
            raise PropcError(f"{self.source.name} declares more than {MAX_TENSOR_SIZE} `{letter}` variables")
        for index in range(max(size, 1)):
            if f"{letter}_{index}" not in self.declared:
                hint = "declare every input and output of the model, counting from 0"
                raise PropcError(f"{self.source.name} does not declare `{letter}_{index}`", hint=hint)
        return Tensor(letter.lower(), (size,))

    def _span(self, node: Tree[Token] | Token) -> Span:
        if isinstance(node, Token):
            return span_of(self.source, node)
        first, last = node.children[0], node.children[-1]
        assert isinstance(first, Token) and isinstance(last, Token)
        return span_of(self.source, first, last)

    def _span_within(self, run: Token, name: str) -> Span:
        start = (run.start_pos or 0) + max(0, run.rfind(f"{name} "))
        return Span(self.source, start, start + len(name))

    def _declare(self, names: list[str], token: Token) -> None:
        for name in names:
            if name in self.declared:
                raise PropcError(f"`{name}` is declared twice", self._span_within(token, name))
            self.declared.add(name)

    def _require_declared(self, names: list[str], token: Token) -> None:
        if not self.declared.issuperset(names):
            name = next(name for name in names if name not in self.declared)
            raise PropcError(f"`{name}` is not declared", self._span_within(token, name))

    def _bounds(self, run: Token) -> Bounds:
        words = run.replace(")", " ").split()
        operators, names, numbers = words[1::4], words[2::4], words[3::4]
        self._require_declared(names, run)
        return Bounds(
            variables=np.array([int(name[2:]) for name in names], np.int64),
            is_upper=np.array([operator == "(<=" for operator in operators]),
            strict=np.zeros(len(names), np.bool_),
            values=Rationals.from_text(numbers),
            span=self._span(run),
        )

    def _formula(self, node: Tree[Token] | Token) -> Formula:
        if isinstance(node, Token):
            return TRUE if node.type == "TRUE" else FALSE
        span, parts = self._span(node), node.children[1:-1]
        if node.data == "connective":
            if len(parts) == 1:
                raise PropcError(f"`{parts[0]}` needs at least one argument", span)
            return (And if parts[0] == "and" else Or)(tuple(map(self._formula, parts[1:])), span)
        if node.data == "negation":
            return Not(self._formula(parts[0]), span)
        if node.data == "implication":
            return Or((Not(self._formula(parts[0]), span), self._formula(parts[1])), span)
        operator = "==" if parts[0] == "=" else str(parts[0])
        if operator == "!=" and len(parts) > 3:
            raise PropcError("`!=` takes two arguments", span)
        links = [compare(a, operator, b, span) for a, b in pairwise(map(self._term, parts[1:]))]
        return links[0] if len(links) == 1 else And(tuple(links), span)

    def _term(self, node: Tree[Token] | Token) -> Affine:
        span = self._span(node)
        if isinstance(node, Token):
            if node.type == "NUMBER":
                number = parse_number(node, span)
                self.spellings.setdefault(number, node.removeprefix("+"))
                return Affine((), number)
            self._require_declared([str(node)], node)
            return Affine.variable(int(node[2:]) + (FIRST_OUTPUT if node[0] == "Y" else 0))
        operator = node.children[1]
        first, *rest = map(self._term, node.children[2:-1])
        if operator == "+":
            return Affine.total([first, *rest])
        if operator == "-":
            return first - Affine.total(rest) if rest else -first
        if operator == "/" and not rest:
            raise PropcError("`/` needs two arguments", span)
        for operand in rest:
            first = multiply(first, reciprocal(operand, span) if operator == "/" else operand, span)
        return first
