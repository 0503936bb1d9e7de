"""Torch modules: their capture, and bounds on them."""

import itertools
import math
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from modules import MODULES, Function, build, dense, norm
from torch import nn

import propc
from propc.compiler.layers import fold_layers
from propc.compiler.torch_model import TorchModel
from propc.runtime.bounds import inner, relaxations
from propc.runtime.bounds.backward import Graph
from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.linear import evaluate
from propc.runtime.bounds.propagation import METHODS, Walk
from propc.runtime.bounds.slopes import gradient_interval

needs_lirpa = pytest.mark.skipif(not find_spec("auto_LiRPA"), reason="auto_LiRPA is not installed")


def boxes(shape, count=5, radius=0.3, dtype=torch.float64):
    centres = torch.randn(count, math.prod(shape), dtype=dtype)
    radii = radius * torch.rand_like(centres)
    return Interval(centres - radii, centres + radii)


def walk(module, shape, box, method):
    model = TorchModel(module, [((1, *shape),)])
    return Walk(Graph(model.nodes), model.weights(box.lower.dtype, box.lower.device), box, method)


def bound(module, shape, box, rows, method):
    own = walk(module, shape, box, method)
    rows = {len(own.relaxed.graph.nodes) - 1: rows}
    if method == "IBP":
        return own.interval_bound(rows)
    with torch.no_grad():
        floors = own.optimised_floors(rows, 20) if method == "ALPHA-CROWN" else None
    return own.concrete(*own.linear_bound(rows, floors))


def outputs(module, shape, points):
    return module.eval()(points.reshape(-1, *shape)).flatten(1)


@pytest.mark.parametrize("name", MODULES)
def test_a_capture_computes_the_module_and_follows_its_parameters(name):
    module, shape = build(name)
    model, points = TorchModel(module, [((1, *shape),)]), boxes(shape, 20).lower * 3
    assert module.training
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    found, expected = (
        evaluate(model.nodes, model.weights(torch.float64, points.device), points),
        outputs(module, shape, points),
    )
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(values.square().sum(), list(module.parameters())) for values in (found, expected)]
    torch.testing.assert_close(*gradients)
    np.testing.assert_allclose(fold_layers(model.net).forward(points.numpy().T)[0].T, expected.detach(), atol=1e-9)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("seed", range(3))
def test_bounds_and_slopes_enclose_samples(name, seed):
    module, shape = build(name, seed)
    box = boxes(shape, radius=10.0**-seed)
    points = torch.lerp(
        box.lower, box.upper, (torch.rand(400, *box.lower.shape).double() * 3 - 1).clamp(0, 1)
    ).requires_grad_()
    values = outputs(module, shape, points).view(400, len(box.lower), -1)
    rows = torch.randn(len(box.lower), 4, values.shape[2]).double()
    lowest = torch.einsum("brm,sbm->sbr", rows, values).amin(0)
    for method in METHODS:
        assert (bound(module, shape, box, rows, method) <= lowest + 1e-9).all()
        assert (bound(module, shape, box, rows[:1], method)[0] <= lowest[0] + 1e-9).all()
    slopes = gradient_interval(walk(module, shape, box, "CROWN"), rows[0, :1])
    (gradients,) = torch.autograd.grad((values @ rows[0, 0]).sum(), points)
    assert (slopes.lower[:, 0] - 1e-9 <= gradients).all() and (gradients <= slopes.upper[:, 0] + 1e-9).all()


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("method", METHODS[:3])
def test_fused_steps_match_their_torch_form_and_finite_differences(name, method, monkeypatch):
    module, shape = build(name)
    box, parameters = boxes(shape), list(module.parameters())
    rows = torch.randn(1, 3, outputs(module, shape, box.lower).shape[1]).double()

    def measured():
        total = bound(module, shape, box, rows, method).sum()
        return total, *torch.autograd.grad(total, parameters, materialize_grads=True)

    total, *gradients = measured()
    monkeypatch.setattr(relaxations, "is_fused", lambda tensor: False)
    torch.testing.assert_close(measured(), (total, *gradients))
    monkeypatch.setattr(inner, "_MOST_ENTRIES_AT_ONCE", 0)
    monkeypatch.setitem(inner._CHUNK_ENTRIES, "cpu", 1)
    torch.testing.assert_close(measured(), (total, *gradients))
    steps = [1e-8 * torch.randn_like(parameter) for parameter in parameters]
    for parameter, step in zip(parameters, steps, strict=True):
        parameter.data += step
    expected = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    torch.testing.assert_close(measured()[0] - total, expected, rtol=1e-3, atol=1e-12)


