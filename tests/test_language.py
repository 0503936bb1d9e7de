import numpy as np
import pytest
from helpers import EXAMPLES, is_violated, meaning

import propc

HEAD = "input x[2] in [-1, 1]\noutput y[a, b, c]\n"


def texts(spec):
    return [text for _, text in spec.requirements()]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-0.1 <= y[0:2] <= 0.1", ["y[a] >= -0.1", "y[b] >= -0.1", "y[a] <= 0.1", "y[b] <= 0.1"]),
        ("not y[a] <= y[b]", ["y[a] > y[b]"]),
        ("not (y <= 0)", ["y[a] > 0 or y[b] > 0 or y[c] > 0"]),
        ("argmax(y) == b", ["y[b] > y[a]", "y[b] >= y[c]"]),
        ("argmin(y) != a", ["argmin(y) != a"]),
        ("argmax(y) in [a, c]", ["argmax(y) == a or argmax(y) == c"]),
        ("y[a] in [1, 2]", ["y[a] >= 1", "y[a] <= 2"]),
        ("y[a] not in [1, 2]", ["y[a] < 1 or y[a] > 2"]),
        ("abs(y[a] - 1) < 2", ["y[a] < 3", "y[a] > -1"]),
        ("abs(y[a]) >= max(x[0], 1)", ["(y[a] >= x[0] and y[a] >= 1) or (x[0] + y[a] <= 0 and y[a] <= -1)"]),
        ("-2 * min(y[a], y[b]) <= 0", ["2 * y[a] >= 0", "2 * y[b] >= 0"]),
        ("y[a] > 0 or y[b] > 0 and not y[c] > 0", ["y[a] > 0 or (y[b] > 0 and y[c] <= 0)"]),
        ("y[a] > 0 implies y[b] > 0 implies y[c] > 0", ["y[a] <= 0 or y[b] <= 0 or y[c] > 0"]),
        ("forall j in range(3) if j != b: y[j] > 0 or x[0] > j", ["y[a] > 0 or x[0] > 0", "y[c] > 0 or x[0] > 2"]),
        ("y[a] > 0 and exists j in [b, c]: y[j] > 1", ["y[a] > 0", "y[b] > 1 or y[c] > 1"]),
        ("forall j in range(3) if j in [0, 2]: y[j] > 0", ["y[a] > 0", "y[c] > 0"]),
        ("forall j in [a]: y[j] + j in [0, 2]", ["y[a] >= 0", "y[a] <= 2"]),
        ("sum(j * y[j] for j in range(3)) >= sum(x)", ["y[b] + 2 * y[c] >= x[0] + x[1]"]),
        ("[[1, 2, 0], [0, 0, 1]] @ y <= [1, 2]", ["y[a] + 2 * y[b] <= 1", "y[c] <= 2"]),
        ("y[::-1][0] / 4 >= 60_760 * 1e-3", ["0.25 * y[c] >= 60.76"]),
        ("y[[c, a]] > y[-2]", ["y[c] > y[b]", "y[a] > y[b]"]),
        ("y[a] >= 0.1 + 0.2 - 0.3", ["y[a] >= 0"]),
        ("y[a] >= pi", ["y[a] >= 3.141592653589793115997963468544185161590576171875"]),
        ("1 < 2 or y[a] > 0", ["true"]),
        ("false and y[a] > 0", ["false"]),
        ("x[0] != 0 implies y[a] > len(y)", ["x[0] == 0 or y[a] > 3"]),
        ("(y[a]\n + y[b] > 0)\n or y[c] >\n 1", ["y[a] + y[b] > 0 or y[c] > 1"]),
    ],
)
def test_meaning_of_a_requirement(load, formula, expected):
    assert texts(load(f"{HEAD}property p {{ require {formula} }}")) == expected


@pytest.mark.parametrize("function", [np.argmax, np.argmin])
def test_the_first_index_wins_a_tie(load, function):
    for k in range(3):
        spec = load(f"{HEAD}property p {{ require {function.__name__}(y) == {k} }}")
        for y in np.ndindex(2, 2, 2):
            assert is_violated(spec, [0, 0], y) == (function(y) != k)


def test_functions_lets_and_parameters(load):
    text = f"param gap = 1\n{HEAD}let beats(i, j) = y[i] >= y[j] + gap\nproperty p {{ let w = c require beats(w, a) }}"
    assert texts(load(text)) == ["y[c] >= y[a] + 1"]
    assert texts(load(text, defines={"gap": 0.1})) == ["y[c] >= y[a] + 0.1"]
    assert texts(load(text, defines={"gap": "-1 / 4"})) == ["y[c] >= y[a] - 0.25"]


def test_tensors_are_joined_row_major_and_normalised_along_an_axis(load):
    spec = load(
        "input s in [0, 1]\ninput image[2, 1, 2] in [0, 8] normalized([0, 4], [2, 4], axis=0)\n"
        "output m[2, 2]\noutput t\nproperty p { assume image[1, 0, 0] <= 6 require m[1, 0] <= t }"
    )
    arrays = spec.matrices()
    assert arrays["lower"].tolist() == [[0, 0, 0, -1, -1]]
    assert arrays["upper"].tolist() == [[1, 4, 4, 0.5, 1]]
    assert arrays["C_y"].tolist() == [[0, 0, -1, 0, 1]]


