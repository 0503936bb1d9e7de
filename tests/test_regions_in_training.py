"""Bounds, losses and attacks on regions that no box expresses, against brute force."""

import itertools
import json
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import strategies
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from modules import dense
from scipy.optimize import linprog
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import propc
from propc.compiler.system import Models
from propc.runtime.bounds.propagation import METHODS
from propc.runtime.bounds.simplex import dual_simplex
from propc.runtime.training.cells import Partition, Refinement
from propc.runtime.training.draws import Draw
from propc.runtime.training.region_bounds import VACUOUS
from propc.runtime.training.strategies import STRATEGIES, strategy_named
from propc.runtime.training.targets import Engine, targets_of
from propc.runtime.training.views import View

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|Exp-IBP)")

PENALTIES = [name for name in STRATEGIES if name != "GLS"]
ONE_HOT = "sum(h) == 1 and forall i in range(3): h[i] == 0 or h[i] == 1"
HEADER = "input h[3] in [0, 1]\noutput y\n"
# Each has the margin -5 for a model that always gives 5.
COUPLED = {
    "simplex": "{ assume sum(h) == 1 require y < 0 }",
    "half-space": "{ assume h[0] <= h[1] require y < 0 }",
    "strict": "{ assume h[0] < h[1] and h[1] != h[2] require y < 0 }",
    "no float32": "{ assume h[0] + h[1] == 0.1 and 3 * h[0] == h[2] + h[1] require y < 0 }",
    "one-hot": f"{{ assume {ONE_HOT} require y < 0 }}",
    "monotone": "{ runs a, b assume a.h <= b.h require a.y + b.y < 5 }",
    "close": "{ runs a, b assume abs(a.h - b.h) <= 0.01 require b.y < 0 }",
    "family": "for i in range(3) { assume h[0] + h[1] == i / 4 require y < 0 }",
    "moving union": "for i in range(3) { assume abs(h - i / 8) <= 0.01 or abs(h - i / 4) <= 0.01 require y < 0 }",
    "implies": "{ require sum(h) == 1 implies y < 0 }",
    "one-hot guard": f"{{ require y < 9 and (({ONE_HOT}) implies y < 0) }}",
    "input row": "{ require h[0] > 0.001 or y < 0 }",
    "nested guards": "{ assume h[0] <= h[1] require h[2] == 0.3 implies (y > 0 and (sum(h) == 1 implies y < 0)) }",
    "pieces": "{ require (sum(h) == 1 and y < 0) or (sum(h) != 1 and y > 0) }",
}


def constant(value, inputs=3):
    model = nn.Linear(inputs, 1)
    nn.init.zeros_(model.weight), nn.init.constant_(model.bias, value)
    return model


def linear(weights, bias):
    model = constant(bias, len(weights))
    model.weight.data = torch.tensor([weights])
    return model


def target_of(spec, model):
    (target,) = targets_of(spec.compiled, Models(spec.compiled, model), Engine(), in_model_units=True)
    return target


def wrapped(model, spec, **options):
    inputs = next(model.parameters()).shape[1]
    wrapper = propc.PropertyModelWrapper(model, (inputs,), spec, lambda y, _: 0 * y.sum(), 1, progress=False, **options)
    return wrapper, DataLoader(TensorDataset(torch.zeros(1, inputs), torch.zeros(1)))


@pytest.mark.parametrize("name", COUPLED)
def test_a_violation_costs_its_margin_with_every_method(load, name):
    torch.manual_seed(0)
    spec, model = load(f"{HEADER}property p {COUPLED[name]}"), constant(5)
    for method in PENALTIES:
        penalty = spec.loss(model, method)
        loss = penalty()
        # Some attacks go to where another comparison applies.
        share = 0.2 if name in ("pieces", "nested guards", "one-hot guard") and method not in PENALTIES[:3] else 1
        assert 4.999 * share <= loss.item() <= 5.002, method
        assert torch.autograd.grad(loss, model.bias)[0] >= 0.999 * share, method
        assert penalty.minimum_lower_bound() == pytest.approx(-5)
    for method in METHODS:
        assert all(bounds.min() == pytest.approx(-5) for bounds in spec.bounds(model, method).values())


