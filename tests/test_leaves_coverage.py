"""Coverage, against brute force and at scale."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from propc.runtime.leaves import coverage
from propc.runtime.leaves.artifact import Artifact, Box, Leaf
from propc.runtime.leaves.coverage import find_gap, inner_point
from propc.runtime.leaves.verdict import COVERAGE_EFFORT


def gap_in(root, lo, hi, effort=COVERAGE_EFFORT):
    pairs = zip(np.array(lo, float).tolist(), np.array(hi, float).tolist(), strict=True)
    leaves = tuple(Leaf(Box(*pair), [1.0], [0.0]) for pair in pairs)
    return find_gap(Artifact(Box(*np.array(root, float).tolist()), leaves), effort)


def is_covered(point, lo, hi):
    return ((np.array(lo) <= point) & (point <= np.array(hi))).all(axis=1).any()


def search_tree(count, size, seed=0):
    """The leaves of random splits of the unit cube."""
    random, lo, hi = np.random.default_rng(seed), np.zeros((1, size)), np.ones((1, size))
    while len(lo) < count:
        rows = random.permutation(len(lo))[: min(len(lo) // 2 + 1, count - len(lo))]
        axes, new_lo, new_hi = random.integers(size, size=len(rows)), lo[rows], hi[rows]
        cuts = lo[rows, axes] + (hi - lo)[rows, axes] * random.uniform(0.3, 0.7, len(rows))
        hi[rows, axes] = new_lo[np.arange(len(rows)), axes] = cuts
        lo, hi = np.vstack([lo, new_lo]), np.vstack([hi, new_hi])
    return (np.zeros(size), np.ones(size)), lo, hi


@settings(max_examples=250)
@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 30), st.sampled_from([1, 1 << 17]))
def test_coverage_agrees_with_trying_every_grid_point(seed, size, count, batch):
    random = np.random.default_rng(seed)
    root = np.zeros(size), random.choice([0, 2, 3, 3], size)
    lo, hi = np.sort(random.integers(-1, 5, (2, count, size)), axis=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coverage, "_BATCH_STEPS", batch)
        gap = gap_in(root, lo, hi)
    grid = list(map(np.array, product(*(np.arange(2 * end + 1) / 2 for end in root[1]))))
    assert (gap is None) == all(is_covered(point, lo, hi) for point in grid)
    if gap:
        assert Box(*root).contains(gap)
        assert not is_covered(np.array(inner_point(gap), float), lo, hi)


def test_a_pinwheel_has_no_clean_cut():
    lo, hi = [[0, 0], [2, 0], [1, 2], [0, 1], [1, 1]], [[2, 1], [3, 2], [3, 3], [1, 3], [2, 2]]
    assert gap_in([[0, 0], [3, 3]], lo, hi) is None
    assert gap_in([[0, 0], [3, 3]], lo[:4], hi[:4]) == Box([1, 1], [2, 2])


def test_a_gap_between_adjacent_floats_is_a_gap():
    after = math.nextafter(1, 2)
    (point,) = inner_point(gap_in([[0], [2]], [[0], [after]], [[1], [2]]))
    assert 1 < Fraction(point) < after


def test_both_zeros_are_one_point_and_no_dimension_is_a_box():
    assert gap_in([[-1], [1]], [[-1], [0.0]], [[-0.0], [1]]) is None
    assert gap_in([[], []], [[]], [[]]) is None


def test_a_hundred_thousand_leaves_take_a_small_part_of_the_limit():
    assert gap_in(*search_tree(100_000, 5), effort=COVERAGE_EFFORT // 20) is None


@pytest.mark.parametrize(("count", "size"), [(5000, 5), (100, 3000)])
def test_a_dropped_leaf_is_found(count, size):
    root, lo, hi = search_tree(count, size)
    assert gap_in(root, lo, hi) is None
    gap = gap_in(root, np.delete(lo, 77, 0), np.delete(hi, 77, 0))
    assert Box(lo[77], hi[77]).contains(gap)


def test_overlapping_leaves():
    root, lo, hi = search_tree(300, 4)
    margin = (hi - lo) * np.random.default_rng(1).uniform(0, 0.05, lo.shape)
    lo, hi = lo - margin, hi + margin
    assert gap_in(root, lo, hi) is None
    assert not is_covered(np.array(inner_point(gap_in(root, lo[1:], hi[1:])), float), lo[1:], hi[1:])


def test_slivers_of_overlap_in_many_dimensions_stay_cheap():
    root, lo, hi = search_tree(30, 3000)
    margin, inset = (hi - lo) / 100, np.random.default_rng(0).uniform(0, 0.01, (3, 3000))
    lo, hi = np.vstack([lo - margin, inset]), np.vstack([hi + margin, 1 - inset])
    assert gap_in(root, lo, hi, effort=COVERAGE_EFFORT // 20) is None


def with_rims(count, size, share, seed=0):
    root, lo, hi = search_tree(count, size, seed)
    below, above = (hi - lo) * np.random.default_rng(seed).uniform(0, share, (2, count, size))
    return root, lo - below, hi + above


def test_leaves_that_overlap_at_their_rims_cost_about_as_much_as_a_tiling():
    assert gap_in(*with_rims(10_000, 5, 0.05), effort=2_000_000) is None


@pytest.mark.parametrize("seed", range(30))
def test_the_pass_over_cores_changes_no_answer(seed, monkeypatch):
    root, lo, hi = with_rims(60, 2 + seed % 3, (0.01, 0.1, 0.4)[seed // 10], seed)
    hi[seed, 0] -= (hi - lo)[seed, 0] * (seed % 2) * 0.2
    gap = gap_in(root, lo, hi)
    assert gap is None or not is_covered(np.array(inner_point(gap), float), lo, hi)
    monkeypatch.setattr(coverage, "_cores", lambda *_: None)
    assert (gap is None) == (gap_in(root, lo, hi) is None)
