"""Written files: proved against their spec, refused once changed, and readable in every later release."""

import copy
import gc
import json
from fractions import Fraction

import numpy as np
import onnx
import pytest
from helpers import DATA, EXAMPLES, cli, graph, meaning, mlp, random_layers, run
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import propc
from propc.compiler import onnx_head

STORED = DATA / "stored" / "v1"


@pytest.mark.parametrize(
    ("name", "properties"), [("everything.onnx", ()), ("everything.npz", ()), ("fused.onnx", "plain")]
)
def test_version_1_files_open_whole(name, properties):
    stored, source = propc.load(STORED / name), propc.load(STORED / "everything.prop", properties=properties)
    assert meaning(stored) == meaning(source) and stored.requirements() == source.requirements()
    for old, new in zip(stored.compiled.properties, source.compiled.properties, strict=True):
        assert (old.signature, old.description) == (new.signature, new.description)
    assert propc.certify(stored, STORED / "model.onnx").certified


def test_entries_are_nearest_and_offsets_are_rounded_down(load, tmp_path):
    load("input x\noutput y\nproperty p { require 0.1 * y + 0.1 >= 0 }").save(tmp_path / "spec.onnx")
    weight, offset = (numpy_helper.to_array(w).item() for w in onnx.load(tmp_path / "spec.onnx").graph.initializer)
    assert weight == np.float32(0.1) and offset == np.nextafter(np.float32(0.1), np.float32(0))
    assert Fraction(offset) < Fraction(1, 10) < Fraction(weight)


@pytest.mark.parametrize("name", ["everything.onnx", "fused.onnx"])
def test_a_graph_with_any_one_weight_changed_is_refused(tmp_path, name):
    original, random = onnx.load(STORED / name), np.random.default_rng(0)
    for place, weight in enumerate(original.graph.initializer):
        for _ in range(4):
            model, array = copy.deepcopy(original), numpy_helper.to_array(weight).copy()
            index = random.integers(array.size)
            array.flat[index] = (
                array.flat[index] + 1 if array.dtype.kind == "i" else np.nextafter(array.flat[index], 9e9)
            )
            model.graph.initializer[place].CopyFrom(numpy_helper.from_array(array, weight.name))
            onnx.save(model, tmp_path / "changed.onnx")
            with pytest.raises(propc.PropcError, match="changed after propc wrote it"):
                propc.load(tmp_path / "changed.onnx")


def test_a_graph_with_any_one_operator_changed_is_refused(tmp_path):
    original = onnx.load(STORED / "everything.onnx")
    for place, node in enumerate(original.graph.node):
        model = copy.deepcopy(original)
        if node.op_type == "Gemm":
            model.graph.node[place].attribute.append(onnx.helper.make_attribute("alpha", 2.0))
        else:
            model.graph.node[place].op_type = "Sub" if node.op_type == "Add" else "Abs"
        onnx.save(model, tmp_path / "changed.onnx")
        with pytest.raises(propc.PropcError, match="is not its spec"):
            propc.load(tmp_path / "changed.onnx")


def test_a_faulty_back_end_writes_nothing(load, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_head, "_gates", lambda graph, values, gates: values)
    with pytest.raises(propc.PropcError, match="is not its spec"):
        load("input x\noutput y[2]\nproperty p { require max(y) > 0 }").save(tmp_path / "spec.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["spec.prop"]


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, -1, 0, 7, 10**30, 0.5, "", "x", "nan", "1/0", [], [[]], [0], {}, True]))
def test_damaged_metadata_gives_a_result_or_a_diagnostic(tmp_path, data, value):
    arrays = dict(np.load(STORED / "everything.npz"))
    document = parent = json.loads(arrays["spec"].tobytes())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key]) or data.draw(st.integers(0, 5)) == 5:
            break
        parent = parent[key]
    parent[key] = value
    np.savez(tmp_path / "damaged.npz", spec=np.frombuffer(json.dumps(document).encode(), np.uint8))
    try:
        spec = propc.load(tmp_path / "damaged.npz")
        assert len(spec.requirements()) == spec.matrices()["requirement_property"].size
    except propc.PropcError as error:
        assert error.message


def test_a_newer_format_is_refused_by_name(tmp_path):
    np.savez(tmp_path / "new.npz", spec=np.frombuffer(b'{"version": 99}', np.uint8))
    with pytest.raises(propc.PropcError, match="format version 99"):
        propc.load(tmp_path / "new.npz")


def answer(query, network):
    return cli("verify", query, "--network", network).stdout.split()[0]


@pytest.mark.parametrize(("limit", "expected"), [(9, "unsat"), (-9, "sat")])
def test_a_fused_graph_and_its_queries_give_the_sources_verdict(load, tmp_path, limit, expected):
    spec = load(
        "input x[2] in [0, 4] normalized(1, 3)\noutput y[3]\nproperty easy { require y <= 50 }\n"
        f"property hard {{ assume x[0] <= x[1] + 1 require y[0] <= {limit} or (y[1] > 60 and y[2] > x[0]) }}"
    )
    model = mlp(random_layers(0, [2, 8, 3]))
    written = spec.save(tmp_path / "f.onnx", model)
    assert [name.rpartition("/")[2] for name in written] == ["f.onnx", "f.easy.vnnlib", "f.hard.vnnlib"]
    onnx.checker.check_model(written[0], full_check=True)
    assert [answer(query, written[0]) for query in written[1:]] == ["unsat", expected]
    assert propc.certify(spec, model).certified == (expected == "unsat")
    x = np.random.default_rng(0).random((5, 2))
    spec.save(tmp_path / "head.onnx")
    head = run(tmp_path / "head.onnx", x=x, y=run(model, x=x))
    np.testing.assert_allclose(run(tmp_path / "f.onnx", **{"network.x": x}), head, atol=1e-5)


def test_a_product_graph_takes_shared_inputs_once(tmp_path):
    spec = propc.load(EXAMPLES / "two_models.prop", properties="close_to_previous")
    old = graph([("MatMul", "x w", "y")], {"x": [4]}, {"w": np.ones((4, 1))}, opset=9)
    graph_file, query = spec.save(tmp_path / "f.onnx", {"old": old, "new": mlp([([[1, 1, 1, 1.04]], [0])])})
    margins = run(tmp_path / "f.onnx", **{"propc/input": [[0, 0, 0, 1]]})
    np.testing.assert_allclose(margins, [[0.09, 0.01]], atol=1e-6)
    assert answer(query, graph_file) == "unsat"


def test_a_fused_family_has_a_query_for_each_member(load, tmp_path):
    spec = load("input x in [0, 9]\noutput y\nproperty p for c in [1, 5] { assume x <= c require y < 2 * c - 2 }")
    graph_file, *queries = spec.save(tmp_path / "f.onnx", mlp([([[1]], [0])]))
    assert [answer(query, graph_file) for query in queries] == ["sat", "unsat"]


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was_found(load, tmp_path, is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        propc.load(EXAMPLES / "controller.prop").save(tmp_path / "spec.onnx")
        assert gc.isenabled() == is_on
        with pytest.raises(propc.PropcError):
            load("input")
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
