"""A wrong argument to the documented API is a `PropcError`, and never a raw exception."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import identity
from torch import nn

import propc
from propc.runtime.leaves.artifact import sample_artifact
from propc.runtime.leaves.convert import convert, write_artifact
from propc.runtime.leaves.leaf_check import check_leaves

SPEC = """param top = 2
data centres
input x[2] in [0, 1]
output y[2]
property p for c in centres { assume abs(x - c) <= 0.1  require y <= top }
property q { require y >= -9 }"""
PLAIN = "input x[2] in [0, 1]\noutput y[2]\nproperty p { require y <= 9 }"
QUERY = """(declare-const X_0 Real)(declare-const X_1 Real)(declare-const Y_0 Real)(declare-const Y_1 Real)
(assert (>= X_0 0))(assert (<= X_0 1))(assert (>= X_1 0))(assert (<= X_1 1))(assert (>= Y_0 5))"""
CENTRES = {"centres": np.full((3, 2), 0.5)}
Y, BOX = propc.Outputs(), propc.Box([0, 0], [1, 1])
ON_MODEL = {"spec": "plain.prop", "model": "m.onnx"}
LEAF = {"lo": [[0]], "hi": [[1]], "lb": [[1]], "threshold": 0}
ODD_VALUES = [None, -3, 2.5, b"bytes", [], [None], {1: 2}, {"key": None}, object(), np.ones((2, 3))]


def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2))


def loaded():
    return propc.load("s.prop", data=CENTRES)


def wrapper():
    return propc.PropertyModelWrapper(module(), (2,), propc.load("plain.prop"), nn.MSELoss(), 1, progress=False)


# Each gives a function, valid arguments for it, and the names of its other arguments.
CALLS = {
    "load": lambda: (propc.load, {"path": "s.prop", "data": CENTRES}, "defines properties output_semantics arithmetic"),
    "certify": lambda: (
        propc.certify,
        ON_MODEL,
        "timeout attack progress input_shape device solver solver_files jobs cluster",
    ),
    "certify a module": lambda: (partial(propc.certify, "plain.prop", module()), {}, "input_shape"),
    "check": lambda: (propc.check, {"certificate": "proof", **ON_MODEL}, "input_shape"),
    "repair": lambda: (
        propc.repair,
        {"specs": "plain.prop", "model": "m.onnx", "output": "new.onnx", "samples": [[0, 0]]},
        "domain decision timeout",
    ),
    "requirements": lambda: (loaded().requirements, {}, "member"),
    "head": lambda: (loaded().head, {}, "relu"),
    "save": lambda: (loaded().save, {"path": "s.npz"}, "model vnnlib_version check_torch"),
    "bounds": lambda: (loaded().bounds, {"model": module()}, "method input_shape"),
    "loss": lambda: (loaded().loss, {"model": module()}, "method margin input_shape engine bound_opts"),
    "penalty state": lambda: (loaded().loss(module()).load_state_dict, {"state": {"calls": 0, "splits": []}}, ""),
    "report": lambda: (propc.certify(**ON_MODEL).save, {"html": "r.html"}, "json junit plot"),
    "certificate": lambda: (propc.certify(**ON_MODEL).save_certificate, {"path": "proof"}, ""),
    "repair report": lambda: (
        propc.repair("plain.prop", "m.onnx", "new.onnx").save,
        {"html": "r.html"},
        "json junit plot",
    ),
    "property": lambda: (propc.PropertySpec, {"name": "p", "formula": Y[0] <= 1, "domains": BOX}, ""),
    "box": lambda: (propc.Box, {"lower": [0], "upper": [1]}, ""),
    "comparison": lambda: (propc.Le, {"left": Y[0], "right": 1}, "scale"),
    "holds": lambda: ((Y[1] <= 1).holds, {"outputs": [0, 0]}, ""),
    "margin": lambda: ((Y[1] <= 1).margin, {"outputs": [0, 0]}, ""),
    "wrapper": lambda: (
        propc.PropertyModelWrapper,
        {"model": module(), "input_shape": (2,), "properties": loaded(), "task_loss": nn.MSELoss(), "num_epochs": 1},
        "training_method training_options verificatiON_MODEL verification_input_shape property_dataset engine "
        "bound_opts device optimizer_func lr_scheduler_func lr_scheduler_kwargs "
        "checkpoint_save_path checkpoint_save_interval",
    ),
    "train": lambda: (
        lambda **given: wrapper().train_model(**given),
        {"train_loader": [(torch.zeros(1, 2), torch.zeros(1, 2))]},
        "end_epoch",
    ),
    "certify properties": lambda: (
        wrapper().certify_properties,
        {"complete": True},
        "method results_path timeout refine properties solver",
    ),
    "save checkpoint": lambda: (wrapper().save_checkpoint, {"path": "epoch.npz"}, ""),
    "load checkpoint": lambda: (wrapper().load_checkpoint, {"path": "stored.npz"}, ""),
    "query": lambda: (propc.load_vnnlib_property, {"path": "q.vnnlib"}, "input_shape output_semantics"),
    "problem": lambda: (
        propc.load_vnnlib_problem,
        {"onnx_path": "m.onnx", "vnnlib_path": "q.vnnlib"},
        "input_shape expected_sha256",
    ),
    "preset": lambda: (propc.acasxu_property, {"case": "7", "box": BOX}, ""),
    "convert": lambda: (
        convert,
        {"dump": {key: np.ravel(value) for key, value in LEAF.items()}, "out": "l.json"},
        "root_lo",
    ),
    "artifact": lambda: (write_artifact, {"path": "l.json", "root": ([0], [1]), **LEAF}, ""),
    "leaves": lambda: (check_leaves, {"artifact": sample_artifact(), "coverage": True}, "effort"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"s.prop": SPEC, "plain.prop": PLAIN, "q.vnnlib": QUERY}.items():
        Path(name).write_text(text)
    onnx.save(identity(2), "m.onnx")
    propc.certify(**ON_MODEL).save_certificate("proof")
    wrapper().save_checkpoint("stored.npz")


@pytest.mark.parametrize("name", CALLS)
def test_an_odd_argument_works_or_is_refused(name):
    function, valid, others = CALLS[name]()
    function(**valid)
    raw, refusals = [], 0
    for argument in (*valid, *others.split()):
        for value in ODD_VALUES:
            try:
                function(**valid | {argument: value})
            except propc.PropcError:
                refusals += 1
            except Exception as error:
                raw.append(f"{argument}={value!r}: {error!r}")
    assert refusals and not raw, "\n".join(raw)


def test_none_selects_every_property_and_any_iterable_selects_some():
    for properties, expected in [(None, ["p", "q"]), ((), ["p", "q"]), (iter(["q"]), ["q"]), (np.array(["q"]), ["q"])]:
        assert propc.load("s.prop", data=CENTRES, properties=properties).properties == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: propc.certify(**ON_MODEL, timeout="5"), "`timeout` must be a number of seconds or None, not '5'"),
        (lambda: propc.certify(**ON_MODEL, attack="no"), "`attack` must be True or False"),
        (lambda: propc.certify(**ON_MODEL, time_out=5), "`certify`: got an unexpected keyword argument 'time_out'"),
        (lambda: propc.certify(**ON_MODEL).save(html="r.html", plot="x[0],x[1]"), "the names of two inputs"),
        (lambda: propc.load_acasxu(None), "`directory` must be a path, not None"),
        (lambda: propc.download_acasxu("new", 7), "`revision` must be a string"),
        (lambda: propc.load("plain.prop").head()(np.zeros((1, 2))), "`y` must be a tensor"),
        (lambda: loaded().requirements(3), "`p` has 3 members"),
    ],
)
def test_the_error_names_the_argument(call, message):
    with pytest.raises(propc.PropcError, match=message):
        call()


def test_lint_gives_a_finding_for_what_is_no_model():
    assert [finding.severity for finding in propc.load("plain.prop").lint(3)] == ["error"]
