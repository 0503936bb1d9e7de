"""Two readings that show in the parse tree: commas, reused names, the reach of connectives, the order of lines."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from propc.speclang.ambiguity import two_readings
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.parsing import Node, is_bare, outer_extent, span_of, subtrees, text_of

_CONNECTIVES = {"conjunction": "and", "disjunction": "or", "implication": "implies"}
_TIGHT_COMMA = re.compile(r"(?<![\w.])[0-9]+,[0-9]+(?![\w.])")
_LONG_LIST_ITEM = re.compile(r"[-0-9.e+]+")
_TIGHT_SIGN = re.compile(r"\s[-+][^\s]")
_WHOLE_ITEMS = re.compile(r"[-+]?[0-9]+,[0-9]+")

Extent = tuple[int, int]


def ambiguous_syntax(source: Source, tree: Node) -> Iterator[PropcError]:
    has_tight_commas = bool(_TIGHT_COMMA.search(source.text))
    has_tight_signs = bool(_TIGHT_SIGN.search(source.text))
    definitions = _definitions(tree)
    for node in subtrees(tree):
        if has_tight_commas:
            yield from _decimal_commas(source, node)
        if has_tight_signs and _takes_any_number(node):
            yield from _missing_commas(source, node)
        if node.data == "binder":
            yield from _reused_name(source, node, definitions)
        elif node.data == "property":
            yield from _assumption_between_requirements(source, node)
        elif node.data == "implication":
            yield from _joined_implications(source, node)
        elif node.data == "comparison":
            yield from _chained_inequations(source, node)
        elif node.data in ("quantifier", "not", "conjunction"):
            yield from _far_reaching_body(source, node)


def _definitions(tree: Node) -> dict[str, list[Extent]]:
    """Where each name of a parameter, data, a tensor, a label or a `let` is in force."""
    places = defaultdict(list)
    pending = [(statement, tree.extent[1]) for statement in tree.children] if tree.data == "start" else []
    while pending:
        statement, end = pending.pop()
        names = []
        if statement.data == "property":
            pending += [(line, statement.extent[1]) for line in statement.children[4:]]
        elif statement.data == "model":
            pending += [(line, end) for line in statement.children[1:]]
        elif statement.data in ("param", "let"):
            names = statement.children[:1]
        elif statement.data == "data":
            names = statement.children
        elif statement.data == "declaration":
            _, name, axes, *_ = statement.children
            names = [name, *(item.children[0] for item in (axes.children if axes else []) if item.data == "name")]
        for name in names:
            places[str(name)].append((statement.extent[1], end))
    return places


def _reused_name(source: Source, binder: Node, definitions: dict[str, list[Extent]]) -> Iterator[PropcError]:
    """`forall y in {2, 3}: y > 1` says nothing of the output `y`. One loop may reuse the name of another."""
    name = binder.children[0]
    if any(start <= binder.extent[0] < end for start, end in definitions.get(name, ())):
        yield two_readings(
            f"`{name}` is already defined, and this loop would hide it",
            span_of(source, name),
            "for a loop over new values, give the loop another name",
            f"for the `{name}` that is defined, drop the loop, and restrict it with `{name} in ...`",
        )


def _takes_any_number(node: Node) -> bool:
    """Of items, so that one too many or too few goes unnoticed."""
    return node.data in ("list", "set") or (node.data == "call" and node.children[0] in ("min", "max"))


def _missing_commas(source: Source, node: Node) -> Iterator[PropcError]:
    """`[0.5 -0.2]`, which is how NumPy prints two numbers, and `[-e +e]`."""
    items = node.children[1:] if node.data == "call" else node.children
    is_lone_item = len(items) == 1 and node.data != "call"
    for item in items:
        if not is_bare(item, "sum"):
            continue
        for left, sign, right in zip(item.children[::2], item.children[1::2], item.children[2::2], strict=False):
            are_numbers = _is_number(left) and _is_number(right)
            if (are_numbers or is_lone_item) and _TIGHT_SIGN.match(source.text, sign.start_pos - 1):
                first, second = text_of(source, left), text_of(source, right)
                yield two_readings(
                    f"`{first} {sign}{second}` may be one item or two",
                    Span(source, outer_extent(left)[0], outer_extent(right)[1]),
                    f"for one, write `{first} {sign} {second}`",
                    f"for two, write `{first}, {sign}{second}`",
                )
                return


def _is_number(node: Node) -> bool:
    return (node.children[1] if node.data == "sign" else node).data == "number"


def _items(node: Node) -> list[Extent]:
    """Where the items lie, if `node` takes any number of them."""
    if _takes_any_number(node):
        return list(map(outer_extent, node.children[1:] if node.data == "call" else node.children))
    if node.data == "numbers":
        start = node.extent[0]
        return [(start + item.start(), start + item.end()) for item in _LONG_LIST_ITEM.finditer(node.children[0])]
    return []


def _decimal_commas(source: Source, node: Node) -> Iterator[PropcError]:
    """`[0,5, 0,9]`, `[1,000]` and `max(y,0,5)`. In `[0,5]` or `[1,0,0, 0,1,0]`, nothing sets one pair apart."""
    items = _items(node)
    is_tight = [right_start == left_end + 1 for (_, left_end), (right_start, _) in pairwise(items)]
    for place, ((left_start, comma), (_, right_end)) in enumerate(pairwise(items)):
        if not is_tight[place]:
            continue
        neighbours = is_tight[max(place - 1, 0) : place] + is_tight[place + 1 : place + 2]
        stands_apart = bool(neighbours) and not any(neighbours)
        if node.data == "call" and _WHOLE_ITEMS.fullmatch(source.text, left_start, right_end):
            stands_apart |= not all(map(_is_number, node.children[1:]))  # Beside a variable, one number would do.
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
