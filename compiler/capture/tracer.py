"""Runs a module once and records what it does to its input.

Each tensor that depends on the input has a shadow over the same storage, which holds the number of each
element. Views and in-place writes then need no rules, and neither does Python code around the operators.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from propc.compiler import net
from propc.compiler.capture.builder import Builder, fixed
from propc.compiler.capture.rules import RULES, Computed, Known, numbers_of
from propc.compiler.capture.weights import Recipes, storage_of
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Ints

# These only move elements, so running one on element numbers shows where each goes.
_MOVES = frozenset(
    {"cat", "clone", "constant_pad_nd", "copy", "fill", "flip", "gather", "index", "index_put", "index_select"}
    | {"reflection_pad1d", "reflection_pad2d", "repeat", "replication_pad1d", "replication_pad2d", "roll", "stack"}
    | {"upsample_nearest2d", "where", "_to_copy", "_unsafe_index"}
)
_SHAPE_ONLY = ("new_", "full_like", "ones_like", "zeros_like")
_ESCAPES = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "item", "__float__", "__int__", "__bool__"})
_CONSTRUCTORS = frozenset({"as_tensor", "asarray", "new", "new_tensor", "tensor"})
_INDEX_ARGUMENTS = ("condition", "index", "indices")
_UNUSABLE = -1  # The number of an element that may be carried along, but never computed with.


class Unsupported(PropcError):
    pass


class Tracer(TorchDispatchMode):
    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.build, self._module, self._recipes = Builder(), module, Recipes(module)
        self._shadows: dict[int, tuple[Tensor, Ints]] = {}  # Holding each tensor keeps its storage its own.
        self._places: list[str] = []
        self._dtypes = {torch.float32, torch.float64, *(tensor.dtype for tensor in inputs)}
        self.narrows = False  # Whether a float64 value becomes a float32 one.
        self._refused: Unsupported | None = None
        sizes = [tensor.numel() for tensor in inputs]
        numbers = self.build.add(net.Input(sum(sizes)), (sum(sizes),))
        for tensor, own in zip(inputs, np.split(numbers, np.cumsum(sizes[:-1], dtype=np.int64)), strict=True):
            self._write(tensor, own)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, child in self._module.named_modules():
                place = f"`{name}` ({type(child).__name__})" if name else f"{type(child).__name__}.forward"
                stack.enter_context(child.register_forward_pre_hook(lambda *_, p=place: self._places.append(p)))
                stack.enter_context(child.register_forward_hook(lambda *_: self._places.pop() and None))
            with _EscapeGuard(self), self:
                yield
        if self._refused:  # The module caught it, and went on another way.
            raise self._refused

    def refusal(self, operation: str, reason: object) -> Unsupported:
        place = self._places[-1] if self._places else type(self._module).__name__
        hint = "docs/training.md lists the operations that have bounds"
        self._refused = Unsupported(f"cannot bound `{operation}` in {place}: {reason}", hint=hint)
        return self._refused

    def is_computed(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and storage_of(value) in self._shadows

    def _view(self, tensor: Tensor) -> Ints:
        owner, shadow = self._shadows[storage_of(tensor)]
        if owner.dtype != tensor.dtype:
            raise NotImplementedError("it reads the bytes of a tensor as another type")
        strides = [stride * shadow.itemsize for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(shadow[tensor.storage_offset() :], tuple(tensor.shape), strides)

    def _write(self, tensor: Tensor, numbers: Ints) -> None:
        if tensor.numel():
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows.setdefault(storage_of(tensor), (tensor, np.full(size, _UNUSABLE)))
            self._view(tensor)[...] = numbers.reshape(tuple(tensor.shape))

    def operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not self.is_computed(value):
            return Known(self._recipes.of(value), tuple(value.shape))
        if (numbers := self._view(value).copy()).min() == _UNUSABLE:
            raise NotImplementedError("it reads the position of a maximum, or an infinity")
        return Computed(numbers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        try:
            return self._record(func, name.removesuffix("_"), args, kwargs or {})
        except NotImplementedError as reason:
            raise self.refusal(name, reason) from None

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags and "batch_norm" not in name
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotImplementedError("it is random")
        if "empty" in name:
            return func(*args, **kwargs).zero_()
        if name.startswith(_SHAPE_ONLY):
            return func(*args, **kwargs)
        is_computed, is_live = any(map(self.is_computed, tensors)), any(map(self._recipes.is_live, tensors))
        if name == "_local_scalar_dense" and (is_computed or (is_live and args[0].is_floating_point())):
            raise NotImplementedError("Python code reads a value that depends on the input or on a parameter")
        if writes and (not func._schema.arguments[0].is_write or self._recipes.is_live(args[0])):
            raise NotImplementedError("it writes into a parameter, or through `out=`")
        if not (is_computed or (is_live and writes)):
            result = func(*args, **kwargs)
            if is_live:
                self._recipes.derive(func, (args, kwargs), result)
            return result
        if func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "unsafe_split"):
            return func(*args, **kwargs)
        if writes and not self.is_computed(args[0]):
            self._adopt(args[0])
        numbers = self._lower(func, name, args, kwargs)
        first, *others = tree_leaves(result := func(*args, **kwargs))
        if first.dtype not in self._dtypes:
            raise NotImplementedError(f"its result has the type {first.dtype}")
        if first.dtype == torch.float32 and any(t.dtype == torch.float64 and self.is_computed(t) for t in tensors):
            numbers, self.narrows = self.build.scale(numbers, fixed(np.ones(1)), ()), True  # That counts its rounding.
        self._write(first, numbers)
        for other in others:
            self._write(other, np.full(other.numel(), _UNUSABLE))
        return result

    def _adopt(self, tensor: Tensor) -> None:
        """Give a shadow to a constant that is about to be written to, such as the `zeros` of a result."""
        whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        numbers = numbers_of(self.build, self.operand(whole.nan_to_num(0, 0, 0)))
        self._write(whole, np.where(whole.isfinite().cpu().numpy(), numbers, _UNUSABLE))

    def _lower(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Ints:
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        if name in RULES:
            return RULES[name](self.build, **tree_map(self.operand, named))
        if name not in _MOVES or named.get("accumulate"):
            raise NotImplementedError("there is no rule for this operation")

        def numbered(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            numbers = numbers_of(self.build, self.operand(value)) if value.numel() else np.zeros(tuple(value.shape))
            return torch.tensor(numbers, dtype=torch.float64)

        def index(value: Any) -> Any:
            self.operand(value)  # Refuses the position of a maximum.
            return value.cpu() if isinstance(value, Tensor) else value

        moved = {key: tree_map(index if key in _INDEX_ARGUMENTS else numbered, value) for key, value in named.items()}
        if name == "_to_copy":
            return np.asarray(moved["self"].numpy().astype(np.int64))
        if name in ("constant_pad_nd", "fill") and not isinstance(moved.get("value"), Tensor):
            moved["value"] = float(self.build.number(moved.get("value", 0)))
        return np.asarray(func(**moved).numpy().astype(np.int64))


class _EscapeGuard(TorchFunctionMode):
    """These hand values to Python without any operator, so whatever followed from them would go unseen."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, listed = getattr(func, "__name__", ""), [a for a in args if isinstance(a, list | tuple)]
        read = args[:1] if name in _ESCAPES else tree_leaves(listed) if name in _CONSTRUCTORS else ()
        if any(map(self._tracer.is_computed, read)):
            raise self._tracer.refusal(name, "Python code reads a value that depends on the input")
        return func(*args, **(kwargs or {}))
