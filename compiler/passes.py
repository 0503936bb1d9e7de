"""Rewrites that bring formulas to the form that every back end reads."""

from dataclasses import replace

from propc.speclang.formula import FALSE, TRUE, And, Atom, Bounds, Formula, Not, Or, children, fold, push_negations
from propc.speclang.spec import Spec, Variant


class Simplifier:
    """Pushes negations, flattens, folds constants, and makes equal subformulas one node.

    The result has the same truth everywhere, and the same margin except that a comparison of
    constants counts as `true` or `false`. Formulas from one simplifier share their equal parts.
    """

    def __init__(self) -> None:
        self._nodes: dict[object, Formula] = {(And, frozenset()): TRUE, (Or, frozenset()): FALSE}

    def __call__(self, formula: Formula, *, keep_bounds: bool = False) -> Formula:
        def combine(node: Formula, terms: list[Formula]) -> Formula:
            assert not isinstance(node, Not)
            if isinstance(node, Atom):
                return self._atom(node)
            if isinstance(node, Bounds):
                return node if keep_bounds else self._junction(And, list(map(self._atom, node.atoms())))
            return self._junction(type(node), terms)

        return fold([push_negations(formula)], combine)[0] if children(formula) else combine(formula, [])

    def _atom(self, atom: Atom) -> Formula:
        if atom.margin.terms:
            return self._nodes.setdefault((atom.margin, atom.strict), atom)
        constant = atom.margin.constant
        return TRUE if (constant > 0 if atom.strict else constant >= 0) else FALSE

    def _junction(self, kind: type[And | Or], terms: list[Formula]) -> Formula:
        flat: dict[Formula, None] = {}
        for term in terms:
            flat.update(dict.fromkeys(term.terms if isinstance(term, And | Or) and type(term) is kind else [term]))
        absorbing = FALSE if kind is And else TRUE
        if absorbing in flat:
            return absorbing
        if len(flat) == 1:
            return next(iter(flat))
        return self._nodes.setdefault((kind, frozenset(flat)), kind(tuple(flat)))


def simplify_spec(spec: Spec) -> Spec:
    simplify = Simplifier()

    def simplified(variant: Variant) -> Variant:
        return Variant(simplify(variant.assumption, keep_bounds=True), simplify(variant.requirement))

    properties = (replace(prop, variants=tuple(map(simplified, prop.variants))) for prop in spec.properties)
    return replace(spec, properties=tuple(properties))
