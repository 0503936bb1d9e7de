"""Every weight that a module derives is enclosed, or else has no rule."""

import copy
from fractions import Fraction

import numpy as np
import pytest
import torch
from modules import Function, at_most, average, capture, is_certified, norm
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import propc
from propc.compiler.enclosure import Enclosure
from propc.compiler.evaluation import Evaluator
from propc.compiler.net import NoRule

pytestmark = pytest.mark.filterwarnings("ignore")


def deriving(derive, seed=0):
    """It adds a constant, which it derives from a parameter of 3 by 3, to its first input."""
    weight = torch.randn(3, 3, generator=torch.Generator().manual_seed(seed))
    return Function(lambda self, x: x[0, 0] + derive(self.w), w=nn.Parameter(weight))


def _in_place(w):
    result = w.clone()
    result[0] *= 0.1
    result[[1], [2]] = w[0, 0] / 3
    result.t()[1].add_(w[2], alpha=0.3)
    return result


def _iterated(w):
    for _ in range(4):
        w = 0.5 * w + 0.01 * w @ w.T
    return w


ROUNDED = {
    "product": lambda w: w @ w.T,
    "vectors": lambda w: w @ w[0] + w[1] @ w[2] + torch.vdot(w[0], w[1]),
    "stacks": lambda w: w[None] @ w[None],
    "addmm": lambda w: torch.addmm(w[0], w, w, alpha=0.3, beta=0.7) + functional.linear(w, w, w[0]),
    "arithmetic": lambda w: (0.1 - w) * w / 3 - w.T / (w.abs() + 1),
    "softplus": lambda w: functional.softplus(w) + functional.softplus(30 * w, beta=0.7),
    "functions": lambda w: w.exp() + w.tanh() + w.sigmoid() + w.sin() + w.cos() + w.erf() + w.abs().log(),
    "roots": lambda w: w.abs().sqrt() + w.abs().rsqrt() + w.reciprocal(),
    "powers": lambda w: w**2 + w**3 + w.abs() ** 0.5 + w**-2 + w.abs() ** 0.3 + 2**w,
    "sums": lambda w: w.sum(0) + w.mean() + w.cumsum(1) + w[0, 0].sum(0) + w.mean((0, 1), keepdim=True),
    "norms": lambda w: functional.normalize(w) + w.norm(1) + torch.linalg.vector_norm(w, torch.inf, 0),
    "signed powers": lambda w: w**5 + w**-3 + w ** torch.arange(3) + w.relu() ** 1.5 + (w / 3).relu().sqrt(),
    "softmax": lambda w: w.softmax(1) + w[0, 0].softmax(0),
    "log softmax": lambda w: w.log_softmax(0),
    "exponential units": lambda w: functional.elu(w, 0.7) + functional.selu(w) + functional.celu(w / 3, 0.3),
    "gates": lambda w: functional.gelu(w) + functional.gelu(w, approximate="tanh") + functional.silu(w / 3),
    "activations": lambda w: functional.leaky_relu(w) + functional.leaky_relu(w / 3, 0.2) + functional.mish(w),
    "angles": lambda w: (w / 3).tan() + w.atan() + (w / 3).asin() + (w / 3).acos() + w.sinh() + w.cosh() + w.asinh(),
    "layer norm": lambda w: functional.layer_norm(w, (3, 3)) + functional.layer_norm(w.T, (3, 3), w, w, 0.1),
    "products": lambda w: w.prod() + (w / 3).prod(0) + w.cumprod(1),
    "extremes": lambda w: (w / 3).amax(0) + (w / 3).min(1).values + torch.maximum(w / 3, w.T) + (w / 3).relu(),
    "clamps": lambda w: w.clamp(-0.1, 0.3) + functional.hardtanh(w / 3) + w.clamp(min=0.7),
    "moves": lambda w: functional.pad(torch.cat([w / 3, w]).flip(0)[[0, 4]].T.triu(), (1, 0), value=0.1),
    "where": lambda w: torch.where(w / 3 > 0.1, w, -0.1).masked_fill(w < 0, 0.3),
    "in place": _in_place,
    "iterated": _iterated,
    "ranges": lambda w: torch.linspace(-1, 0.7, 6, dtype=w.dtype) + torch.arange(0, 0.55, 0.1, dtype=w.dtype),
    "fills": lambda w: w.new_full((2,), 0.1),
    "Python number": lambda w: 0.1,
}
EXACT = {
    "stored": lambda w: w.T,
    "abs": lambda w: -w.abs().relu(),
    "mask": lambda w: w * (w > 0) * 2,
    "decided": lambda w: (w / 3).sign() + (w / 3).round() + (w / 3 > 0.1) + (w / 3 != 0) + (w * 3.3).long(),
    "indices": lambda w: w[(w / 3).argmax(0)] * (w / 3).min(1).indices.clamp(max=1),
    "largest": lambda w: torch.zeros(9).scatter(0, w.abs().flatten().topk(3).indices, 1) * w.flatten(),
    "whole numbers": lambda w: torch.arange(3) * 2 + torch.eye(3) + torch.ones(3) / 4,
    "wider type": lambda w: w.double(),
}


def constant_of(module):
    network = capture(module).net
    (name,) = network.weights
    return Enclosure.of(network.weights[name], network.inexact.get(name))


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("seed", range(3))
def test_a_derived_weight_is_its_real_value_with_an_error_that_covers_torchs(name, seed):
    module = deriving(ROUNDED[name], seed)
    found = constant_of(module)
    real, as_run = (
        np.asarray(torch.as_tensor(ROUNDED[name](w.data), dtype=w.dtype)) for w in (module.w.double(), module.w)
    )
    np.testing.assert_allclose(found.value, real, rtol=1e-11, atol=1e-13)
    assert found.roundings and (np.abs(as_run - found.value) <= found.radius).all()
    assert found.radius.max() <= 1e-3 * np.abs(real).max()


