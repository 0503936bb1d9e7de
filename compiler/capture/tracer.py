"""Records what a module does to its input, operator by operator.

The module only ever gets `Traced` tensors, which hold no data. For each one, the tracer keeps a sample, which is the
tensor of an ordinary run, and the `Memory` behind it. Samples give shapes, strides and aliasing just as torch has them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from propc.compiler import net
from propc.compiler.capture import rules
from propc.compiler.capture.builder import Builder
from propc.compiler.capture.memory import POSITION, Layout, Memory, require_usable
from propc.compiler.capture.operators import (
    INDEX_ARGUMENTS,
    MOVES,
    Operator,
    by_name,
    leaves,
    name_of,
    puts_twice,
    replaced,
)
from propc.compiler.capture.precision import PRODUCTS, Product, ShortFormat, short_format
from propc.compiler.capture.refusals import Refusals
from propc.compiler.capture.rules import Computed
from propc.compiler.capture.traced import NOT_READ, VALUE_READS, Guard, Traced, is_plain
from propc.compiler.capture.watch import unwatched
from propc.compiler.capture.weights import Call, Derived, Literal, Stored, Weight
from propc.speclang.numbers import Ints

_EMPTY = frozenset({"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"})
# These read only the shape and the type of their first argument.
_SHAPE_ONLY = _EMPTY | {"copy", "fill", "zero", "full_like", "ones_like", "zeros_like"}
_SHAPE_ONLY |= {"new_full", "new_ones", "new_zeros"}
# Repeating one of these on a parameter is faster than picking its elements, and does not depend on its strides.
_REPEATABLE_VIEWS = frozenset(
    {"alias", "detach", "diagonal", "expand", "permute", "select", "slice", "split", "split_with_sizes", "squeeze"}
    | {"t", "transpose", "unbind", "unsqueeze"}
)
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
_INPUT_IS_READ = "Python code reads a value that depends on the input"
_LAYOUT_CHANGES = frozenset({"as_strided", "detach", "squeeze", "t", "transpose", "unsqueeze"})


@dataclass(slots=True, eq=False)
class _Record:
    tensor: Tensor  # Holding it keeps its id its own.
    sample: Tensor
    memory: Memory
    call: int | None  # The call of the module that made it.
    weight: Weight | None = None  # What it holds, as long as its memory has had just `writes` writes.
    writes: int = 0

    @property
    def layout(self) -> Layout:
        return Layout.of(self.sample)

    @property
    def is_computed(self) -> bool:
        return self.memory.weight is None and self.sample.numel() > 0


@dataclass(frozen=True, slots=True)
class Decision:
    """A constant on which an index, a shape or Python code depends. A proof needs it enclosed, or even exact."""

    weight: Weight
    operation: str  # With its place.
    must_be_exact: bool


class Tracer(TorchDispatchMode):
    """It follows several calls of one module, since a call may use what an earlier one has left."""

    def __init__(self, module: nn.Module, refusals: Refusals) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.decisions: list[Decision] = []
        self.computes_in_float32 = False
        self.short_formats: dict[Product, ShortFormat] = {}
        self._refusals = refusals
        self._guard = Guard(refusals, self._read)
        self._build = Builder()
        self._call = 0
        self._dtypes = {torch.float32, torch.float64}
        self._records: dict[int, _Record] = {}
        self._used: set[int] = set()  # The ids of the tensors that operators have read in this call.
        for owner in module.modules():
            for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
                if is_plain(tensor):
                    memory = Memory(tensor, None, Stored(owner, name, tensor.shape))
                    self._records[id(tensor)] = _Record(tensor, tensor.detach(), memory, None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import its compiler for that, which takes seconds."""
        return False

    def begin_call(self, samples: Sequence[Tensor]) -> list[Tensor]:
        """Starts a new graph, and returns its inputs."""
        self._call += 1
        self._build = Builder()
        self._used = set()
        size = sum(sample.numel() for sample in samples)
        numbers = self._build.add(net.Input(size), (size,))
        inputs = []
        for sample in samples:
            self._dtypes.add(sample.dtype)
            inputs.append(self._computed(sample, numbers[: sample.numel()]))
            numbers = numbers[sample.numel() :]
        return inputs

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._guard, self:
            yield

    def end_call(self, outputs: Sequence[Tensor]) -> tuple[tuple[net.Node, ...], dict[str, Weight]]:
        try:
            records = [self._record_of(output) for output in outputs]
            return self._build.finish([rules.numbers_of(self._build, self._operand(record)) for record in records])
        except NotImplementedError as reason:
            raise self._refusals.add("return", reason) from None

    def sample_of(self, tensor: Tensor) -> Tensor:
        return self._records[id(tensor)].sample if isinstance(tensor, Traced) else tensor

    def is_overwritten(self, old: object, new: object) -> bool:
        """Whether this call made the tensor `new`, and could not tell it from `old`, which it never read."""
        if not (isinstance(old, Tensor) and isinstance(new, Traced)) or id(old) in self._used:
            return False
        before, after = self.sample_of(old), self.sample_of(new)
        is_alike = Layout.of(before) == Layout.of(after) and before.dtype == after.dtype
        return is_alike and self._records[id(new)].call == self._call

    def release(self) -> None:
        """Leaves no tensor without data. Views go first, since each holds on to its base."""
        for record in reversed(self._records.values()):
            if isinstance(record.tensor, Traced):
                record.tensor.become(record.sample)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        with unwatched(), torch._C.DisableTorchFunction():
            try:
                return self._apply(func, *replaced((args, kwargs or {}), Tensor, self._record_of))
            except NotImplementedError as reason:
                raise self._refusals.add(func.overloadpacket.__name__, reason) from None

    def _record_of(self, tensor: Tensor) -> _Record:
        self._used.add(id(tensor))
        if id(tensor) in self._records:
            return self._records[id(tensor)]
        if not is_plain(tensor):
            raise NotImplementedError("it reads a tensor that is sparse, quantised, negated lazily or of a subclass")
        return _Record(tensor, tensor.detach(), Memory(tensor, None, Literal(tensor.detach())), None)

    def _apply(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Each tensor among the arguments comes as its record."""
        name = name_of(operator)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise NotImplementedError("it is random")
        if name == "lift_fresh":
            return self._lifted(args[0].sample)
        if torch.Tag.inplace_view in operator.tags:
            return self._change_layout(operator, args, kwargs)
        if operator.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
            return self._views(operator, args, kwargs)
        target = self._target(operator, args, kwargs)
        samples = replaced((args, kwargs), _Record, lambda record: record.sample)
        if name in _SHAPE_ONLY and isinstance(args[0], _Record):
            blank = torch.zeros_like(args[0].sample)
            args = (_Record(blank, blank, Memory(blank, self._call, Literal(blank)), self._call), *args[1:])
        elif name == "index_put" and target and target.memory.has_unset(target.layout):
            target.memory.hold_numbers(self._build)  # Only numbers can carry uninitialised elements along.
        # A module may change the settings itself, so they are read at each product.
        is_product = name in PRODUCTS and args[0].sample.dtype == torch.float32
        short = short_format(PRODUCTS[name], args[0].sample.device) if is_product else None
        if any(record.is_computed for record in leaves((args, kwargs), _Record)):
            if short:
                self.short_formats[PRODUCTS[name]] = max(short, self.short_formats.get(PRODUCTS[name], short))
            return self._lower(operator, by_name(operator, args, kwargs), samples, target)
        args, kwargs = replaced((args, kwargs), _Record, self._weight)
        call = Call(operator, args, kwargs, self._refusals.place(), short_format=short.name if short else "")
        return self._derive(call, samples, target)

    def _lifted(self, sample: Tensor) -> Tensor:
        """A tensor that was just made from Python numbers, or over a NumPy array that others may read and write."""
        is_own = sample.untyped_storage().resizable()
        memory = Memory(sample, self._call if is_own else None, Literal(sample.clone()))
        return self._traced(sample, memory)

    def _change_layout(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        record: _Record = args[0]
        if name_of(operator) not in _LAYOUT_CHANGES:
            raise NotImplementedError("it swaps or resizes the memory of a tensor")
        if record.call != self._call or not isinstance(record.tensor, Traced):
            raise NotImplementedError("it reshapes a tensor that outlives the call")
        operator(record.sample, *args[1:], **kwargs)
        record.tensor.take_layout(record.sample)
        record.weight = None
        return record.tensor

    def _views(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        base: _Record = args[0]
        memory = base.memory
        results = operator(base.sample, *args[1:], **kwargs)
        call = None
        is_repeatable = operator in _RESHAPES or name_of(operator) in _REPEATABLE_VIEWS
        if is_repeatable and memory.weight and memory.weight.is_live:
            repeated = torch.ops.aten.reshape.default if operator in _RESHAPES else operator
            call = Call(repeated, (self._content(base), *args[1:]), kwargs, is_view=True)
        places = itertools.count()

        def view(sample: Tensor) -> Tensor:
            if sample.untyped_storage() is not base.sample.untyped_storage():
                raise NotImplementedError("there is no rule for this operation")
            if sample.dtype != memory.dtype or not is_plain(sample):
                raise NotImplementedError("it reads the bytes of a tensor as another type, or with another sign")
            return self._traced(sample, memory, Derived(call, sample.shape, next(places)) if call else None)

        return replaced(results, Tensor, view)

    def _target(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Record | None:
        """The tensor that the operator writes to, if there is one."""
        written = [argument.name for argument in operator._schema.arguments if argument.is_write]
        if not written:
            return None
        if written != ["self"] or not isinstance(args[0], _Record):
            raise NotImplementedError("it writes through `out=`, or to several tensors")
        target = args[0]
        if target.memory.call != self._call:
            raise NotImplementedError("it writes to a parameter, a buffer or other memory that outlives the call")
        positions = target.memory.positions(target.layout)
        is_twice = not target.sample.is_contiguous() and len(np.unique(positions)) < positions.size
        if name_of(operator) == "index_put" and not any(index.is_computed for index in leaves(args[1], _Record)):
            is_accumulated = by_name(operator, args, kwargs).get("accumulate")
            indices = replaced(args[1], _Record, lambda index: index.sample)
            is_twice |= not is_accumulated and puts_twice(target.sample.shape, indices)
        if is_twice:
            raise NotImplementedError("it writes one element twice, and torch does not say which value stays")
        is_elementwise = torch.Tag.pointwise in operator.tags or name_of(operator) == "copy"
        for source in leaves((args[1:], kwargs), _Record):
            is_harmless = source.memory is not target.memory or (is_elementwise and source.layout == target.layout)
            if not is_harmless and np.isin(source.memory.positions(source.layout), positions).any():
                raise NotImplementedError("it reads elements that it also writes, and torch does not say in what order")
        return target

    def _derive(self, call: Call, samples: Any, target: _Record | None) -> Any:
        """For an operator on constants."""
        name = name_of(call.operator)
        results = call.operator(*samples[0], **samples[1])
        tensors = list(leaves(results))
        if results is None:  # An assertion.
            return None
        if not tensors:
            if name not in ("_local_scalar_dense", "equal"):
                raise NotImplementedError("there is no rule for this operation")
            for weight, sample in zip(call.args, samples[0], strict=True):
                self._hand_to_python(name, weight, sample)
            return results
        weights = [Derived(call, tensor.shape, place) for place, tensor in enumerate(tensors)]
        if torch.Tag.dynamic_output_shape in call.operator.tags or "::" in name:
            self.decisions += [Decision(weight, f"`{name}` in {call.place}", False) for weight in weights]
        if target is None:
            made = iter(weights)
            return replaced(results, Tensor, lambda sample: self._constant(name, sample, next(made), samples))
        if target.memory.weight:
            target.memory.write_weight(target.layout, target.sample.device, weights[0])
        else:
            target.memory.write_numbers(self._build, target.layout, self._build.constant(weights[0]))
        return target.tensor

    def _constant(self, name: str, sample: Tensor, weight: Weight, operands: Any) -> Tensor:
        if any(sample.untyped_storage() is operand.untyped_storage() for operand in leaves(operands)):
            raise NotImplementedError("it shares memory in a way that there is no rule for")
        if not is_plain(sample):
            raise NotImplementedError("its result is sparse, quantised or without data")
        if name not in _EMPTY:
            return self._traced(sample, Memory(sample, self._call, weight))
        memory = Memory(sample, self._call, Literal(sample.zero_().clone()))
        memory.mark_uninitialised()
        return self._traced(sample, memory)

    def _lower(self, operator: Operator, named: Mapping[str, Any], samples: Any, target: _Record | None) -> Any:
        """For an operator on values that depend on the input."""
        if name_of(operator) == "_local_scalar_dense":
            raise NotImplementedError(_INPUT_IS_READ)
        if not rules.has_rule(operator) and torch.is_inference_mode_enabled():
            raise NotImplementedError("it has no rule in inference mode, so use `torch.no_grad`")
        if not rules.has_rule(operator):
            raise NotImplementedError("there is no rule for this operation")
        operands = self._operands(name_of(operator), named)
        results = operator(*samples[0], **samples[1])
        first, *others = leaves(results)
        if first.dtype not in self._dtypes:
            raise NotImplementedError(f"its result has the type {first.dtype}")
        numbers = np.zeros(0, np.int64)
        if first.numel():
            try:
                numbers = rules.lower(self._build, operator, operands, first.dtype).reshape(first.shape)
            except NotImplementedError:
                raise
            except Exception as error:  # An overload or a shape that the rule was not written for.
                raise NotImplementedError("there is no rule for these arguments") from error
            numbers = self._rounded(numbers, first.dtype, named)
        if target is not None:
            target.memory.write_numbers(self._build, target.layout, numbers)
            return target.tensor
        made = iter([numbers, *(np.full(other.shape, POSITION) for other in others)])
        return replaced(results, Tensor, lambda sample: self._computed(sample, next(made)))

    def _rounded(self, numbers: Ints, dtype: torch.dtype, named: Mapping[str, Any]) -> Ints:
        """A factor of 1 counts the rounding from float64 to float32."""
        if dtype != torch.float32:
            return numbers
        self.computes_in_float32 = True
        if not any(record.is_computed and record.sample.dtype == torch.float64 for record in leaves(named, _Record)):
            return numbers
        require_usable(numbers)
        return self._build.scale(numbers, Literal.of(1.0))

    def _operands(self, name: str, named: Mapping[str, Any]) -> dict[str, Any]:
        def index(record: _Record) -> Tensor:
            operand = self._operand(record)
            if isinstance(operand, Computed):
                raise NotImplementedError("its index depends on the input")
            self.decisions.append(Decision(operand, f"`{name}` in {self._refusals.place()}", True))
            return record.sample

        def carried(record: _Record) -> Computed | Weight:
            return Computed(self._numbers(record)) if record.is_computed else self._weight(record)

        if name not in MOVES:
            return dict(replaced(named, _Record, self._operand))
        return {key: replaced(v, _Record, index if key in INDEX_ARGUMENTS else carried) for key, v in named.items()}

    def _operand(self, record: _Record) -> Computed | Weight:
        if not record.is_computed:
            return self._weight(record)
        numbers = self._numbers(record)
        require_usable(numbers)
        return Computed(numbers)

    def _numbers(self, record: _Record) -> Ints:
        if record.memory.call != self._call:
            raise NotImplementedError("it reads a value from an earlier call, so the module keeps state")
        return record.memory.read_numbers(record.layout)

    def _weight(self, record: _Record) -> Weight:
        record.memory.require_set(record.layout)
        return self._content(record)

    def _content(self, record: _Record) -> Weight:
        memory = record.memory
        is_shared = memory.call is None and isinstance(memory.weight, Literal)  # NumPy may write to it at any time.
        if is_shared or not record.sample.numel():
            return Literal(record.sample.clone())
        if record.weight is None or record.writes != memory.writes:
            record.weight = memory.read_weight(record.layout, record.sample.device)
            record.writes = memory.writes
        return record.weight

    def _traced(self, sample: Tensor, memory: Memory, weight: Weight | None = None) -> Tensor:
        tensor = Traced.like(sample, self._guard)
        self._records[id(tensor)] = _Record(tensor, sample.detach(), memory, self._call, weight, memory.writes)
        return tensor

    def _computed(self, sample: Tensor, numbers: Ints) -> Tensor:
        memory = Memory(sample, self._call)
        memory.write_numbers(self._build, Layout.of(sample), numbers)
        return self._traced(sample, memory)

    def _read(self, name: str, tensor: Tensor, read: Callable[[Tensor], Any]) -> Any:
        """For the guard: Python code asks for the values or the memory of a tensor."""
        self._used.add(id(tensor))
        record = self._records.get(id(tensor))
        if record is None:
            return NOT_READ
        with unwatched(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if record.is_computed:
                require_usable(self._numbers(record))
                raise NotImplementedError(_INPUT_IS_READ)
            if name not in VALUE_READS:
                raise NotImplementedError("Python code reads or writes the memory of a tensor")
            self._hand_to_python(name, self._weight(record), record.sample)
            if name in ("numpy", "__array__") and record.memory.call is not None:
                self._share(name, record)
            return read(record.sample)

    def _hand_to_python(self, name: str, weight: Weight, sample: Tensor) -> None:
        if weight.is_live and sample.is_floating_point():
            raise NotImplementedError("Python code reads a value that depends on a parameter")
        self.decisions.append(Decision(weight, f"`{name}` in {self._refusals.place()}", True))

    def _share(self, name: str, record: _Record) -> None:
        """From now on a NumPy array can read and write the whole memory."""
        assert record.memory.weight
        record.memory.require_set()
        self._hand_to_python(name, record.memory.weight, record.sample)
        record.memory.call = None
        record.memory.weight = Literal(record.sample)
