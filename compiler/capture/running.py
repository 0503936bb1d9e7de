"""The conditions under which propc calls a module: eval mode, no gradients, full precision and no other process."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from propc.speclang.errors import PropcError

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each submodule's own mode again."""
    modes = {child: child.training for module in modules for child in module.modules()}
    try:
        for module in modules:
            try:
                module.eval()
            except NotImplementedError as error:  # As one from `torch.export` does.
                message = f"the module {type(module).__name__} has no eval mode"
                raise PropcError(message, hint="pass the module that it was made from") from error
        yield
    finally:
        for child, mode in modes.items():
            if child.training != mode:
                child.train(mode)


@contextmanager
def running(module: nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_locks.setdefault(module, threading.RLock()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(evaluating(module))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import takes seconds.
            stack.enter_context(_eager)
        for child in module.modules():
            if isinstance(child, nn.DataParallel):  # One sample goes to the first device anyway.
                stack.enter_context(_with_attributes(child, device_ids=child.device_ids[:1]))
            elif isinstance(child, nn.parallel.DistributedDataParallel):
                stack.enter_context(_without_collectives(child))
        yield


def _without_collectives(wrapper: nn.parallel.DistributedDataParallel) -> Any:
    """The other ranks may not be calling their copies, so to wait for them would hang."""
    return _with_attributes(
        wrapper,
        require_forward_param_sync=False,
        require_backward_grad_sync=False,
        reducer=SimpleNamespace(_rebuild_buckets=lambda: False),
        _join_config=type(wrapper._join_config).construct_disabled_join_config(),
    )


@contextmanager
def _with_attributes(module: nn.Module, **attributes: Any) -> Iterator[None]:
    before = {name: vars(module)[name] for name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        vars(module).update(before)


class _Eager:
    """Makes `torch.compile` run the original code. That holds for the whole process, so the last to leave ends it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_eager = _Eager()
