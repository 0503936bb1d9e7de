"""Loops that would cover less than they seem to: those over the two ends of a range, and those over nothing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from propc.speclang.affine import FIRST_DATUM, FIRST_OUTPUT
from propc.speclang.ambiguity import two_readings
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import Atom, Formula, nodes, push_negations
from propc.speclang.parsing import Node, span_of, subtrees, text_of
from propc.speclang.tensors import Notation, Quantity


class Loops:
    """What each loop has done so far. One may be read many times, so it is judged when the whole file is."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pairs: dict[Span, PropcError] = {}
        self._indexing: set[Span] = set()
        self._has_items: dict[Span, bool] = {}
        self._once_empty: list[Span] = []

    def note_pair(self, binder: Node, range_spelling: str | None = None) -> None:
        """`binder` runs over what reads like a range. That is an error unless its name turns out to be an index."""
        if (span := span_of(self._source, binder)) not in self._pairs:
            self._pairs[span] = _pair_error(self._source, binder, range_spelling)

    def note_index(self, quantity: Quantity) -> None:
        """`quantity` is used as an index, so no name that it was computed from runs over the reals."""
        if quantity.pair_loops:
            self._indexing |= quantity.pair_loops

    def note_count(self, span: Span, count: int) -> None:
        """The quantifier, generator or slice at `span` had `count` items this time."""
        self._has_items[span] = count > 0 or self._has_items.get(span, False)

    def note_terms(self, span: Span, count: int) -> None:
        """The same for a generator, a slice or the list after `in`, which is a mistake if it is always empty."""
        if not count and span not in self._has_items:
            self._once_empty.append(span)
        self.note_count(span, count)

    def is_always_empty(self, span: Span) -> bool:
        return not self._has_items[span]

    def errors(self) -> Iterator[PropcError]:
        yield from (error for span, error in self._pairs.items() if span not in self._indexing)
        yield from map(never_has_items, filter(self.is_always_empty, self._once_empty))


def never_has_items(span: Span) -> PropcError:
    hint = "a range or a slice counts up and stops before its end; check the ends and any filter, or delete it"
    return PropcError("this never has an item, so it would check nothing", span, hint)


def reads_like_a_range(domain: Quantity, span: Span) -> bool:
    """Whether a reader could take `for b in domain` for every value from its first item to its second."""
    if domain.shape[:1] != (2,) or domain.notation is Notation.POINTS:
        return False
    if domain.notation not in (Notation.BRACKETS, Notation.TABLE):
        return domain.shape == (2,) and not domain.reads_model  # `forall v in x` names variables.
    if domain.notation is Notation.TABLE and domain.is_constant:
        first, second = domain.nearest(span)
        return not (np.any(first < second) and np.any(first > second))  # Rows that cross are no ends.
    # `forall v in [y[0], y[2]]` names outputs, but `[x - 1, x + 1]` is a range.
    return not (domain.holds == "variables" and bool((domain.array >= FIRST_OUTPUT).all()))


def is_table_of_records(domain: Quantity, binder: Node, body: Sequence[Node], *, by_field: bool = False) -> bool:
    """Whether the rows of a table serve only as in `x in row` and `row @ x`, or, `by_field`, as in `row[1]`."""
    if domain.notation is not Notation.TABLE or len(domain.shape) < 2 or domain.shape[1] < 2:
        return False
    name = binder.children[0]
    parts = [part for line in body for part in subtrees(line)]
    uses = [part.children[-1] for part in parts if part.data == "membership"]
    uses += [part.children[0] for part in parts if part.data == "product" and part.children[1] == "@"]
    if by_field:
        uses += [part.children[0] for part in parts if part.data == "index" and part.children[1].data == "number"]
    return sum(_is_name(use, name) for use in uses) == sum(_is_name(part, name) for part in parts)


def only_moves_limits(formula: Formula, width: int) -> bool:
    """Whether a family's item, its first `width` data, loosens every comparison in `formula` or tightens every one.

    Two radii are like that: whatever lies between them is in the larger region, so the members leave no gap.
    """
    atoms = [node for node in nodes([push_negations(formula)]) if isinstance(node, Atom)]
    item = range(FIRST_DATUM, FIRST_DATUM + width)
    signs = {coefficient > 0 for atom in atoms for variable, coefficient in atom.margin.terms if variable in item}
    return len(signs) <= 1


def as_range(source: Source, binder: Node, body: Node, formula: Formula) -> str | None:
    """`exists b in [low, high]: x == c + b` as `x - c in [low, high]`, or None for another form of body.

    `formula` is what the body gave for one item.
    """
    name, domain, condition = binder.children
    if condition or body.data != "comparison" or body.children[1::2] != ["=="]:
        return None
    if count_uses(name, body) != 1:
        return None
    left, right = body.children[::2]
    terms = [*_signed_terms(source, left, 1), *_signed_terms(source, right, -1)]  # They add up to zero.
    own_sign = next((sign for sign, text in terms if text == name), None)
    if own_sign is None:
        return None
    others = sorted(((-sign * own_sign, text) for sign, text in terms if text != name), key=lambda term: -term[0])
    value = " ".join(f"{'+' if sign > 0 else '-'} {text}" for sign, text in others).removeprefix("+ ")
    in_range = f"{value} in {_range_text(source, domain)}"
    is_scalar = sum(isinstance(node, Atom) for node in nodes([formula])) == 2  # One equation has two atoms.
    return in_range if is_scalar else f"{in_range} and {value} == flatten({value})[0]"


def count_uses(name: str, node: Node) -> int:
    return sum(_is_name(part, name) for part in subtrees(node))


def _is_name(node: Node, name: str) -> bool:
    return node.data == "name" and node.children[0] == name


def _range_text(source: Source, domain: Node) -> str:
    """After `in`, the result of a call is a list and never a range."""
    written = text_of(source, domain)
    return f"[{written}[0], {written}[1]]" if domain.data == "call" else written


def _signed_terms(source: Source, side: Node, sign: int) -> Iterable[tuple[int, str]]:
    parts: list[Any] = ["+", *side.children] if side.data == "sum" else ["+", side]
    signs = [sign if operator == "+" else -sign for operator in parts[::2]]
    return zip(signs, [text_of(source, term) for term in parts[1::2]], strict=True)


def _pair_error(source: Source, binder: Node, range_spelling: str | None) -> PropcError:
    name, domain, _ = binder.children
    written = text_of(source, domain)
    if domain.data == "list":
        items = ", ".join(text_of(source, item) for item in domain.children)
        for_points = f"for the two values, write `{name} in {{{items}}}`"
    else:
        item = f"{written}[k]" if domain.data in ("name", "index") else f"({written})[k]"
        for_points = f"for the two values, write `k in range(len({written}))`, and `{item}` for `{name}`"
    if range_spelling:
        for_range = f"for the range, write `{range_spelling}` in place of the loop and its equation"
    else:
        bounded = f"e in {_range_text(source, domain)}"
        for_range = f"for the range, drop the loop and write `{bounded}`, where e is `{name}` in terms of the inputs"
    message = f"`{written}` reads like a range, but `{name}` would take only its two ends"
    return two_readings(message, span_of(source, domain), for_points, for_range)
