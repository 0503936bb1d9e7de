"""Each quick path of the front ends, against the plain one."""

import tracemalloc
import warnings
from fractions import Fraction
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import is_violated, meaning
from lark import Lark

import propc
from propc.compiler import boxes
from propc.speclang import datasets, vnnlib_runs
from propc.speclang.errors import Source
from propc.speclang.expressions import Evaluator
from propc.speclang.files import read_source
from propc.speclang.numbers import Rationals
from propc.speclang.prop_syntax import parse_tree

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SCALARS = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "X_2", "Y_0", "Y_1"))
TENSORS = "(vnnlib-version <2.0>) (declare-network f (declare-input X {0} [3,1]) (declare-output Y {0} [2]))\n"


def token_by_token(text):
    """No bulk token allows a space after a bracket."""
    return text.replace("(", "( ")


def disjunction(random, inputs, outputs):
    def layout():
        names = [*random.choice(inputs, random.choice([0, 1, 2, 4], p=[0.02, 0.38, 0.3, 0.3]))]
        names += [*random.choice(outputs, random.integers(0 if names else 1, 3))]
        return [f"({random.choice(['<', '>'])}= {name}" for name in random.permutation(names)]

    layouts = [layout() for _ in range(random.choice([1, 3, 60]))]
    numbers = [repr(value) for value in random.normal(size=random.choice([2, 500])).round(3).tolist()]
    disjuncts = (
        f"(and {' '.join(f'{start} {random.choice(numbers)})' for start in layouts[random.integers(len(layouts))])})"
        for _ in range(random.choice([2, 15, 16, 70]))
    )
    gaps = ["", " ", "\n\t", " ; (and (<= é 1))\n"]
    return "(or" + "".join(random.choice(gaps) + disjunct for disjunct in disjuncts) + random.choice(gaps) + ")"


