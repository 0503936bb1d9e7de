"""Two readings that show in the parse tree: commas in numbers, the reach of connectives, and the order of lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from propc.speclang.ambiguity import two_readings
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.parsing import Node, is_bare, outer_extent, span_of, subtrees, text_of

_CONNECTIVES = {"conjunction": "and", "disjunction": "or", "implication": "implies"}
_TIGHT_COMMA = re.compile(r"(?<![\w.])[0-9]+,[0-9]+(?![\w.])")
_LONG_LIST_ITEM = re.compile(r"[-0-9.e+]+")

Extent = tuple[int, int]


def ambiguous_syntax(source: Source, tree: Node) -> Iterator[PropcError]:
    has_tight_commas = bool(_TIGHT_COMMA.search(source.text))
    for node in subtrees(tree):
        if has_tight_commas:
            yield from _decimal_commas(source, _items(node))
        if node.data == "property":
            yield from _assumption_between_requirements(source, node)
        elif node.data == "implication":
            yield from _joined_implications(source, node)
        elif node.data == "comparison":
            yield from _chained_inequations(source, node)
        elif node.data in ("quantifier", "not", "conjunction"):
            yield from _far_reaching_body(source, node)


def _items(node: Node) -> list[Extent]:
    """Where the items lie, if `node` takes any number of them, so that one too many goes unnoticed."""
    if node.data in ("list", "set"):
        return list(map(outer_extent, node.children))
    if node.data == "call" and node.children[0] in ("min", "max"):
        return list(map(outer_extent, node.children[1:]))
    if node.data == "numbers":
        start = node.extent[0]
        return [(start + item.start(), start + item.end()) for item in _LONG_LIST_ITEM.finditer(node.children[0])]
    return []


def _decimal_commas(source: Source, items: list[Extent]) -> Iterator[PropcError]:
    """`[0,5, 0,9]` and `[1,000]`. In `[0,5]` or `[1,0,0, 0,1,0]`, nothing sets one pair of digits apart."""
    is_tight = [right_start == left_end + 1 for (_, left_end), (right_start, _) in pairwise(items)]
    for place, ((left_start, comma), (_, right_end)) in enumerate(pairwise(items)):
        if not is_tight[place]:
            continue
        neighbours = is_tight[max(place - 1, 0) : place] + is_tight[place + 1 : place + 2]
        stands_apart = bool(neighbours) and not any(neighbours)
        for pair in _TIGHT_COMMA.finditer(source.text, left_start, right_end):
            whole, digits = pair[0].split(",")
            has_leading_zero = len(digits) > 1 and digits.startswith("0")
            if pair.start() + len(whole) == comma and (stands_apart or has_leading_zero):
                thousands = f" or `{whole}_{digits}`" if len(digits) == 3 and whole != "0" else ""
                yield two_readings(
                    f"`{pair[0]}` may be one number or two",
                    Span(source, *pair.span()),
                    f"for one, write `{whole}.{digits}`{thousands}",
                    f"for two, write `{whole}, {digits}`",
                )
                return


def _assumption_between_requirements(source: Source, prop: Node) -> Iterator[PropcError]:
    lines = [line for line in prop.children[4:] if line.data in ("assume", "require")]
    requirements = [place for place, line in enumerate(lines) if line.data == "require"]
    between = lines[requirements[0] : requirements[-1]] if requirements else []
    if assumption := next((line for line in between if line.data == "assume"), None):
        yield two_readings(
            "this `assume` seems to start a new case, but it would also narrow the `require` above it",
            span_of(source, assumption),
            "for all requirements, move it above the first `require`",
            "for the later ones alone, start another `property`",
        )


def _chained_inequations(source: Source, comparison: Node) -> Iterator[PropcError]:
    if comparison.children[1::2].count("!=") > 1:
        yield two_readings(
            "a chain of `!=` may mean that neighbours differ, or that all do",
            span_of(source, comparison),
            "for neighbours, write `a != b and b != c`",
            "for all, write `a != b and b != c and a != c`",
        )


def _joined_implications(source: Source, implication: Node) -> Iterator[PropcError]:
    """`A implies B and C implies D` looks like two implications, but would require neither B nor C."""
    inner = implication.children[1]
    if is_bare(inner, "implication") and is_bare(middle := inner.children[0], "conjunction", "disjunction"):
        word = _CONNECTIVES[middle.data]
        yield two_readings(
            f"this `{word}` may join two implications, or belong to the premise of the second",
            span_of(source, middle),
            f"for two implications, write `(A implies B) {word} (C implies D)`",
            f"for one, write `A implies (B {word} C) implies D`",
        )


def _far_reaching_body(source: Source, node: Node) -> Iterator[PropcError]:
    """A quantifier's body that ends in a term without the loop's name, where the meaning depends on who owns it."""
    quantifier = node if node.data == "quantifier" else node.children[-1]
    if quantifier is not node and not is_bare(quantifier, "quantifier"):
        return
    names, keywords, body = set(), set(), quantifier
    while body is quantifier or is_bare(body, "quantifier"):
        keyword, binder, body = body.children
        names.add(str(binder.children[0]))
        keywords.add(str(keyword))
    if not is_bare(body, *_CONNECTIVES):
        return
    if node.data == "not":  # `not exists i: A and B`
        matters = True
    elif node.data == "conjunction":  # `P and forall i: A or B`
        matters = body.data == "disjunction"
    elif body.data != "implication":
        matters = False
    elif "exists" in keywords:  # `exists i: A implies B`
        matters = True
    else:  # `forall i: A implies B and forall j: C`
        body = body.children[-1]
        matters = is_bare(body, "conjunction") and is_bare(body.children[-1], "quantifier")
    if matters and names.isdisjoint(_free_names(body.children[-1])):
        yield _reach_error(source, quantifier, body)


def _free_names(node: Node) -> set[str]:
    """The names that it reads, without those of a quantifier at its head."""
    names = {str(part.children[0]) for part in subtrees(node) if part.data == "name"}
    return names - {str(node.children[1].children[0])} if node.data == "quantifier" else names


def _reach_error(source: Source, quantifier: Node, connective: Node) -> PropcError:
    keyword, binder, body = quantifier.children
    *_, before, tail = connective.children
    head = f"{keyword} {text_of(source, binder)}:"
    start = Span(source, outer_extent(body)[0], outer_extent(before)[1]).text
    end = f"{_CONNECTIVES[connective.data]} {text_of(source, tail)}"
    return two_readings(
        f"this does not read `{binder.children[0]}`, so it may lie inside the `{keyword}` or after it",
        span_of(source, tail),
        f"for inside, write `{head} ({start} {end})`",
        f"for after, write `({head} {start}) {end}`",
    )
