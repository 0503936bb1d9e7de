"""One search on many workers. The attack is off for proofs, and each certificate is checked afresh."""

import importlib
import os
import signal
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import cli, graph, mlp, random_layers, run, true_minimum
from hypothesis import given, settings
from hypothesis import strategies as st

import propc
from propc.runtime import workers
from propc.runtime.search import prover
from propc.runtime.search.spread import subtrees
from propc.runtime.workers import Failure, Job, serve


class InlinePool(workers.Pool):
    """Pickles its jobs as any pool does, but runs them in this process, where a test's patches reach them."""

    def __init__(self, lost, kind):
        super().__init__()
        self.size, self.jobs, self._lost, self._context = 3, 0, lost, []
        self._kind = kind
        self._in_background(partial(self._serve, self._run))

    def _run(self, order, context):
        self.jobs += 1
        if self.jobs in self._lost:
            return Failure(self._kind, "it was planted")
        return serve._carry_out(order, None if self._context else context.opener, self._context).result


@pytest.fixture
def lends_at_once(monkeypatch):
    monkeypatch.setattr(prover, "_ALONE_SECONDS", 0)


@pytest.fixture
def spread(monkeypatch, tmp_path, lends_at_once):
    """Certifies in the shortest slices. Returns the report and the number of jobs."""
    monkeypatch.setattr(subtrees, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(subtrees, "_SLICE_SECONDS", 0.01)

    def certify(spec, model, lost=(), attack=False, kind="crashed"):
        pool = InlinePool(lost, kind)
        monkeypatch.setattr(workers, "open_pool", lambda *_: pool)
        report = propc.certify(spec, model, attack=attack, timeout=60, jobs=3)
        if report.certified:
            report.save_certificate(tmp_path / "proof")
            assert propc.check(tmp_path / "proof", spec, model)
        return report, pool.jobs

    return certify


def above(load, limit, inputs, more=""):
    return load(f"input x[{inputs}] in [-1, 1]\noutput y\nproperty p {{ require y >= {limit!r} {more} }}")


@settings(max_examples=3)
@given(st.integers(0, 10**6))
@pytest.mark.parametrize("inputs", [3, 20])  # The first splits inputs, and the second neurons.
def test_the_verdict_flips_at_the_true_minimum(load, spread, inputs, seed):
    layers = random_layers(seed, [inputs, 3, 3, 1], 2)
    model, lowest = mlp(layers, np.float64), true_minimum(layers)
    assert spread(above(load, lowest - 1e-4, inputs, "require y <= 1000"), model)[0].certified
    assert spread(above(load, lowest + 1e-4, inputs), model)[0].outcome == "unknown"
    assert spread(above(load, lowest + 1e-4, inputs), model, attack=True)[0].outcome == "violated"


def rugged(activation="Relu"):
    """A model of two inputs that takes many splits, and a little less than its minimum."""
    (a, b), (c, d), (e, _) = random_layers(5, [2, 40, 40, 1], 3)
    nodes = [("Gemm", "x a b", "z", {"transB": 1}), (activation, "z", "h"), ("Gemm", "h c d", "u", {"transB": 1})]
    nodes += [(activation, "u", "v"), ("MatMul", "v e", "y")]
    model = graph(nodes, {"x": ["batch", 2]}, {"a": a, "b": b, "c": c, "d": d, "e": e.T})
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 501)] * 2), axis=-1).reshape(-1, 2)
    return model, float(run(model, x=grid).min()) - 0.02


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_subtrees_are_joined_and_a_lost_one_is_never_proved(load, spread, activation):
    model, limit = rugged(activation)
    report, jobs = spread(above(load, limit, 2), model)
    assert report.certified and jobs > 2
    assert spread(above(load, limit + 0.021, 2), model)[0].outcome == "unknown"
    (requirement,) = spread(above(load, limit, 2), model, lost=[2])[0].requirements
    assert (requirement.outcome, requirement.reason) == ("unknown", "a worker failed: it was planted")
    assert spread(above(load, limit, 2), model, lost=[2], kind="hung")[0].certified


def test_a_tie_is_still_proved(load, spread):
    model = mlp([([[1], [-1]], [0, 0]), ([[1, 1]], [0])])
    spec = load("arithmetic real\ninput x in [-1, 1]\noutput y\nproperty p { require y >= x }")
    assert spread(spec, model)[0].certified


FAMILY = """data c, f
input x
output y
property p for i in range(len(c)) { assume abs(x - c[i]) <= 0.1 require y >= f[i] }"""


def family(count=60):
    """A model, the members' centres, and the least output around each."""
    model, centres = mlp(random_layers(2, [1, 8, 8, 1], 2)), np.linspace(-2, 2, count)
    around = (centres[:, None] + np.linspace(-0.1, 0.1, 2001)).reshape(-1, 1)
    return model, centres, run(model, x=around).reshape(count, -1).min(axis=1)


def test_only_the_member_whose_worker_fails_stays_unknown(load, spread):
    model, centres, floors = family()
    spec = load(FAMILY, data={"c": centres, "f": floors - 0.002})
    assert [prop.outcome for prop in spread(spec, model, lost=[1])[0].properties] == ["unknown"] + ["certified"] * 59
    assert spread(spec, model, lost=[6])[0].certified  # A group is tried again, one by one.
    assert spread(spec, model, lost=[1], kind="hung")[0].certified


