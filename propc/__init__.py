"""A compiler and verifier for neural-network specifications."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from propc.api import Specification, certify, load
    from propc.report import Report
    from propc.speclang.errors import PropcError

__all__ = ["PropcError", "Report", "Specification", "certify", "load"]
__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts quickly.
_HOMES = {"PropcError": "propc.speclang.errors", "Report": "propc.report"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'propc' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "propc.api")), name)
