"""Outside solvers: mocks that misbehave, and propc itself as a solver with the standard command line."""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import cli, graph, identity, mlp, run
from torch import nn

import propc
from propc.compiler.system import Models
from propc.runtime.outside import processes
from propc.runtime.outside.ask import ask_solver
from propc.runtime.outside.question import pose
from propc.runtime.outside.solvers import parse_solver
from propc.speclang.errors import PropcError

PYTHON = shlex.quote(sys.executable)
HEADER = "input x[2] in [0, 1]\noutput y[2]\n"
# On the identity, the second requirement fails where x[1] is from 0.2 to 0.3, which is no centre or corner.
NOTCH = HEADER + "property p { require y[0] <= 2\n require y[1] < 0.2 or y[1] > 0.3 }"
# A child, and a grandchild that leaves the session. All ignore SIGTERM and note their ids.
FAMILY = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
is_root = os.fork()
if not is_root and not os.fork():
    os.setsid()
with open({ids!r}, "a") as file:
    print(os.getpid(), file=file)
while len(open({ids!r}).readlines()) < 3:
    time.sleep(0.01)
if is_root and {answers}:
    print("unknown")
else:
    time.sleep(60)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can follow a process out of its session")


@pytest.fixture
def mock(tmp_path):
    def command(code, kind=""):
        script = tmp_path / "a mock; $HOME.py"
        script.write_text(f"import sys\noption = lambda flag: sys.argv[sys.argv.index(flag) + 1]\n{code}")
        return f"{kind} {PYTHON} -S {shlex.quote(str(script))}"

    return command


@pytest.fixture
def ask(load):
    def asked(solver, text=NOTCH, model=None, timeout=20, **options):
        spec = load(text).compiled
        models = Models(spec, identity(2) if model is None else model)
        return ask_solver(parse_solver(solver), spec, spec.properties[0].member(0), models, timeout, **options)

    return asked


def saying(text):
    return f"print({text!r})"


def wait_for(condition):
    end = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def survivors(ids):
    pids = ids.read_text().split()
    assert len(pids) == 3
    return [pid for pid in pids if Path("/proc", pid).exists()]


def test_propc_as_the_solver(ask, tmp_path):
    solver = f"{PYTHON} -m propc"
    found = ask(solver)
    assert (found.answer, list(found.witnesses)) == ("sat", [1])
    assert 0.2 <= found.witnesses[1].model_output[1] <= 0.3

    proved = ask(f"{solver} verify --no-attack", requirements=[0], keep_in=tmp_path / "kept")
    assert (proved.answer, proved.witnesses) == ("unsat", {})
    assert proved.graph_sha256 == hashlib.sha256((proved.folder / "margin.onnx").read_bytes()).hexdigest()
    assert proved.query_sha256 == hashlib.sha256((proved.folder / "query.vnnlib").read_bytes()).hexdigest()
    assert run(proved.folder / "margin.onnx", **{"network.x": [[0.5, 0.25]]}).tolist() == [[1.5]]
    assert (proved.folder / "result.txt").read_text() == "unsat\n"


