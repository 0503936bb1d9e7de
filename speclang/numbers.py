"""Exact numbers: reading, printing and rounding in a chosen direction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from propc.speclang.errors import PropcError, Span
from propc.speclang.limits import MAX_NUMBER_DIGITS

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]

_MAX_BITS = MAX_NUMBER_DIGITS * 10 // 3
_LARGEST_EXPONENT = 1000  # Of two, so that sums of such numbers still fit a float64.


def checked(value: Fraction, span: Span | None = None) -> Fraction:
    """Return `value` if it is within the limits on size and digits."""
    top, bottom = value.numerator.bit_length(), value.denominator.bit_length()
    if top - bottom > _LARGEST_EXPONENT:
        raise PropcError("this number is too large: the limit is 1e301", span)
    if max(top, bottom) > _MAX_BITS:
        raise PropcError(f"this number needs more than {MAX_NUMBER_DIGITS} digits", span)
    return value


def parse_number(text: str, span: Span | None = None) -> Fraction:
    """The exact value of a decimal, or of `p/q`."""
    exponent = text.lower().partition("e")[2].lstrip("+-0_")
    if len(text) > 3 * MAX_NUMBER_DIGITS or len(exponent) > 4:
        raise PropcError(f"this number needs more than {MAX_NUMBER_DIGITS} digits", span)
    try:
        return checked(Fraction(text), span)
    except (ValueError, ZeroDivisionError):
        raise PropcError(f"`{text}` is not a number", span) from None


@lru_cache(maxsize=4096)
def format_number(value: Fraction) -> str:
    """An exact decimal if there is one, else `p/q`."""
    twos = (value.denominator & -value.denominator).bit_length() - 1
    rest, fives = value.denominator >> twos, 0
    while rest % 5 == 0:
        rest, fives = rest // 5, fives + 1
    places = max(twos, fives)
    if rest != 1 or places == 0:
        return str(value)
    digits = str(abs(value.numerator) * 10**places // value.denominator).rjust(places + 1, "0")
    return f"{'-' if value < 0 else ''}{digits[:-places]}.{digits[-places:]}"


@dataclass(frozen=True, slots=True, eq=False)
class Rationals:
    """A vector of exact numbers, each held as its text and its nearest float64.

    Rounding to nearest keeps order, so the floats settle every comparison but a tie, and only ties
    are worked out in fractions. An infinity stands for a missing bound.
    """

    text: Array
    nearest: Floats

    @staticmethod
    def of(values: Iterable[Fraction]) -> Rationals:
        exact = list(values)
        text = np.array([format_number(value) for value in exact], np.dtypes.StringDType())
        return Rationals(text, np.array([float(value) for value in exact], np.float64))

    @staticmethod
    def from_text(texts: Sequence[str]) -> Rationals:
        """From decimals, `p/q` and infinities."""
        nearest = [float(parse_number(text) if "/" in text else text) for text in texts]
        return Rationals(np.array(texts, np.dtypes.StringDType()), np.array(nearest, np.float64))

    @staticmethod
    def join(parts: Sequence[Rationals]) -> Rationals:
        return Rationals(
            np.concatenate([part.text for part in parts]), np.concatenate([part.nearest for part in parts])
        )

    def __len__(self) -> int:
        return len(self.nearest)

    def __getitem__(self, selection: Ints | Bools | slice) -> Rationals:
        return Rationals(self.text[selection], self.nearest[selection])

    def exact(self, index: int) -> Fraction:
        return parse_number(self.text[index])

    def fractions(self) -> list[Fraction]:
        return [parse_number(text) for text in self.text.tolist()]

    def compare(self, other: Rationals) -> Ints:
        """The sign of `self - other`, element by element."""
        sign = (self.nearest > other.nearest).astype(np.int64) - (self.nearest < other.nearest)
        for index in np.flatnonzero((sign == 0) & (self.text != other.text)).tolist():
            difference = self.exact(index) - other.exact(index)
            sign[index] = (difference > 0) - (difference < 0)
        return sign

    def round(self, dtype: type[np.floating[Any]], *, up: bool, strictly: Bools | bool = False) -> Floats:
        """The closest `dtype` values on one side; past the number itself where `strictly`."""
        with np.errstate(over="ignore"):
            rounded = self.nearest.astype(dtype)
            excess = (rounded > self.nearest).astype(np.int64) - (rounded < self.nearest)
            for index in np.flatnonzero((excess == 0) & np.isfinite(rounded)).tolist():
                difference = Fraction(float(rounded[index])) - self.exact(index)
                excess[index] = (difference > 0) - (difference < 0)
            step = ((excess < 0) if up else (excess > 0)) | ((excess == 0) & strictly)
            beyond = np.nextafter(rounded, dtype(np.inf if up else -np.inf))
        return np.where(step, beyond, rounded).astype(np.float64)
