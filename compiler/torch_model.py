"""A user's torch module: run as it is, and captured as a `Net` that shares its parameters."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from propc.compiler.binding import Port
from propc.compiler.capture.rules import numbers_of
from propc.compiler.capture.tracer import Tracer
from propc.compiler.capture.weights import Cast, Recipe
from propc.compiler.net import Net, Node
from propc.speclang.errors import PropcError, did_you_mean
from propc.speclang.numbers import Array, Floats, FloatType
from propc.speclang.spec import Signature

Shapes = tuple[tuple[int, ...], ...]  # One for each argument of `forward`, with the batch axis.


def sample_shapes(signature: Signature, input_shape: Sequence[int] | None) -> list[Shapes]:
    """The ways in which a module might take the declared inputs, likeliest first."""
    if input_shape is not None:
        return [((1, *input_shape),)]
    own = tuple((1, *(tensor.shape or (1,))) for tensor in signature.inputs)
    joined, unbatched = ((1, signature.input_size),), tuple(shape[1:] for shape in own)
    return list(dict.fromkeys([joined, own] if own[1:] else [own, unbatched, joined]))


def unwrapped(module: nn.Module) -> nn.Module:
    """Without `DistributedDataParallel` or `torch.compile` around it."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module  # type: ignore[arg-type]


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each submodule's own mode again."""
    modes = {child: child.training for module in modules for child in module.modules()}
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for child, mode in modes.items():
            if child.training != mode:
                child.train(mode)


class TorchModel:
    """`hidden` names submodules, whose results then follow the module's own outputs."""

    def __init__(self, module: nn.Module, candidates: Sequence[Shapes], hidden: Sequence[str] = ()) -> None:
        self.module, self._hidden = unwrapped(module), hidden
        self.origin = f"the module {type(self.module).__name__}"
        children = dict(self.module.named_modules())
        if any(isinstance(child, torch.jit.ScriptModule) for child in children.values()):
            raise PropcError(f"{self.origin} is or holds TorchScript", hint="pass the module that it was made from")
        for name in set(hidden) - children.keys():
            raise PropcError(f"{self.origin} has no submodule `{name}`", hint=did_you_mean(name, children))
        tensors = (
            (owner, name, tensor)
            for kind in (nn.Module.named_parameters, nn.Module.named_buffers)
            for owner in children.values()
            for name, tensor in kind(owner, recurse=False)
        )
        self._first = next(((owner, name) for owner, name, tensor in tensors if tensor.is_floating_point()), None)
        self.shapes = self._fitting(candidates)
        self.input_sizes = list(map(math.prod, self.shapes))
        self.input_ports = [Port("", shape) for shape in self.shapes]
        self._captured_as = self.like.dtype, self.like.device
        # Whatever slips out of the tracer's sight becomes a constant, which then differs between two inputs.
        nodes, recipes = self._trace(np.random.default_rng(0).normal(size=sum(self.input_sizes)))
        self.nodes, self._recipes = self._trace(np.zeros(sum(self.input_sizes)))
        with torch.no_grad():
            same = len(nodes) == len(self.nodes) and all(
                name in recipes and torch.equal(recipes[name](Cast()).nan_to_num(), own(Cast()).nan_to_num())
                for name, own in self._recipes.items()
            )
        if not same:
            hint = "build tensors from computed values with `torch.stack` or `torch.cat`, and keep no state"
            raise PropcError(f"{self.origin} does something to its input that no torch operation shows", hint=hint)

    def _trace(self, point: Floats) -> tuple[tuple[Node, ...], dict[str, Recipe]]:
        with self._running():
            inputs = self._inputs(point)
            tracer = Tracer(self.module, inputs)
            with tracer.recording():
                outputs = self._outputs(inputs)
            try:
                numbers = [numbers_of(tracer.build, tracer.operand(output)) for output in outputs]
            except NotImplementedError as reason:
                raise tracer.refusal("return", reason) from None
        self.output_is_flat, self.output_sizes = outputs[0].ndim == 2, [output.numel() for output in outputs]
        self.output_ports = [Port("", tuple(output.shape)) for output in outputs]
        self.output_types = [str(output.dtype).removeprefix("torch.") for output in outputs]
        self._inexact, self._narrows = tracer.build.inexact, tracer.narrows
        return tracer.build.finish(numbers)

    @property
    def scope(self) -> str:
        """A sentence on what a verdict on this model leaves out."""
        shapes = " and ".join(str(list(shape)) for shape in self.shapes)
        return f"The proofs are about the graph captured from {self.origin}, in eval mode on inputs of shape {shapes}."

    @property
    def like(self) -> Tensor:
        """A tensor with the module's present device and type."""
        return getattr(*self._first) if self._first else torch.zeros(())

    @property
    def dtype(self) -> FloatType:
        return np.float64 if self.like.dtype == torch.float64 else np.float32

    def weights(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """Computed from the parameters as they are now, so gradients reach them."""
        now = self.like.dtype, self.like.device
        cast = Cast(dtype, device, own=None if now == self._captured_as else Cast(*now, keeps_integers=True))
        return {name: recipe(cast) for name, recipe in self._recipes.items()}

    def check_certifiable(self) -> None:
        if self.like.dtype not in (torch.float32, torch.float64):
            raise PropcError(f"{self.origin} must be float32 or float64 to be certified, not {self.like.dtype}")

    @cached_property
    def net(self) -> Net:
        """A snapshot, for proofs."""
        self.check_certifiable()
        with torch.no_grad():
            weights = {name: w.numpy().copy() for name, w in self.weights(torch.float64, torch.device("cpu")).items()}
        if not all(np.isfinite(weight).all() for weight in weights.values()):
            raise PropcError(f"{self.origin} has a weight that is not finite")
        return Net(self.nodes, weights, np.float32 if self._narrows else self.dtype, self._inexact)

    def run(self, point: Array) -> Floats:
        with self._running():
            outputs = self._outputs(self._inputs(point))
        return torch.cat([output.flatten().cpu().double() for output in outputs]).numpy()

    @contextmanager
    def _running(self) -> Iterator[None]:
        plain_precision = torch.autocast(self.like.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), plain_precision, evaluating(self.module):
            yield

    def _fitting(self, candidates: Sequence[Shapes]) -> Shapes:
        failures = []
        for self.shapes in candidates:
            try:
                self.run(np.zeros(sum(map(math.prod, self.shapes))))
            except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
                failures.append(error)
            else:
                return self.shapes
        shapes = " and ".join(str(list(shape)) for shape in candidates[0])
        message = f"{self.origin} fails on an input of shape {shapes}: {failures[0]}"
        raise PropcError(message, hint="`input_shape` gives the shape of one sample") from failures[0]

    def _inputs(self, point: Array) -> list[Tensor]:
        parts = np.split(point, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]], dtype=np.int64))
        return [torch.tensor(part.reshape(shape)).to(self.like) for part, shape in zip(parts, self.shapes, strict=True)]

    def _outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        seen: dict[str, list[Tensor]] = {name: [] for name in self._hidden}
        with ExitStack() as stack:
            for name, results in seen.items():
                hook = lambda _, __, result, results=results: results.append(result.clone())  # noqa: E731
                stack.enter_context(self.module.get_submodule(name).register_forward_hook(hook))
            outputs = tree_leaves(self.module(*inputs))
        if not all(isinstance(output, Tensor) for output in outputs) or any(len(r) != 1 for r in seen.values()):
            raise PropcError(f"{self.origin} must return tensors, and call each hidden submodule once")
        return [*outputs, *(seen[name][0] for name in self._hidden)]
