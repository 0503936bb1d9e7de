import json

import numpy as np
import onnx
import pytest
from helpers import ACASXU, EXAMPLES, acasxu, cli, graph, mlp, needs_corpus, random_layers, run
from onnx import numpy_helper

import propc
from propc.compiler.evaluation import Evaluator
from propc.compiler.model import Model
from propc.compiler.system import Models
from propc.runtime.repair.behaviour import Behaviour
from propc.runtime.repair.pressure import Pressure
from propc.runtime.repair.tying import ties_for
from propc.runtime.repair.weights import trainable, with_weights
from propc.runtime.replay.problem import Problem

CONTROLLER = EXAMPLES / "controller.onnx"
GENTLE = "input x[2] in [-1, 1]\noutput y[2]\nproperty gentle { require abs(y) <= 0.07 }"
POINTS = np.random.default_rng(5).uniform(-1, 1, (20_000, 2)).astype(np.float32)


def batched(path):
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def convolutional():
    random = np.random.default_rng(0)
    shapes = {"a": (4, 1, 3, 3), "b": (4,), "c": (2, 2, 3, 3), "d": (8, 3), "e": (3,)}
    nodes = [("Conv", "x a b", "p", {"pads": [1] * 4}), ("Relu", "p", "q")]
    nodes += [("Conv", "q c", "r", {"strides": [2, 2], "group": 2}), ("Tanh", "r", "s"), ("Flatten", "s", "t")]
    nodes += [("MatMul", "t d", "u"), ("Add", "u e", "y")]
    return graph(
        nodes, {"x": ["batch", 1, 5, 5]}, {name: random.normal(size=shape) / 2 for name, shape in shapes.items()}
    )


@pytest.mark.parametrize("model", [convolutional(), mlp(random_layers(0, [25, 4, 3]))])
def test_weight_gradients_match_differences_in_onnx_runtime(model):
    net, random = Model(model, "m").net, np.random.default_rng(1)
    names, evaluator = trainable(model, net), Evaluator(net, np.float64)
    points, on_outputs = random.normal(size=(25, 3)), random.normal(size=(3, 3))
    values = evaluator.forward(points)[1]
    gradients = evaluator.weight_gradients(values, evaluator.pulled(values, on_outputs), names)
    fed = points.T.reshape(3, *Model(model, "m").input_shapes["x"][1:])
    assert len(names) == len(model.graph.initializer)
    for name in names:
        step = 1e-3 * random.normal(size=net.weights[name].shape)
        high, low = (run(with_weights(model, {name: net.weights[name] + s}), x=fed) for s in (step, -step))
        assert ((high - low).T * on_outputs).sum() / 2 == pytest.approx(
            (gradients[name] * step).sum(), rel=0.05, abs=1e-5
        )


def test_a_shared_tensor_is_left_alone():
    nodes = [("MatMul", "x w", "a"), ("MatMul", "a w", "b"), ("MatMul", "b v", "y")]
    model = graph(nodes, {"x": [1, 2]}, {"w": np.eye(2), "v": np.eye(2)})
    assert trainable(model, Model(model, "m").net) == ["file:v"]


def test_only_the_weights_change_and_the_written_file_is_proved(load, tmp_path):
    spec, fixed = load(GENTLE), tmp_path / "fixed.onnx"
    result = cli(
        "repair",
        spec.path,
        "--model",
        CONTROLLER,
        "-o",
        fixed,
        "--certificate",
        tmp_path / "c",
        "--json",
        tmp_path / "r",
    )
    assert result.exit_code == 0 and propc.check(tmp_path / "c", spec, fixed)
    before, after = (run(batched(path), x=POINTS) for path in (CONTROLLER, fixed))
    assert np.abs(after).max() <= 0.07 < np.abs(before).max()
    changes = json.loads((tmp_path / "r").read_text())["repair"]["changes"]
    assert changes["largest_change"] == pytest.approx(np.abs(after - before).max(), rel=0.1)
    assert changes["changed"] / changes["samples"] == pytest.approx(
        (before.argmax(1) != after.argmax(1)).mean(), abs=0.005
    )
    old, new = onnx.load(CONTROLLER), onnx.load(fixed)
    for theirs, ours in zip(old.graph.initializer, new.graph.initializer, strict=True):
        assert numpy_helper.to_array(theirs).shape == numpy_helper.to_array(ours).shape
        ours.raw_data = theirs.raw_data
    assert old == new


