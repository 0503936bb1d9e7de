"""Each strategy's loss and gradient, against a plain transcription of its formula for one hidden layer."""

import itertools

import numpy as np
import pytest
import torch
from modules import dense

import propc
from propc.compiler.system import Models
from propc.runtime.training.draws import Draw
from propc.runtime.training.smoothing import gradient_for
from propc.runtime.training.strategies import strategy_named
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import View

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|Exp-IBP)")

DELTA = 0.05
ROWS, OFFSETS = torch.tensor([[1.0, 0], [-1, 2]]).double(), torch.tensor([0.125, 0.5]).double()
LOWER = torch.tensor([[-1, -1], [0, 0.25], [-0.5, 0.5], [0.5, -1]]).double()
UPPER = LOWER + torch.tensor([[2, 1], [0.5, 0.25], [1, 0.125], [0.25, 1]])


@pytest.fixture
def model():
    torch.manual_seed(2)
    return dense(2, 12, 2).double()


def view_of(model, formula=None):
    y = propc.Outputs()
    formula = propc.And(y[0] >= -0.125, y[0] - 2 * y[1] <= 0.5) if formula is None else formula
    spec = propc.PropertySpec("p", formula, [propc.Box([-1, -1], [1, 1])]).compiled_for(model)
    (target,) = targets_of(spec, Models(spec, model), Engine(), in_model_units=True)
    return View(Draw(target, LOWER.numpy(), UPPER.numpy(), np.zeros(len(LOWER), np.int64)))


def first_layer(model, lower, upper):
    centre, radius = model[0]((lower + upper) / 2), (upper - lower) / 2 @ model[0].weight.abs().T
    return centre - radius, centre + radius


def ibp(model, lower=LOWER, upper=UPPER, retention=1.0):
    low, high = first_layer(model, lower, upper)
    rows, high = ROWS @ model[2].weight, torch.where((low < 0) & (high > 0), retention * high, high.relu())
    return low.relu() @ rows.relu().T - high @ (-rows).relu().T + ROWS @ model[2].bias + OFFSETS


def crown(model):
    low, high = (end[:, None] for end in first_layer(model, LOWER, UPPER))
    rows, chord = ROWS @ model[2].weight, high.relu() / (high.relu() + (-low).relu())
    slopes = rows * torch.where(rows > 0, (high > -low).double(), chord)
    linear, offsets = (
        slopes @ model[0].weight,
        slopes @ model[0].bias + (rows.clamp(max=0) * chord * (-low).relu()).sum(2),
    )
    lowest = (linear.relu() * LOWER[:, None] - (-linear).relu() * UPPER[:, None]).sum(2)
    return lowest + offsets + ROWS @ model[2].bias + OFFSETS


def exact(model, points):
    return model(points) @ ROWS.T + OFFSETS


def losses(margins, loss):
    return (DELTA - margins).relu().sum(1) if loss == "hinge" else (1 + (-margins).exp().sum(1)).log()


def pgd(model, loss, steps=8, restarts=1, size=0.5, decay=0.1, checkpoints=(), factor=1.0, stops=False):
    middle, half = (LOWER + UPPER) / 2, factor * (UPPER - LOWER) / 2
    seen = [middle]

    def badness(points):
        return -exact(model, points).amin(1) if loss == "hinge" else losses(exact(model, points), loss)

    for _ in range(restarts):
        seen.append(middle - half + 2 * half * torch.rand_like(middle))
        for step in range(steps):
            point = seen[-1].clone().requires_grad_()
            move = (
                size
                * half
                * decay ** sum(c <= step for c in checkpoints)
                * torch.autograd.grad(badness(point).sum(), point)[0].sign()
            )
            seen.append(torch.clamp(seen[-1] + move, middle - half, middle + half))
    chosen = []
    for cell in range(len(LOWER)):
        ranks = [(bool((exact(model, p)[cell] < 0).any()), badness(p)[cell].item()) for p in seen]
        first = next((k for k, rank in enumerate(ranks) if rank[0] and stops), None)
        chosen.append(seen[ranks.index(max(ranks)) if first is None else first][cell])
    return torch.stack(chosen)


def transcription(name, model, loss):
    def penalty(margins):
        return losses(margins, loss).mean()

    points = pgd(model, loss)
    intervals, attacked = ibp(model, retention=0.8), exact(model, points)
    reach, (low, high) = 0.3 * (UPPER - LOWER) / 2, first_layer(model, LOWER, UPPER)
    centre, area = torch.clamp(points, LOWER + reach, UPPER - reach), ((-low).relu() * high.relu() / 2).sum(1)
    return {
        "IBP": penalty(intervals),
        "CROWN": penalty(crown(model)),
        "CROWN-IBP": penalty(0.25 * crown(model) + 0.75 * ibp(model)),
        "PGD": penalty(attacked),
        "MTL-IBP": 0.25 * penalty(intervals) + 0.75 * penalty(attacked),
        "CC-IBP": penalty(0.25 * intervals + 0.75 * attacked),
        "Exp-IBP": penalty(intervals) ** 0.25 * penalty(attacked) ** 0.75,
        "SABR": penalty(ibp(model, centre - reach, centre + reach, 0.8)),
        "IBP-R": penalty(attacked) + 0.1 * (area * (attacked >= 0).all(1)).mean(),
        "GLS": penalty(ibp(model)),
    }[name]