@pytest.mark.parametrize(
    ("code", "answer", "reason"),
    [
        (saying("unsat"), "unsat", ""),
        (saying("timed-out"), "timeout", ""),
        (saying("unknown"), "unknown", "said unknown"),
        (saying("sat\nX real [1,2]\n0.5\n0.25\nY real [1,1]\n7"), "sat", ""),
        (saying("sat\nX real [1,2]\n1.0001\n0.25"), "sat", ""),
        (saying("sat\nX real [1,2]\n0.5\n0.5\nY real [1,1]\n-1"), "unknown", "does not break"),
        (saying("sat\nX real [1,2]\n0.5\n0.25") + "; sys.exit(1)", "sat", ""),
        (saying("sat"), "unknown", "no witness"),
        (saying("sat\nX real [1,2]\n0.25"), "unknown", "no witness"),
        (saying("sat\nX real [1,2]\nnan\n0.25"), "unknown", "no witness"),
        (saying("sat\nX real [1,2]\nlow\n0.25"), "unknown", "no witness"),
        (saying("unsat is what I expect"), "unknown", "no answer"),
        (saying("loading\nunsat"), "unknown", "no answer"),
        ("", "unknown", "no answer"),
        ("sys.stdout.buffer.write(bytes(range(255, 0, -1)))", "unknown", "no answer"),
        (saying("unsat") + "; sys.exit('out of memory')", "unknown", "exit code 1: 'out of memory'"),
        ("import os; print('unsat', flush=True); os.kill(os.getpid(), 9)", "unknown", "exit code 137"),
    ],
)
def test_what_a_solver_says(ask, mock, code, answer, reason):
    result = ask(mock(code))
    assert result.answer == answer and reason in result.reason and result.reason.isprintable()
    assert bool(result.witnesses) == (answer == "sat")
    assert all(0 <= value <= 1 for witness in result.witnesses.values() for value in witness.x)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("abcrown:", ("--vnnlib_path", "--results_file")), ("NeuralSAT:", ("--spec", "--result_file"))],
)
def test_solvers_with_a_result_file(ask, mock, kind, flags):
    code = f"assert '(assert (<= Y_0 0.0))' in open(option({flags[0]!r})).read()\nprint('unsat')\n"
    assert ask(mock(code, kind)).answer == "unknown"
    code += f"open(option({flags[1]!r}), 'w').write('sat\\n((X_1  2.5e-1)\\n(X_0 0.5)\\n(Y_0 0))')"
    assert ask(mock(code, kind), requirements=[1]).witnesses[1].model_input.tolist() == [0.5, 0.25]


def test_an_unsat_is_not_taken_against_the_evidence(ask, mock):
    code = "print('Model might not be converted correctly.'); open(option('--results_file'), 'w').write('unsat')"
    code += "; open(option('--config'))"
    assert "other outputs" in ask(mock(code, "abcrown:")).reason
    liar = mock(saying("unsat"))
    assert ask(liar, HEADER + "property p { require y[0] < 1 }").answer == "sat"
    assert ask(liar, "arithmetic float32\n" + NOTCH).answer == "unknown"


def test_a_witness_finds_its_box_and_its_shared_inputs(ask, mock):
    boxes = HEADER + "property p { assume x[0] <= 0.1 or x[0] >= 0.9\n require y[0] < 0.94 or y[0] > 0.96 }"
    assert ask(mock(saying("sat\nX real [1,2]\n0.95\n0")), boxes).witnesses[0].x[0] == pytest.approx(0.95)
    networks = "".join(
        f"(declare-network {n} {same} (declare-input X{n} real [1]) (declare-output Y{n} real [1]))"
        for n, same in (("f", ""), ("g", "(isomorphic-to f)"))
    )
    query = f"(vnnlib-version <2.0>) {networks} (assert (== Xf[0] Xg[0])) (assert (>= Xf[0] 0.0))"
    query += "(assert (<= Xf[0] 1.0)) (assert (> Yg[0] Yf[0]))"
    result = ask(mock(saying("sat\nX real [1,1]\n0.25")), query, {"f": identity(1), "g": mlp([([[2]], [0])])})
    assert result.witnesses[0].model_output.tolist() == [0.25, 0.5]


def test_what_cannot_be_asked(ask, mock, tmp_path):
    liar = mock(saying("unsat"))
    assert "float32" in ask(liar, model=mlp([(np.eye(2), np.zeros(2))], np.float64)).reason
    assert "is empty" in ask(liar, HEADER + "property p { assume x[0] >= 2\n require y[0] > 0 }").reason
    with pytest.raises(ValueError, match="at least one"):
        ask(liar, requirements=[])
    (tmp_path / "file").touch()
    with pytest.raises(PropcError, match="cannot make a folder"):
        ask(liar, keep_in=tmp_path / "file")


def test_a_model_with_no_bound_rule_can_be_asked(ask, mock):
    model = graph([("Erf", "x", "y")], {"x": [1, 2]})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 2]))
    assert ask(mock(saying("sat\nX real [1,2]\n0\n0.25")), model=model).answer == "sat"
    assert ask(mock(saying("unsat")), model=model, requirements=[0]).answer == "unsat"


