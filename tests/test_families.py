"""Properties over a data set."""

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, cli, identity, meaning, run

import propc
from propc.compiler.matrices import matrix_margins

HEAD = "data points, labels\ninput x[3] in [0, 1]\noutput y[3]\n"
POINTS = np.array([[0.9, 0.1, 0.0], [0.2, 0.8, 0.3], [0.5, 0.45, 0.1], [0.1, 0.2, 0.7]], np.float32)
ARRAYS = {"points": POINTS, "labels": np.array([0, 1, 0, 2])}
ROBUST = "assume abs(x - points[i]) <= 0.1 require argmax(y) == labels[i]"


def family(body, binder="i in range(len(points))"):
    return f"{HEAD}property p for {binder} {{ {body} }}"


@pytest.mark.parametrize(
    "body",
    [
        ROBUST,
        "assume x in [points[i] - 0.1, points[i] + i / 8] require abs(y - points[i]) <= 0.3",
        "assume x == points[i] require forall j in range(3) if j != labels[i]: y[labels[i]] > y[j]",
        "assume x >= max(points[i], 0.25) require points[i] @ y <= 1 / (1 + labels[i])",
        "assume sum(x) <= sum(points[i]) require labels[i] == 0 implies y[0] > points[len(points) - 1 - i, 1]",
        "assume x[0] <= points[i][0] - 0.05 or x[1] >= points[labels[i], 1] require y[:labels[i] + 1] >= 0",
    ],
)
def test_a_family_means_its_members_written_out(load, tmp_path, body):
    spec = load(family(body), data=ARRAYS)
    unrolled = load(HEAD + "".join(f"property p{i} {{ let i = {i} {body} }}\n" for i in range(4)), data=ARRAYS)
    spec.save(tmp_path / "spec.onnx")
    spec.save(tmp_path / "spec.npz")
    for candidate in (spec, propc.load(tmp_path / "spec.onnx"), propc.load(tmp_path / "spec.npz")):
        assert meaning(candidate) == meaning(unrolled)
    if " or " in body:  # The family's head has the union as a condition, where each member has boxes.
        return
    random, arrays = np.random.default_rng(0), np.load(tmp_path / "spec.npz")
    x, y, member = random.random((40, 3)), random.normal(size=(40, 3)), np.arange(40) % 4
    every, owners = (
        unrolled.head()(torch.tensor(y), torch.tensor(x)).numpy(),
        unrolled.matrices()["requirement_property"],
    )
    expected = np.where(owners == member[:, None], every, np.inf).min(axis=1)
    for margins in (
        run(tmp_path / "spec.onnx", x=x, y=y, member=member),
        matrix_margins(arrays, x, y, member),
        spec.head()(torch.tensor(y), torch.tensor(x), torch.tensor(member)).numpy(),
    ):
        np.testing.assert_allclose(margins.min(axis=1), expected, atol=1e-6)
    for key, outward in (("lower", -1), ("upper", 1)):
        assert (np.abs(outward * (arrays[key] - unrolled.matrices()[key]) - 0.4e-12) < 0.5e-12).all()


def test_each_member_gets_its_verdict(load):
    report = propc.certify(load(family(ROBUST), data=ARRAYS), identity(3))
    assert {prop.name: prop.outcome for prop in report.properties} == {
        **dict.fromkeys(["p[0]", "p[1]", "p[3]"], "certified"),
        "p[2]": "violated",
    }
    assert np.abs(report.counterexample.model_input - POINTS[2].astype(float)).max() <= 0.1


def test_a_filter_keeps_the_members_own_indices(load):
    report = propc.certify(load(family(ROBUST, "i in range(4) if labels[i] != 0"), data=ARRAYS), identity(3))
    assert [prop.name for prop in report.properties] == ["p[1]", "p[3]"] and report.certified


