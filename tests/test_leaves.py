"""The leaf checker and the converter."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, cli

from propc.runtime.leaves import artifact as reading
from propc.runtime.leaves.artifact import FORMAT, Box, read_artifact, sample_artifact
from propc.runtime.leaves.convert import convert, write_artifact
from propc.runtime.leaves.fields import Field
from propc.runtime.leaves.leaf_check import check_leaves, margins_agree
from propc.runtime.leaves.verdict import CHECKERS
from propc.speclang.errors import PropcError

SAMPLES = ROOT.parent / "shared" / "leaf-samples"
SQUARE = {"lo": [-1, -1], "hi": [1, 1]}
LEAF = {**SQUARE, "lb": [1], "threshold": [0]}
OUTSIDE, UNPRUNED = "box is not within the root", "witness index {} does not satisfy lb > threshold"
NO_INDEX = "witness_margin 1.0 needs a witness index in range"


def artifact(top=(), **changes):
    """The base case. A change to None removes the field."""
    leaf = {k: v for k, v in {**LEAF, "witness_idx": 0, "witness_margin": 1, **changes}.items() if v is not None}
    return {"format": FORMAT, "input_dim": 2, "root": SQUARE, "leaves": [leaf], **dict(top)}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ABCROWN_ARTIFACT_OUT", raising=False)

    def on(content, command="check", *options):
        (tmp_path / "in.json").write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return cli("leaves", command, "in.json", *options)

    return on


@pytest.fixture
def converted(run):
    def read(dump, *options):
        result = run(dump, "convert", "-o", "out.json", *options)
        assert result.exit_code == 0, result.output
        return read_artifact("out.json")

    return read


@pytest.mark.parametrize(
    ("changes", "reasons"),
    [
        ({}, []),
        ({"threshold": [2], "witness_margin": -1}, [UNPRUNED.format(0)]),
        ({"hi": [1.5, 1]}, [OUTSIDE]),
        ({"lo": [-1, math.nextafter(-1, -2)]}, [OUTSIDE]),
        ({"witness_idx": 3}, [UNPRUNED.format(3), NO_INDEX]),
        ({"witness_idx": 10**30}, [UNPRUNED.format(10**30), NO_INDEX]),
        ({"lb": [0], "witness_margin": 0}, [UNPRUNED.format(0)]),
        ({"lb": [-1e-9], "witness_margin": 1e-9}, [UNPRUNED.format(0)]),
        ({"lb": [5e-324], "witness_margin": 0}, []),
        ({"lb": [2**53 + 1], "threshold": [2**53], "witness_margin": None}, [UNPRUNED.format(0)]),
        ({"lb": [0, 1], "threshold": [0, 0], "witness_margin": None, "witness_idx": None}, []),
        ({"lb": [0, 1], "threshold": [0, 0], "witness_margin": None}, [UNPRUNED.format(0)]),
        ({"lb": [], "threshold": [], "witness_margin": None, "witness_idx": None}, ["no index has lb > threshold"]),
        ({"witness_idx": None}, [NO_INDEX]),
        ({"witness_margin": 1.000001}, []),
        ({"witness_margin": 1.0000011}, ["witness_margin 1.0000011 is not lb - threshold, which is 1.0"]),
        ({"lb": [1e308], "threshold": [-1e308]}, ["witness_margin 1.0 is not lb - threshold, which is inf"]),
        ({"hi": [2, 2], "witness_idx": 1}, [OUTSIDE, UNPRUNED.format(1), NO_INDEX]),
    ],
)
def test_each_check_is_reported_separately(run, changes, reasons):
    result = run(artifact(**changes))
    if reasons:
        assert result.exit_code == 1
        assert result.output.splitlines() == [
            f"[artifact] leaf 0 rejected: {'; '.join(reasons)}",
            "[artifact] Checked 1 leaves: ok=0, bad=1",
            "[abcrown-leaf] rejected (level: structural)",
            "error: Artifact failed checks for 1 leaves",
        ]
    else:
        assert result.exit_code == 0
        assert result.stdout.startswith("[artifact] Checked 1 leaves: ok=1, bad=0\n[abcrown-leaf] pass (level: struc")


def test_margins_agree_only_when_close_and_finite():
    pairs = [(1, 1.000001), (1, 1.0000011), (1, math.inf), (math.nan, math.nan), (math.inf, math.inf)]
    assert [margins_agree(*pair) for pair in pairs] == [True, False, False, False, False]


def with_text(old, new):
    return json.dumps(artifact()).replace(old, new)


MALFORMED = [
    (artifact(lb=["Infinity"]), "in.json: leaf 0: leaf.lb[0] is not finite"),
    (artifact(threshold=[math.nan]), "leaf.threshold[0] is not finite"),
    (artifact(witness_margin=math.inf), "leaf.witness_margin is not finite"),
    (artifact(note=[math.nan]), "leaf.note holds"),
    (artifact(lb=[10**400]), "leaf.lb[0] is not finite"),
    (with_text('"lb": [1]', f'"lb": [{"9" * 9000}]'), "leaf.lb[0] is not finite"),
    (with_text('"lb": [1]', '"lb": [1e999]'), "leaf.lb[0] is not finite"),
    (artifact(lb=[True]), "leaf.lb[0] must be a number"),
    (artifact(lb=["1"]), "leaf.lb[0] must be a number"),
    (artifact(lb=1), "leaf.lb must be an array"),
    (artifact(lo=[1, -1], hi=[-1, 1]), "reversed at coordinate 0"),
    (artifact({"root": {"lo": [0, 1], "hi": [1, 0]}}), "root.lo and root.hi are reversed at coordinate 1"),
    (artifact(lo=None, hi=None, center=[0, 0], eps=1), "`lo` and `hi` are expected"),
    (artifact(lo=[0]), "leaf.lo has length 1, not 2"),
    (artifact({"input_dim": 3}), "root.lo has length 2, not 3"),
    (artifact({"input_dim": 2.0}), "input_dim must be a natural number"),
    (artifact(threshold=[0, 0]), "leaf.threshold has length 2, not 1"),
    (artifact(threshold=None), "leaf.threshold is missing"),
    *((artifact(witness_idx=index), "witness_idx must be a natural number") for index in (-1, 0.5, False, "0")),
    (artifact({"format": "abcrown_leaf_artifact_v0_2"}), f'must have "format": "{FORMAT}"'),
    (artifact({"leaves": []}), "leaves must hold at least one leaf"),
    (artifact({"leaves": [3]}), "leaf 0: leaf must be an object"),
    (with_text('"lb": [1]', '"lb": [-1], "lb": [1]'), 'leaf 0: leaf has the key "lb" twice'),
    ("[" * 200_000, "nested too deeply"),
    ('{\n"format": }', "in.json:2:11"),
    (json.dumps(artifact()) * 2, "a second starts here"),
    ("\n", "in.json is empty"),
    ([], "the top level must be an object"),
]


@pytest.mark.parametrize(("content", "message"), MALFORMED, ids=[message for _, message in MALFORMED])
def test_a_malformed_artifact_names_its_field(run, content, message):
    result = run(content)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_file_saved_on_windows_reads_the_same(run, converted):
    assert (
        run("\ufeff\r\n" + json.dumps(artifact(), indent=1).replace("\n", "\r\n\r\n")).output == run(artifact()).output
    )
    assert converted(f"\ufeff{json.dumps(LEAF)}\r\n\r\n{json.dumps(LEAF)}\r\n") == converted([LEAF, LEAF])


def test_the_sample_and_the_list():
    assert "ok=3, bad=0" in cli("leaves", "check").stdout
    assert [line.split()[0] for line in cli("leaves", "list").stdout.splitlines()] == list(CHECKERS)


def test_help_imports_no_numpy():
    assert (
        subprocess.run([sys.executable, "-c", "import propc.cli, sys; sys.exit('numpy' in sys.modules)"]).returncode
        == 0
    )


@pytest.mark.parametrize(
    "options", [("--model", "m.onnx"), ("--kind", "ibp-node", "--coverage"), ("--kind", "ibp-node")]
)
def test_options_must_suit_the_checker(run, options):
    result = run(artifact(), "check", *options)
    assert result.exit_code == 2
    assert "checker" in result.stderr


def test_a_dropped_leaf_is_found_only_by_coverage(run):
    half = artifact(hi=[0, 1])
    assert run(half).exit_code == 0
    result = run(half, "check", "--coverage")
    assert result.exit_code == 1
    assert "inside of lo=[0.0, -1.0], hi=[1.0, 1.0]\n[coverage] uncovered point: [0.5, 0.0]" in result.stdout
    undecided = run(sample_artifact().document(), "check", "--coverage", "--effort", 1)
    assert (undecided.exit_code, undecided.stderr) == (3, "error: coverage is undecided after 1 steps\n")


def test_only_recomputed_and_covering_leaves_are_a_proof():
    sample = sample_artifact()
    assert check_leaves(sample, coverage=True).level == "structural"
    assert check_leaves(sample, recompute=lambda _: [None] * 3).level == "recomputed"
    assert check_leaves(sample, coverage=True, recompute=lambda _: [None] * 3).level == "proved with coverage"
    refused = check_leaves(sample, coverage=True, recompute=lambda _: [None, "too high", None])
    assert not refused
    assert refused.findings[0] == "[artifact] leaf 1 rejected: too high"


def test_a_dump_of_two_domains(run):
    left, right = {"x_L": [-1, -1], "x_U": [0, 1]}, {"x_L": [0, -1], "x_U": [1, 1]}
    domains = [{**left, "lower_bounds": [0.42], "rhs": [0]}, {**right, "lower_bounds": [1.37], "rhs": [0]}]
    result = run({"x_L": [-1, -1], "x_U": [1, 1], "domains": domains}, "convert", "-o", "out.json", "--check")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "[artifact] Checked 2 leaves: ok=2, bad=0" in result.stdout
    written = read_artifact("out.json")
    assert written.root == Box(**SQUARE)
    assert [(leaf.witness_idx, leaf.witness_margin) for leaf in written.leaves] == [(0, 0.42), (0, 1.37)]


@pytest.mark.skipif(not SAMPLES.exists(), reason="TorchLean's samples are not in ../shared")
def test_torchleans_dump_converts_to_its_sample(tmp_path, converted):
    sample = read_artifact(SAMPLES / "sample_abcrown_leaf_artifact_v0_1.json")
    assert convert(SAMPLES / "example_raw_leaf_dump.json", tmp_path / "a.json").artifact == sample == converted(LEAF)
    assert check_leaves(sample, coverage=True)


def test_every_shape_and_name_of_a_dump(converted):
    def renamed(old, new):
        return {new if name == old else name: value for name, value in LEAF.items()}

    names = {
        "lo": "input_lo x_L x_l domain_lo lower",
        "hi": "input_hi x_U x_u domain_hi upper",
        "lb": "lower_bound lower_bounds output_lb margin_lb",
        "threshold": "thresholds rhs unsafe_threshold",
    }
    bare = renamed("threshold", "other")
    dumps = [LEAF, [LEAF], {**LEAF, "x_L": [-1.0, -1.0], "rhs": 0}, {"rhs": 9, "leaves": [LEAF]}]
    dumps += [renamed(old, new) for old, synonyms in names.items() for new in synonyms.split()]
    dumps += [{name: [LEAF]} for name in ("leaves", "domains", "verified_domains", "terminal_domains")]
    dumps += [{name: 0, "leaves": [bare]} for name in ("default_threshold", "threshold", "thresholds", "rhs")]
    for dump in dumps:
        assert converted(dump).document() == artifact(), dump


def test_the_witness_is_the_first_largest_margin(converted):
    (leaf,) = converted({**SQUARE, "lb": [2, 4, 4], "rhs": 1, "witness_idx": 0, "witness_margin": 7}).leaves
    assert (leaf.threshold, leaf.witness_idx, leaf.witness_margin) == ([1, 1, 1], 1, 3)


def test_where_the_root_comes_from(run, converted):
    def cube(radius, lo="lo", hi="hi"):
        return {lo: [-radius] * 2, hi: [radius] * 2}

    dump = {"domains": [LEAF], "root": cube(3), **cube(2, "root_lo", "root_hi")}
    assert converted(dump, "--root-lo", "-4,-4", "--root-hi", "4, 4").root == Box(**cube(4))
    assert converted(dump).root == Box(**cube(3))
    for root in [
        {"input_box": cube(2, "x_L", "x_U")},
        {"root": cube(2, "lower", "upper")},
        *(cube(2, *ends) for ends in [("root_lo", "root_hi"), ("input_lo", "input_hi"), ("x_L", "x_U"), ("lo", "hi")]),
    ]:
        assert converted({"domains": [LEAF], **root}).root == Box(**cube(2))
    assert converted({**LEAF, **cube(2, "root_lo", "root_hi")}).root == Box(**cube(2))
    assert converted([LEAF, {**LEAF, "root": cube(2)}]).root == Box(**cube(2))
    assert "envelope" in run([LEAF, {**LEAF, "lo": [0, -3], "hi": [5, 0]}], "convert", "-o", "out.json").stderr
    assert read_artifact("out.json").root == Box([-1, -3], [5, 1])


def test_an_artifact_passes_through_unless_its_root_is_overridden(run, converted, tmp_path):
    stale = artifact({"producer": "x"}, witness_margin=5)
    assert run(stale, "convert", "-o", "out.json", "--check").exit_code == 1
    assert json.loads((tmp_path / "out.json").read_text()) == stale
    overridden = converted(stale, "--root-lo=-2,-2", "--root-hi=2,2")
    assert (overridden.root.hi, overridden.leaves[0].witness_margin) == ([2, 2], 1)


@pytest.mark.parametrize(
    ("dump", "options", "message"),
    [
        ({**LEAF, "x_L": [0, 0]}, [], "x_L disagrees with lo"),
        ({**LEAF, "rhs": 0.5}, [], "rhs disagrees with threshold"),
        ({"leaves": [LEAF], "domains": []}, [], "domains disagrees with leaves"),
        ({"leaves": [LEAF], "root": SQUARE, "input_box": {**SQUARE, "hi": [2, 2]}}, [], "input_box disagrees"),
        ([{**LEAF, "root": SQUARE}, {**LEAF, "root": {**SQUARE, "hi": [2, 2]}}], [], "leaf 1: leaf has a root that"),
        ({"leaves": [LEAF], "x_L": [0, 0]}, [], "no upper end"),
        ({"leaves": [LEAF], "root": {"hi": [0, 0]}}, [], "root has no lower end"),
        (LEAF, ["--root-lo=0,0"], "give both"),
        (LEAF, ["--root-lo=0,x", "--root-hi=1,1"], "expected numbers"),
        (LEAF, ["--root-lo=0,0", "--root-hi=1,inf"], "root_hi[1] is not finite"),
        (LEAF, ["--root-lo=0", "--root-hi=1"], "lo has length 2, not 1"),
        ({**SQUARE, "lb": [1]}, [], "has no threshold"),
        ({**SQUARE, "rhs": [1]}, [], "has no lower bound"),
        ({"lb": [1], "rhs": 0}, [], "has no box"),
        ([LEAF, {**LEAF, "lb": [math.inf]}], [], "leaf 1: leaf.lb[0] is not finite"),
        ({**LEAF, "lb": [1, 2]}, [], "threshold has length 1, not 2"),
        ({**LEAF, "lo": [[-1, -1]]}, [], "lo[0] must be a number"),
        ({**LEAF, "lb": [0]}, [], "no positive, finite margin"),
        ([{**LEAF, "domains": [LEAF]}], [], "inside a leaf"),
        ({"domains": []}, [], "at least one leaf"),
        (artifact({"format": "abcrown_leaf_artifact_v9"}), [], "must have"),
        ("3", [], "must be an object"),
    ],
)
def test_a_bad_dump_is_refused_and_nothing_is_written(run, tmp_path, dump, options, message):
    result = run(dump, "convert", "-o", "out.json", *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "out.json").exists()


def test_the_output_path_defaults_to_the_environment(run, monkeypatch):
    assert "ABCROWN_ARTIFACT_OUT" in run(LEAF, "convert").stderr
    assert "it is an input" in run(LEAF, "convert", "-o", "in.json").stderr
    monkeypatch.setenv("ABCROWN_ARTIFACT_OUT", "default.json")
    assert run(LEAF, "convert").stdout == "wrote default.json\n"
    assert read_artifact("default.json").document() == artifact()


def test_arrays_are_written_exactly(tmp_path):
    path, ends = tmp_path / "a.json", np.float32([[0], [0.1], [1]])
    written = write_artifact(path, (ends[0], ends[2]), ends[:2], ends[1:], [[1, 3], [2, 0]], 0.5)
    assert read_artifact(path) == written
    assert [(leaf.box.hi, leaf.witness_idx) for leaf in written.leaves] == [([float(ends[1, 0])], 1), ([1], 0)]
    with pytest.raises(PropcError, match="one row for each leaf"):
        write_artifact(path, (ends[0], ends[2]), ends, ends[1:], [[1], [2]], 0)
    with pytest.raises(PropcError, match="may hold only"):
        convert({**LEAF, "lb": object()}, path)


def test_leaves_read_in_bulk_are_those_read_one_by_one():
    random, taken = np.random.default_rng(0), 0
    odd = [None, True, -1, 2, 0.5, "1", math.inf, math.nan, {}, [], [2], [2, 2], [0, True], [[1], [1]], [0, math.inf]]
    for _ in range(1000):
        leaves = [artifact()["leaves"][0], dict(LEAF)]
        leaves[random.integers(2)][random.choice([*leaves[0], "center"])] = odd[random.integers(len(odd))]
        if (bulk := reading._plain_leaves(leaves := leaves[random.integers(2) :], 2)) is not None:
            assert repr(bulk) == repr(tuple(reading._leaf(Field(leaf, ""), 2) for leaf in leaves))
            taken += 1
    assert 100 < taken < 900
