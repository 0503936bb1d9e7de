"""A user's torch module: run as it is, and captured as a `Net` that shares its parameters."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from propc.compiler.binding import Port
from propc.compiler.capture import readings
from propc.compiler.capture.arguments import Caller, Keys, Shapes, sample_shapes
from propc.compiler.capture.constants import Constants
from propc.compiler.capture.graph import Bench, Graph, have_same_nodes
from propc.compiler.capture.precision import with_short_products
from propc.compiler.capture.refusals import HINT, Unsupported
from propc.compiler.capture.running import evaluating, running
from propc.compiler.capture.shipping import shipped_graph
from propc.compiler.capture.state import Snapshot
from propc.compiler.capture.weights import Cast, Recipes, Weight
from propc.compiler.enclosure import NoEnclosure
from propc.compiler.net import Net, NoRule
from propc.speclang.errands import on_users_thread
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.numbers import Array, Floats, FloatType

__all__ = ["TorchModel", "evaluating", "sample_shapes"]


class TorchModel:
    """`hidden` names submodules, whose results then follow the module's own outputs.

    `candidates` are the ways in which the module might take its inputs. `output_size` helps to choose among them.
    """

    def __init__(
        self,
        module: nn.Module,
        candidates: Sequence[Shapes],
        hidden: Sequence[str] = (),
        output_size: int | None = None,
    ) -> None:
        self.module = module
        self.origin = f"the module {type(module).__name__}"
        self._hidden = hidden
        on_users_thread(partial(self._capture, candidates, output_size))

    def _capture(self, candidates: Sequence[Shapes], output_size: int | None) -> None:
        module, hidden = self.module, self._hidden
        self._check_parts()
        self._first = _first_float(module)
        self._captured_as = self.like.dtype, self.like.device
        submodules = [self._submodule(name) for name in hidden]
        with running(module, self.like.device):
            bench = Bench(module)
            callers = [Caller(module, shapes, submodules) for shapes in candidates]
            callers = readings.fitting(bench, callers, self.like, output_size)
            self._caller = callers[0]
            self._graph = bench.capture(self._caller, self._sample_inputs())
            readings.require_one_reading(bench, callers, self.like)
            self.input_ports = self._input_ports(bench)
            self._recipes = Recipes(self._graph.weights)
        self._calls_leave_marks = bench.calls_leave_marks
        self.nodes = self._graph.nodes
        self.shapes = tuple(self._caller.shapes)
        self.input_sizes = [port.size for port in self.input_ports]
        self.output_ports = self._graph.output_ports
        self.output_sizes = [port.size for port in self.output_ports]
        self.output_types = [str(dtype).removeprefix("torch.") for dtype in self._graph.output_types]
        self.output_is_flat = len(self.output_ports[0].shape) == 2

    def _check_parts(self) -> None:
        children = list(self.module.modules())
        if any(isinstance(child, torch.jit.ScriptModule) for child in children):
            raise PropcError(f"{self.origin} is or holds TorchScript", hint="pass the module that it was made from")
        for name, tensor in chain(self.module.named_parameters(), self.module.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise PropcError(f"{self.origin} has no values for `{name}` yet", hint="call or load the module first")
        if any((type(child).train, type(child).eval) != (nn.Module.train, nn.Module.eval) for child in children):
            snapshot = Snapshot(self.module)
            with evaluating(self.module):
                changes = snapshot.changed_data()
            snapshot.restore()
            if changes:
                message = f"{self.origin} changes `{changes[0].name}` when it is put in eval mode"
                raise Unsupported(message, hint="call its `eval()` first")

    def _submodule(self, name: str) -> nn.Module:
        """The name may leave out the wrappers around the whole model, such as the `module.` of `DataParallel`."""
        inner = self.module
        while True:
            named: dict[str, nn.Module] = dict(inner.named_modules())
            if name in named:
                return named[name]
            wrapped = [child for key, child in inner.named_children() if key in ("module", "_orig_mod")]
            if not wrapped:
                raise PropcError(f"{self.origin} has no submodule `{name}`", hint=did_you_mean(name, named))
            inner = wrapped[0]

    def _sample_inputs(self) -> list[Tensor]:
        return self._caller.inputs(readings.sample_points(self._caller.size)[0], self.like)

    def _input_ports(self, bench: Bench) -> list[Port]:
        """Behind `*args`, an input has the name of the parameter that it reaches."""
        caller = self._caller
        is_wrapped = caller.named_by is not self.module
        names = caller.names
        if is_wrapped or not all(names):
            reached = bench.parameter_names(caller, self._sample_inputs())
            if is_wrapped and caller.binds_by_name and reached != names:
                problem = f"{self.origin} takes `*args` and changes them, so it is not clear which input is which"
                raise Unsupported(problem, hint="name the parameters of its `forward`")
            if is_wrapped:
                names = [""] * len(names)
            names = [own or other for own, other in zip(names, reached or names, strict=True)]
        return list(map(Port, names, caller.shapes, strict=True))

    @property
    def scope(self) -> str:
        """What a verdict on this model is about."""
        shapes = readings.described(self._caller)
        sentences = [
            f"The proofs are about the graph captured from {self.origin}, in eval mode on inputs of shape {shapes}."
        ]
        for product, short in self._graph.short_formats.items():
            sentences.append(f"Its {product} may run in {short.name}, which a proof for float32 allows for.")
        return " ".join(sentences)

    @property
    def like(self) -> Tensor:
        """A tensor with the module's present device and type."""
        return getattr(*self._first) if self._first else torch.zeros(())

    @property
    def dtype(self) -> FloatType:
        return np.float64 if self.like.dtype == torch.float64 else np.float32

    def stored(self) -> dict[Weight, Tensor]:
        """The parameters and buffers that the weights are computed from."""
        return self._recipes.stored()

    def weights(
        self, dtype: torch.dtype, device: torch.device, stored: Mapping[Weight, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Computed from `stored`, or the parameters as they are now, so gradients reach them."""
        now = self.like.dtype, self.like.device
        to_module = Cast() if now == self._captured_as else Cast(*now, keeps_integers=True)
        return self._recipes.compute(Cast(dtype, device), to_module, stored)

    def check_certifiable(self) -> None:
        if self.like.dtype not in (torch.float32, torch.float64):
            raise PropcError(f"{self.origin} must be float32 or float64 to be certified, not {self.like.dtype}")

    @cached_property
    def net(self) -> Net:
        """A snapshot of the module as it is now, for proofs. Raises `NoRule` if a weight has no enclosure."""
        self.check_certifiable()
        return on_users_thread(self._present_net)

    def _present_net(self) -> Net:
        with running(self.module, self.like.device), np.errstate(all="ignore"):
            # Its hooks, attributes and indices may have changed too, and only a capture reads those.
            bench = Bench(self.module)
            readings.fitting(bench, [self._caller], self.like, None)
            graph = bench.capture(self._caller, self._sample_inputs())
            if not have_same_nodes(graph, self._graph):
                raise PropcError(f"{self.origin} has changed since it was captured", hint="certify it again")
            try:
                return self._folded(graph)
            except NoEnclosure as reason:
                refusal = NoRule(self.origin, f"there is no bound rule for the constant from {reason}")
                refusal.hint = HINT
                raise refusal from None

    def _folded(self, graph: Graph) -> Net:
        constants = Constants([*graph.weights.values(), *(decision.weight for decision in graph.decisions)])
        for decision in graph.decisions:
            if decision.must_be_exact and not constants.is_exact(decision.weight):
                raise NoEnclosure(f"{decision.operation}: Python code reads a value that is the result of rounding")
        is_float32 = self.dtype == np.float32 or graph.computes_in_float32 or constants.rounds_in_float32
        folded = constants.in_type(graph.weights, torch.float32 if is_float32 else torch.float64)
        if not all(np.isfinite(weight.value).all() for weight in folded.values()):
            raise PropcError(f"{self.origin} has a weight that is not finite")
        values = {name: np.array(weight.value, order="C") for name, weight in folded.items()}
        errors = {name: weight.inexact.error for name, weight in folded.items() if weight.inexact}
        inexact = {name: error for name, error in errors.items() if error}
        inexact = with_short_products(inexact, self.nodes, values, graph.short_formats, self.origin)
        return Net(self.nodes, values, np.float32 if is_float32 else np.float64, inexact)

    def run(self, point: Array) -> Floats:
        """The flat outputs of the user's own object for one flat input."""
        return readings.flat_outputs(self._call(self._caller.inputs(point, self.like)))

    def _call(self, inputs: Sequence[Tensor]) -> list[tuple[Keys, Tensor]]:
        def call() -> list[tuple[Keys, Tensor]]:
            with running(self.module, self.like.device):
                if self._calls_leave_marks:
                    return Bench(self.module).run(partial(self._caller.call, inputs))
                return self._caller.call(inputs)

        return on_users_thread(call)

    def to_onnx(self) -> onnx.ModelProto:
        """`net` as a graph whose execution the proofs cover. Raises unless it matches the module."""

        def run_batch(inputs: Sequence[Array]) -> list[Array]:
            outputs = self._call([torch.tensor(array).to(self.like) for array in inputs])
            return [output.detach().cpu().numpy() for _, output in outputs]

        return shipped_graph(self, self._hidden, run_batch)


def _first_float(module: nn.Module) -> tuple[nn.Module, str] | None:
    """The owner and the name of the first parameter, or else buffer, that holds floats."""
    for named_tensors in (nn.Module.named_parameters, nn.Module.named_buffers):
        for owner in module.modules():
            for name, tensor in named_tensors(owner, recurse=False):
                if tensor.is_floating_point():
                    return owner, name
    return None
