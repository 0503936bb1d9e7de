"""Imports auto_LiRPA: the current release if it is on the path, or else PyPI's 0.3 through the tests' shim."""

import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

warnings.simplefilter("ignore")
IS_OLD = "'0.3'" in Path(find_spec("auto_LiRPA").origin).read_text()
if IS_OLD:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import auto_lirpa_shim  # noqa: F401

import auto_LiRPA  # noqa: E402

VERSION = auto_LiRPA.__version__


def bounded(module, sample):
    """Gives a function from the ends of boxes, a method and optional rows to lower bounds."""
    options = {"sparse_features_alpha": False, "conv_mode": "matrix"} if IS_OLD else {}
    model = auto_LiRPA.BoundedModule(module, sample, bound_opts=options)

    def lower_bounds(lower, upper, method, rows=None):
        boxes = auto_LiRPA.BoundedTensor((lower + upper) / 2, auto_LiRPA.PerturbationLpNorm(x_L=lower, x_U=upper))
        return model.compute_bounds((boxes,), C=rows, method=method, bound_upper=False)[0]

    return lower_bounds