def test_alpha_crown_beats_crown():
    torch.manual_seed(0)
    module, box, rows = dense(4, 30, 30, 3).double(), boxes((4,), 20, 1), torch.randn(1, 3, 3).double()
    gain = bound(module, (4,), box, rows, "ALPHA-CROWN") - bound(module, (4,), box, rows, "CROWN")
    assert gain.min() >= -1e-12 and (gain > 1e-3).float().mean() > 0.8


PEER_MODULES = {
    "dense": lambda: (dense(5, 20, 20, 20, 3), (5,)),
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(1, 3, 4, 2, 1),
            norm(nn.BatchNorm2d, 3),
            nn.ReLU(),
            nn.Conv2d(3, 4, 2, 2),
            nn.ReLU(),
            nn.Flatten(),
            dense(16, 8, 3),
        ),
        (1, 8, 8),
    ),
    "residual": lambda: (
        Function(
            lambda self, x: self.c((self.b(h := self.a(x)) + h).relu()),
            a=dense(4, 8, 8),
            b=dense(8, 8, 8),
            c=nn.Linear(8, 3),
        ),
        (4,),
    ),
}


@pytest.fixture(scope="module")
def lirpa():
    import_module("auto_lirpa_shim")
    return import_module("auto_LiRPA")


OPTIONS = {"sparse_features_alpha": False, "conv_mode": "matrix"}


def peer_bound(lirpa, module, shape, box, method, rows=None):
    lower, upper = box.lower.view(-1, *shape), box.upper.view(-1, *shape)
    points = lirpa.BoundedTensor(lower, lirpa.PerturbationLpNorm(x_L=lower, x_U=upper))
    bounded = lirpa.BoundedModule(module.eval(), lower[:1], bound_opts=dict(OPTIONS))
    return bounded.compute_bounds((points,), C=rows, method=method, bound_upper=False)[0]


@needs_lirpa
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PEER_MODULES)
@pytest.mark.parametrize("method", METHODS[:3])
def test_bounds_match_auto_lirpa_or_are_tighter(lirpa, name, method):
    torch.manual_seed(0)
    module, shape = PEER_MODULES[name]()
    box, rows = boxes(shape, 8, dtype=torch.float32), torch.randn(8, 4, 3)
    gain = bound(module, shape, box, rows, method) - peer_bound(lirpa, module, shape, box, method, rows)
    assert gain.min() >= -1e-4 and (name == "residual" or gain.max() <= 1e-4)


@needs_lirpa
@pytest.mark.filterwarnings("ignore")
def test_the_relu_head_runs_inside_auto_lirpa(lirpa, load):
    torch.manual_seed(0)
    spec, module = load("input x[2]\noutput y[3]\nproperty p { require argmax(y) != 0 and y[1] < 2 }"), dense(2, 8, 3)
    point, box = torch.randn(3, 2), boxes((2,), 3, dtype=torch.float32)
    whole = nn.Sequential(module, spec.head(relu=True).float())
    torch.testing.assert_close(
        peer_bound(lirpa, whole, (2,), Interval(point, point), "CROWN"), spec.head()(module(point))
    )
    assert (peer_bound(lirpa, whole, (2,), box, "CROWN") <= whole(box.centre)).all()


