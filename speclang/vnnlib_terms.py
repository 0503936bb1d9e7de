"""The assertions of a VNN-LIB query, as exact formulas."""

from fractions import Fraction
from itertools import pairwise

from lark import Token

from propc.speclang.affine import Affine
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import FALSE, TRUE, And, Formula, Not, Or
from propc.speclang.numbers import Rationals, parse_number
from propc.speclang.parsing import Node, span_of
from propc.speclang.piecewise import compare, multiply, reciprocal
from propc.speclang.vnnlib_declarations import Declarations
from propc.speclang.vnnlib_runs import Runs

Part = Node | Token


class Terms:
    def __init__(self, source: Source, declarations: Declarations) -> None:
        self._source, self.declarations = source, declarations
        self.spellings: dict[Fraction, str] = {}
        self.computes = False  # Whether any term has an operation that could round.
        self.runs = Runs(source, declarations, self.spellings)

    def span(self, node: Part) -> Span:
        return span_of(self._source, node)

    def formula(self, node: Part) -> Formula:
        if isinstance(node, Token):
            if node.type in ("TRUE", "FALSE"):
                return TRUE if node.type == "TRUE" else FALSE
            return self.runs.disjuncts(node).formula() if node.type == "BOUND_DISJUNCTION" else self.runs.bounds(node)
        span, parts = self.span(node), node.children[1:-1]
        if node.data == "connective":
            if len(parts) == 1:
                raise PropcError(f"`{parts[0]}` needs at least one argument", span)
            return (And if parts[0] == "and" else Or)(tuple(map(self.formula, parts[1:])), span)
        if node.data == "negation":
            return Not(self.formula(parts[0]), span)
        if node.data == "implication":
            return Or((Not(self.formula(parts[0]), span), self.formula(parts[1])), span)
        operator = "==" if parts[0] == "=" else str(parts[0])
        if operator == "!=" and len(parts) > 3:
            raise PropcError("`!=` takes two arguments", span)
        links = [compare(a, operator, b, span) for a, b in pairwise(map(self.term, parts[1:]))]
        return links[0] if len(links) == 1 else And(tuple(links), span)

    def term(self, node: Part) -> Affine:
        span = self.span(node)
        if isinstance(node, Token):
            number = parse_number(node, span)
            if self.declarations.arithmetic not in (None, "real"):
                return Affine((), self.declarations.typed(Rationals.of([number]), span).exact(0))
            self.spellings.setdefault(number, node.removeprefix("+"))
            return Affine((), number)
        if node.data == "variable":
            return Affine.variable(self.declarations.variable(node.children[0], "".join(node.children[1:]), span))
        operator = node.children[1]
        first, *rest = map(self.term, node.children[2:-1])
        self.computes |= bool(rest)
        if operator == "+":
            return Affine.total([first, *rest])
        if operator == "-":
            return first - Affine.total(rest) if rest else -first
        if operator == "/" and not rest:
            raise PropcError("`/` needs two arguments", span)
        for operand in rest:
            first = multiply(first, reciprocal(operand, span) if operator == "/" else operand, span)
        return first
