"""Text to parse tree for `.prop`, with the rules that its grammar cannot state."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from lark import Lark, Token

from propc.speclang.ambiguity.syntax import ambiguous_syntax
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
    tree = parse(_grammar(), source, start, partial(_screen, source), _statements)
    errors = Errors()
    for error in ambiguous_syntax(source, tree):
        errors.add(error)
    errors.raise_any()
    return tree


def _screen(source: Source, tokens: Iterable[Token], errors: Errors) -> Iterator[Token]:
    depth = 0
    previous: Token | None = None
    for token in tokens:
        # A brace after `in` opens a set. Any other opens a block, whose lines are outside brackets.
        if token.type in ("LPAR", "LSQB") or (token.type == "LBRACE" and previous == "in"):
            depth += 1
        elif token.type in ("RPAR", "RSQB") or (token.type == "RBRACE" and depth > 0):
            depth -= 1
        elif token.type == "ADDITIVE" and depth == 0 and previous is not None and previous.end_line != token.line:
            hint = f"add the missing `require`, or end the line above with the `{token}`"
            errors.add(
                PropcError(f"outside brackets, a line cannot start with `{token}`", span_of(source, token), hint)
            )
        previous = token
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