def test_several_specs_are_met_and_most_decisions_stay(load, tmp_path):
    model = mlp(random_layers(7, [2, 24, 24, 3], 2))
    before = run(model, x=POINTS).argmax(axis=1)
    corner, opposite = (int(run(model, x=[[side, side]]).argmax()) for side in (0.95, -0.99))
    header = "input x[2] in [-1, 1]\noutput y[3]\n"
    held = load(header + f"property held {{ assume x <= -0.98 require argmax(y) == {opposite} }}")
    broken = load(header + f"property broken {{ assume x >= 0.9 require argmax(y) != {corner} }}")
    assert propc.certify(held, model) and not propc.certify(broken, model)
    result = propc.repair([held, broken], model, tmp_path / "f.onnx", decision="argmax", timeout=120)
    assert result and [prop.name for prop in result.report.properties] == ["held", "broken"]
    assert all(propc.certify(spec, tmp_path / "f.onnx", attack=False) for spec in (held, broken))
    assert (run(tmp_path / "f.onnx", x=POINTS).argmax(axis=1) == before).mean() > 0.95
    assert result.changes.changed_in_regions > 0 and result.changes.switches[0][0] == corner


def test_a_convolutional_network_keeps_its_behaviour_on_given_samples(load, tmp_path):
    model, images = convolutional(), np.random.default_rng(2).random((500, 1, 5, 5)).round(2)
    scores = run(model, x=images)
    closest = int(np.diff(np.sort(scores), axis=1)[:, -1].argmin())
    body = f"assume abs(x - image) <= 0.01 require argmax(y) == {scores[closest].argmax()}"
    spec = load(f"data image\ninput x[1, 5, 5]\noutput y[3]\nproperty p {{ {body} }}", data={"image": images[closest]})
    assert not propc.certify(spec, model)
    result = propc.repair(spec, model, tmp_path / "f.onnx", samples=images, decision="argmax", timeout=120)
    assert result and result.changes.samples == 500
    assert (
        (run(tmp_path / "f.onnx", x=images).argmax(axis=1) != scores.argmax(axis=1)).sum()
        == result.changes.changed
        < 25
    )


def test_a_condition_and_two_runs_are_trained_on(load, tmp_path):
    body = "runs a, b assume a.x[0] <= b.x[0] and a.x[1] == b.x[1] require a.y <= b.y + 0.1"
    spec = load(f"input x[2] in [0, 1]\noutput y\nproperty monotone {{ {body} }}")
    model = mlp([([[1, 0], [1, 0], [0, 1]], [0, -0.6, 0]), ([[1, -1.5, 1]], [0])])
    assert not propc.certify(spec, model) and propc.repair(spec, model, tmp_path / "f.onnx", timeout=120)
    assert propc.certify(spec, tmp_path / "f.onnx", attack=False)


@pytest.mark.parametrize(
    ("body", "lowest"),
    [
        ("assume sum(x) == 1 require y <= 0.5", -0.5),
        ("assume x[0] + x[1] == 0.1 + x[2] require y <= 0.5", -0.77),
        ("require sum(x) == 1 implies y <= 0.5", -0.5),
        ("require (sum(x) <= 1 and y <= 0.5) or (sum(x) >= 1 and y <= 9)", -0.5),
    ],
)
def test_the_worst_points_are_sought_inside_the_region(load, body, lowest):
    spec = load(f"input x[3] in [0, 1]\noutput y\nproperty p {{ {body} }}").compiled
    model = mlp([([[1, 0.7, 0.2]], [0])])
    evaluator, random = Evaluator(Model(model, "m").net, np.float32), np.random.default_rng(0)
    pressure = Pressure(spec, spec.properties[0], Models(spec, model), evaluator, 32, random)
    assert min(pressure.refresh().item() for _ in range(5)) == pytest.approx(lowest, abs=0.05)


def test_a_region_without_volume_is_repaired(load, tmp_path):
    spec = load(
        "input x[3] in [0, 1]\noutput y\nproperty p { assume x[0] + 3 * x[1] == 0.1 + x[2] require y <= -0.55 }"
    )
    result = propc.repair(spec, mlp(random_layers(1, [3, 12, 1], 2)), tmp_path / "f.onnx", timeout=120)
    assert result and result.rounds > 0


