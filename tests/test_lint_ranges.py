"""`lint` compares declared ranges with what the user wrote, not with the boxes that enclose it."""

from fractions import Fraction

import pytest

# Thirteen two-way unions make more boxes than are listed, so the last ones give way to their hull.
UNIONS = "forall i in range(14): x[i] == {low} or x[i] == {high}"


def spec_with(load, assumption, declared="[0, 1]"):
    return load(f"input x[14] in {declared}\noutput y\nproperty p {{ assume {assumption} require y < 0 }}")


def messages(spec):
    return [finding.diagnostic.message for finding in spec.lint()]


def test_one_hot_groups_get_no_warning(load):
    rows = [[int(row == column) for column in range(6)] for row in range(6)]
    spec = load(
        f"input c[48] in [0, 1]\noutput y\nlet rows = {rows}\n"
        "property p { assume forall g in range(8): exists k in range(6): c[6*g:6*g+6] == rows[k] require y < 0 }"
    )
    assert messages(spec) == []


@pytest.mark.parametrize(("low", "high"), [("0", "1"), ("0.1", "0.7"), ("-1/3", "2/3")])
def test_a_hull_has_the_ends_that_were_written(load, low, high):
    assumption = UNIONS.format(low=low, high=high)
    assert messages(spec_with(load, assumption, f"[{low}, {high}]")) == []
    box = spec_with(load, assumption, "[-9, 9]").compiled.properties[0].cases[0].region.boxes[0]
    assert (box.lower.exact(13), box.upper.exact(13)) == (Fraction(low), Fraction(high))


def test_an_end_of_a_hull_is_open_only_if_it_is_open_in_every_box(load):
    last = "0 < x[13] < 0.25 or 0 <= x[13] < 0.125 or 0.5 < x[13] < 1"
    spec = spec_with(load, f"(forall i in range(13): x[i] == 0 or x[i] == 1) and ({last})")
    box = spec.compiled.properties[0].cases[0].region.boxes[0]
    assert (box.lower_open[13], box.upper_open[13]) == (False, True)


@pytest.mark.parametrize(
    ("assumption", "expected"),
    [
        ("x[0] <= 5 and x[1] >= 0 and x[0] + x[1] <= 1", []),
        ("x[0] <= 5 and x[1] >= 0 and x[0] + x[1] <= 2", ["`p` assumes `x[0]` past 1, where its range ends"]),
        ("x[0] <= 1 + 1e-15", ["`p` assumes `x[0]` out to 1.000000000000001, but its range ends at 1"]),
    ],
)
def test_a_warning_needs_an_assumed_input_outside_the_range(load, assumption, expected):
    assert messages(spec_with(load, assumption)) == expected