@pytest.mark.parametrize("name", COUPLED)
def test_refinement_does_not_dilute_the_loss(load, name):
    torch.manual_seed(0)
    penalty = load(f"{HEADER}property p {COUPLED[name]}").loss(constant(5), split_count=64)
    for _ in range(8):
        penalty.refine()
    assert penalty.minimum_lower_bound() == pytest.approx(-5)
    # The rest of the region keeps a share of the draws beside each guard.
    has_guards = "assume" not in COUPLED[name] or name == "nested guards"
    assert penalty() > (1 if has_guards else 5)


@pytest.mark.parametrize("method", STRATEGIES)
def test_the_wrapper_trains_and_reports_the_requirements_margin(load, method, tmp_path):
    model = constant(5)
    spec = load(f"{HEADER}property p {{ assume {ONE_HOT} require y < 0 }}")
    wrapper, loader = wrapped(model, spec, training_method=method, refinement=True)
    wrapper.train_model(loader)
    assert wrapper.history[0]["property_loss"] == pytest.approx(5, abs=0.02) and model.bias < 5
    assert wrapper.history[0]["minimum_lower_bound"] == pytest.approx(model(torch.eye(3)).max().item() * -1, abs=0.01)
    report = wrapper.certify_properties(results_path=tmp_path / "results")
    for cell in report["cells"]:
        if sum(cell["lower"]) <= 1 <= sum(cell["upper"]):
            assert cell["outcome"] == "violated" and cell["lower_bounds"][0] < -4.9
        else:
            assert cell["outcome"] == "certified" and cell["lower_bounds"] == [VACUOUS]
    assert json.loads((tmp_path / "results" / "report.json").read_text()) == report


def test_a_union_too_large_for_boxes(load):
    rows = " or ".join(f"c[f] == {row}" for row in np.eye(4, dtype=int).tolist())
    spec = load(
        f"input c[8, 4] in [0, 1]\noutput y\nproperty p {{ assume forall f in range(8): {rows} require y < 0 }}"
    )
    model = nn.Sequential(nn.Flatten(), linear([0.0] * 24 + [1, 2, 3, 4, 4, 3, 2, 1], -3))
    for method in ("IBP", "CROWN", "PGD"):
        assert spec.loss(model, method)().item() == pytest.approx(5.001)


POLYTOPE = """
(declare-const X_0 Real) (declare-const X_1 Real) (declare-const Y_0 Real)
(assert (>= X_0 0)) (assert (<= X_0 1)) (assert (>= X_1 0)) (assert (<= X_1 1))
(assert (<= (+ X_0 X_1) 1)) (assert (>= Y_0 0))
"""


class Boxes(list):
    def to_dict(self):
        return {}


@pytest.mark.parametrize("method", STRATEGIES)
def test_cells_of_a_data_set_count_where_they_meet_the_polytope(load, method):
    spec = propc.load_vnnlib_property(load(POLYTOPE).path)
    for corner, loss in ((0.25, 5), (0.75, 0)):
        boxes = Boxes([propc.Box([corner, corner], [1, 1])])
        model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), constant(5, 4))
        wrapper, loader = wrapped(model, spec, training_method=method, property_dataset=boxes)
        wrapper.train_model(loader)
        assert wrapper.history[0]["property_loss"] == pytest.approx(loss, rel=0.01, abs=1e-30)
        assert (model[2].bias < 5) == bool(loss)


