"""Tensors that hold no data. No value can leave one except through an operator, and the tracer sees each of those."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from propc.compiler.capture.operators import leaves
from propc.compiler.capture.refusals import Refusals

# These hand values to Python without an operator. On a traced tensor they would fail anyway. They are listed so that
# the refusal can say why, and so that those on constants can be answered.
VALUE_READS = frozenset(
    {"item", "numpy", "tolist", "__array__", "__bool__", "__complex__", "__float__", "__index__", "__int__"}
)
_RAW_ACCESS = frozenset(
    {"apply_", "data_ptr", "map_", "map2_", "share_memory_", "storage", "untyped_storage", "_typed_storage"}
    | {"__cuda_array_interface__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__"}
)
_OVERRIDES = ("__torch_dispatch__", "__torch_function__")
NOT_READ = object()


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are just what its memory holds, and operators mean on it what they usually do."""
    subclasses = (kind for kind in type(tensor).__mro__ if kind not in nn.Parameter.__mro__)
    is_dispatched = any(name in vars(kind) for kind in subclasses for name in _OVERRIDES)
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensor.is_conj()
    return tensor.layout == torch.strided and not is_dispatched and not is_special


def function_name(function: Callable[..., Any]) -> str:
    """That of the property, for its getter or its setter."""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", name)) if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


class Guard(TorchFunctionMode):
    """Stands between the module and the functions of torch that go round the operators.

    `read` gets such a function and its tensor. It returns the answer or `NOT_READ`, or raises `NotImplementedError`.
    """

    def __init__(self, refusals: Refusals, read: Callable[[str, Tensor, Callable[[Tensor], Any]], Any]) -> None:
        super().__init__()
        self.refusals = refusals
        self._read = read
        self._thread = threading.get_ident()
        self._outermost = ""  # The function that the module itself called.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._outermost = function_name(func)
        return self.call(func, args, kwargs or {})

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = function_name(function)
        if threading.get_ident() != self._thread:
            raise self.refusals.add(name, "it runs on another thread")
        if name == "data":
            if len(args) == 1:
                return args[0].detach()
            if args[1] is not args[0]:  # As it is when `layer.to(x.device)` has nothing to move.
                raise self.refusals.add(".data =", "it swaps the memory of a tensor")
            return None
        if name in VALUE_READS or name in _RAW_ACCESS:
            try:
                answer = self._read(name, args[0], lambda tensor: function(tensor, *args[1:], **kwargs))
            except NotImplementedError as reason:
                raise self.refusals.add(self._outermost, reason) from None
            if answer is not NOT_READ:
                return answer
        if not any(isinstance(argument, Traced) for argument in args):
            return function(*args, **kwargs)  # `torch.tensor([x])` may come back here for the value of `x`.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


class Traced(Tensor):
    """It has a shape, strides, a type and a device, and no memory."""

    _guard: Guard

    @staticmethod
    def like(sample: Tensor, guard: Guard) -> Traced:
        tensor: Traced = Tensor._make_wrapper_subclass(
            Traced, sample.shape, sample.stride(), sample.storage_offset(), dtype=sample.dtype, device=sample.device
        )
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # C code would get a null pointer otherwise.
        tensor._guard = guard
        return tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(leaves((args, kwargs), Traced))
        with torch._C.DisableTorchFunctionSubclass():
            return first._guard.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The tracer is a dispatch mode, and so comes first wherever it is active."""
        first = next(leaves((args, kwargs), Traced))
        raise first._guard.refusals.add(func.overloadpacket.__name__, "it runs outside the trace")

    def take_layout(self, sample: Tensor) -> None:
        """After an operator such as `squeeze_`."""
        with torch._C._DisableTorchDispatch():
            self.as_strided_(sample.shape, sample.stride(), sample.storage_offset())

    def become(self, sample: Tensor) -> None:
        """Turn into a plain tensor, wherever the module may have kept this one."""
        with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # C code holds it, and any later use fails.
            torch.utils.swap_tensors(self, sample.detach())
