"""Evaluates the assertions of a float-typed query as written, rounding every operation."""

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
            if node.type in ("TRUE", "FALSE"):
                return node.type == "TRUE"
            return holds(terms.bounds(node), list(map(Fraction, x)), list(map(Fraction, y)))
        parts = node.children[1:-1]
        if node.data == "connective":
            return (all if parts[0] == "and" else any)(map(truth, parts[1:]))
        if node.data == "comparison":
            return all(_OPERATORS[parts[0]](a, b) for a, b in pairwise(map(value, parts[1:])))
        return not truth(parts[0]) or any(map(truth, parts[1:]))

    with np.errstate(all="ignore"):
        return all(map(truth, assertions))