@pytest.mark.skipif(not find_spec("auto_LiRPA"), reason="auto_LiRPA is not installed")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", PENALTIES[:3])
def test_auto_lirpa_as_the_engine(load, method):
    import_module("auto_lirpa_shim")
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), constant(5, 4))
    spec = load(f"{HEADER}property p {COUPLED['one-hot']}")
    penalty = spec.loss(model, method, engine="auto_lirpa")
    for _ in range(3):
        penalty.refine()
    loss = penalty()
    assert loss.item() == pytest.approx(5.001) and torch.autograd.grad(loss, model[2].bias)[0] == pytest.approx(1)
    wrapper, loader = wrapped(model, spec, training_method=method, engine="auto_lirpa")
    wrapper.train_model(loader)
    assert wrapper.history[0]["property_loss"] == pytest.approx(5.001) and model[2].bias < 5


@pytest.mark.parametrize(
    ("assumption", "lower", "upper"),
    [
        ("h[0] < h[1]", [0.5, 0, 0], [1, 0.5, 1]),
        ("sum(h) == 1", [0.4, 0.4, 0.4], [1, 1, 1]),
        ("h[0] + h[1] >= 1.9 or sum(h) == 2.8", [0, 0, 0], [0.9, 0.9, 0.9]),
        ("h[0] < h[1] and h[1] < h[2] and (h[2] < h[0] or h[0] > 0.9)", [0, 0, 0], [0.8, 1, 1]),
    ],
)
@pytest.mark.parametrize("loss", ["hinge", "cross_entropy"])
def test_a_cell_with_no_point_of_the_region_costs_nothing(load, assumption, lower, upper, loss):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), constant(5, 4))
    target = target_of(load(f"{HEADER}property p {{ assume {assumption} require y < 0 }}"), model)
    draw = Draw(target, np.array([lower], float), np.array([upper], float), np.zeros(1, np.int64))
    for method in PENALTIES:
        term = strategy_named(method, {"loss": loss}).term(View(draw, for_loss=True), 1e-3)
        assert term < 1e-30 and torch.autograd.grad(term, model[2].bias)[0] == 0, method


@pytest.mark.parametrize("method", PENALTIES)
@pytest.mark.parametrize("assumption", ["true", "h[0] <= h[1]"])
def test_opposite_branches_do_not_cancel_the_gradient(load, method, assumption):
    spec = load(f"{HEADER}property p {{ assume {assumption} require abs(y) >= 1 }}")
    for model in (constant(0), linear([0.0, 0, 1], -0.25)):
        torch.manual_seed(0)
        loss = spec.loss(model, method, batch_size=1)()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        assert loss > 0.5 and nn.utils.get_total_norm(gradients) > 0.01


@pytest.mark.parametrize("method", PENALTIES)
@pytest.mark.parametrize("name", ["simplex", "implies"])
def test_a_weight_that_is_not_finite_shows(load, method, name):
    model = linear([1.0, 1, 1], -9)
    penalty = load(f"{HEADER}property p {COUPLED[name]}").loss(model, method)
    model.weight.data[0, 0] = torch.nan
    assert penalty().isnan()
    with pytest.raises(propc.PropcError, match="not finite"):
        penalty.minimum_lower_bound()


def test_the_gradient_is_taken_at_the_worst_point_of_the_region(load):
    model = linear([1.0, 3, 2], 0)
    load(f"{HEADER}property p {COUPLED['simplex']}").loss(model)().backward()
    torch.testing.assert_close(model.weight.grad, torch.tensor([[0.0, 1, 0]]))


@given(st.integers(0, 10**6))
def test_the_simplex_method_agrees_with_highs(seed):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(1, 12, 2)
    matrix, offsets = random.integers(-2, 3, (rows, columns)) / 2, random.integers(-2, 4, rows) / 2
    lower = random.integers(-1, 1, columns).astype(float)
    upper = lower + random.integers(0, 3, columns)
    costs = np.eye(columns)[-1]
    expected = linprog(costs, -matrix, offsets, bounds=list(zip(lower, upper, strict=True)))
    is_infeasible, point, multipliers = dual_simplex(matrix.copy(), offsets, lower, upper)
    slopes = (0 if is_infeasible else costs) - multipliers @ matrix
    dual_bound = np.minimum(slopes * lower, slopes * upper).sum() - multipliers @ offsets
    assert is_infeasible == (expected.status == 2)
    if is_infeasible:
        assert dual_bound > 0
    else:
        assert [point[-1], dual_bound] == pytest.approx([expected.fun] * 2, abs=1e-9)
        assert (matrix @ point + offsets > -1e-9).all()


