"""Exact numbers: reading, printing and rounding in a chosen direction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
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
FloatType = type[np.floating[Any]]

_MAX_BITS = MAX_NUMBER_DIGITS * 10 // 3
_ROUND_NUMBERS = 1024  # Multiples of its inverse are worth the check that they are exact.
_LARGEST_EXPONENT = 1000  # Of two, so that sums of such numbers still fit a float64.


def checked(value: Fraction, span: Span | None = None) -> Fraction:
    """Return `value` if it is within the limits on size and digits."""
    top, bottom = map(int.bit_length, value.as_integer_ratio())
    if top - bottom > _LARGEST_EXPONENT:
        raise PropcError("this number is too large: the limit is 1e301", span)
    if top and bottom - top > _LARGEST_EXPONENT:
        raise PropcError("this number is too small: the limit is 1e-301", span)
    if max(top, bottom) > _MAX_BITS:
        raise PropcError(f"this number needs more than {MAX_NUMBER_DIGITS} digits", span)
    return value


_fraction = lru_cache(maxsize=4096)(Fraction)


def parse_number(text: str, span: Span | None = None) -> Fraction:
    """The exact value of a decimal, or of `p/q`."""
    exponent = text.lower().partition("e")[2].lstrip("+-0_")
    if len(text) > 3 * MAX_NUMBER_DIGITS or len(exponent) > 4:
        raise PropcError(f"this number needs more than {MAX_NUMBER_DIGITS} digits", span)
    try:
        return checked(_fraction(str(text)), span)
    except ValueError, ZeroDivisionError:
        raise PropcError(f"`{text}` is not a number", span) from None


def format_number(value: Fraction) -> str:
    """An exact decimal if there is one, else `p/q`."""
    return _format_ratio(*value.as_integer_ratio())


@lru_cache(maxsize=4096)
def _format_ratio(top: int, bottom: int) -> str:
    twos = (bottom & -bottom).bit_length() - 1
    rest, fives = bottom >> twos, 0
    while rest % 5 == 0:
        rest, fives = rest // 5, fives + 1
    places = max(twos, fives)
    if rest != 1 or places == 0:
        return f"{top}/{bottom}" if bottom != 1 else str(top)
    digits = str(abs(top) * 10**places // bottom).rjust(places + 1, "0")
    return f"{'-' if top < 0 else ''}{digits[:-places]}.{digits[-places:]}"


def are_free(lower: Floats, upper: Floats) -> Bools:
    """Whether each input can vary by more than the outward rounding of a pinned one."""
    return np.asarray(upper - lower > 1e-12 * (np.abs(lower) + np.abs(upper)) + 1e-200)


def _sign(value: Fraction) -> int:
    return (value > 0) - (value < 0)


def _order(value: float, text: str) -> int:
    """The sign of `value` minus the number `text`. Decimals compare exactly, and far more quickly than fractions."""
    if "/" in text:
        return _sign(Fraction(value) - parse_number(text))
    left, right = Decimal.from_float(value), Decimal(text)
    return (left > right) - (left < right)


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
        text = np.array([format_number(value) for value in exact], object)
        return Rationals(text, np.array([float(checked(value)) for value in exact], np.float64))

    @staticmethod
    def from_text(texts: Sequence[str]) -> Rationals:
        """From decimals, `p/q` and infinities."""
        text = np.fromiter(texts, object, len(texts))
        try:
            return Rationals(text, text.astype(np.float64))
        except ValueError:
            return Rationals(text, np.array([float(parse_number(t) if "/" in t else t) for t in texts]))

    @staticmethod
    def join(parts: Sequence[Rationals]) -> Rationals:
        if len(parts) == 1:
            return parts[0]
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
            sign[index] = _sign(self.exact(index) - other.exact(index))
        return sign

    def _excess(self, floats: Array, exactly: Bools) -> Ints:
        """The sign of `floats - self`, for floats that depend on the value alone. Ties count only where `exactly`."""
        excess = (floats > self.nearest).astype(np.int64) - (floats < self.nearest)
        ties = np.flatnonzero((excess == 0) & exactly & np.isfinite(floats))
        texts = self.text[ties].tolist()
        values = dict(zip(texts, floats[ties].tolist(), strict=True))
        signs = {text: _order(value, text) for text, value in values.items()}
        if any(signs.values()):
            excess[ties] = [signs[text] for text in texts]
        return excess

    def round(self, dtype: FloatType, *, up: bool, strictly: Bools | bool = False) -> Floats:
        """`dtype` values on one side, and past the number itself where `strictly`.

        A float32 is the closest such. A float64 may be one step further, unless the number is a round one.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = self.nearest.astype(dtype)
            scaled = self.nearest * _ROUND_NUMBERS
            examined = (scaled == np.rint(scaled)) | (dtype != np.float64)
            excess = self._excess(rounded, examined)
            step = ((excess < 0) if up else (excess > 0)) | ((excess == 0) & (strictly | ~examined))
            beyond = np.nextafter(rounded, dtype(np.inf if up else -np.inf))
        return np.where(step, beyond, rounded).astype(np.float64)

    def round_to_nearest(self, dtype: FloatType) -> Array:
        """As IEEE 754 rounds the exact value, which going through the nearest float64 might not."""
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = self.nearest.astype(dtype)
            other = np.nextafter(rounded, np.where(self.nearest > rounded, np.inf, -np.inf).astype(dtype))
            halfway = (self.nearest != rounded) & (2 * self.nearest == rounded.astype(np.float64) + other)
        excess = self._excess(self.nearest, halfway)
        return np.where(halfway & (excess == np.where(other > rounded, -1, 1)), other, rounded)


def exact_texts(values: Array) -> list[str]:
    """The exact decimals of a flat array of integers or floats. An array of texts is taken as it is."""
    if values.dtype == object:
        return list(values)
    return [format(Decimal(value), "f") for value in values.tolist()]


def float32_below(values: Floats) -> Array:
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    return np.nextafter(rounded, np.float32(-np.inf), out=rounded, where=rounded > values)


def outward(lower: Floats, upper: Floats) -> tuple[Array, Array]:
    return float32_below(lower), -float32_below(-upper)
