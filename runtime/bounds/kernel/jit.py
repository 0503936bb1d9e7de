"""How the kernel's functions are compiled and cached."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def compiled(function: F, *, entry: bool = False) -> F:
    # Numba's cache sees edits to a function's own file only, so the name takes in all of the kernel's.
    function.__qualname__ += f"_{_SOURCES:08x}"
    # Nothing allocates, so reference counting is off: it would cost more than the arithmetic.
    options = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(cache=True, no_cpython_wrapper=not entry, **options)(function))