def test_an_output_that_is_never_chosen_is_tied_to_a_rival(load):
    layers = random_layers(7, [2, 24, 3], 2)
    layers[-1][1][2] -= 30
    model, net = mlp(layers), Model(mlp(layers), "m").net
    behaviour = Behaviour(POINTS.T, run(model, x=POINTS).T, "argmax", np.random.default_rng(0))

    def ties(output):
        spec = load(f"input x[2] in [-9, 9]\noutput y[3]\nproperty p {{ require argmax(y) != {output} }}").compiled
        return ties_for(Problem(spec, spec.properties[0], Models(spec, model)), net, net.weights, behaviour)

    (tie,) = ties(2)
    outputs = run(with_weights(model, tie.imposed(net.weights)), x=POINTS * 9)
    assert tie.output == 2 and np.ptp(outputs @ tie.row) < 1e-3 < tie.value
    assert not ties(int(np.bincount(behaviour.outputs.argmax(axis=0)).argmax()))


def test_a_network_that_passes_is_written_unchanged(tmp_path):
    result = propc.repair(EXAMPLES / "controller.prop", CONTROLLER, tmp_path / "f.onnx")
    assert (result.rounds, result.changes.largest_change) == (0, 0)
    assert onnx.load(tmp_path / "f.onnx") == onnx.load(CONTROLLER)


@pytest.mark.parametrize("timeout", [0, 2])
def test_an_unproved_network_is_never_written(load, tmp_path, timeout):
    spec = load("input x[2] in [-1, 1]\noutput y[2]\nproperty p { require y[0] > 1 }\nproperty q { require y[0] < 0 }")
    files = "-o", tmp_path / "f.onnx", "--certificate", tmp_path / "c", "--junit", tmp_path / "j"
    result = cli("repair", spec.path, "--model", CONTROLLER, *files, "--timeout", timeout)
    assert result.exit_code == 3 and result.stdout.startswith("not repaired")
    assert {path.name for path in tmp_path.iterdir()} == {"spec.prop", "j"}
    assert 'failures="0" errors="0"' not in (tmp_path / "j").read_text().splitlines()[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "model.onnx"], "it is an input"),
        (["-o", "spec.prop"], "it is an input"),
        (["-o", "no/f.onnx"], "folder is missing"),
        (["-o", "f.onnx", "--json", "f.onnx"], "it is an input"),
        (["-o", "f.onnx", "--samples", "wide.csv"], "each must hold 2"),
        (["-o", "f.onnx", "--domain", EXAMPLES / "acasxu.prop"], "must declare the model's 2"),
        (["-o", "f.onnx", "--property", "other"], "no spec has a property `other`"),
        (["-o", "f.onnx", EXAMPLES / "close_to_old.prop"], "several models"),
    ],
)
def test_bad_input_is_refused_before_any_work(load, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(CONTROLLER.read_bytes())
    (tmp_path / "wide.csv").write_text("1,2,3\n4,5,6\n")
    result = cli("repair", load(GENTLE).path, "--model", "model.onnx", *words)
    assert result.exit_code == 2 and message in result.stderr and not (tmp_path / "f.onnx").exists()
    assert (tmp_path / "model.onnx").read_bytes() == CONTROLLER.read_bytes()


@pytest.mark.parametrize(
    ("domain", "code", "message"),
    [
        ("input x[2] in [-2, 2]\noutput y[2]", 0, "fresh samples of the declared input range"),
        ("input x[2] in [-2, 2]", 0, "fresh samples of the declared input range"),
        ("model m { input x[2] in [-2, 2] output y[2] }", 0, "fresh samples of the declared input range"),
        ("input x[2]", 2, "empty or unbounded"),
        ("input x[2] in [2, -2]", 2, "empty"),
        ("output y[2]", 2, "must declare the `input`"),
    ],
)
def test_a_domain_needs_no_property(tmp_path, domain, code, message):
    (tmp_path / "domain.prop").write_text(domain)
    options = "--model", CONTROLLER, "--domain", tmp_path / "domain.prop", "-o", tmp_path / "f.onnx"
    result = cli("repair", EXAMPLES / "controller.prop", *options)
    assert result.exit_code == code and message in result.output
    assert "has no `property`" in cli("repair", tmp_path / "domain.prop", *options).stderr


@needs_corpus
def test_acas_xu_is_repaired_in_physical_units(tmp_path):
    spec = propc.load(EXAMPLES / "acasxu.prop", properties=["phi1", "phi2", "phi3", "phi4"])
    result = propc.repair(spec, acasxu("2_1"), tmp_path / "f.onnx", decision="argmin")
    assert result and result.changes.agreement > 0.994
    assert cli("verify", ACASXU / "vnnlib" / "prop_2.vnnlib", "--network", tmp_path / "f.onnx").stdout == "unsat\n"
