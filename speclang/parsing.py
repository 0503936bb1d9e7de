"""Runs a Lark grammar and turns its failures into diagnostics."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any, Protocol

from lark import Lark, Token, Tree, UnexpectedToken
from lark import __version__ as lark_version
from lark.grammar import Rule
from lark.lexer import TerminalDef

from propc.speclang.cache import cache_name, keep, kept
from propc.speclang.errors import Errors, PropcError, Source, Span, did_you_mean

_DESCRIPTIONS = {
    "$END": "the end of the file",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a quoted text",
    "COMPARISON": "a comparison",
    "ADDITIVE": "`+`, `-`",
    "MULTIPLICATIVE": "`*`, `/`",
    "VERSION": "a version such as `<2.0>`",
    "INDICES": "a shape or indices such as `[1,5]`",
}
_MOST_LISTED = 12
_LOOK_ON = 1 << 20  # How many characters past a syntax error are searched for more.


class Node(Protocol):
    """A node of a parse tree. What its children are is the grammar's to say."""

    data: str
    children: list[Any]
    extent: tuple[int, int]


Screen = Callable[[Iterable[Token], Errors], Iterator[Token]]
Split = Callable[[Iterable[Token]], Iterator[list[Token]]]


@cache
def grammar(name: str, start: tuple[str, ...]) -> Lark:
    """Building the tables takes longer than reading most specs. Lark's own cache of them is a pickle."""
    text = files("propc.grammars").joinpath(name).read_text(encoding="utf-8")
    options = {"parser": "lalr", "lexer": "basic", "start": list(start)}
    cached = cache_name([repr((text, options, lark_version)).encode()], ".grammar")
    if not (tables := kept(cached)):
        data, memo = Lark(text, **options).memo_serialize([TerminalDef, Rule])
        keep(cached, tables := json.dumps({"data": data, "memo": memo}).encode())
    return Lark.load(json.loads(tables, object_hook=_with_int_keys))


def _with_int_keys(table: dict[str, Any]) -> dict[int | str, Any]:
    return {int(key) if key.isdigit() else key: value for key, value in table.items()}


def span_of(source: Source, part: Node | Token) -> Span:
    if isinstance(part, Token):
        return Span(source, part.start_pos or 0, part.end_pos or 0)
    return Span(source, *part.extent)


def outer_extent(node: Node) -> tuple[int, int]:
    """Where it lies, with any parentheses around it."""
    return vars(node)["start_pos"], vars(node)["end_pos"]


def is_bare(node: Node, *kinds: str) -> bool:
    """Whether it is of one of these kinds, with no parentheses around it."""
    return node.data in kinds and outer_extent(node) == node.extent


def text_of(source: Source, node: Node) -> str:
    return Span(source, *outer_extent(node)).text


def subtrees(root: Node) -> Iterator[Node]:
    """`root` and every node below it, without recursion."""
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += [child for child in node.children if isinstance(child, Tree)]


def parse(lark: Lark, source: Source, start: str, screen: Screen, split: Split) -> Any:
    """The parse tree of `source`.

    `screen` sees the tokens first, for rules that a grammar cannot state. After a syntax error,
    `split` cuts them into statements, and each later one is parsed alone to find more.
    """
    errors = Errors()
    try:
        tree = _feed(lark, start, screen(_tokens(lark, start, source.text), errors))
    except UnexpectedToken as first:
        errors.add(_diagnose(lark, source, first))
        place = first.token.start_pos or 0
        for statement in split(_tokens(lark, start, source.text[: place + _LOOK_ON])):
            if place < (statement[0].start_pos or 0):
                try:
                    _feed(lark, "fragment", statement)
                except UnexpectedToken as error:
                    errors.add(_diagnose(lark, source, error, "the end of the statement"))
    errors.raise_any()
    return tree


def _tokens(lark: Lark, start: str, text: str) -> Iterator[Token]:
    """`Lark.lex` would build its lexer again."""
    tokens: Iterator[Token] = lark.parse_interactive(text, start=start).lexer_thread.lex(None)  # type: ignore[no-untyped-call]
    return tokens


def _placing(build: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`build`, which also notes where its node lies. Lark's own `propagate_positions` doubles the time to parse."""

    def placed(children: list[Any]) -> Any:
        node = build(children)
        if children and not (node is children[0] and len(children) == 1) and isinstance(node, Tree):
            # An inlined node passes through again with its brackets, which count for its parent alone.
            fields = vars(node)
            fields["start_pos"], fields["end_pos"] = extent = children[0].start_pos, children[-1].end_pos
            fields.setdefault("extent", extent)
        return node

    return placed


def _feed(lark: Lark, start: str, tokens: Iterable[Token]) -> Any:
    parser = lark.parse_interactive("", start=start)
    settings = parser.parser_state.parse_conf
    settings.callbacks = {rule: _placing(build) for rule, build in settings.callbacks.items()}
    feed, last = parser.parser_state.feed_token, None
    for last in tokens:
        feed(last)
    end = Token("$END", "")
    end.start_pos = end.end_pos = last.end_pos if last else 0
    return feed(end, True)


def _diagnose(lark: Lark, source: Source, error: UnexpectedToken, end: str = _DESCRIPTIONS["$END"]) -> PropcError:
    token, span = error.token, span_of(source, error.token)
    if token.type == "STRAY":
        shown = f"`{token}`" if token.isascii() and token.isprintable() else ascii(str(token))
        hints = {'"': "the closing quote is missing", "\N{MINUS SIGN}": "write a minus as `-`"}
        if token.isdigit():
            return PropcError("this is not a well-formed number", span, "write it like `-0.25` or `1e-3`")
        return PropcError(f"unexpected character {shown}", span, hints.get(token))
    found = end if token.type == "$END" else f"`{token.split()[0][:40]}`"
    expected = sorted({_describe(lark, name) for name in error.expected} - {""})
    hint = f"expected {', '.join(expected)}" if 0 < len(expected) <= _MOST_LISTED else None
    if token.type == "NAME":
        keywords = [terminal.pattern.value for terminal in lark.terminals if terminal.pattern.type == "str"]
        hint = did_you_mean(token, keywords, cutoff=0.75) or hint
    elif token.isalpha() and "NAME" in error.expected:
        hint = f"`{token}` is a reserved word" + (f"; {hint}" if hint else "")
    elif token == "=" and "COMPARISON" in error.expected:
        hint = "equality is written `==`"
    elif token == "," and re.fullmatch("[0-9],[0-9]", source.text[max(span.start - 1, 0) : span.end + 1]):
        hint = "a number has no comma: write it like `0.5` or `1_000`"
    return PropcError(f"did not expect {found} here", span, hint)


def _describe(lark: Lark, terminal: str) -> str:
    if terminal in _DESCRIPTIONS:
        return _DESCRIPTIONS[terminal]
    pattern = lark.get_terminal(terminal).pattern
    return f"`{pattern.value}`" if pattern.type == "str" else ""
