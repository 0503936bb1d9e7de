"""A compiler and verifier for neural-network specifications."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from propc.acasxu import acasxu_property, download_acasxu, load_acasxu
    from propc.api import Specification, certify, check, load
    from propc.loaders import load_vnnlib_problem, load_vnnlib_property
    from propc.properties import PropertySpec
    from propc.repairing import repair
    from propc.report import Report
    from propc.speclang.builder import And, Box, Ge, Gt, Le, Lt, Or, Outputs
    from propc.speclang.errors import PropcError
    from propc.wrapper import PropertyModelWrapper

__version__ = "0.1.0"
__all__ = [
    "And", "Box", "Ge", "Gt", "Le", "Lt", "Or", "Outputs", "PropcError", "PropertyModelWrapper", "PropertySpec",
    "Report", "Specification", "acasxu_property", "certify", "check", "download_acasxu", "load",
    "load_acasxu", "load_vnnlib_problem", "load_vnnlib_property", "repair",
]  # fmt: skip

# A name is imported on first use, from the first of these that has it, so that the light ones never load torch.
_HOMES = ("speclang.builder", "properties", "api", "report", "repairing", "loaders", "acasxu", "wrapper")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'propc' has no attribute {name!r}")
    modules = (import_module(f"propc.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
