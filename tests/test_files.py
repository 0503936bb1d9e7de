"""No output replaces an input or another output, and a rewritten file keeps its mode."""

import gzip
import os
import pickle
import shutil
import sys
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from helpers import cli, graph, identity
from onnx import helper, numpy_helper

import propc
from propc.cli import commands, paths
from propc.compiler.onnx_io import read_onnx
from propc.runtime.leaves.convert import convert
from propc.speclang import files

SPEC = "data top\ninput x[1] in [0, 1]\noutput y[1]\nproperty p { require y <= top[0] }"
QUERY = "(declare-const X_0 Real)(declare-const Y_0 Real)(assert (>= X_0 0))(assert (<= X_0 1))(assert (>= Y_0 0.5))"
DUMP = '{"lo": [0], "hi": [1], "lb": [1], "threshold": 0}'
WITH_DATA = "s.prop --data top=top.csv --model m.net"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def save_with_weights(path, location):
    """The identity on one input."""
    model = identity(1)
    onnx.external_data_helper.convert_model_to_external_data(model, location=location, size_threshold=0)
    onnx.save(model, path, format="protobuf")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_weights("m.net", "weights")
    texts = {"s.prop": SPEC, "q.vnnlib": QUERY, "top.csv": "2", "samples.csv": "0.5", "dump.json": DUMP}
    texts |= {"range.prop": SPEC.replace("data top", "let top = [2]"), "list.csv": "m.net,q.vnnlib,20"}
    texts |= {"scheduler.json": "{}", "solver.py": "print('unknown')"}
    for name, text in texts.items():
        Path(name).write_text(text)


def assert_refused(command, message):
    before = snapshot()
    result = cli(*command.split())
    assert result.exit_code == 2 and message in result.stderr, result.output
    assert snapshot() == before
    return result


SPEC_AND_MODEL = ["s.prop", "top.csv", "m.net", "weights"]
WRITERS = {
    f"certify {WITH_DATA} --certificate OUT": SPEC_AND_MODEL,
    f"certify {WITH_DATA} --timeout 0 --json OUT": SPEC_AND_MODEL,
    f"certify {WITH_DATA} --junit OUT": ["weights"],
    f"certify {WITH_DATA} --cluster scheduler.json --html OUT": ["scheduler.json"],
    f"compile {WITH_DATA} -o OUT": SPEC_AND_MODEL,
    "vnnlib2prop q.vnnlib -o OUT": ["q.vnnlib"],
    "suite list.csv -o OUT": ["list.csv", "q.vnnlib", "m.net", "weights"],
    "vnncomp m.net q.vnnlib OUT 20": ["q.vnnlib", "m.net", "weights"],
    "vnncomp [('f','m.net')] q.vnnlib OUT 20": ["m.net", "weights"],
    "vnncomp [('f','m.net'),]] q.vnnlib OUT 20": ["q.vnnlib", "m.net", "weights"],
    f"repair {WITH_DATA} --samples samples.csv --domain range.prop -o OUT": [*SPEC_AND_MODEL, "range.prop"],
    f"repair {WITH_DATA} --samples samples.csv -o new.onnx --json OUT": ["samples.csv", "top.csv", "weights"],
    "leaves convert dump.json -o OUT": ["dump.json"],
    f"leaves export dump.json {WITH_DATA} -o OUT": ["dump.json", *SPEC_AND_MODEL],
}


@pytest.mark.parametrize(("command", "victim"), [(c, victim) for c, victims in WRITERS.items() for victim in victims])
def test_a_command_refuses_to_replace_an_input_by_any_name_before_it_starts(command, victim):
    Path("symbolic").symlink_to(victim)
    Path("hard").hardlink_to(victim)
    for name in (victim, "symbolic", "hard"):
        assert not assert_refused(command.replace("OUT", name), "the same file as the input").stdout
    assert_refused(command.replace("OUT", f"missing/../{victim}"), "error")


