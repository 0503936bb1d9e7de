"""Watches the Python side of a call of a module: the code that runs, and the functions that it calls."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from propc.compiler.capture.operators import leaves
from propc.compiler.capture.refusals import Refusals
from propc.compiler.capture.sources import outside_source, thread_source
from propc.compiler.capture.state import Snapshot
from propc.compiler.capture.traced import function_name

_LIBRARIES = sys.stdlib_module_names | {"numpy", "propc", "torch"}
# These read the clock and files, and keep state, but none of it comes back to the caller.
_BOOKKEEPING = ("importlib", "_frozen_importlib", "linecache", "logging", "traceback", "warnings", "_py_warnings")


@contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        if previous is None or callable(previous):
            sys.setprofile(previous)
        else:
            previous.enable()  # That of cProfile.


def unwatched() -> Any:
    """For propc's own work in the midst of a call."""
    return _profiling(None)


class Watch(TorchFunctionMode):
    """`steps` lists the functions that the call used and what it gave them, but no values of tensors."""

    def __init__(self, snapshot: Snapshot, refusals: Refusals) -> None:
        super().__init__()
        self.steps: list[tuple[Any, ...]] = []
        self.runs_compiled_code = False
        self.forward_arguments: list[dict[str, Tensor]] = []  # Of the first call of each `forward`, by name.
        self._snapshot = snapshot
        self._refusals = refusals
        self._codes: set[CodeType] = set()
        self._tensors: dict[int, tuple[int, Tensor]] = {}  # In the order of their first appearance.
        self._skipped: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # A finaliser would look like a part of the call.
        try:
            with self, _profiling(self._on_event):
                yield
        finally:
            if was_collecting:
                gc.enable()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        arguments = leaves((args, kwargs), (Tensor, bool, float, int, slice, str))
        self.steps.append((name, *map(self._described, arguments)))
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.steps.append((name, "fails"))
            raise
        for tensor in leaves(result):
            self._described(tensor)
        return result

    def _described(self, argument: Any) -> object:
        if isinstance(argument, slice):
            return tuple(map(self._described, (argument.start, argument.stop, argument.step)))
        if not isinstance(argument, Tensor):
            return repr(argument)
        if type(argument) is nn.Parameter:
            return "parameter", id(argument)
        return self._tensors.setdefault(id(argument), (len(self._tensors), argument))[0]

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Python calls this for each call and return, also of functions that are written in C."""
        try:
            if self._skipped is not None:
                if event == "return" and frame is self._skipped:
                    self._skipped = None
            elif event == "call":
                if frame.f_code not in self._codes:
                    self._on_new_code(frame)
            elif event in ("c_call", "c_exception") and _package(frame) != "propc":
                self._on_c_function(frame, function, has_failed=event == "c_exception")
        except Exception as error:  # Python now stops the watch, so the call must not count even if it goes on.
            raise self._refusals.add(frame.f_code.co_name, f"it cannot be watched: {error}") from None

    def _on_new_code(self, frame: FrameType) -> None:
        code, package = frame.f_code, _package(frame)
        if package in _BOOKKEEPING or _is_printing(frame):
            self._skipped = frame
            return
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "callback" in code.co_freevars:
            self._on_compiled_code(frame.f_locals.get("callback"))
        else:
            self._codes.add(code)
        if package == "propc":
            return
        if code.co_name == "forward":
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            values = frame.f_locals
            self.forward_arguments.append({name: values[name] for name in names if isinstance(values[name], Tensor)})
        if reason := thread_source(package, code.co_qualname):
            raise self._refusals.add(code.co_qualname, reason)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._snapshot.follow(code, None if package in _LIBRARIES else frame.f_globals)
        if hidden := self._snapshot.used_hidden_state():
            raise self._refusals.add(*hidden)

    def _on_compiled_code(self, backend: Any) -> None:
        """Compiled code runs eagerly here, which is the same function only if the back end keeps it so."""
        self.runs_compiled_code = True
        for wrapped in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):  # The name depends on the release.
            while hasattr(backend, wrapped):
                backend = getattr(backend, wrapped)
        compiler = getattr(backend, "compiler_fn", backend)
        if compiler and not str(getattr(compiler, "__module__", "")).startswith("torch"):
            raise self._refusals.add("torch.compile", "its back end is not torch's own, and may change the function")

    def _on_c_function(self, frame: FrameType, function: Any, has_failed: bool) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        is_users = _package(frame) not in _LIBRARIES
        if has_failed:
            if is_users or str(function.__module__).startswith("torch"):
                self.steps.append((name, "fails"))
            return
        if is_users:
            self.steps.append((name,))
            self._snapshot.note_call(name)
            if isinstance(owner, ContextVar) and name == "set":
                raise self._refusals.add(name, "it keeps state in a context variable")
        if reason := outside_source(function):
            raise self._refusals.add(name, reason)


def _is_printing(frame: FrameType) -> bool:
    """A notebook's streams are Python objects, which work with other threads."""
    return frame.f_code.co_name in ("flush", "write") and any(
        frame.f_locals.get("self") is stream for stream in (sys.stdout, sys.stderr)
    )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
