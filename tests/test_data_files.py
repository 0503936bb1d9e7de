"""A CSV file is read as its writer meant it, or refused with the cause and a way out."""

import re
from fractions import Fraction

import numpy as np
import pytest
from helpers import EXAMPLES, cli, exact, identity
from hypothesis import given
from hypothesis import strategies as st

import propc
from propc.speclang.datasets import load_array

RADII = """data eps
input x[2] in [-1, 1]
output y[2]
property p for i in range(len(eps)) { assume abs(x) <= eps[i] require y[0] <= 0.1 }"""


def written(tmp_path, text, name="d.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


def read(tmp_path, text):
    return exact(load_array("d", written(tmp_path, text))).astype(float).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5\n0.9\n\n\n", [0.5, 0.9]),
        ("\ufeff0\r\n7\r\n2\r\n", [0, 7, 2]),
        ("0.0\n0.5\n1\n", [0, 0.5, 1]),
        ("1e-100\n2.5E+300\n", [1e-100, 2.5e300]),
        ("0.5,\n0.25,\n", [0.5, 0.25]),
        ("1,2,3,4\n5,6,7,8\n", [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("255,128,200\n", [[255, 128, 200]]),
        ("0,1,0,0\n0,0,0,1\n", [[0, 1, 0, 0], [0, 0, 0, 1]]),
        ("1,234.5\n2,34.5\n", [[1, 234.5], [2, 34.5]]),
        ("1.0,234.5\n2,345.5\n", [[1, 234.5], [2, 345.5]]),
        ("2020,01,0.5\n", [[2020, 1, 0.5]]),
        ("0,0,255\n0,17,3\n", [[0, 0, 255], [0, 17, 3]]),
        ("0,0,17,9\n0,4,0,0\n", [[0, 0, 17, 9], [0, 4, 0, 0]]),
        ("0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("0,1,0\n1,0,0\n", [[0, 1, 0], [1, 0, 0]]),
        ("3,-5\n2,9\n", [[3, -5], [2, 9]]),
        ("3, 5\n2, 9\n", [[3, 5], [2, 9]]),
        ("3;5\n2;9\n", [[3, 5], [2, 9]]),
        ("3\t5\n2\t9\n", [[3, 5], [2, 9]]),
        ("3,0.5\n7,0.25\n", [[3, 0.5], [7, 0.25]]),
        ("0.5,\t1,\n\n0.25,\t2,\n\t\n", [[0.5, 1], [0.25, 2]]),
        ("0,5;-1,25\n3;1,5E-01\n", [[0.5, -1.25], [3, 0.15]]),
        ("0,5\t0,25\n1,125\t2\n", [[0.5, 0.25], [1.125, 2]]),
        ('"0,5"\n"0,9"\n', [0.5, 0.9]),
        ('"0,5",2\n"0,9",3\n', [[0.5, 2], [0.9, 3]]),
    ],
)
def test_ordinary_files_are_read(tmp_path, text, expected):
    assert read(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,5\n0,9\n", ":1: `0,5` may be one number with a decimal comma"),
        ("0,1\n0,1\n", ":1: `0,1` may be one number"),
        ("1\n-2,25\n", ":2: `-2,25` may be one number"),
        ("1,5E-03\r\n2,5E-03\r\n", ":1: `1,5E-03` may be one number"),
        ("0,5,\n0,9,\n", ":1: `0,5` may be one number"),
        ("0,5, 1,5\n", ":1: `0,5` may be one number"),
        ("0,5,0,25\n", ":1: `0,5` may be one number"),
        ("0,5,1,5\n", ":1: `0,5` may be one number"),
        ("0,1,0,2,0,0\n", ":1: `0,1` may be one number"),
        ("1,5,2,5\n3,5,4,25\n", ":1: `1,5` may be one number"),
        ("-0,5,7,5\n", ":1: `-0,5` may be one number"),
        ("9,5E-03,2,5E-03\n", ":1: `9,5E-03` may be one number"),
        ("1,0\n1,1\n", ":1: `1,0` may be one number"),
        ("1,234.5\n2,345.5\n", ":1: `1,234.5` may be one number with a thousands separator"),
        ("0.5,1,200.5\n0.5,2,050.25\n", ":2: `2,050.25` may be one number with a thousands separator"),
        ("0.5,1\n,\n", ":2: this row is blank"),
        ("0.5,,\n0.25,,\n", ":1: column 2 holds ''"),
        ("0\n0.5\n1\n", ":1: this row may be a header"),
        ("0.5\n4.9e-324\n", ":2: column 1 holds '4.9e-324', and this number is too small"),
        ("1e400\n", "this number is too large"),
        ("7,5,3,05\n", ":1: `3,05` may be one number"),
        ("1.250,5\n0,5\n", ":2: `0,5` may be one number"),
        ("1,5;\n2,5;\n", ":1: `1,5` may be one number"),
        ("1,234;5\n", ":1: `1,234` may have a decimal comma or a thousands separator"),
        ("1.5;2\n3;0,5\n", ":2: `0,5` has a comma, and other numbers have a decimal point"),
        ("7\n\n3\n", ":2: this row is blank"),
        ("\n7\n3\n", ":1: this row is blank"),
        ('7\n3\n""\n', ":3: this row is blank"),
        ("0.5,1\n,\n0.25,2\n", ":2: this row is blank"),
        ("0.5\t1\n\t\n0.25\t2\n", ":2: this row is blank"),
        ("0.5,1\n,2\n", ":2: column 1 holds ''"),
        ("0.5,1\n0.25,\n", ":2: this row has 1 numbers"),
        ("0,1\n0.5,0.25\n", ":1: this row may be a header"),
        ("0;1\n0,5;0,25\n", ":1: this row may be a header"),
        ("0,1,2\n255,0,17\n", ":1: this row may be a header"),
        ("1,2\n0.5,0.25\n", ":1: this row may be a header"),
        ("0\n0.5\n0.9\n", ":1: this row may be a header"),
        (",0\n0,0.5\n1,0.9\n", "if this line is a header"),
        ("eps\n0.5\n", "if this line is a header"),
        ("0,0.5\n1,0.9\n", ":1: column 1 may be an index"),
        ("\n,\n", "is empty"),
    ],
)
def test_a_file_that_could_be_another_table_is_refused(tmp_path, text, message):
    with pytest.raises(propc.PropcError, match=re.escape(message)):
        read(tmp_path, text)


@pytest.mark.parametrize("text", ["0,5\n0,9", "0,5\n1,9", "0,1\n0.5,0.25", "0,1,2\n5,5,5", "0,0.5\n1,0.9", "0\n0.5"])
def test_a_decimal_point_in_the_first_number_says_that_it_is_all_data(tmp_path, text):
    with pytest.raises(propc.PropcError, match=r"`0\.0[`,]"):
        read(tmp_path, text)
    assert read(tmp_path, f"0.{text}") == np.loadtxt(text.split("\n"), delimiter=",").tolist()


def test_a_header_above_labels_shows_in_their_number(load, tmp_path):
    text = "data points, labels\ninput x in [0, 1]\noutput y[3]\n"
    text += "property p for i in range(2) { assume x == points[i] require y[labels[i]] > 0 }"

    def first_requirement(labels):
        return load(text, data={"points": [0.5, 0.25], "labels": written(tmp_path, labels)}).requirements()[0][1]

    with pytest.raises(propc.PropcError, match=":1: this `0` may be a header"):
        first_requirement("0\n2\n1\n")
    assert first_requirement("2\n1\n") == "y[2] > 0"
    assert first_requirement("0\n2\n") == first_requirement("0.0\n2\n1\n") == "y[0] > 0"


def test_a_header_above_one_hot_pairs_shows_in_their_number(load, tmp_path):
    text = "data points, hot\ninput x in [0, 1]\noutput y[2]\n"
    text += "property p for i in range(2) { assume x == points[i] require hot[i] @ y > 0 }"
    load(text, data={"points": [0.5, 0.25], "hot": written(tmp_path, "0,1\n1,0\n")})
    with pytest.raises(propc.PropcError, match=":1: this `0,1` may be a header"):
        load(text, data={"points": [0.5, 0.25], "hot": written(tmp_path, "0,1\n1,0\n0,1\n")})


@pytest.mark.parametrize("form", ["%.18e", "%d", "%g", "%.3f"])
def test_tables_from_numpy_are_read(tmp_path, form):
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(5, 64)) * (random.random((5, 64)) < 0.2)
    for table in (pixels, np.eye(10)[[3, 0, 7]], np.eye(2)[[1, 0, 0]], np.array([0, 3, 1])):
        np.savetxt(tmp_path / "saved.csv", table, form, ",")
        assert read(tmp_path, (tmp_path / "saved.csv").read_text()) == table.tolist()


