"""Captures a module's graph, and refuses the module unless that graph stands for every call of it.

1. An ordinary call is watched (`watch.py`), and whatever it changed is put back (`state.py`).
2. The module is traced on tensors that hold no data (`tracer.py`). It must take the very steps of the ordinary call.
3. It is traced again, as the first trace left it. It must give the same graph, and leave itself as it found itself.
   Every later call then does the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from propc.compiler import net
from propc.compiler.binding import Port
from propc.compiler.capture.arguments import Caller
from propc.compiler.capture.contents import GENERATORS, are_equal
from propc.compiler.capture.precision import Product, ShortFormat
from propc.compiler.capture.refusals import HINT, Refusals, Unsupported
from propc.compiler.capture.state import Snapshot
from propc.compiler.capture.tracer import Decision, Tracer
from propc.compiler.capture.watch import Watch
from propc.compiler.capture.weights import Recipes, Weight

_ASKS_FOR_GRADIENTS = ("grad_fn", "is_grad_enabled", "is_leaf", "needs_input_grad", "requires_grad")
_ASKS_FOR_INFERENCE = ("is_inference", "is_inference_mode_enabled")
_ASKS_FOR_COMPILER = ("is_compiling", "is_dynamo_compiling")


@dataclass(frozen=True, slots=True)
class Graph:
    nodes: tuple[net.Node, ...]
    weights: dict[str, Weight]
    decisions: Sequence[Decision]
    computes_in_float32: bool
    short_formats: dict[Product, ShortFormat]
    output_ports: list[Port]
    output_types: list[torch.dtype]


class Bench:
    """Makes calls of a module that leave no mark on it. Use it under `running`."""

    def __init__(self, module: nn.Module) -> None:
        self.origin = f"the module {type(module).__name__}"
        self.calls_leave_marks = False  # Such as a cache.
        self._module = module
        self._snapshot = Snapshot(module)

    def run[T](self, action: Callable[[], T]) -> T:
        """`action` calls the module on ordinary tensors."""
        return self._watched(action)[0]

    def parameter_names(self, caller: Caller, inputs: Sequence[Tensor]) -> list[str] | None:
        """The name of each input in the first `forward` that gets them all as they are, if there is one."""
        given = [tensor.clone() for tensor in inputs]
        _, watch = self._watched(lambda: caller.call(given))

        def name_of(place: int, arguments: dict[str, Tensor]) -> str:
            original = inputs[place]
            for name, tensor in arguments.items():  # A wrapper may have moved it to another device.
                if tensor is given[place] or torch.equal(tensor.to(original), original):
                    return name
            return ""

        found = ([name_of(place, arguments) for place in range(len(inputs))] for arguments in watch.forward_arguments)
        return next((names for names in found if all(names)), None)

    def _watched[T](self, action: Callable[[], T]) -> tuple[T, Watch]:
        refusals = Refusals(self._module)
        watch = Watch(self._snapshot, refusals)
        try:
            with watch.watching():
                result = action()
            self._require_same_data(self._snapshot, allowed=(np.ndarray, Tensor))  # The trace names the place.
        finally:
            self.calls_leave_marks |= self._snapshot.restore()
            refusals.raise_first()
        return result, watch

    def capture(self, caller: Caller, inputs: Sequence[Tensor]) -> Graph:
        """The module must have run before, so that the caches of libraries are filled."""

        def fresh() -> list[Tensor]:
            return [tensor.clone() for tensor in inputs]

        plain_inputs = fresh()
        expected, plain = self._watched(lambda: caller.call(plain_inputs))
        untraceable = _ASKS_FOR_INFERENCE + (_ASKS_FOR_COMPILER if plain.runs_compiled_code else ())
        if question := self._snapshot.mentions(untraceable):
            raise self._refusal(f"asks `{question}`, so it may compute otherwise when you call it")

        refusals = Refusals(self._module)
        tracer = Tracer(self._module, refusals)
        snapshots = [self._snapshot]

        def repeated(inputs_require_grad: bool = False) -> Graph:
            """A later call must leave the module as it finds it."""
            snapshot = Snapshot(self._module)
            snapshots.append(snapshot)
            graph, _, _ = self._trace(tracer, refusals, caller, fresh(), snapshot, inputs_require_grad)
            self._require_same_data(snapshot, allowed=())
            for name in snapshot.changed_names(tracer.is_overwritten):
                raise self._refusal(f"keeps state: each call changes `{name}`")
            return graph

        try:
            first, found, traced = self._trace(tracer, refusals, caller, fresh(), self._snapshot)
            self._require_same_data(self._snapshot, allowed=(np.ndarray,))
            second = repeated()
            with_gradients = []
            if any(snapshot.mentions(_ASKS_FOR_GRADIENTS) for snapshot in snapshots):
                with torch.enable_grad():
                    with_gradients = [repeated(), repeated(inputs_require_grad=True)]
        finally:
            for snapshot in reversed(snapshots):
                snapshot.restore()
            tracer.release()

        if not _are_same(first, second):
            raise self._refusal("keeps state: its second call computes another function than its first")
        self._require_same_steps(plain, traced)
        if not all(_are_close(own, other) for own, (_, other) in zip(found, expected, strict=True)):
            raise self._refusal("computes otherwise when it is traced")
        if not all(_are_same(first, graph) for graph in with_gradients):
            raise self._refusal("computes another function with gradients than without")
        return first

    def _trace(
        self,
        tracer: Tracer,
        refusals: Refusals,
        caller: Caller,
        samples: Sequence[Tensor],
        snapshot: Snapshot,
        inputs_require_grad: bool = False,
    ) -> tuple[Graph, list[Tensor], Watch]:
        """The graph of one call, and the values of its outputs."""
        inputs = tracer.begin_call(samples)
        watch = Watch(snapshot, refusals)
        try:
            with tracer.recording():
                if inputs_require_grad:
                    inputs = [tensor.requires_grad_().clone() for tensor in inputs]
                with watch.watching():
                    outputs = caller.call(inputs)
        except Exception as error:
            refusals.raise_first()
            failed = next((step[0] for step in reversed(watch.steps) if step[-1] == "fails"), "forward")
            reason = f"it fails on tensors that hold no data, as those of a trace do ({_first_line(error)})"
            raise refusals.add(failed, reason, refusals.place_of(error)) from None
        refusals.raise_first()
        with torch._C.DisableTorchFunction():
            nodes, weights = tracer.end_call([output for _, output in outputs])
        values = [tracer.sample_of(output) for _, output in outputs]
        ports = [
            Port(keys[-1], tuple(value.shape), keys[:-1]) for (keys, _), value in zip(outputs, values, strict=True)
        ]
        types = [value.dtype for value in values]
        graph = Graph(nodes, weights, tracer.decisions, tracer.computes_in_float32, tracer.short_formats, ports, types)
        return graph, values, watch

    def _require_same_data(self, snapshot: Snapshot, allowed: tuple[type, ...]) -> None:
        for name, holder in snapshot.changed_data():
            if isinstance(holder, GENERATORS):
                raise self._refusal(f"is random: it draws from `{name}`")
            if not isinstance(holder, allowed):
                raise self._refusal(f"keeps state: a call writes to `{name}`")

    def _require_same_steps(self, plain: Watch, traced: Watch) -> None:
        """A module that catches a failure, or tests for the tracer, goes another way than in an ordinary call."""
        for own, other in zip_longest(plain.steps, traced.steps):
            if own != other:
                if other and other[-1] == "fails":
                    raise self._refusal(f"works round a failure of `{other[0]}` on tensors that hold no data")
                raise self._refusal(f"computes otherwise when it is traced, from `{(own or other)[0]}` on")

    def _refusal(self, problem: str) -> Unsupported:
        return Unsupported(f"{self.origin} {problem}", hint=HINT)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _are_close(first: Tensor, second: Tensor) -> bool:
    """A kernel may add in another order from one call to the next."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if are_equal(first, second):
        return True
    tolerance = torch.finfo(first.dtype).eps ** 0.5 if first.is_floating_point() else 0
    return bool((first - second).abs().max() <= tolerance * second.abs().max())


def have_same_nodes(first: Graph, second: Graph) -> bool:
    def parts(node: net.Node) -> list[Any]:
        values = (getattr(node, field.name) for field in fields(node))
        return [type(node), *(value.tobytes() if isinstance(value, np.ndarray) else value for value in values)]

    is_alike = first.output_ports == second.output_ports and len(first.nodes) == len(second.nodes)
    return is_alike and all(parts(a) == parts(b) for a, b in zip(first.nodes, second.nodes, strict=True))


def _are_same(first: Graph, second: Graph) -> bool:
    if first is second:
        return True
    if not have_same_nodes(first, second):
        return False
    ours, theirs = Recipes(first.weights).compute(), Recipes(second.weights).compute()
    return all(weight.is_set_to(theirs[name]) or are_equal(weight, theirs[name]) for name, weight in ours.items())