def test_every_option_that_takes_a_path_says_whether_it_is_read_or_written():
    known = [value for value in vars(paths).values() if isinstance(value, click.Path)]
    everything = [*commands.commands.values(), *commands.commands["leaves"].commands.values()]
    types = [option.type for command in everything for option in command.params]
    assert all(kind in known for kind in types if isinstance(kind, click.Path | click.File))


def test_files_whose_names_are_derived_do_not_replace_weights():
    Path("witness").mkdir()
    for model, weights, command in [
        ("witness/a.onnx", "Y.pb", "verify q.vnnlib --network witness/a.onnx --timeout 60 --assignments witness"),
        ("b.onnx", "fused.p.vnnlib", "compile range.prop --model b.onnx -o fused.onnx"),
        ("c.onnx", "out.csv.journal", "suite c.csv -o out.csv"),
    ]:
        save_with_weights(model, weights)
        Path("c.csv").write_text("c.onnx,q.vnnlib,20")
        assert_refused(command, "the same file as the input")


def test_the_weights_of_a_packed_or_linked_model_are_found():
    Path("packed.onnx.gz").write_bytes(gzip.compress(Path("m.net").read_bytes()))
    Path("elsewhere").mkdir()
    Path("elsewhere/link.onnx").symlink_to("../m.net")
    for model in ("packed.onnx", "elsewhere/link.onnx"):
        assert_refused(f"vnncomp {model} q.vnnlib weights 20", "the same file as the input")


@pytest.mark.parametrize("word", ["solver.py", "--config=solver.py"])
def test_a_solvers_script_is_an_input(word):
    report = propc.certify("range.prop", "m.net", solver=f"'{sys.executable}' {word}")
    with pytest.raises(propc.PropcError, match="the same file as the input"):
        report.save(json="solver.py")


def model_with_an_external_tensor(place):
    tensor = numpy_helper.from_array(np.float32([3]), "w")
    Path("tensor").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "tensor")
    tensor.ClearField("raw_data")
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.int64([0])), [1])
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    model = graph([("Add", "x w", "y")], {"x": [1, 1]})
    if place == "constant":
        model.graph.node.insert(0, constant)
    elif place == "sparse constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    elif place == "sparse initialiser":
        model.graph.sparse_initializer.append(sparse)
    elif place == "subgraph":
        branch = helper.make_graph([], "branch", [], [], [tensor])
        model.graph.node.insert(0, helper.make_node("If", ["c"], ["w"], then_branch=branch, else_branch=branch))
    elif place == "function":
        model.functions.add().node.append(constant)
    else:
        model.functions.add().attribute_proto.append(helper.make_attribute("value", tensor))
    return model


@pytest.mark.parametrize(
    "place", ["constant", "sparse constant", "sparse initialiser", "subgraph", "function", "default attribute"]
)
def test_a_tensor_is_read_and_kept_wherever_onnx_allows_one(place):
    model = model_with_an_external_tensor(place)
    Path("t.onnx").write_bytes(model.SerializeToString())
    assert_refused("certify range.prop --model t.onnx --json tensor", "the same file as the input")
    content = read_onnx("t.onnx").SerializeToString()
    assert np.float32(3).tobytes() in content and b"location" not in content
    with pytest.raises(propc.PropcError, match="keeps weights in another file"):
        propc.certify("range.prop", model)


def test_a_model_in_a_pipe_is_read_only_once():
    reader, writer = os.pipe()
    os.write(writer, identity(1).SerializeToString())
    os.close(writer)
    Path("r.json").write_text("old")
    assert cli("certify", "range.prop", "--model", f"/dev/fd/{reader}", "--json", "r.json").exit_code == 0
    os.close(reader)


