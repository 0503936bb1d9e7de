"""The assertions of a VNN-LIB query, as exact formulas."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import FALSE, TRUE, And, Bounds, Formula, Not, Or
from propc.speclang.numbers import Bools, Ints, Rationals, exact_texts, parse_number
from propc.speclang.parsing import Node, span_of
from propc.speclang.piecewise import compare, multiply, reciprocal
from propc.speclang.vnnlib_declarations import Declarations

Part = Node | Token


class Terms:
    def __init__(self, source: Source, declarations: Declarations) -> None:
        self._source, self.declarations = source, declarations
        self.spellings: dict[Fraction, str] = {}
        self._last_run: tuple[list[str], list[str], Ints, Bools, Bools] | None = None

    def span(self, node: Part) -> Span:
        if isinstance(node, Token):
            return span_of(self._source, node)
        return span_of(self._source, node.children[0], node.children[-1])

    def _typed(self, numbers: Rationals, span: Span) -> Rationals:
        """In a query of floats, a literal stands for the nearest one."""
        if self.declarations.arithmetic in (None, "real"):
            return numbers
        rounded = numbers.round_to_nearest(np.dtype(self.declarations.arithmetic).type)
        if not np.isfinite(rounded).all():
            raise PropcError(f"a number here is too large for {self.declarations.arithmetic}", span)
        return Rationals.from_text(exact_texts(rounded))

    def bounds(self, run: Token) -> Formula:
        """A token that holds a run of plain bounds, each asserted or all after one `(and`."""
        words, span = run.replace(")", " ").split(), self.span(run)
        step = 4 if run.type == "ASSERTED_BOUND_RUN" else 3
        operators, names = words[1::step], words[2::step]
        # Boxes under an `or` mostly list the same bounds in the same order.
        if self._last_run is None or self._last_run[:2] != (operators, names):
            variables = np.array(self.declarations.variables(names, run), np.int64)
            is_upper = np.fromiter(operators, object, len(operators)) == "(<="
            self._last_run = operators, names, variables, is_upper, np.zeros(len(names), np.bool_)
        bounds = Bounds(*self._last_run[2:], self._typed(Rationals.from_text(words[3::step]), span), span)
        if self.declarations.version == 1 or bounds.variables.max() < FIRST_OUTPUT:
            return bounds
        return And(bounds.atoms(), span)

    def formula(self, node: Part) -> Formula:
        if isinstance(node, Token):
            return TRUE if node.type == "TRUE" else FALSE
        span, (head, *parts, _) = self.span(node), node.children
        if head.type == "BOUNDED_AND":
            return And((self.bounds(head), *map(self.formula, parts)), span)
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
                return Affine((), self._typed(Rationals.of([number]), span).exact(0))
            self.spellings.setdefault(number, node.removeprefix("+"))
            return Affine((), number)
        if node.data == "variable":
            return Affine.variable(self.declarations.variable(node.children[0], "".join(node.children[1:]), span))
        operator = node.children[1]
        first, *rest = map(self.term, node.children[2:-1])
        if operator == "+":
            return Affine.total([first, *rest])
        if operator == "-":
            return first - Affine.total(rest) if rest else -first
        if operator == "/" and not rest:
            raise PropcError("`/` needs two arguments", span)
        for operand in rest:
            first = multiply(first, reciprocal(operand, span) if operator == "/" else operand, span)
        return first
