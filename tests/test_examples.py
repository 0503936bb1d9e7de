import runpy

import pytest
from helpers import EXAMPLES

CLAIMS = {
    "controller": lambda names: names["report"]["certified"],
    "plain_loop": lambda names: names["report"].certified,
    "closed_loop": lambda names: names["report"]["certified"],
    "mnist_robustness": lambda names: names["shares"]["with the spec"][-1] > names["shares"]["plain"][-1] + 0.2,
    "mnist_arithmetic": lambda names: names["shares"]["with the property"] > names["shares"]["plain"] + 0.2,
}


@pytest.mark.parametrize("name", CLAIMS)
def test_an_example_runs_and_shows_what_it_claims(name, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    pytest.importorskip("mlxtend")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "training")
    assert CLAIMS[name](runpy.run_path(str(EXAMPLES / "training" / f"{name}.py")))
    assert (tmp_path / f"{name}.png").stat().st_size > 5000
