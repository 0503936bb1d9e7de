"""Says why a module is refused, and where in it."""

import inspect
import traceback
from collections.abc import Iterable
from types import FrameType

from torch import nn

from propc.speclang.errors import PropcError

HINT = "docs/modules.md says what a module may do"


class Unsupported(PropcError):
    """The module runs, but no graph can be trusted to stand for it."""


class Refusals:
    """Keeps the first refusal, since the module may catch it and go on another way."""

    def __init__(self, module: nn.Module) -> None:
        self._top = f"{type(module).__name__}.forward"
        self._places = {
            id(child): f"`{name}` ({type(child).__name__})" if name else self._top
            for name, child in module.named_modules()
        }
        self._first: Unsupported | None = None

    def place(self) -> str:
        """The innermost submodule that is running on this thread."""
        return self._innermost(frame for frame, _ in traceback.walk_stack(inspect.currentframe()))

    def place_of(self, error: BaseException) -> str:
        """The innermost submodule that the error came through."""
        return self._innermost(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]))

    def _innermost(self, frames: Iterable[FrameType]) -> str:
        for frame in frames:
            if "self" in frame.f_code.co_varnames[:1] and id(frame.f_locals.get("self")) in self._places:
                return self._places[id(frame.f_locals["self"])]
        return self._top

    def add(self, operation: str, reason: object, place: str | None = None) -> Unsupported:
        """Returns the first refusal, for the caller to raise."""
        if self._first is None:
            self._first = Unsupported(f"cannot bound `{operation}` in {place or self.place()}: {reason}", hint=HINT)
        return self._first

    def raise_first(self) -> None:
        if self._first is not None:
            raise self._first from None
