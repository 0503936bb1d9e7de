import contextlib
import re

import numpy as np
import pytest
from helpers import DATA, EXAMPLES, cli
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import formulas, vnnlib_text

import propc

GOLDEN = sorted(path.name for path in (DATA / "diagnostics").iterdir() if path.suffix != ".txt")


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_messages(monkeypatch, name):
    monkeypatch.chdir(DATA / "diagnostics")
    result = cli("lint", name)
    assert result.output == (DATA / "diagnostics" / f"{name}.txt").read_text(encoding="utf-8")
    assert result.exit_code == 2


def test_lint_passes_a_clean_spec_and_checks_the_model():
    assert cli("lint", EXAMPLES / "controller.prop", "--model", EXAMPLES / "controller.onnx").exit_code == 0
    result = cli("lint", EXAMPLES / "acasxu.prop", "--model", EXAMPLES / "controller.onnx")
    assert (result.exit_code, "declares 1 + 1 + 1 + 1 + 1 input value(s)" in result.stdout) == (2, True)


def exercise(load, tmp_path, text, suffix, **options):
    """Anything but a result or a `PropcError` fails the test."""
    with contextlib.suppress(propc.PropcError):
        spec = load(text, suffix, **options)
        assert spec.requirements()
        spec.lint()
        for output in ("out.onnx", "out.npz", "out.vnnlib"):
            spec.save(tmp_path / output, check_torch=False)


LEAVES = st.sampled_from(
    [
        "x",
        "y",
        "m",
        "x[0]",
        "y[b]",
        "i",
        "d",
        "d[i]",
        "k[i]",
        "0",
        "1",
        "-2",
        "0.5",
        "1e300",
        "pi",
        "true",
        "f",
        "r",
        "r.x",
    ]
)
SHAPES = [
    *(f"{{}} {operator} {{}}" for operator in ["+", "-", "*", "/", "@", "<", ">=", "==", "!=", "and", "or", "implies"]),
    *(f"{name}({{}})" for name in ["abs", "min", "max", "sum", "len", "range", "argmax", "value", "flatten", "f"]),
    *(
        "{} in [{}, {}]",
        "{} not in {}",
        "not {}",
        "-{}",
        "{}[{}]",
        "{}[{}:{}]",
        "{}[{}, {}]",
        "[{}, {}]",
        "max({}, {})",
    ),
    *("forall j in {}: {}", "exists j in {} if {}: {}", "sum({} for j in {})"),
]
expressions = st.recursive(
    LEAVES,
    lambda inner: st.builds(
        lambda shape, *parts: f"({shape.format(*parts)})", st.sampled_from(SHAPES), inner, inner, inner
    ),
    max_leaves=8,
)


@settings(max_examples=500)
@given(
    expressions, expressions, st.sampled_from(["require {} <= {}", "assume {} <= {} require true", "require {} or {}"])
)
def test_random_expressions_give_a_result_or_a_diagnostic(load, tmp_path, left, right, line):
    head = "data d, k\ninput x[2] in [0, 1]\noutput y[a, b]\noutput m[2, 2]\nlet f(v) = v + 1\n"
    data = {"d": np.arange(6.0).reshape(3, 2), "k": np.array([0, 1, 5])}
    exercise(load, tmp_path, f"{head}property p for i in range(3) {{ {line.format(left, right)} }}", ".prop", data=data)


def mutated(draw, text):
    tokens = re.findall(r"\s+|[\w.]+|.", text)
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(0, len(tokens) - 1))
        other = draw(st.sampled_from(tokens) | st.sampled_from(["", "0", "-1", "1e999", "é", "\0", '"', "[]", "٣"]))
        tokens[place] = draw(st.sampled_from([other, f"{tokens[place]} {other}"]))
    return "".join(tokens)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["acasxu.prop", "two_models.prop", "controller.prop"]))
def test_mutated_specs_give_a_result_or_a_diagnostic(load, tmp_path, data, name):
    exercise(load, tmp_path, mutated(data.draw, (EXAMPLES / name).read_text()), ".prop")


@settings(max_examples=300)
@given(st.data(), formulas(max_leaves=4), st.booleans())
def test_mutated_queries_give_a_result_or_a_diagnostic(load, tmp_path, data, tree, is_version_2):
    text = (DATA / "stored" / "v1" / "query_2.vnnlib").read_text() if is_version_2 else vnnlib_text(tree)
    exercise(load, tmp_path, mutated(data.draw, text), ".vnnlib")