@pytest.mark.parametrize("victim", SPEC_AND_MODEL)
def test_the_api_keeps_its_inputs_also_after_a_change_of_directory(victim, tmp_path, monkeypatch):
    spec, before = propc.load("s.prop", data={"top": "top.csv"}), snapshot()
    report, repaired = propc.certify(spec, "m.net"), propc.repair(spec, "m.net", "new.onnx")
    Path("link.npz").symlink_to(victim)
    monkeypatch.chdir(tmp_path.parent)
    target = tmp_path / victim
    for write in (
        lambda: report.save(json=target),
        lambda: report.save_certificate(target),
        lambda: repaired.save(html=target),
        lambda: spec.save(tmp_path / "link.npz", tmp_path / "m.net", check_torch=False),
        lambda: propc.repair(spec, tmp_path / "m.net", target),
    ):
        with pytest.raises(propc.PropcError, match="the same file as the input"):
            write()
    assert target.read_bytes() == before[Path(victim)]


def test_inputs_are_kept_if_time_ran_out_before_they_were_read(monkeypatch):
    monkeypatch.setattr("propc.runtime.clock.Deadline.run", lambda *_: None)
    report = propc.certify("range.prop", "m.net")
    assert not report.properties
    for victim in ("range.prop", "m.net", "weights"):
        with pytest.raises(propc.PropcError, match="the same file as the input"):
            pickle.loads(pickle.dumps(report)).save(json=victim)


def test_a_query_that_was_loaded_for_training_and_a_dump_are_kept():
    report = propc.certify(propc.load_vnnlib_property("q.vnnlib"), identity(1))
    for write in (lambda: report.save(json="q.vnnlib"), lambda: convert("dump.json", "dump.json")):
        with pytest.raises(propc.PropcError, match="the same file as the input"):
            write()


def test_the_input_of_one_call_may_be_the_output_of_the_next():
    report = propc.certify("range.prop", "m.net")
    for _ in range(2):
        report.save_certificate("proof")
        assert propc.check("proof", "range.prop", "m.net").accepted


@pytest.mark.parametrize(
    "command",
    [
        f"certify {WITH_DATA} --json new --junit ./new",
        f"certify {WITH_DATA} --certificate new --html dangling",
        f"certify {WITH_DATA} --json old --html hard",
        f"certify {WITH_DATA} --json new --solver-files new",
        f"repair {WITH_DATA} -o new --certificate new",
        "suite list.csv -o old",
    ],
)
def test_two_outputs_are_not_one_file(command):
    Path("old").write_text("")
    Path("hard").hardlink_to("old")
    Path("old.journal").symlink_to("old")
    Path("dangling").symlink_to("new")
    assert_refused(command, "the same file as the output")


def test_two_reports_from_the_api_are_not_one_file():
    with pytest.raises(propc.PropcError, match="the same file as the output"):
        propc.certify("range.prop", "m.net").save(json="r", junit="r")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_a_rewritten_file_keeps_its_mode_and_its_draft_is_private(mode, monkeypatch):
    Path("private").write_text("old")
    Path("private").chmod(mode)
    Path("link").symlink_to("private")
    draft_modes, copymode = [], shutil.copymode

    def watched(original, draft):
        draft_modes.append(draft.stat().st_mode & 0o777)
        copymode(original, draft)

    monkeypatch.setattr(shutil, "copymode", watched)
    files.write_atomically({Path("link"): b"new"})
    assert (Path("private").read_text(), Path("private").stat().st_mode & 0o777) == ("new", mode)
    assert Path("link").is_symlink() and draft_modes == [mode & 0o700]


def test_a_new_file_has_the_usual_mode():
    files.write_atomically({Path("new"): b"new"})
    assert Path("new").stat().st_mode == Path("s.prop").stat().st_mode


def test_the_leaf_commands_make_the_folder_of_their_output():
    assert cli("certify", "range.prop", "--model", "m.net", "--certificate", "proof").exit_code == 0
    assert cli("leaves", "convert", "dump.json", "-o", "a/b/leaves.json").exit_code == 0
    assert cli("leaves", "export", "proof", "range.prop", "--model", "m.net", "-o", "c/d/leaves.json").exit_code == 0
    assert [cli("leaves", "check", f"{name}/leaves.json").exit_code for name in ("a/b", "c/d")] == [0, 0]
    assert_refused("leaves convert dump.json -o s.prop/leaves.json", "cannot make the folder")
