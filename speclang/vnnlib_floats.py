"""Evaluates the assertions of a float-typed query as written, rounding every operation, and bounds that rounding."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.evaluation import holds
from propc.speclang.numbers import Floats, FloatType
from propc.speclang.vnnlib_terms import Part, Terms

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}


def meets_assertions(terms: Terms, assertions: Sequence[Part], dtype: FloatType, x: Floats, y: Floats) -> bool:
    def value(node: Part) -> Any:
        if isinstance(node, Token):
            return dtype(terms.term(node).constant)
        if node.data == "variable":
            variable = terms.term(node).terms[0][0]
            return dtype((x, y)[variable // FIRST_OUTPUT][variable % FIRST_OUTPUT])
        symbol, operands = node.children[1], list(map(value, node.children[2:-1]))
        return -operands[0] if symbol == "-" and not operands[1:] else reduce(_OPERATORS[symbol], operands)

    def truth(node: Part) -> bool:
        if isinstance(node, Token):
            return holds(terms.formula(node), list(map(Fraction, x)), list(map(Fraction, y)))
        parts = node.children[1:-1]
        if node.data == "connective":
            return (all if parts[0] == "and" else any)(map(truth, parts[1:]))
        if node.data == "comparison":
            return all(_OPERATORS[parts[0]](a, b) for a, b in pairwise(map(value, parts[1:])))
        return not truth(parts[0]) or any(map(truth, parts[1:]))

    with np.errstate(all="ignore"):
        return all(map(truth, assertions))


def rounding_error(terms: Terms, assertions: Sequence[Part], dtype: FloatType) -> tuple[float, float]:
    """`Property.rounding_error`. It is infinite where rounding could change the region's boxes or a constant truth."""
    unit, worst = float(np.finfo(dtype).eps), [0.0, 0.0]

    def size(node: Part) -> tuple[float, float, int]:
        """No part of the term exceeds the first times the largest variable plus the second. Then its operations."""
        if isinstance(node, Token):
            return 0.0, abs(float(terms.term(node).constant)), 0
        if node.data == "variable":
            return 1.0, 0.0, 0
        symbol, operands = node.children[1], node.children[2:-1]
        share, constant, count = size(operands[0])
        for operand in operands[1:]:
            other, fixed, more = size(operand)
            if symbol in "+-":
                share, constant = share + other, constant + fixed
            elif share and other:  # Variables that cancel in one factor leave an error that is not linear.
                share = math.inf
            else:
                fixed = fixed if symbol == "*" else math.inf if more or not fixed else 1 / fixed
                fixed, constant = max(fixed, 1.0), max(constant, 1.0)
                share, constant = share * fixed + other * constant, constant * fixed
            count += more + 1
        return share, constant, count

    pending = list(assertions)
    while pending:
        node = pending.pop()
        if isinstance(node, Token) or node.data != "comparison":
            pending += [] if isinstance(node, Token) else node.children[1:-1]
            continue
        for sides in pairwise(node.children[2:-1]):
            share, constant, count = map(sum, zip(*map(size, sides), strict=True))
            margin = terms.term(sides[0]) - terms.term(sides[1])
            is_equality = len(margin.terms) == 2 and not (margin.constant or margin.terms[0][1] + margin.terms[1][1])
            shapes_region = not margin.reads_outputs and (len(margin.terms) < 2 or is_equality)
            if count and (shapes_region or count * unit > 0.1 or not math.isfinite(share + constant)):
                return math.inf, math.inf
            worst = [max(worst[0], count * unit * share), max(worst[1], count * unit * (constant + 1e-30))]
    return worst[0], worst[1]