# Eighths meet the lines of the random formulas exactly.
GRID = np.array(list(itertools.product(np.arange(-16, 17) / 8, repeat=2)))


def holds(tree, values):
    if tree[0] in strategies.COMPARE:
        return strategies.truth(tree, values)
    terms = [holds(term, values) for term in tree[1]]
    return {"and": np.all(terms, axis=0), "or": np.any(terms, axis=0), "not": ~terms[0]}[tree[0]]


def random_problem(load, assumption, requirement, seed, sizes):
    """The spec, the model, its cells after some splits, and which points of the grid lie in the region."""
    is_inside = holds(assumption, GRID.T)
    assume(is_inside.any())
    torch.manual_seed(seed)
    spec, model = load(strategies.prop_text(requirement, assumption)), dense(*sizes).double()
    cells = Partition([target_of(spec, model)])
    for _ in range(seed % 4):
        cells.refine(np.zeros(len(cells)), Refinement())
    return spec, model, next(cells.every()), is_inside


def in_cells(draw):
    return ((draw.lower[:, None] <= GRID) & (draw.upper[:, None] >= GRID)).all(axis=2)


ASSUMPTIONS = strategies.formulas(range(2), max_leaves=6)


@given(ASSUMPTIONS, strategies.formulas(max_leaves=6), st.integers(0, 999))
def test_bounds_are_below_the_margins_and_violations_cost_loss(load, assumption, requirement, seed):
    spec, model, draw, is_inside = random_problem(load, assumption, requirement, seed, (2, 6, 6, 3))
    outputs = model(torch.from_numpy(GRID)).detach()
    # The head of a spec without the assumption gives the requirements' own margins.
    head = load(strategies.prop_text(requirement)).head()
    margins = head(outputs, torch.from_numpy(GRID)).numpy()
    assume(spec.compiled.properties[0].cases[0].region.shared is None)
    counted = in_cells(draw) & is_inside
    lowest = np.where(counted[:, :, None], margins, np.inf).min(axis=1)
    is_violated = (counted & ~holds(requirement, np.hstack([GRID, outputs]).T)).any(axis=1)
    for method in METHODS:
        assert (View(draw).lower_margins(method).detach().numpy() <= lowest + 1e-9).all()
        assert (View(draw, for_loss=True).lower_margins(method).amin(1)[is_violated] <= 1e-9).all()


def polytopes(tree, negated=False):
    """The formula in disjunctive normal form: lists of `(slopes, offset, strict)`."""
    if tree[0] in strategies.COMPARE:
        sign = (1 if tree[0][0] == ">" else -1) * (-1 if negated else 1)
        slopes = np.array([tree[1].get(variable, 0) for variable in range(2)])
        return [[(sign * slopes, -sign * float(tree[2]), (len(tree[0]) == 1) != negated)]]
    parts = [polytopes(term, negated != (tree[0] == "not")) for term in tree[1]]
    if tree[0] != "not" and (tree[0] == "or") != negated:
        return [polytope for part in parts for polytope in part]
    return [list(itertools.chain(*choice)) for choice in itertools.product(*parts)]


def minimum(slopes, polytope, lower, upper):
    """Over the closure of a polytope that is not empty, and otherwise infinite."""
    matrix, offsets, strict = map(np.array, zip(*polytope, strict=True))
    bounds = list(zip(lower, upper, strict=True))
    room = linprog([0, 0, -1], np.column_stack([-matrix, strict]), offsets, bounds=[*bounds, (0, 1)])
    return linprog(slopes, -matrix, offsets, bounds=bounds).fun if room.status == 0 and room.fun < -1e-6 else np.inf


