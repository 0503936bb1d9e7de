"""The assertions of a VNN-LIB query, as exact formulas."""

from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from itertools import count, pairwise

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import FALSE, TRUE, And, Bounds, Formula, Not, Or
from propc.speclang.limits import MAX_NUMBER_DIGITS
from propc.speclang.numbers import Rationals, exact_texts, parse_number
from propc.speclang.parsing import Node, span_of
from propc.speclang.piecewise import compare, multiply, reciprocal
from propc.speclang.vnnlib_declarations import Declarations, span_within

Part = Node | Token

_MOST_SPELLINGS = 256


class Terms:
    def __init__(self, source: Source, declarations: Declarations) -> None:
        self._source, self.declarations = source, declarations
        self.spellings: dict[Fraction, str] = {}
        self.computes = False  # Whether any term has an operation that could round.
        # Boxes under an `or` repeat their bounds, so each distinct one gets a number and is decoded once.
        self._pieces: dict[str, int] = defaultdict(count().__next__)
        self._pieces_at: dict[int | None, bytes] = {}
        self._layouts: dict[bytes, Bounds] = {}
        self._decoded: Bounds | None = None

    def expect(self, conjunction: Token) -> None:
        """Take note of a token that holds an `and` of plain bounds."""
        pieces = conjunction[len("(and (") : -len("))")].split(") (")
        numbers = np.fromiter(map(self._pieces.__getitem__, pieces), np.int32, len(pieces))
        self._pieces_at[conjunction.start_pos] = numbers.tobytes()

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

    def bounds(self, token: Token) -> Bounds:
        """A token that holds plain bounds, each asserted or all in one `and`."""
        if token.type == "ASSERTED_BOUND_RUN":
            words = token.replace(")", " ").split()
            return self._decode(words[1::4], words[2::4], words[3::4], token)
        if self._decoded is None:
            words = " ".join(self._pieces).split()
            self._pieces.clear()
            with suppress(PropcError):  # Decoding the tokens one by one then finds its place.
                self._decoded = self._decode(words[::3], words[1::3], words[2::3], token) if words else None
        if self._decoded is None or token.start_pos not in self._pieces_at:
            words = token.replace(")", " ").split()
            return self._decode(words[1::3], words[2::3], words[3::3], token)
        decoded, chosen = self._decoded, np.frombuffer(self._pieces_at.pop(token.start_pos), np.int32).astype(np.int64)
        key = decoded.variables[chosen].tobytes() + decoded.is_upper[chosen].tobytes()
        layout = self._layouts[key] = self._layouts.get(key) or decoded.take(chosen)
        return Bounds(layout.variables, layout.is_upper, layout.strict, decoded.values[chosen], self.span(token))

    def _decode(self, operators: list[str], names: list[str], numbers: list[str], token: Token) -> Bounds:
        variables = self.declarations.variables(names, token)
        is_upper = np.frombuffer("".join(operators).encode(), "S1")[len(operators[0]) - 2 :: len(operators[0])] == b"<"
        try:
            values = Rationals.from_text(numbers)
            sizes = np.abs(values.nearest)
            doubtful = values.text[~((sizes > 1e-300) & (sizes < 1e300))].tolist()
        except ValueError:
            doubtful = numbers
        for number in set(doubtful if max(map(len, numbers)) < MAX_NUMBER_DIGITS // 2 else numbers):
            parse_number(number, span_within(self._source, token, number))
        for number in values.text[variables >= FIRST_OUTPUT][:_MOST_SPELLINGS].tolist():
            self.spellings.setdefault(parse_number(number), number)
        span = self.span(token)
        return Bounds(variables, is_upper, np.zeros(len(names), np.bool_), self._typed(values, span), span)

    def formula(self, node: Part) -> Formula:
        if isinstance(node, Token):
            return self.bounds(node) if node.type == "BOUND_CONJUNCTION" else TRUE if node.type == "TRUE" else FALSE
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
                return Affine((), self._typed(Rationals.of([number]), span).exact(0))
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
