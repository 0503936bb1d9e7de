"""What a formula means at a point: its truth and its margin."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, assert_never

import numpy as np

from propc.speclang.affine import FIRST_OUTPUT, Affine
from propc.speclang.formula import And, Atom, Bounds, Formula, Not, Or, fold
from propc.speclang.numbers import Array, Floats

Exact = Sequence[Fraction]


def _value(form: Affine, values: Sequence[Any], number: Callable[[Fraction], Any]) -> Any:
    products = (
        number(coefficient) * values[variable // FIRST_OUTPUT][variable % FIRST_OUTPUT]
        for variable, coefficient in form.terms
    )
    return sum(products, number(form.constant))


def holds(formula: Formula, x: Exact, y: Exact) -> bool:
    """The exact truth of `formula`, for flat inputs and outputs in their declared units."""

    def truth(node: Formula, terms: list[bool]) -> bool:
        match node:
            case Atom():
                value: Fraction = _value(node.margin, (x, y), Fraction)
                return value > 0 if node.strict else value >= 0
            case Bounds():
                return all(truth(atom, []) for atom in node.atoms())
            case And():
                return all(terms)
            case Or():
                return any(terms)
            case Not():
                return not terms[0]
            case _:
                assert_never(node)

    return fold([formula], truth)[0]


def margins(formulas: Sequence[Formula], x: Array, y: Array, data: Sequence[Array] = ()) -> Floats:
    """Points by formulas, for a point in each row of `x` and `y`. Arrays of fractions stay exact to the end.

    In a family, `data[k]` holds column k of the members' data at each point.
    """
    number = Fraction if y.dtype == object else float

    def margin(node: Formula, terms: list[Any]) -> Any:
        match node:
            case Atom():
                return _value(node.margin, (x.T, y.T, data), number)
            case Bounds():
                return reduce(np.minimum, (margin(atom, []) for atom in node.atoms()), np.inf)
            case And():
                return reduce(np.minimum, terms, np.inf)
            case Or():
                return reduce(np.maximum, terms, -np.inf)
            case Not():
                return -terms[0]
            case _:
                assert_never(node)

    result = np.empty((len(y), len(formulas)))
    for column, values in enumerate(fold(formulas, margin)):
        result[:, column] = values
    return result
