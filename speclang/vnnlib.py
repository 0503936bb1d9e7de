"""The VNN-LIB front end, for versions 1.0 and 2.0."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from lark import Token

from propc.speclang.errors import Errors, LimitError, PropcError, Source
from propc.speclang.formula import Formula
from propc.speclang.limits import MAX_NESTING
from propc.speclang.parsing import grammar, parse, span_of
from propc.speclang.spec import Spec
from propc.speclang.vnnlib_cases import OutputSemantics, to_properties
from propc.speclang.vnnlib_declarations import Declarations
from propc.speclang.vnnlib_floats import meets_assertions, rounding_error
from propc.speclang.vnnlib_runs import Disjuncts
from propc.speclang.vnnlib_terms import Part, Terms

_DEPTH_CHANGE = {"OPEN": 1, "CLOSE": -1}
_HOLD_COMMENTS = ("DECLARATION_RUN", "ASSERTED_BOUND_RUN", "BOUND_DISJUNCTION")


def parse_vnnlib(source: Source, output_semantics: OutputSemantics = "unsafe") -> Spec:
    """Read a query. Its output assertions describe the bad case, unless `output_semantics` is "safe"."""
    if output_semantics not in ("unsafe", "safe"):
        raise PropcError(f"output semantics must be `unsafe` or `safe`, not `{output_semantics}`")
    declarations, errors = Declarations(source), Errors()
    terms = Terms(source, declarations)
    tree = parse(grammar("vnnlib.lark", ("start", "fragment")), source, "start", partial(_screen, source), _commands)
    written: list[Part] = []
    assertions: list[Formula | Disjuncts] = []
    for command in tree.children:
        try:
            if isinstance(command, Token) and command.type == "ASSERTED_BOUND_RUN":
                written.append(command)
                assertions.append(terms.formula(command))
            elif not isinstance(command, Token) and command.data == "assertion":
                written.append(part := command.children[1])
                is_run = isinstance(part, Token) and part.type == "BOUND_DISJUNCTION"
                assertions.append(terms.runs.disjuncts(part) if is_run else terms.formula(part))
            else:
                _declare(command, terms)
        except PropcError as error:
            errors.add(error)
    errors.raise_any()
    signature, arithmetic = declarations.signature(), declarations.arithmetic or "real"
    name = re.sub(r"[^A-Za-z0-9_]", "_", Path(source.name).name.split(".")[0])
    if not re.match(r"[A-Za-z_].*[0-9_]", name):  # No keyword holds a digit or an underscore.
        name = f"query_{name}"
    properties = to_properties(name, signature, assertions, output_semantics)
    replay = None
    if arithmetic != "real" and terms.computes:
        if output_semantics == "safe":
            raise PropcError(f"{source.name} computes in {arithmetic}, which cannot be read with safe semantics")
        replay = partial(meets_assertions, terms, written, np.dtype(arithmetic).type)
        slack = rounding_error(terms, written, np.dtype(arithmetic).type)
        properties = tuple(replace(prop, rounding_error=slack) for prop in properties)
    return Spec(properties, arithmetic, terms.spellings, vnnlib_version=declarations.version, replay=replay)


def _declare(command: Part, terms: Terms) -> None:
    declarations = terms.declarations
    if isinstance(command, Token):
        declarations.scalars(command.replace(")", " ").split()[1::3], command)
    elif command.data == "declaration":
        declarations.scalar(*(token for token in command.children if token.type == "NAME"))
    elif command.data == "network":
        declarations.network(command)
    elif command.data == "version":
        if command.children[1] not in ("<1.0>", "<2.0>", "<2.1>"):
            raise PropcError("propc reads VNN-LIB 1.0, 2.0 and 2.1", terms.span(command))
        declarations.version = int(command.children[1][1])


def _screen(source: Source, tokens: Iterable[Token], errors: Errors) -> Iterator[Token]:
    depth = 0
    for token in tokens:
        depth += _DEPTH_CHANGE.get(token.type, 0)
        if depth > MAX_NESTING:
            errors.add(LimitError(f"brackets nest deeper than the limit of {MAX_NESTING}", span_of(source, token)))
        if token.type in _HOLD_COMMENTS and ";" in token:
            token = token.update(value=re.sub(r";.*", lambda comment: " " * len(comment[0]), token))
        yield token


def _commands(tokens: Iterable[Token]) -> Iterator[list[Token]]:
    depth, command = 0, []
    for token in tokens:
        depth = max(0, depth + _DEPTH_CHANGE.get(token.type, 0))
        command.append(token)
        if not depth:
            if command[0].type == "OPEN":
                yield command
            command = []
    if command:
        yield command