@pytest.mark.parametrize("text", ["", "abcrown:", "'open", "no-such-solver", "abcrwn: python", "a\0b", 3])
def test_bad_solver_texts(text):
    with pytest.raises(PropcError):
        parse_solver(text)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 4, (2, 3), (2, 1), (1, 0), groups=2)
        self.norm, self.rows, self.last = nn.BatchNorm2d(2), nn.Linear(2, 3), nn.Linear(12, 2)

    def forward(self, x):
        x = self.second(x + self.norm(self.first(x)).relu())
        return self.last(torch.maximum(self.rows(x)[:, :, 0], self.rows(x)[:, :, 2]).flatten(1)) - 0.5


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)), (3,)), (Residual, (2, 4, 4))],
)
def test_a_module_is_exported_with_its_margin(load, make, shape):
    torch.manual_seed(0)
    module = make().eval()
    text = f"input x{list(shape)} in [-1, 1]\noutput y[2]\nproperty p {{ require y[0] <= 1 and y[1] >= y[0] }}"
    spec = load(text).compiled
    exported = onnx.load_from_string(pose(spec.properties[0], Models(spec, module), 1).graph)
    x = torch.rand(16, *shape) * 2 - 1
    y = module(x).detach().numpy()
    margins = run(exported, **{exported.graph.input[0].name: x.numpy()})
    np.testing.assert_allclose(margins, np.minimum(1 - y[:, :1], y[:, 1:] - y[:, :1]), atol=1e-5)


def test_a_flood_of_output_is_stopped(ask, mock, monkeypatch):
    monkeypatch.setattr(processes, "MAX_TEXT_BYTES", 1 << 16)
    result = ask(mock("while True: print('unsat')"))
    assert result.answer == "unknown" and "too much" in result.reason


def test_a_hang_is_a_time_out(ask, mock):
    result = ask(mock("import time; print('unsat', flush=True); time.sleep(60)"), timeout=0.5)
    assert result.answer == "timeout" and result.seconds < 5


@on_linux
@pytest.mark.parametrize("answers", [True, False])
def test_no_descendant_outlives_the_question(ask, mock, tmp_path, answers):
    (ids := tmp_path / "ids").touch()
    solver = mock(FAMILY.format(ids=str(ids), answers=answers))
    result = ask(solver, is_cancelled=lambda: not answers and len(ids.read_text().split()) == 3)
    assert result.answer == ("unknown" if answers else "timeout") and not survivors(ids)


@on_linux
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_propc(mock, tmp_path, stop):
    (ids := tmp_path / "ids").touch()
    (scratch := tmp_path / "scratch").mkdir()
    command = shlex.split(mock(FAMILY.format(ids=str(ids), answers=False)))
    # As in the command line: a job in a daemon thread, and an exit that runs no clean-up.
    owner = f"""
import os, pathlib, signal
from propc.runtime.clock import Deadline
from propc.runtime.outside.processes import run_until
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    Deadline(None).run(lambda: run_until({command!r}, pathlib.Path({str(scratch)!r}), lambda: False))
finally:
    os._exit(3)
"""
    with subprocess.Popen([sys.executable, "-c", owner], start_new_session=True) as process:
        wait_for(lambda: len(ids.read_text().split()) == 3)
        os.killpg(process.pid, stop)
    wait_for(lambda: not scratch.exists())
    assert not survivors(ids)


def test_certify_reports_another_solvers_answer_as_its_own_word(load, mock, tmp_path):
    spec, model = load(NOTCH), identity(2)
    report = propc.certify(spec, model, attack=False, solver=mock(saying("unsat")), solver_files=tmp_path / "kept")
    proved, handed = report.requirements
    assert (proved.outcome, proved.solver_result, handed.outcome) == ("certified", None, "unknown")
    (graph_file,) = (tmp_path / "kept").glob("*/margin.onnx")
    assert hashlib.sha256(graph_file.read_bytes()).hexdigest() in handed.reason and "not checked" in str(report)
    onnx.save(model, tmp_path / "m.onnx")
    result = cli("verify", spec.path, "--network", tmp_path / "m.onnx", "--no-attack", "--solver", f"{PYTHON} -m propc")
    assert result.stdout.startswith("sat")


def test_the_wrapper_hands_open_cells_to_a_solver(load, mock):
    wrapper = propc.PropertyModelWrapper(
        nn.Linear(2, 2), (2,), load(HEADER + "property p { require y[0] <= y[1] }"), nn.MSELoss(), 1
    )
    with torch.no_grad():
        wrapper.model.weight.fill_(1), wrapper.model.bias.fill_(0)
    (cell,) = wrapper.certify_properties(complete=True, solver=mock(saying("unsat")))["cells"]
    assert (cell["outcome"], cell["solver"]["answer"]) == ("unknown", "unsat")
