"""Decodes the tokens that hold a whole run of plain bounds, into arrays. Their comments are blanked already."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count, pairwise

import numpy as np
from lark import Token

from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.formula import Bounds, Or
from propc.speclang.limits import MAX_NUMBER_DIGITS
from propc.speclang.numbers import Ints, Rationals, parse_number
from propc.speclang.parsing import span_of
from propc.speclang.vnnlib_declarations import Declarations, span_within

_MOST_SPELLINGS = 256
_CHUNK = 1 << 18  # Characters split at once, since words take several times the room of their text.
_SAMPLE = 2048


@dataclass(frozen=True, slots=True, eq=False)
class Disjuncts:
    """An `or` of conjunctions of plain bounds, with no object for each. Number k is `bounds[ends[k]:ends[k + 1]]`."""

    bounds: Bounds
    ends: Ints
    places: Ints | None = None  # Where each starts in the source, and then where the last ends.

    @staticmethod
    def of(parts: Sequence[Bounds]) -> Disjuncts:
        return Disjuncts(Bounds.join(parts), np.cumsum([0, *(len(part.variables) for part in parts)]))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def disjunct(self, number: int) -> Bounds:
        own = self.bounds.take(slice(self.ends[number], self.ends[number + 1]))
        if own.span is None or self.places is None:
            return own
        return replace(own, span=Span(own.span.source, *self.places[number : number + 2].tolist()))

    def formula(self) -> Or:
        return Or(tuple(map(self.disjunct, range(len(self)))), self.bounds.span)


class Runs:
    def __init__(self, source: Source, declarations: Declarations, spellings: dict[Fraction, str]) -> None:
        self._source, self._declarations, self._spellings = source, declarations, spellings

    def bounds(self, token: Token) -> Bounds:
        """Bounds that are each asserted, or all in one `and`."""
        words = token.replace(")", " ").split()
        step = 4 if token.type == "ASSERTED_BOUND_RUN" else 3
        return self._decode(words[1::step], words[2::step], words[3::step], token)

    def disjuncts(self, token: Token) -> Disjuncts:
        cuts = [token.index("(and")]
        while (cut := token.find("(and", cuts[-1] + _CHUNK)) > 0:
            cuts.append(cut)
        repeats = _repeat(token[: 16 * _SAMPLE].split("("))
        parts, firsts, places, before = [], [], [], 0
        for start, end in pairwise([*cuts, len(token) - 1]):
            # A bracket opens either an `and` or a bound.
            characters = np.frombuffer((chunk := token[start:end]).encode(), np.uint8)
            brackets = np.flatnonzero(characters == ord("("))
            opens = np.flatnonzero(characters[brackets + 1] == ord("a"))
            firsts.append(before + opens - np.arange(len(opens)))
            places.append(start + brackets[opens])
            parts.append(self._conjunctions(chunk.replace("(and ", ""), token, repeats))
            before += len(parts[-1].variables)
        bounds = replace(Bounds.join(parts), span=parts[0].span)
        return Disjuncts(bounds, np.hstack([*firsts, before]), np.hstack([*places, end]) + (token.start_pos or 0))

    def _conjunctions(self, text: str, token: Token, repeats: bool) -> Bounds:
        """`text` holds bounds and closing brackets. If they repeat, each distinct bound is decoded once."""
        picks: Ints | slice = slice(None)
        if repeats:
            pieces, picks = _distinct(text.split("(")[1:])
            text = " ".join(pieces)
        words = text.replace(")", " ").split()
        return self._decode(words[::3], words[1::3], words[2::3], token).take(picks)

    def _decode(self, operators: list[str], names: list[str], numbers: list[str], token: Token) -> Bounds:
        variables, width = self._declarations.variables(names, token), len(operators[0])
        is_upper = np.frombuffer("".join(operators).encode(), "S1")[width - 2 :: width] == b"<"
        texts, picks = _distinct(numbers) if _repeat(numbers[:_SAMPLE]) else (numbers, slice(None))
        span = span_of(self._source, token)
        values = self._declarations.typed(self._numbers(texts, token), span)[picks]
        for text in map(numbers.__getitem__, np.flatnonzero(variables >= FIRST_OUTPUT)[:_MOST_SPELLINGS].tolist()):
            if text[-1] == "0" or "e" in text:  # Any other prints as it was written.
                self._spellings.setdefault(parse_number(text), text)
        return Bounds(variables, is_upper, np.zeros(len(variables), np.bool_), values, span)

    def _numbers(self, texts: list[str], token: Token) -> Rationals:
        try:
            values = Rationals.from_text(texts)
            sizes = np.abs(values.nearest)
            doubtful = values.text[~((sizes > 1e-300) & (sizes < 1e300))].tolist()
        except ValueError:
            doubtful = texts
        for text in dict.fromkeys(doubtful if max(map(len, texts)) < MAX_NUMBER_DIGITS // 2 else texts):
            try:
                parse_number(text)
            except PropcError as error:
                raise PropcError(error.message, span_within(self._source, token, text)) from None
        return values


def _repeat(sample: list[str]) -> bool:
    """Whether so many are alike, as in pixels and one-hot codes, that it pays to look for them."""
    return len(set(sample)) < 0.6 * len(sample)


def _distinct(texts: list[str]) -> tuple[list[str], Ints]:
    """The distinct texts, and the picks from them that give `texts` again."""
    places: dict[str, int] = defaultdict(count().__next__)
    picks = np.fromiter(map(places.__getitem__, texts), np.int64, len(texts))
    return list(places), picks
