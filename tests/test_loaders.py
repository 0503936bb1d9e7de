import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from helpers import ACASXU, acasxu, graph, needs_corpus, run

import propc

REVISION = "0123456789abcdef" * 2 + "01234567"
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "mean": RANDOM.random(5),
    "w": RANDOM.normal(size=(5, 6)),
    "b": RANDOM.random(6),
    "v": RANDOM.normal(size=(6, 5)),
}
BOX = "".join(f"(declare-const {v}_{i} Real)" for v in "XY" for i in range(5)) + "".join(
    f"(assert (>= X_{i} -0.1))(assert (<= X_{i} 0.{i + 1}))" for i in range(5)
)


def network(flatten):
    nodes = [
        ("Sub", "x mean", "c"),
        flatten,
        ("MatMul", "f w", "m"),
        ("Add", "m b", "z"),
        ("Relu", "z", "h"),
        ("MatMul", "h v", "y"),
    ]
    return graph(nodes, {"x": [1, 1, 5]}, WEIGHTS | {"shape": [1, 5]}, opset=13)


def lowest(pairs):
    return BOX + "(assert (or " + "".join(f"(and {''.join(f'(<= Y_{i} Y_{j})' for j in js)})" for i, js in pairs) + "))"


@pytest.mark.parametrize("flatten", [("Flatten", "c", "f"), ("Reshape", "c shape", "f")])
def test_a_loaded_problem_trains_its_weights_and_keeps_its_provenance(tmp_path, flatten):
    (tmp_path / "m.onnx").write_bytes(content := network(flatten).SerializeToString())
    (tmp_path / "q.vnnlib").write_text(BOX + "(assert (<= Y_0 Y_1))")
    load = partial(propc.load_vnnlib_problem, tmp_path / "m.onnx", tmp_path / "q.vnnlib")
    model, spec, provenance = load(expected_sha256={"model": hashlib.sha256(content).hexdigest()})
    x = torch.rand(3, *spec.domains[0].shape)
    np.testing.assert_allclose(model(x).detach()[1], run(network(flatten), x=x[1:2])[0], atol=1e-5)
    assert provenance["sha256"]["model"] == hashlib.sha256(content).hexdigest() and spec.domains[0].shape == (1, 5)
    assert spec.formula.holds([[1, 0], [0, 0]]).tolist() == [True, False]
    spec.loss(model, margin=100)().backward()
    assert sorted(parameter.grad.numel() for parameter in model.parameters()) == [6, 30, 30]
    with pytest.raises(propc.PropcError, match="has the SHA-256"):
        load(expected_sha256={"specification": "0" * 64})
    assert propc.load_vnnlib_property(tmp_path / "q.vnnlib", output_semantics="safe").formula.holds([0, 0])


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = tmp_path / "served" / REVISION / "benchmarks" / "acasxu"
    folder.mkdir(parents=True)
    for net in ("1_9", "2_9"):
        (folder / f"ACASXU_run2a_{net}_batch_2000.onnx").write_bytes(network(("Flatten", "c", "f")).SerializeToString())
    (folder / "prop_7.vnnlib").write_text(lowest([(3, [0, 1, 2]), (4, [0, 1, 2])]))
    (folder / "prop_8.vnnlib").write_text(
        lowest([(2, [0, 1]), (3, [0, 1]), (4, [0, 1])]).replace("(<= Y_4 Y_1)", "(< Y_4 Y_1)")
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_the_presets_download_once_and_load_only_what_matches(tmp_path, server):
    folder = tmp_path / "acasxu"
    for revision, message in (("main", "40 hexadecimal"), ("f" * 40, "404")):
        with pytest.raises(propc.PropcError, match=message):
            propc.download_acasxu(folder, revision, source=server)
        assert not folder.exists()
    manifest = propc.download_acasxu(folder, REVISION, source=server)
    model, spec, stored = propc.load_acasxu(folder)
    assert stored == manifest and len(manifest["sha256"]) == 4 and model(torch.zeros(2, 5)).shape == (2, 5)
    assert spec.formula.holds([[0, 1, 1, 1, 1], [0, 1, 1, 0, 1]]).tolist() == [True, False]
    with pytest.raises(propc.PropcError, match="already exists"):
        propc.download_acasxu(folder, REVISION, source=server)
    with pytest.raises(propc.PropcError, match="does not state ACAS Xu property 8"):
        propc.load_acasxu(folder, "8")
    (folder / "prop_7.vnnlib").write_text("; changed")
    with pytest.raises(propc.PropcError, match="has the SHA-256"):
        propc.load_acasxu(folder)


@needs_corpus
@pytest.mark.parametrize(("net", "case"), [("1_9", "7"), ("2_9", "8")])
def test_the_real_networks_load_and_match_their_presets(net, case):
    model, spec, _ = propc.load_vnnlib_problem(acasxu(net), ACASXU / "vnnlib" / f"prop_{case}.vnnlib", input_shape=(5,))
    assert sum(parameter.numel() for parameter in model.parameters()) == 13_305
    scores = np.random.default_rng(0).integers(3, size=(500, 5))
    assert np.array_equal(propc.acasxu_property(case, spec.domains).formula.holds(scores), spec.formula.holds(scores))
    assert propc.certify(spec, model, timeout=5).outcome == "violated"