@given(strategies.formulas(range(2), max_leaves=5), st.integers(0, 999), st.booleans())
def test_a_linear_model_is_bounded_exactly(load, formula, seed, as_guard):
    everywhere, positive = (">=", {0: 1}, -2), (">", {2: 1}, 0)
    guarded = ("or", [("not", [formula]), positive])
    assumption, requirement = (everywhere, guarded) if as_guard else (formula, positive)
    spec, model, draw, _ = random_problem(load, assumption, requirement, seed, (2, 3))
    assume(draw.target.constraints and draw.target.system.shared[1] == 1 and len(draw.lower) < 6)
    slopes, bias = model[0].weight[0].tolist(), model[0].bias[0].item()
    bounds = View(draw, for_loss=True).lower_margins("CROWN").amin(1).tolist()
    # A cell is closed, also where the region's box is open.
    boxes = spec.compiled.properties[0].cases[0].region.boxes
    has_open_box = any((box.lower_open | box.upper_open).any() for box in boxes)
    for bound, lower, upper in zip(bounds, draw.lower, draw.upper, strict=True):
        expected = min(minimum(slopes, polytope, lower, upper) for polytope in polytopes(formula)) + bias
        expected = min(expected, VACUOUS)
        assert bound <= expected + 1e-8 if has_open_box else bound == pytest.approx(expected, abs=1e-8)


@given(ASSUMPTIONS, st.integers(0, 999), st.sampled_from([1, 0.1]))
def test_pgd_stays_in_the_region(load, assumption, seed, factor):
    _, _, draw, is_inside = random_problem(load, assumption, (">", {2: 1}, 0), seed, (2, 6, 3))
    assume(draw.target.constraints)
    view = View(draw, for_loss=True)
    points = strategy_named("PGD", {"pgd_region_factor": factor}).attack(view)[0].numpy()
    is_empty = view.regions.is_empty
    assert not (is_empty & (in_cells(draw) & is_inside).any(axis=1)).any()
    assert ((draw.lower - 1e-9 <= points) & (points <= draw.upper + 1e-9))[~is_empty].all()
    for point in points[~is_empty]:
        assert strategies.margin(assumption, point[draw.target.system.shared]) >= -1e-9


# Each is a task, a spec that it meets, and a point of the box at which the model must stay large.
TRAINED = {
    "half-space": (lambda h: h[:, 0] - h[:, 1], "assume h[0] <= h[1] require y <= 0.1", [1.0, 0, 0]),
    "implies": (lambda h: h[:, 0] - h[:, 1], "require h[0] <= h[1] implies y <= 0.1", [1.0, 0, 0]),
    "simplex": (lambda h: (h.sum(1) - 1) / 2, "assume sum(h) == 1 require abs(y) <= 0.1", [1.0, 1, 1]),
    "one-hot": (lambda h: (h.sum(1) - 1) / 2, f"assume {ONE_HOT} require y <= 0.1", [1.0, 1, 1]),
    "two runs": (lambda h: h.mean(1), "runs a, b assume a.h <= b.h require a.y <= b.y + 0.05", [1.0, 1, 1]),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "CROWN-IBP") for name in TRAINED), ("simplex", "CROWN"), ("simplex", "PGD"), ("half-space", "SABR")],
)
def test_training_succeeds_where_the_requirement_fails_on_the_rest_of_the_box(load, name, method):
    torch.manual_seed(0)
    task, body, outside = TRAINED[name]
    spec = load(f"{HEADER}property p {{ {body} }}")
    model, x = dense(3, 8, 1), torch.rand(256, 3)
    model[2].weight.data *= 5
    model[2].bias.data += 1
    assert propc.certify(spec, model).outcome == "violated"
    optimizer, penalty = torch.optim.Adam(model.parameters(), 2e-2), spec.loss(model, method, margin=0.02, batch_size=8)
    for _ in range(300):
        optimizer.zero_grad()
        ((model(x)[:, 0] - task(x)).square().mean() + 0.2 * penalty()).backward()
        optimizer.step()
    assert model(torch.tensor(outside)) > 0.7 and propc.certify(spec, model).certified
