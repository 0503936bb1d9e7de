"""Text to parse tree for `.prop`, with the rules that its grammar cannot state."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from lark import Lark, Token

from propc.speclang.errors import Errors, PropcError, Source
from propc.speclang.parsing import grammar, parse, span_of

_STATEMENTS = frozenset(
    {"arithmetic", "assume", "data", "hidden", "input", "isomorphic", "let", "model"}
    | {"output", "param", "property", "require", "runs"}
)


def _grammar() -> Lark:
    return grammar("prop.lark", ("start", "expression", "fragment"))


def reserved_words() -> set[str]:
    return {terminal.pattern.value for terminal in _grammar().terminals if terminal.pattern.value.isalpha()}


def parse_tree(source: Source, start: str = "start") -> Any:
    return parse(_grammar(), source, start, partial(_screen, source), _statements)


def _screen(source: Source, tokens: Iterable[Token], errors: Errors) -> Iterator[Token]:
    depth, line = 0, None
    for token in tokens:
        depth += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
        if token.type == "ADDITIVE" and depth == 0 and line not in (None, token.line):
            hint = f"add the missing `require`, or end the line above with the `{token}`"
            errors.add(
                PropcError(f"outside brackets, a line cannot start with `{token}`", span_of(source, token), hint)
            )
        line = token.end_line
        yield token


def _statements(tokens: Iterable[Token]) -> Iterator[list[Token]]:
    statement: list[Token] = []
    for token in tokens:
        if statement and token in _STATEMENTS and (statement[-1].line != token.line or statement[-1] == "{"):
            yield statement
            statement = []
        statement.append(token)
    if statement:
        yield statement
