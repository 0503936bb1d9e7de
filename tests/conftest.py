import os
import sys
from contextlib import closing

import pytest
from clusters import Cluster
from hypothesis import HealthCheck, settings

import propc
from propc.runtime.bounds.box_bounds import load_kernel

RECURSION_LIMIT = sys.getrecursionlimit()


def pytest_configure():
    """The processes that run the tests already fill the cores."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernel():
    """Compiling the kernel must not count against any test's time-out."""
    load_kernel()


@pytest.fixture
def load(tmp_path):
    """Loads a spec from its text."""

    def load_text(text, suffix=None, **options):
        path = tmp_path / f"spec{suffix or ('.vnnlib' if text.lstrip()[:1] in '(;' else '.prop')}"
        path.write_text(text, encoding="utf-8")
        return propc.load(path, **options)

    return load_text


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), workers=2)) as running:
        running.wait_for_workers()
        yield running


@pytest.fixture(autouse=True)
def own_recursion_limit():
    """auto_LiRPA raises it so far that a later test of deep nesting would overflow the stack."""
    sys.setrecursionlimit(RECURSION_LIMIT)
