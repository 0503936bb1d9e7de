"""Random formulas, as plain trees with an evaluation of their own."""

import operator
from fractions import Fraction

from hypothesis import strategies as st

INPUTS, OUTPUTS = 2, 3
COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

# Small whole numbers and halves make ties common, and float32 exact.
numbers = st.integers(-4, 4).map(lambda n: Fraction(n, 2))
points = st.lists(numbers, min_size=INPUTS + OUTPUTS, max_size=INPUTS + OUTPUTS)


def formulas(variables=range(INPUTS + OUTPUTS), max_leaves=10):
    terms = st.dictionaries(st.sampled_from(variables), st.sampled_from([1, -1, 1, -1, 2, -3]), min_size=1, max_size=3)
    return st.recursive(
        st.tuples(st.sampled_from(list(COMPARE)), terms, numbers),
        lambda inner: (
            st.tuples(st.sampled_from(["and", "or"]), st.lists(inner, min_size=1, max_size=4))
            | st.tuples(st.just("not"), st.lists(inner, min_size=1, max_size=1))
        ),
        max_leaves=max_leaves,
    )


def _left(terms, point):
    return sum(weight * point[variable] for variable, weight in terms.items())


def truth(tree, point):
    if tree[0] in COMPARE:
        return COMPARE[tree[0]](_left(tree[1], point), tree[2])
    values = [truth(term, point) for term in tree[1]]
    return {"and": all(values), "or": any(values), "not": not values[0]}[tree[0]]


def margin(tree, point):
    if tree[0] in COMPARE:
        return (_left(tree[1], point) - tree[2]) * (1 if tree[0][0] == ">" else -1)
    values = [margin(term, point) for term in tree[1]]
    return {"and": min(values), "or": max(values), "not": -values[0]}[tree[0]]


def as_prop(tree):
    if tree[0] in COMPARE:
        names = (f"{w} * {f'x[{v}]' if v < INPUTS else f'y[{v - INPUTS}]'}" for v, w in tree[1].items())
        return f"{' + '.join(names)} {tree[0]} {float(tree[2])}"
    terms = [f"({as_prop(term)})" for term in tree[1]]
    return f"not {terms[0]}" if tree[0] == "not" else f" {tree[0]} ".join(terms)


def as_vnnlib(tree):
    if tree[0] in COMPARE:
        names = {v: f"X_{v}" if v < INPUTS else f"Y_{v - INPUTS}" for v in tree[1]}
        terms = [names[v] if w == 1 else f"(* {w} {names[v]})" for v, w in tree[1].items()]
        return f"({tree[0]} {terms[0] if len(terms) == 1 else '(+ ' + ' '.join(terms) + ')'} {float(tree[2])})"
    return f"({tree[0]} {' '.join(map(as_vnnlib, tree[1]))})"


def prop_text(requirement, assumption=None):
    assume = f"assume {as_prop(assumption)}" if assumption else ""
    return (
        f"input x[{INPUTS}] in [-2, 2]\noutput y[{OUTPUTS}]\nproperty p {{ {assume} require {as_prop(requirement)} }}"
    )


def vnnlib_text(*assertions):
    names = [f"X_{i}" for i in range(INPUTS)] + [f"Y_{j}" for j in range(OUTPUTS)]
    lines = [f"(declare-const {name} Real)" for name in names]
    return "\n".join(lines + [f"(assert {as_vnnlib(tree)})" for tree in assertions])