def test_a_member_that_runs_out_of_time_goes_on(load, spread, monkeypatch):
    monkeypatch.setattr("propc.runtime.search.spread.members._MOST_FIRST_SECONDS", 0.004)
    model, limit = rugged()
    body = f"{{ require y <= 1000 require y >= {limit!r} - i / 1000 }}"
    report, jobs = spread(load(f"input x[2] in [-1, 1]\noutput y\nproperty p for i in range(5) {body}"), model)
    assert report.certified and jobs > 5


def test_a_worker_reports_bad_input(load, spread):
    spec = load("input x in [0, 3]\noutput y\nproperty p for i in range(6) { assume x >= i require y > -100 }")
    with pytest.raises(propc.PropcError, match="empty"):
        spread(spec, family()[0])


def test_a_deep_formula_and_a_query_that_computes_reach_the_workers(load, spread):
    lets = "let a0 = y > -50\n" + "".join(
        f"let a{k + 1} = a{k} {('and', 'or')[k % 2]} y > {-51 - k}\n" for k in range(400)
    )
    text = f"input x in [0, 1]\noutput y\nproperty p {{ {lets} require a400 }}\nproperty q {{ require y < 50 }}"
    assert spread(load(text), family()[0])[0].certified
    network = "(declare-network f (declare-input X float32 [1]) (declare-output Y float32 [1]))"
    cases = "(and (>= X[0] 0.0) (<= X[0] 1.0) (> (+ Y[0] X[0]) 50.0))"
    cases += "(and (>= X[0] 2.0) (<= X[0] 3.0) (< (+ Y[0] X[0]) 50.0))"
    report, jobs = spread(load(f"(vnnlib-version <2.0>) {network} (assert (or {cases}))"), family()[0], attack=True)
    assert jobs and report.outcome == "violated"


def test_a_cluster_proves_a_family_from_the_command_line(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, centres, floors = family(300)
    onnx.save(model, "model.onnx"), np.save("c.npy", centres), np.save("f.npy", floors - 0.002)
    Path("family.prop").write_text(FAMILY)
    words = "family.prop", "--model", "model.onnx", "--data", "c=c.npy", "--data", "f=f.npy"
    outputs = "--certificate", "proof", "--html", "report.html", "--json", "report.json"
    assert cli("certify", *words, "--cluster", cluster.address, "--no-attack", *outputs).exit_code == 0
    assert cli("check", "proof", *words).exit_code == 0


def test_a_cluster_finds_the_members_that_fail(load, cluster):
    model, centres, floors = family()
    shifts = np.where(np.arange(60) % 25 == 3, 0.002, -0.002)
    report = propc.certify(load(FAMILY, data={"c": centres, "f": floors + shifts}), model, cluster=cluster.address)
    assert [prop.outcome for prop in report.properties] == ["violated" if s > 0 else "certified" for s in shifts]
    assert run(model, x=[report.counterexample.model_input]).item() < floors[3] + 0.002


def test_a_cluster_shares_one_hard_proof(load, cluster, tmp_path, lends_at_once):
    model, limit = rugged("Tanh")
    propc.certify(spec := above(load, limit, 2), model, attack=False, cluster=cluster.address).save_certificate(
        tmp_path / "proof"
    )
    assert propc.check(tmp_path / "proof", spec, model)


def test_a_worker_whose_module_has_other_code_is_refused(load, spread, tmp_path, monkeypatch):
    (tmp_path / "drifting.py").write_text(DRIFTING)
    monkeypatch.syspath_prepend(tmp_path)
    spec = load("input x in [-1, 1]\noutput y\nproperty p for i in range(2) { require y > -0.5 }")
    with pytest.raises(propc.PropcError, match="another model"):
        spread(spec, importlib.import_module("drifting").Net())


DRIFTING = """import torch
class Net(torch.nn.Module):
    is_clipped = False
    def __setstate__(self, state):
        super().__setstate__(state | {"is_clipped": True})
    def forward(self, x):
        return x.relu() if self.is_clipped else 1 * x
"""


def test_local_processes_take_a_module(load):
    class Doubler(torch.nn.Module):
        def forward(self, x):
            return 2 * x.relu()

    spec = load("input x in [-1, 1]\noutput y\nproperty p { require y < 3 }\nproperty q { require y < 1 }")
    assert [prop.outcome for prop in propc.certify(spec, Doubler(), jobs=2).properties] == ["certified", "violated"]


def test_a_job_that_always_crashes_fails_and_the_next_runs(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('A banner does no harm.', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("propc.runtime.workers.process._ATTEMPTS", 2)
    found = []
    with workers.open_pool(1, None) as pool:
        for call in (partial(signal.raise_signal, signal.SIGKILL), os.getpid):
            pool.submit(Job(call), found.append)
        while pool.unfinished:
            pool.collect(1)
    assert found[0][:2] == ("crashed", "its process ended with signal 9") and found[1] != os.getpid()