def test_tiny_probabilities_are_limits_like_any_other(load, tmp_path):
    report = propc.certify(load(RADII, data={"eps": written(tmp_path, "3.72e-144\n0.5\n")}), identity(2))
    assert [prop.outcome for prop in report.properties] == ["certified", "violated"]


@pytest.mark.parametrize("text", ["0.5\n0.9\n", '"0,5"\n"0,9"\n'])
def test_radii_give_the_same_verdicts_however_they_are_saved(load, tmp_path, text):
    report = propc.certify(load(RADII, data={"eps": written(tmp_path, text)}), identity(2))
    assert [prop.outcome for prop in report.properties] == ["violated", "violated"]


@pytest.mark.parametrize(
    ("text", "cause"), [("0,5\n0,9\n", "decimal comma"), ("7\n\n3\n", "blank"), ("0,1\n0.5,0.25\n", "header")]
)
def test_certify_and_repair_name_the_cause(tmp_path, text, cause):
    data, model = written(tmp_path, text), ("--model", EXAMPLES / "controller.onnx")
    certified = cli("certify", written(tmp_path, RADII, "s.prop"), *model, "--data", f"eps={data}")
    repaired = cli("repair", EXAMPLES / "controller.prop", *model, "-o", tmp_path / "out.onnx", "--samples", data)
    assert [(result.exit_code, cause in result.stderr) for result in (certified, repaired)] == [(2, True)] * 2


@given(
    st.lists(st.lists(st.integers(-40, 400), min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from([1, 2]),
    st.sampled_from([(".", ","), (".", ";"), (",", ";"), (",", "\t")]),
    st.booleans(),
    st.booleans(),
)
def test_a_table_of_floats_is_never_misread(tmp_path, eighths, width, marks, has_header, has_index):
    point, delimiter = marks
    table = [[Fraction(value, 8) for value in row[:width]] for row in eighths]
    rows = [[str(float(value)).replace(".", point) for value in row] for row in table]
    if has_index and len(rows) > 1:
        rows = [[str(place), *row] for place, row in enumerate(rows)]
    if has_header:
        rows.insert(0, [""] * (len(rows[0]) - width) + [str(column) for column in range(width)])
    try:
        found = read(tmp_path, "".join(delimiter.join(row) + "\n" for row in rows))
    except propc.PropcError as error:
        assert point == "," or has_header or has_index, error
    else:
        assert found == [row if width > 1 else row[0] for row in table]
