"""Runs a Lark grammar and turns its failures into diagnostics."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from propc.speclang.errors import PropcError, Source, Span

_DESCRIPTIONS = {
    "$END": "the end of the file",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a quoted text",
    "COMPARISON": "a comparison",
    "ADDITIVE": "`+`, `-`",
    "MULTIPLICATIVE": "`*`, `/`",
}
_MOST_LISTED = 9


@cache
def grammar(name: str, start: tuple[str, ...], **options: Any) -> Lark:
    text = files("propc.grammars").joinpath(name).read_text(encoding="utf-8")
    return Lark(text, parser="lalr", lexer="basic", start=list(start), **options)


def span_of(source: Source, first: Token, last: Token | None = None) -> Span:
    return Span(source, first.start_pos or 0, (first if last is None else last).end_pos or 0)


def parse(
    lark: Lark, source: Source, start: str, screen: Callable[[Iterable[Token]], Iterator[Token]]
) -> Any:
    """The parse tree of `source`. `screen` sees the tokens first, for rules that a grammar cannot state."""
    parser = lark.parse_interactive("", start=start)
    last = None
    try:
        for last in screen(lark.lex(source.text)):
            parser.feed_token(last)
        return parser.feed_eof(last)
    except UnexpectedCharacters as error:
        place = error.pos_in_stream or 0
        character = source.text[place]
        shown = f"`{character}`" if character.isascii() and character.isprintable() else ascii(character)
        hint = "the closing quote is missing on this line" if character == '"' else None
        raise PropcError(f"unexpected character {shown}", Span(source, place, place + 1), hint) from None
    except UnexpectedToken as error:
        token = error.token
        found = _DESCRIPTIONS["$END"] if token.type == "$END" else f"`{token.split(')')[0][:40] or ')'}`"
        expected = sorted({_describe(lark, name) for name in error.expected} - {""})
        hint = f"expected {', '.join(expected)}" if len(expected) <= _MOST_LISTED else None
        raise PropcError(f"did not expect {found} here", span_of(source, token), hint) from None


def _describe(lark: Lark, terminal: str) -> str:
    if terminal in _DESCRIPTIONS:
        return _DESCRIPTIONS[terminal]
    pattern = lark.get_terminal(terminal).pattern
    return f"`{pattern.value}`" if pattern.type == "str" else ""
