"""numba as the torch bounds use it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def jit(**options: object) -> Callable[[Callable[..., Any]], Any]:
    """`cache=True` would fail on import where numba finds no folder that it can write to."""

    def compiled(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError, AttributeError):  # With NUMBA_DISABLE_JIT, it is the plain function.
            dispatcher.enable_caching()
        return dispatcher

    return compiled