@needs_lirpa
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS[:3])
def test_auto_lirpa_as_the_engine_gives_the_same_loss_and_gradient(lirpa, load, method):
    spec, results = load("input x[2] in [-1, 1]\noutput y[2]\nproperty p { require abs(y) <= 0.1 }"), []
    for options in ({}, {"engine": "auto_lirpa", "bound_opts": OPTIONS}):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(2, 4), norm(nn.BatchNorm1d, 4), nn.ReLU(), dense(4, 8, 2))
        loss = spec.loss(module, method, **options)()
        results.append([loss, *torch.autograd.grad(loss, list(module.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def _branching(self, x):
    return x if x.sum() > 0 else -x


def _swallowing(self, x):
    try:
        return x.tanh()
    except Exception:
        return x


def _masking(self, x):
    padded = torch.full((1, 3), -torch.inf)
    padded[:, :2] = x
    return padded.amax(1).expand(1, 2)


def _leaking(self, x):
    return x * (2 if x.tolist()[0][0] > 0.999 else 1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh())), r"`tanh` in `1.0` \(Tanh\)"),
        (Function(lambda self, x: x * x), "`mul` in Function.forward: its factor or weight depends on the input"),
        (Function(_branching), "cannot bound `gt`"),
        (Function(_leaking), "`tolist`.*Python code reads"),
        (Function(lambda self, x: x + torch.randn(2)), "it is random"),
        (Function(lambda self, x: x.long().float()), "has the type torch.int64"),
        (Function(lambda self, x: x.half().float()), "has the type torch.float16"),
        (Function(lambda self, x: x[:, x.max(1).indices].expand(1, 2)), "position of a maximum"),
        (Function(lambda self, x: torch.tensor([[x[0, 0], x[0, 1]]])), "`tensor`.*Python code reads"),
        (Function(lambda self, x: torch.FloatTensor([[x[0, 0], x[0, 1]]])), "Python code reads|no torch operation"),
        (Function(lambda self, x: x + next(self.calls), calls=itertools.count()), "no torch operation shows"),
        (Function(_swallowing), "`tanh`"),
        (Function(_masking), "or an infinity"),
        (nn.Linear(3, 2), r"fails on an input of shape \[1, 2\]"),
    ],
)
def test_an_unsupported_operation_is_named_with_its_place(load, module, message):
    with pytest.raises(propc.PropcError, match=message):
        load("input x[2] in [0, 1]\noutput y[2]\nproperty p { require y <= 9 }").loss(module)


def test_a_module_is_certified_and_refuted_as_it_is(load):
    module, shape = build("pooling")
    highest = outputs(module, shape, torch.rand(20_000, 25).double().round() * 0.1).max().item()
    text = "input x[1, 5, 5] in [0, 0.1]\noutput y[8]\nproperty p {{ require y <= {} }}"
    assert propc.certify(load(text.format(highest + 0.1)), module, attack=False, timeout=60).certified
    witness = propc.certify(load(text.format(highest - 1e-3)), module).counterexample
    assert outputs(module, shape, torch.tensor(witness.model_input)).max() > highest - 1e-3


def test_a_hidden_tensor_is_a_submodules_result(load):
    module = nn.Sequential(nn.Linear(1, 1), nn.ReLU(True), nn.Linear(1, 1))
    module[0].weight.data.fill_(2), module[0].bias.data.fill_(-1)
    spec = load('input x in [0, 1]\noutput y\nhidden h "0"\nproperty p { require abs(h) <= 3 }')
    assert spec.bounds(module)["p"].tolist() == [2, 2]


def test_derived_weights_keep_the_modules_precision_and_buffers_stay_live(load):
    module = Function(lambda self, x: x * (self.w <= 0.1) * self.mask, w=nn.Parameter(torch.tensor([0.1])))
    module.register_buffer("mask", torch.tensor([False]))
    spec = load("input x in [0, 1]\noutput y\nproperty p { require y <= 0.5 }")
    penalty = spec.loss(module)
    assert penalty.minimum_lower_bound() == 0.5
    module.mask.fill_(True)
    assert penalty.minimum_lower_bound() == -0.5 == spec.bounds(module)["p"].item()
