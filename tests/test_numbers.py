from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from propc.speclang.numbers import Rationals, format_number, parse_number

near_floats = st.builds(
    lambda value, nudge: Fraction(value) + Fraction(nudge, 10**60), st.floats(-1e6, 1e6, width=32), st.integers(-1, 1)
)
values = st.fractions(-1000, 1000, max_denominator=10**9) | near_floats


@given(values)
def test_printing_loses_nothing(value):
    assert parse_number(format_number(value)) == value


@given(values, st.booleans())
def test_float32_rounding_is_the_closest_on_its_side(value, strictly):
    numbers = Rationals.of([value])
    for up, sign in ((True, 1), (False, -1)):
        rounded = np.float32(numbers.round(np.float32, up=up, strictly=strictly)[0])
        before = np.nextafter(rounded, np.float32(-sign * np.inf))
        gaps = [sign * (Fraction(float(end)) - value) for end in (rounded, before)]
        assert (gaps[0] > 0 >= gaps[1]) if strictly else (gaps[0] >= 0 > gaps[1])


@given(values)
def test_float64_rounding_encloses(value):
    lower, upper = (Rationals.of([value]).round(np.float64, up=up)[0] for up in (False, True))
    assert Fraction(lower) <= value <= Fraction(upper)
    assert upper <= np.nextafter(np.nextafter(lower, np.inf), np.inf)


@pytest.mark.parametrize(("nudge", "expected"), [(-1, 1.0), (0, 1.0), (1, 1 + 2.0**-23)])
def test_nearest_float32_is_not_rounded_twice(nudge, expected):
    halfway = 1 + Fraction(1, 2**24)
    assert Rationals.of([halfway + Fraction(nudge, 2**80)]).round_to_nearest(np.float32)[0] == expected


def test_comparison_sees_past_float64():
    left = Rationals.from_text(["0.1", "0.10000000000000000001", "0.50", "1e-300"])
    right = Rationals.from_text(["0.10000000000000000001", "0.1", "1/2", "0"])
    assert left.compare(right).tolist() == [-1, 1, 0, 1]