@pytest.mark.parametrize("seed", range(40))
def test_a_disjunction_in_one_token_means_what_its_parts_do(load, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(vnnlib_runs, "_CHUNK", int(random.choice([1, 300, 1 << 17])))
    head, names = SCALARS, (["X_0", "X_1", "X_2"], ["Y_0", "Y_1"])
    if seed % 2:
        head = TENSORS.format(random.choice(["real", "float32"]))
        names = ["X[0,0]", "X[1,0]", "X[02,0]" if seed % 3 else "X[2,0]"], ["Y[0]", "Y[1]"]
    forms = random.choice(["{}", "{}", "{}", "(and true {})", "(=> (<= {1} 0) {0})"], random.integers(1, 3))
    text = head + "".join(f"(assert {form.format(disjunction(random, *names), names[1][0])})\n" for form in forms)
    options = {"output_semantics": "safe" if seed % 5 == 0 else "unsafe"}
    bulk, plain = load(text, **options), load(token_by_token(text), **options)
    assert bulk.properties == plain.properties
    assert meaning(bulk) == meaning(plain)


@pytest.mark.parametrize("seed", range(5))
def test_each_member_keeps_the_bounds_of_its_own_disjunct(load, seed):
    random = np.random.default_rng(seed)
    disjuncts = [
        f"(and (>= X_{random.integers(3)} {a}){f' (<= X_1 {a + 1})' * (b % 2)} ({'<>'[c % 2]}= Y_0 {c}))"
        for a, b, c in random.integers(99, size=(40, 3))
    ]
    family = load(f"{SCALARS}(assert (or {' '.join(disjuncts)}))")
    assert len(family.properties) == 1
    assert meaning(family) == [meaning(load(token_by_token(f"{SCALARS}(assert {d})")))[0] for d in disjuncts]


@pytest.mark.parametrize(("bound", "word"), [("X_7 1", "X_7"), ("X_0 1.2.3", "1.2.3"), ("X_0 1e999", "1e999")])
def test_an_error_in_a_disjunction_is_shown_in_its_place(load, bound, word):
    good = "(and (<= X_0 1) (<= Y_0 1))\n" * 20
    with pytest.raises(propc.PropcError) as caught:
        load(f"{SCALARS}(assert (or {good}(and (<= {bound}))\n{good}))")
    span = caught.value.span
    assert (span.line, span.source.text[span.start : span.end]) == (26, word)


@pytest.mark.parametrize("padding", [0, 10_000])
def test_elements_are_numbered_row_major_however_they_are_looked_up(load, padding):
    bounds = "".join(f"(assert (<= X[{i},{j},{k}] {12 * i + 4 * j + k}))" for i, j, k in np.ndindex(2, 3, 4))
    network = "(declare-network f (declare-input X real [9,3,4]) (declare-output Y real []))"
    spec = load(f"(vnnlib-version <2.0>) {network} {bounds} (assert (<= Y 0)){' ' * padding}")
    assert spec.matrices()["upper"][0, :24].tolist() == list(range(24))


def test_comments_within_a_run_count_for_nothing(load):
    lines = [*SCALARS.splitlines(), *(f"(assert (<= X_{i} {i}))" for i in range(3)), "(assert (<= Y_0 1))"]
    text = " ; é (declare-const X_3 Real) (assert (<= X_0 -1))\n;\n".join(lines) + "; (assert (>= Y_1 0))"
    assert meaning(load(text)) == meaning(load(token_by_token("".join(lines))))
    with pytest.raises(propc.PropcError) as caught:
        load(f"{SCALARS}(assert (<= X_7 1))\n; X_7 again\n(assert (<= X_0 1))")
    assert caught.value.span.line == 6


def test_many_small_disjuncts_take_little_memory(load):
    rows = np.random.default_rng(0).random((20_000, 2)).tolist()
    text = SCALARS + "(assert (or " + "\n".join(f"(and (>= X_0 {a}) (<= Y_0 {b}))" for a, b in rows) + "))"
    load(SCALARS)
    tracemalloc.start()
    try:
        load(text)
        assert tracemalloc.get_traced_memory()[1] < 12 * len(text)
    finally:
        tracemalloc.stop()


def test_obstacles_past_the_limit_on_boxes_copy_no_box(load, monkeypatch):
    monkeypatch.setattr(boxes, "_MOST_BOXES", 40)
    meeting, calls = boxes.Box.meeting, []
    monkeypatch.setattr(boxes.Box, "meeting", lambda *given: calls.append(1) or meeting(*given))
    centres = np.random.default_rng(0).integers(100, size=(60, 2))
    lines = "".join(f"assume not (abs(x - {centre}) <= 3)\n" for centre in centres.tolist())
    spec = load(f"input x[2] in [0, 100]\noutput y\nproperty p {{ {lines} require y > 0 }}")
    assert len(calls) < 8 * len(centres)
    for point in np.random.default_rng(1).integers(100, size=(50, 2)):
        assert is_violated(spec, point.tolist(), [0]) == (np.abs(centres - point).max(axis=1) > 3).all()


def test_nodes_lie_where_lark_says():
    grammar = files("propc.grammars").joinpath("prop.lark").read_text(encoding="utf-8")
    lark = Lark(grammar, parser="lalr", lexer="basic", propagate_positions=True)
    bracketed = "let a = ((1 + (b))) * -(c[(1):, 2,]) + f((d), [e,],)\nproperty p { require (not (a)) or ((b) < c) }"
    for text in [bracketed, *(read_source(path).text for path in EXAMPLES.glob("*.prop"))]:
        pairs = zip(parse_tree(Source("", text)).iter_subtrees(), lark.parse(text).iter_subtrees(), strict=True)
        assert all(own.extent == (other.meta.start_pos, other.meta.end_pos) for own, other in pairs)


@pytest.mark.parametrize("seed", range(30))
def test_plain_subscripts_agree_with_the_general_rules(load, monkeypatch, seed):
    random = np.random.default_rng(seed)
    operands = random.choice(["i", "i", "j", "k", "1", "2", "03", "1_0", "2.0", "(i - 1)", "-j"], 4)
    operators = random.choice(["+", "-", "*", "/"], 3, p=[0.3, 0.3, 0.3, 0.1])
    index = " ".join([*(word for pair in zip(operands, operators, strict=False) for word in pair), operands[-1]])
    body = f"require forall i in range(-1, 3): exists j in range(1, 3): y[{index}] > i"
    text = f"param k = 2\ninput x\noutput y[25]\nproperty p {{ {body} }}"

    def outcome():
        try:
            spec = load(text)
        except propc.PropcError as error:
            return str(error)
        return meaning(spec), list(spec.source.unused)

    quick = outcome()
    monkeypatch.setattr(Evaluator, "_plain_index", lambda *_: None)
    assert quick == outcome()


def test_rounding_a_decimal_agrees_with_rounding_its_fraction():
    random = np.random.default_rng(0)
    rounded = (random.integers(-9999, 9999, 200) / 8).tolist()
    texts = [f"{value}{tail}" for value in rounded for tail in ("", "0000000000000000000001", "e0")]
    ratios = ["{}/{}".format(*Fraction(text).as_integer_ratio()) for text in texts]
    for dtype, up in ((dtype, up) for dtype in (np.float32, np.float64) for up in (False, True)):
        assert np.array_equal(*(Rationals.from_text(own).round(dtype, up=up) for own in (texts, ratios)))


@pytest.mark.parametrize("most", [0, 5, 1 << 16])
def test_csv_cells_are_checked_whether_or_not_they_repeat(tmp_path, monkeypatch, most):
    monkeypatch.setattr(datasets, "_MOST_REPEATED", most)
    numbers, path = np.random.default_rng(0).integers(9, size=(30, 2)), tmp_path / "data.csv"
    text = "".join(f"{a} , {b}\n" for a, b in numbers)
    path.write_text(text)
    assert datasets.load_array("data", path).tolist() == numbers.tolist()
    path.write_text(text + "1,0.5\n1,1")
    assert datasets.load_array("data", path)[-2:].tolist() == [["1", "0.5"], ["1", "1"]]
    path.write_text(text + "1,nan")
    with pytest.raises(propc.PropcError, match="31: column 2"):
        datasets.load_array("data", path)


def test_data_from_a_tensor_is_copied_without_a_warning():
    given = torch.ones(3)
    with warnings.catch_warnings(action="error"):
        array = datasets.load_array("data", given)
    given += 1
    assert array.tolist() == [1, 1, 1]
