import itertools
from fractions import Fraction

import numpy as np
import pytest
from helpers import exact_forward, mlp, random_layers, run, torch_bounds
from hypothesis import given
from hypothesis import strategies as st

from propc.compiler.layers import fold_layers
from propc.compiler.model import Model
from propc.runtime.bounds.box_bounds import BoxBounds
from propc.runtime.bounds.kernel import data

METHODS = "IBP", "CROWN-IBP", "CROWN"

seeds = st.integers(0, 10**6)
sizes = st.lists(st.integers(1, 19), min_size=2, max_size=6)


def random_boxes(seed, inputs, count=6):
    random = np.random.default_rng(seed)
    centres, radii = random.normal(size=(count, inputs)), 10.0 ** random.uniform(-3, 0.3, (count, inputs))
    return centres - radii, centres + radii * (random.random((count, inputs)) > 0.1)


def samples(lower, upper, count=300):
    """Uniform points, points on faces and corners."""
    shares = np.clip(np.random.default_rng(0).random((count, len(lower))) * 3 - 1, 0, 1)
    return np.clip(lower + shares * (upper - lower), lower, upper)


def kernel_bounds(model, lower, upper, rows, clauses):
    kernel = BoxBounds(fold_layers(Model(model, "m").net).followed_by(None, rows, np.zeros(len(rows))), clauses)
    states, bounds = kernel.nothing_known(len(lower))
    return kernel(lower, upper, np.ones(bounds.shape, bool), states, bounds).bounds


def test_values_worked_out_on_paper():
    # y = relu(x) - relu(x) on [-1, 3]. The chord is 0.75 (x + 1), and the lower line is x.
    model, box = mlp([([[1], [1]], [0, 0]), ([[1, -1]], [0])]), (np.array([[-1.0]]), np.array([[3.0]]))
    assert [torch_bounds(model, *box, np.eye(1), method).item() for method in METHODS] == [-3, -1, -1]
    # The best lower line is 0.75 x.
    assert -0.8 < kernel_bounds(model, *box, np.eye(1), [[0]]).item() <= -0.75


@given(seeds, sizes)
def test_every_method_encloses_sampled_outputs(seed, sizes):
    model = mlp(random_layers(seed, sizes), np.float64)
    lower, upper = random_boxes(seed, sizes[0])
    rows = np.random.default_rng(seed).normal(size=(11, sizes[-1]))
    values = np.array([run(model, x=samples(*box)) @ rows.T for box in zip(lower, upper, strict=True)])
    for method in METHODS:
        assert (torch_bounds(model, lower, upper, rows, method) <= values.min(axis=1) + 1e-9).all()
    clauses = [[row] for row in range(11)] + [[0, 1], [2, 3, 4], list(range(11))]
    lowest = np.array([values[:, :, clause].max(axis=2).min(axis=1) for clause in clauses]).T
    assert (kernel_bounds(model, lower, upper, rows, clauses) <= lowest + 1e-13).all()


@given(seeds, st.tuples(st.integers(1, 9), st.integers(1, 19), st.integers(1, 4)))
def test_the_kernel_is_at_least_as_tight_as_crown_on_one_hidden_layer(seed, sizes):
    model = mlp(random_layers(seed, sizes))
    lower, upper = random_boxes(seed, sizes[0])
    rows = np.random.default_rng(seed).normal(size=(3, sizes[-1]))
    crown = torch_bounds(model, lower, upper, rows, "CROWN")
    found = kernel_bounds(model, lower, upper, rows, [[0], [1], [2], [0, 1, 2]])
    assert (found >= np.column_stack([crown, crown.max(axis=1)]) - 1e-9).all()


def test_the_kernel_beats_crown_on_a_deep_network():
    model, (lower, upper) = mlp(random_layers(0, [4, 30, 30, 30, 1], 1.5)), random_boxes(0, 4, 50)
    shift = np.array([[-1.0], [1.0]])
    gain = kernel_bounds(model, lower, upper, shift, [[0], [1]]) - torch_bounds(model, lower, upper, shift, "CROWN")
    assert np.median(gain) >= -1e-9 and gain.mean() > 0.01


@given(seeds, st.sampled_from([1e-30, 1e-3, 1.0, 1e6]), st.sampled_from([0.0, 1e-15, 1e-9, 1e-3]))
def test_kernel_bounds_hold_in_exact_arithmetic(seed, scale, radius):
    """On tiny boxes the bound is tight, so it fails here unless rounding is allowed for."""
    layers = random_layers(seed, [2, 6, 6, 1], scale)
    centres = np.random.default_rng(seed).normal(size=(4, 2))
    lower, upper = centres - radius, centres + radius
    found = kernel_bounds(mlp(layers), lower, upper, np.array([[1.0], [-1.0]]), [[0], [1]])
    for bounds, *ends in zip(found, lower, upper, strict=True):
        values = [exact_forward(layers, corner)[0] for corner in itertools.product(*zip(*ends, strict=True))]
        assert Fraction(bounds[0]) <= min(values) and Fraction(bounds[1]) <= -max(values)


def test_neurons_beyond_the_room_for_gaps_stay_sound(monkeypatch):
    monkeypatch.setattr(data, "_MOST_GAPS", 3)
    model, (lower, upper) = mlp(random_layers(0, [2, 30, 30, 1], 2)), (np.full((1, 2), -2.0), np.full((1, 2), 2.0))
    values = run(model, x=samples(lower[0], upper[0], 5000))
    found = kernel_bounds(model, lower, upper, np.array([[1.0], [-1.0]]), [[0], [1]])[0]
    assert -np.inf < found[0] <= values.min() and -np.inf < found[1] <= -values.max()


def test_overflow_never_gives_a_positive_bound():
    model = mlp([([[1e300], [1e300]], [0, 0]), ([[1e300, -1e300]], [-1])], np.float64)
    with np.errstate(all="ignore"):
        assert not kernel_bounds(model, np.array([[-1e300]]), np.array([[1e300]]), np.eye(1), [[0]]).item() > 0


@pytest.mark.parametrize(("method", "expected"), [("ibp", -3), ("crown_ibp", -1), ("CROWN", -1)])
def test_bounds_from_the_api(load, method, expected):
    spec = load("input x in [-1, 3]\noutput y\nproperty p { require y >= 0 require y >= 0 or x >= -5 }")
    model = mlp([([[1], [1]], [0, 0]), ([[1, -1]], [0])])
    assert spec.bounds(model, method)["p"].tolist() == [expected, 4]