def test_a_large_family_has_one_case_for_each_label():
    random = np.random.default_rng(0)
    data = {"images": random.random((2000, 1, 28, 28), np.float32), "labels": random.integers(10, size=2000)}
    spec = propc.load(EXAMPLES / "robustness.prop", data=data, defines={"eps": 0.01})
    arrays = spec.matrices()
    assert len(spec.compiled.properties[0].cases) == 10 and arrays["C_y"].shape == (90, 10)
    expected = (np.minimum(data["images"].reshape(2000, -1).astype(float) + 0.01, 1) - 0.1307) / 0.3081
    np.testing.assert_allclose(arrays["upper"], expected, atol=1e-12)


def test_a_member_outside_the_declared_range_is_an_error(load):
    spec = load(family(ROBUST), data=ARRAYS | {"points": POINTS * [[1], [1], [1], [255]]})
    assert [finding.diagnostic.message for finding in spec.lint()] == ["the region of `p[3]` is empty"]
    with pytest.raises(propc.PropcError, match=r"`p\[3\]` is empty"):
        propc.certify(spec, identity(3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"labels": [0, 1, 0]}, "index 3 is outside an axis of size 3"),
        ({"labels": [0, 1, 0, 3]}, "3 is not an index"),
        ({"labels": [0, 1, 0, 0.5]}, "whole number"),
        ({"points": POINTS * np.nan}, r"holds nan at index \[0, 0\]"),
        ({"points": POINTS[:, :2]}, "do not broadcast"),
        ({"points": ["a"]}, "not integers or floats"),
        ({"pints": POINTS}, "did you mean `points`"),
    ],
)
def test_bad_data_is_named(load, data, message):
    with pytest.raises(propc.PropcError, match=message):
        load(family(ROBUST), data=ARRAYS | data)


@pytest.mark.parametrize(
    "text",
    [
        "0.9,0.1,0\n0.2,0.8,0.3\n",
        "0.9;0.1;0\n0.2;0.8;0.3\n",
        "0.9\t0.1\t0\n0.2\t0.8\t0.3\n",
        "\ufeff0.9, 0.1,\t0\r\n\r\n0.2,0.8,0.3,",
        '"9E-01",+.1,-0.0\n0.20,8e-1,"0.3"',
    ],
)
def test_csv_decimals_are_exact_however_they_are_saved(load, tmp_path, text):
    (tmp_path / "points.csv").write_bytes(text.encode())
    (tmp_path / "labels.csv").write_text("0.0\n1\n")
    spec = load(family(ROBUST), data={name: tmp_path / f"{name}.csv" for name in ARRAYS})
    written = "let points = [[0.9, 0.1, 0], [0.2, 0.8, 0.3]]\nlet labels = [0, 1]"
    assert meaning(spec) == meaning(load(family(ROBUST).replace("data points, labels", written)))
    assert spec.compiled.properties[0].member(1).cases[0].region.boxes[0].upper.text.tolist() == ["0.3", "0.9", "0.4"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", b"a,b,c\n1,2,3", "p.csv:1: column 1 holds 'a'"),
        ("p.csv", b"0,9;0.1;0", "p.csv:1: `0,9` has a comma"),
        ("p.csv", b"1,2,3\n1,2", "p.csv:2: this row has 2 numbers"),
        ("p.csv", b"1,,3", "column 2 holds ''"),
        ("p.npy", b"\x93NUMPY", "not a NumPy file"),
    ],
)
def test_a_bad_data_file_is_named_with_its_place(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(propc.PropcError, match=message):
        load(family(ROBUST), data=ARRAYS | {"points": tmp_path / name})


def test_data_from_the_command_line_is_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object), allow_pickle=True)
    bindings = [word for name in ("images", "labels") for word in ("--data", f"{name}={tmp_path / 'objects.npy'}")]
    result = cli("lint", EXAMPLES / "robustness.prop", *bindings)
    assert result.exit_code == 2 and "allow_pickle=False" in result.stderr
