"""Untrusted JSON, taken apart by fields that know their place."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from propc.speclang.errors import PropcError, Source, Span
from propc.speclang.files import StrPath, read_source
from propc.speclang.limits import MAX_NUMBER_DIGITS

_BLANKS = re.compile(r"[ \t\n]*")
_NUMBER_TYPES = {int, float, Decimal}  # Compared exactly, since `bool` is an `int`.
_NON_FINITE_WORDS = ("inf", "infinity", "nan")


@dataclass(frozen=True, slots=True)
class _RepeatedKey:
    """Stands for an object that has a key twice, until a field can say where it is."""

    key: str


@dataclass(slots=True)
class Field:
    value: Any
    origin: str
    path: str = ""

    def error(self, problem: str, hint: str | None = None) -> PropcError:
        return PropcError(f"{self.origin}: {self.path or 'the top level'} {problem}", hint=hint)

    def members(self) -> dict[str, Any]:
        if isinstance(self.value, _RepeatedKey):
            raise self.error(f"has the key {json.dumps(self.value.key)} twice")
        if not isinstance(self.value, dict):
            raise self.error("must be an object")
        return self.value

    def _member(self, name: str) -> Field:
        return Field(self.members().get(name), self.origin, f"{self.path}.{name}" if self.path else name)

    def optional(self, name: str) -> Field | None:
        """A member that is `null` counts as absent."""
        return None if self.members().get(name) is None else self._member(name)

    def __getitem__(self, name: str) -> Field:
        member = self._member(name)
        if member.value is None:
            raise member.error("is missing")
        return member

    def _array(self, length: int | None) -> list[Any]:
        if not isinstance(self.value, list):
            raise self.error("must be an array")
        if length is not None and len(self.value) != length:
            raise self.error(f"has length {len(self.value)}, not {length}")
        return self.value

    def items(self, length: int | None = None) -> list[Field]:
        return [Field(item, self.origin, f"{self.path}[{k}]") for k, item in enumerate(self._array(length))]

    def natural(self) -> int:
        if type(self.value) is not int or self.value < 0:
            raise self.error("must be a natural number")
        return self.value

    def require_if_given(self, name: str, expected: int) -> None:
        """For a member that repeats what is known from elsewhere."""
        member = self.optional(name)
        if member and member.natural() != expected:
            raise member.error(f"must be {expected}, not {member.value}")

    def number(self) -> float:
        """The nearest binary64, which must be finite."""
        if type(self.value) in _NUMBER_TYPES:
            if math.isfinite(self.value):
                return float(self.value)
        elif not (isinstance(self.value, str) and self.value.lower().lstrip("+-") in _NON_FINITE_WORDS):
            raise self.error("must be a number")
        raise self.error("is not finite")

    def numbers(self, length: int | None = None) -> list[float]:
        values = self._array(length)
        if _NUMBER_TYPES.issuperset(map(type, values)) and all(map(math.isfinite, values)):
            return list(map(float, values))
        return [item.number() for item in self.items()]

    def decimals(self, length: int) -> list[Decimal]:
        """The exact numbers, in a document that was read with `exact`."""
        self.numbers(length)
        return list(map(Decimal, self.value))

    def require_finite_besides(self, *known: str) -> None:
        """Members that no check reads must still be plain JSON."""
        for name in self.members().keys() - known:
            try:
                json.dumps(self.value[name], allow_nan=False)
            except ValueError, TypeError, RecursionError:
                raise self._member(name).error("holds a repeated key or a number that is not finite") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _RepeatedKey:
    members = dict(pairs)
    return members if len(members) == len(pairs) else _RepeatedKey(Counter(k for k, _ in pairs).most_common(1)[0][0])


def _decimal(text: str) -> Decimal | float:
    try:
        return Decimal(text)
    except InvalidOperation:  # An exponent of some twenty digits.
        return math.nan


def _integer(text: str) -> int | float:
    """Infinite past binary64's range, where `int` and `float` would raise."""
    return int(text) if len(text) < MAX_NUMBER_DIGITS and math.isfinite(float(text)) else math.inf


def documents(source: Source, *, exact: bool = False) -> Iterator[tuple[Any, Span]]:
    """Each JSON value in the text, and where it starts. `exact` keeps decimals as they are written."""
    real: Callable[[str], Any] = _decimal if exact else float
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=real, parse_int=_integer)
    position = 0
    while (blanks := _BLANKS.match(source.text, position)) and blanks.end() < len(source.text):
        start = Span(source, blanks.end(), blanks.end() + 1)
        try:
            value, position = decoder.raw_decode(source.text, start.start)
        except json.JSONDecodeError as error:
            raise PropcError(f"this is not JSON: {error.msg}", Span(source, error.pos, error.pos + 1)) from None
        except RecursionError:
            raise PropcError("this JSON value is nested too deeply", start) from None
        yield value, start
    if not position:
        raise PropcError(f"{source.name} is empty")


def read_json(path: StrPath, *, exact: bool = False) -> Field:
    values = documents(read_source(path), exact=exact)
    value, _ = next(values)
    for _, start in values:
        raise PropcError("expected one JSON value, but a second starts here", start)
    return Field(value, str(path))