def test_units_follow_scaling_and_value_drops_them(load):
    head = 'input d "ft" in [0, 1]\ninput v "ft/s" in [0, 1]\noutput y "ft"\n'
    assert texts(load(head + "property p { require y >= 2 * d + 3 * value(v) + 1 }")) == ["y >= 2 * d + 3 * v + 1"]
    with pytest.raises(propc.PropcError, match='"ft" and "ft/s" do not match'):
        load(head + "property p { require y >= 2 * v }")


def test_unions_become_boxes_and_strict_ends_stay_strict(load):
    spec = load(f"{HEAD}property p {{ assume abs(x[0]) > 0.5 and x[1] >= 0 require false }}")
    arrays = spec.matrices()
    assert arrays["lower"].tolist() == [[0.5, 0], [-1, 0]]
    assert arrays["upper"].tolist() == [[1, 1], [-0.5, 1]]
    assert [is_violated(spec, [x, 0], [0] * 3) for x in (-1, -0.5, 0, 0.5, 0.75)] == [True, False, False, False, True]


def test_a_product_of_many_unions_stays_exact_without_listing_its_boxes(load):
    spec = load("input x[20] in [-1, 1]\noutput y\nproperty p { assume abs(x) >= 0.5 require false }")
    assert len(spec.matrices()["lower"]) <= 4096
    assert is_violated(spec, [0.5, -1] * 10, [0])
    assert not is_violated(spec, [0.5] * 19 + [0.25], [0])


def test_long_lists_mean_the_same_in_bulk(load):
    numbers = [f"0.{k + 1}" for k in range(20)]
    bulk, plain = (
        load(f"input x[4, 5]\noutput y\nproperty p {{ assume flatten(x) in [0, [{', '.join(items)}]] require y > 0 }}")
        for items in (numbers, [f"({number})" for number in numbers])
    )
    assert meaning(bulk) == meaning(plain)
    assert bulk.matrices()["upper"][0, 6] == pytest.approx(0.7)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t").replace("\n", "\n\n \n"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda text: text.replace("rho", "ρé").replace("Two", "Zwölf"),
        lambda text: text.replace("60760", "6.076E+4").replace("1145", "1_145.").replace("1500", "+01500.0"),
    ],
)
def test_files_as_people_save_them(tmp_path, change):
    (tmp_path / "a.prop").write_bytes(change((EXAMPLES / "acasxu.prop").read_text()).encode())
    assert meaning(propc.load(tmp_path / "a.prop")) == meaning(propc.load(EXAMPLES / "acasxu.prop"))


@pytest.mark.parametrize(
    "formula",
    [
        "not " * 5000 + "y[0] > 0",
        "y[0] > " + "-(" * 5000 + "1" + ")" * 5000,
        "y[0] > " + "[" * 100 + "1" + "]" * 100,
        "y[0] > 1e999999999",
        "y[0] > " + " * ".join(["1e200"] * 5),
        "forall i in range(100000): forall j in range(100000): y[0] > i + j",
        "forall i in range(1e30): y[0] > i",
        "sum(abs(y[0] - i) for i in range(40)) <= 1",
        "again(1) > 0",
    ],
    ids=lambda formula: formula[:24],
)
def test_limits_refuse_without_running_out_of_stack_or_memory(load, formula):
    with pytest.raises(propc.PropcError, match=r"limit|more than|at most|at the most"):
        load(f"{HEAD}let again(v) = again(v)\nproperty p {{ require {formula} }}")


def test_nesting_just_below_the_limit_works(load):
    assert texts(load(f"{HEAD}property p {{ require {'not ' * 100}y[a] > 0 }}")) == ["y[a] > 0"]


@pytest.mark.parametrize(
    ("binder", "expected"),
    [
        ("j in [0, 1, 2] if j not in [0, 2]", ["y[b] > 0"]),
        ("j in range(3) if j + 1 in [1, 3]", ["y[a] > 0", "y[c] > 0"]),
        ("j in range(3) if j * 0.25 in [0, 0.25]", ["y[a] > 0", "y[b] > 0"]),
        ("j in range(3) if ages[j] in [a, c]", ["y[a] > 0"]),
        ("j in range(3) if ages[j] / 4 in [0.25, 10]", ["y[b] > 0", "y[c] > 0"]),
    ],
)
def test_in_is_membership_for_an_index_and_a_range_for_a_value(load, binder, expected):
    text = f"data ages\n{HEAD}property p {{ require forall {binder}: y[j] > 0 }}"
    assert texts(load(text, data={"ages": [0, 1, 30]})) == expected


@pytest.mark.parametrize("ages", [[30], [30.0]])
def test_in_is_refused_where_a_datum_could_mean_either(load, ages):
    with pytest.raises(propc.PropcError, match="30 is in this range, but not in this list"):
        load(f"data ages\n{HEAD}property p {{ require ages[0] in [18, 65] implies y > 0 }}", data={"ages": ages})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assume abs(x - [[0], [1]]) <= 0.5", "would both stretch"),
        ("assume 1e-300 * x <= 1e300", "too large"),
        ("require 1e-330 * y <= 1e-50", "too small"),
        ("require argmax(y[0:0]) != argmax(y)", "of nothing"),
    ],
)
def test_what_would_quietly_mean_something_else_is_refused(load, line, message):
    with pytest.raises(propc.PropcError, match=message):
        load(f"{HEAD}property p {{ {line} require y > 0 }}")
