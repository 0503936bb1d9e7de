"""A proof allows for the shorter formats in which torch's settings let a module multiply."""

from contextlib import contextmanager

import pytest
import torch
from modules import Function
from torch import nn

import propc

LOST_IN_TF32 = 1 + 2**-12


@contextmanager
def matmul_precision(precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def scaling(layer):
    nn.init.constant_(layer.weight, LOST_IN_TF32)
    return layer


def at_least(load, limit, shape="1", **options):
    return load(f"input x[{shape}] in [1, 2]\noutput y\nproperty p {{ require y >= {limit} }}", **options)


@pytest.mark.parametrize(("precision", "lost"), [("high", 2**-10), ("medium", 2**-7)])
@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(1, 1, False), "1"), (nn.Conv1d(1, 1, 1, bias=False), "1, 1")])
def test_a_margin_must_exceed_what_the_format_loses(load, precision, lost, layer, shape):
    def certify(limit, **options):
        return propc.certify(at_least(load, limit, shape, **options), scaling(layer), attack=False, timeout=5)

    assert certify(1.0001).certified
    with matmul_precision(precision):
        assert not certify(1.0001).certified
        assert not certify(1 - lost).certified
        assert certify(1.0001, arithmetic="real").certified
        report = certify(1 - 4 * lost)
    assert report.certified
    assert "which a proof for float32 allows for" in str(report)


def test_a_setting_counts_where_the_module_makes_it(load):
    def forward(self, x):
        with matmul_precision("medium"):
            return self.layer(x)

    module = Function(forward, layer=scaling(nn.Linear(1, 1, False)))
    assert not propc.certify(at_least(load, 1.0001), module, attack=False, timeout=5).certified


def test_float64_is_never_shortened(load):
    with matmul_precision("medium"):
        assert propc.certify(at_least(load, 1.0001), scaling(nn.Linear(1, 1, False)).double()).certified


@pytest.mark.parametrize("variable", ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"])
@pytest.mark.parametrize(
    ("mode", "outcomes"), [("STRICT", [True, True]), ("BF16", [False, True]), ("ANY", [False] * 2)]
)
def test_the_default_of_the_cpus_kernels_counts(load, monkeypatch, variable, mode, outcomes):
    monkeypatch.setenv(variable, mode)
    layer = scaling(nn.Linear(1, 1, False))
    reports = [propc.certify(at_least(load, limit), layer, attack=False, timeout=5) for limit in (1.0001, 0.9)]
    assert [report.certified for report in reports] == outcomes
    assert ("no bound rule for matrix products in `any`" in str(reports[1])) == (mode == "ANY")


@pytest.mark.parametrize("product", [torch.mm, lambda a, b: torch.dot(a[0], b[0]), lambda a, b: torch.vdot(a[0], b[0])])
def test_a_weight_from_a_shortened_product_has_no_enclosure(load, product):
    module = Function(lambda self, x: x * product(self.w, self.w), w=nn.Parameter(torch.full((1, 1), LOST_IN_TF32)))
    assert propc.certify(at_least(load, 1.0001), module).certified
    with matmul_precision("medium"):
        report = propc.certify(at_least(load, 1.0001), module, timeout=1)
    assert not report.certified
    assert "torch's settings let it run in bfloat16" in str(report)