RETAINING, BLENDING = {"relu_upper_retention": 0.8}, {"relu_upper_retention": 0.8, "alpha": 0.25}
OPTIONS = {
    "IBP": RETAINING,
    "CROWN": {},
    "CROWN-IBP": {"beta": 0.25},
    "PGD": {},
    "GLS": {"bound_method": "ibp"},
    "MTL-IBP": BLENDING,
    "CC-IBP": BLENDING,
    "Exp-IBP": BLENDING,
    "SABR": RETAINING | {"subselection_ratio": 0.3},
    "IBP-R": {"rho": 0.1, "regularisation_mask": True},
}


@pytest.mark.parametrize(("name", "loss"), list(itertools.product(OPTIONS, ["hinge", "cross_entropy"])))
def test_loss_and_gradient_match_the_formula(model, name, loss):
    strategy, view, results = strategy_named(name, OPTIONS[name] | {"loss": loss}), view_of(model), []
    for term in (lambda: strategy.term(view, DELTA), lambda: transcription(name, model, loss)):
        torch.manual_seed(0)
        value = term()
        results.append([value, *torch.autograd.grad(value, list(model.parameters()))])
    assert results[0][0] > 0 and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(*results)


def test_the_cells_hold_both_violations_and_safe_points(model):
    assert len(set((exact(model, pgd(model, "hinge")) < 0).any(1).tolist())) == 2


@pytest.mark.parametrize("stops", [False, True])
def test_pgd_controls(model, stops):
    names = "steps", "restarts", "step_size", "decay_factor", "decay_checkpoints", "region_factor", "early_stopping"
    values = 4, 2, 0.2, 0.5, [1, 3], 1.5, stops
    strategy, view = strategy_named("pgd", {f"pgd_{n}": v for n, v in zip(names, values, strict=True)}), view_of(model)
    torch.manual_seed(0)
    found = strategy.attack(view)[0]
    torch.manual_seed(0)
    torch.testing.assert_close(found, pgd(model, "hinge", *values))


def test_the_worked_values_of_both_losses():
    margins = torch.tensor([[0.5, -0.25]])
    assert strategy_named("IBP", {}).penalty(margins, 0.001).item() == pytest.approx(0.251)
    assert strategy_named("IBP", {"loss": "cross_entropy"}).penalty(margins, 9).item() == pytest.approx(1.061449)


def test_a_disjunction_is_bounded_by_a_mix_of_its_rows():
    model, y = torch.nn.Linear(2, 2).double(), propc.Outputs()
    model.weight.data, model.bias.data = torch.tensor([[1.0, 1], [-3, -3]]).double(), torch.tensor([0, 2.0]).double()
    # Three quarters of the first row and one quarter of the second make the constant 0.5.
    assert view_of(model, propc.Or(y[0] > 0, y[1] > 0)).lower_margins("CROWN")[0].item() == pytest.approx(0.5, abs=1e-3)


def quadratic(weight):
    return (weight**3).sum() + (weight**2).sum()


@pytest.mark.parametrize("estimator", ["rgs", "pgpe"])
def test_smoothing_matches_its_formula_and_restores_the_parameters(estimator):
    module = torch.nn.Linear(3, 1, bias=False).double()
    theta, options = module.weight.detach().clone(), {"estimator": estimator, "samples": 4, "sigma": 0.1}
    gradient = gradient_for(module, strategy_named("GLS", options | {"gradient_clip": 0.001}))
    torch.manual_seed(0)
    gradient.compute(lambda: quadratic(module.weight))
    torch.manual_seed(0)
    shifts = [0.1 * torch.randn_like(theta) for _ in range(4 if estimator == "rgs" else 2)]

    def clipped(vector):
        return vector * min(1, 0.001 / (vector.norm() + 1e-6))

    if estimator == "rgs":
        expected = sum(clipped(3 * (theta + d) ** 2 + 2 * (theta + d)) for d in shifts) / 4
    else:
        expected = clipped(sum(d * (quadratic(theta + d) - quadratic(theta - d)) for d in shifts) / 2)
        pulls = (
            ((quadratic(theta + d) + quadratic(theta - d)) / 2 - quadratic(theta)) * (d**2 - 0.01) / 0.1 for d in shifts
        )
        torch.testing.assert_close(gradient.sigmas[0].grad, sum(pulls) / 2)
        assert 0 < (gradient.sigmas[0] / 0.1 - 1).abs().max() <= 0.02 + 1e-12
    torch.testing.assert_close(module.weight.grad, expected)
    with pytest.raises(propc.PropcError, match="not finite"):
        gradient.compute(lambda: module.weight.sum() / 0)
    assert torch.equal(module.weight, theta)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("TAPS", {}, "does not train with `TAPS`"),
        ("crown", {"alpha": 0.5}, "CROWN has no option `alpha`"),
        ("crown_ibp", {"relu_upper_retention": 0.5}, "has no option"),
        ("MTL-IBP", {"alpha": 1.5}, "`alpha` must be from 0 to 1"),
        ("PGD", {"pgd_steps": 1.5}, "whole number"),
        ("GLS", {"estimator": "pgpe", "samples": 3}, "even number"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(propc.PropcError, match=message):
        strategy_named(name, options)


def test_carry_overs_from_classification_warn():
    with pytest.warns(UserWarning, match="experimental"):
        strategy_named("SABR", {})
