"""Source positions, and the one error that bad input raises."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

_EXCERPT_WIDTH = 100
_MOST_ERRORS = 20


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        """What is written there, on one line and without comments."""
        lines = self.source.text[self.start : self.end].split("\n")
        return " ".join(word for line in lines for word in line.partition("#")[0].split())

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The place, its line (cut down if long) and carets under the span."""
        text = self.source.text
        first = max(self.start - self.column + 1, self.start - _EXCERPT_WIDTH * 2 // 3)
        line = text[first : first + _EXCERPT_WIDTH].partition("\n")[0]
        shown = "".join(character if character.isprintable() else " " for character in line)
        indent = self.start - first
        carets = "^" * max(1, min(self.end - self.start, len(shown) - indent))
        number = str(self.line)
        gutter = " " * len(number)
        return f"{gutter}--> {self}\n{gutter} |\n{number} | {shown}\n{gutter} | {' ' * indent}{carets}"


class PropcError(Exception):
    """Something is wrong with a spec, a model or an option. `str()` is the whole diagnostic."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.hint = hint
        self.others: list[PropcError] = []  # Further errors found in the same run.

    def __str__(self) -> str:
        lines = [self.message]
        if self.span:
            lines.append(self.span.excerpt())
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines) + "".join(f"\n\nerror: {other}" for other in self.others)


class LimitError(PropcError):
    """The input is past a stated limit, so there is no point in reading on."""


class FinalError(PropcError):
    """All that was collected."""


class Errors:
    """Collects errors, so that one run reports several."""

    def __init__(self) -> None:
        self._found: dict[object, PropcError] = {}

    def add(self, error: PropcError) -> None:
        if isinstance(error, FinalError):
            raise error
        self._found.setdefault(error.span.start if error.span else error.message, error)
        if isinstance(error, LimitError) or len(self._found) >= _MOST_ERRORS:
            self.raise_any()

    def raise_any(self) -> None:
        if self._found:
            first, *others = sorted(self._found.values(), key=lambda e: e.span.start if e.span else math.inf)
            error = FinalError(first.message, first.span, first.hint)
            error.others = others
            raise error from None


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = get_close_matches(name, list(known), 1, cutoff)
    return f"did you mean `{matches[0]}`?" if matches else None


def plain(text: str) -> str:
    """A user's own words cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)
