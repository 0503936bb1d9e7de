"""A short, seeded run of the differential test. `benchmarks/differential.py` is the long one."""

import numpy as np
import pytest
from random_claims import trial

from propc.runtime.checker import walk


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 100, 20)], ids=str)
def test_no_claim_that_a_point_breaks_is_certified(seeds, tmp_path):
    trials = {seed: trial(seed, tmp_path, timeout=1) for seed in seeds}
    assert {seed: own.text for seed, own in trials.items() if own.is_false_verdict} == {}
    assert np.mean([own.is_control_certified for own in trials.values()]) > 0.3


@pytest.mark.parametrize("seed", [100968, 103948])
def test_a_softmax_of_values_that_rounding_decides_is_no_faulty_import(seed, tmp_path):
    assert not trial(seed, tmp_path, timeout=5).is_false_verdict


def test_it_notices_a_checker_that_forgets_rounding(monkeypatch, tmp_path):
    monkeypatch.setitem(walk._FORMATS, "float32", walk._FORMATS["real"])
    assert any(trial(seed, tmp_path, timeout=1).is_false_verdict for seed in range(100))