@pytest.mark.parametrize("name", EXACT)
def test_a_weight_that_nothing_rounds_is_exact(name):
    module = deriving(EXACT[name])
    found = constant_of(module)
    assert not found.roundings and np.array_equal(found.value, EXACT[name](module.w.data))


class LowRank(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(len(layer.weight), 2)), nn.Parameter(torch.randn(2, 2))

    def forward(self, weight):
        return weight + 0.1 * self.a @ self.b


LAYERS = {
    "weight norm": parametrizations.weight_norm,
    "whole weight norm": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "weight norm by columns": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "old weight norm": nn.utils.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "low rank": lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", LowRank(layer)),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 1),
    "batch norm": lambda layer: nn.Sequential(layer, norm(nn.BatchNorm1d, 1)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_derived_weights_is_decided_to_within_rounding(name):
    torch.manual_seed(0)
    module = LAYERS[name](nn.Linear(2, 1)).eval()
    corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    highest = module(corners).max().item()
    assert is_certified(module, highest + 1e-3) and not is_certified(module, highest - 1e-7)
    found = Evaluator(capture(module).net, np.float64).outputs(corners.numpy().T)
    np.testing.assert_allclose(found.T, module.double()(corners.double()).detach(), rtol=1e-12)
    assert is_certified(module, highest + 1e-3) and capture(module).net.dtype == np.float64


def test_no_proof_rests_on_one_order_of_a_sum(load):
    terms = nn.Parameter(torch.tensor([1e8, 3.0, -1e8]))
    module = Function(lambda self, x: x * (self.terms @ torch.ones(3)), terms=terms)
    for requirement in ("y <= 1", "y >= 2"):  # The sum is 3 over the reals, and 0 from left to right.
        spec = load(f"input x in [1, 1.1]\noutput y\nproperty p {{ require {requirement} }}")
        assert not propc.certify(spec, module, attack=False, timeout=2).certified


def test_a_real_proof_is_about_the_real_constant(load):
    module = Function(lambda self, x: x + ((self.w + 3) - self.w), w=nn.Parameter(torch.tensor([1e8])))
    assert module(torch.zeros(1)) == 0
    spec = load("input x in [0, 1]\noutput y\nproperty p { require y <= 2 }", arithmetic="real")
    assert not propc.certify(spec, module, attack=False, timeout=2).certified


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 0.1, lambda x: x / 0.1, lambda x: x.add(x, alpha=0.1), lambda x: functional.leaky_relu(x, 0.1)],
)
def test_a_python_number_keeps_its_value_and_counts_as_rounded(function):
    network = capture(Function(lambda self, x: function(x))).net
    assert network.inexact.keys() == network.weights.keys()
    assert {float(weight.max()) for weight in network.weights.values()} <= {0.1, 0.9, float(1 / Fraction(0.1))}


def test_a_float32_constant_makes_a_float64_proof_one_for_float32():
    module = Function(lambda self, x: self.layer(x) + torch.ones(1) / 3, layer=average().double())
    assert capture(module).net.dtype == np.float32 and capture(copy.deepcopy(module.layer)).net.dtype == np.float64


def _cancelled(w):
    return (w[0, 0] + 1e8) - 1e8


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda w, x: x @ torch.linalg.inv(w)[:2], "`linalg_inv_ex` in Function.forward"),
        (lambda w, x: x + torch.lgamma(w[0, 0]), "`lgamma` in Function.forward: the rounding error"),
        (lambda w, x: x + (w[0, 0].half() * 3.1).float(), "it rounds to torch.float16"),
        (lambda w, x: x + (_cancelled(w) > 0.5), "`gt`.*depends on how a constant is rounded"),
        (lambda w, x: x + _cancelled(w).floor(), "`floor`.*depends on how"),
        (lambda w, x: x[:, _cancelled(w).long()], "`_to_copy`.*depends on how"),
        (lambda w, x: x[:, torch.stack([_cancelled(w), w[0, 1]]).argmax()[None]], "`argmax`.*depends on how"),
        (lambda w, x: torch.where(_cancelled(w) > 0.5, x, 0), "`gt`.*depends on how"),
        (lambda w, x: x if _cancelled(w) > 0.5 else -x, "`gt`.*depends on how"),
        (lambda w, x: x * len(_cancelled(w).nonzero()), "`nonzero`"),
        (lambda w, x: x + (torch.tensor(0.1) <= 0.1), "`le`.*depends on how"),
        (lambda w, x: x * (torch.ones(()) / 3).item(), "`item`.*the result of rounding"),
        (lambda w, x: x[:, torch.ones(2).topk(1).indices], "`topk`"),
    ],
)
def test_a_weight_without_an_enclosure_trains_but_has_no_rule(term, reason):
    weight = nn.Parameter(torch.tensor([[1.0, 2, 0], [0, 1, 3], [2, 0, 1]]))
    module = Function(lambda self, x: term(self.w, x).sum() + self.w[0, 0], w=weight)
    at_most(-99).loss(module)().backward()
    assert weight.grad.any()
    with pytest.raises(NoRule, match=reason):
        _ = capture(module).net
    assert propc.certify(at_most(99), module, attack=False, timeout=2).outcome == "unknown"
