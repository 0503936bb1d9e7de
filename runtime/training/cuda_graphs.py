"""Records a loss and its gradients as one CUDA graph, which a single launch then replays.

A bound is hundreds of small kernels. Launched one by one from Python, they leave a GPU idle most of the time.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

Loss = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]  # From a batch and the parameters to a scalar.

_MOST_RECORDINGS = 32  # So parameters that move at every step are not recorded over and over.


@dataclass(frozen=True, slots=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    batch: list[Tensor]  # The graph reads these, and writes `value` and `gradients`.
    value: Tensor
    gradients: Tensor  # Flat, of the parameters at `places`.
    places: list[int]
    shapes: list[torch.Size]


class CudaGraphs:
    """The graphs of one loss, for each size of batch. They read the parameters where those lie, and so follow them."""

    def __init__(self) -> None:
        self._recordings_left = _MOST_RECORDINGS
        self.forget()

    def forget(self) -> None:
        """Frees the graphs' memory."""
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._parameters: list[Tensor] = []  # Held, so that no other tensor gets their addresses.
        self._layout: list[Hashable] | None = None
        self._gradients = torch.empty(0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy records graphs of its own."""
        return CudaGraphs, ()

    def __len__(self) -> int:
        return sum(recording is not None for recording in self._recordings.values())

    def call(self, loss: Loss, batch: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
        """`loss(batch, parameters)`, by replay unless it has to wait for results on the CPU."""
        recording = self._recording_for(loss, batch, parameters)
        if recording is None:
            return loss(batch, parameters)
        for recorded, given in zip(recording.batch, batch, strict=True):
            recorded.copy_(given)
        value: Tensor = _Replay.apply(recording, *(parameters[place] for place in recording.places))
        return value

    def _recording_for(self, loss: Loss, batch: Sequence[Tensor], parameters: Sequence[Tensor]) -> _Recording | None:
        if torch.is_inference_mode_enabled() or torch.cuda.is_current_stream_capturing():
            return None
        layout: list[Hashable] = [(own.data_ptr(), own.stride(), own.requires_grad) for own in parameters]
        if layout != self._layout:
            self.forget()
            self._layout = layout
            self._parameters = [own.detach().requires_grad_(own.requires_grad) for own in parameters]
        key = batch[0].shape, torch.is_grad_enabled()
        if key not in self._recordings and self._recordings_left:
            self._recordings_left -= 1
            device = batch[0].device
            # Warm-up runs must not use up random numbers, or a resumed run would draw others.
            with torch.cuda.device(device), torch.random.fork_rng([device]):
                self._recordings[key] = self._record(loss, [tensor.clone() for tensor in batch])
        return self._recordings.get(key)

    def _record(self, loss: Loss, batch: list[Tensor]) -> _Recording | None:
        """On aliases of the parameters, since the user's autograd graph ties the originals to another stream."""
        parameters = self._parameters
        if any(parameter.device != batch[0].device for parameter in parameters):
            return None

        def differentiated() -> tuple[Tensor, dict[int, Tensor]]:
            value = loss(batch, parameters)
            if not value.requires_grad:
                return value, {}
            places = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
            found = torch.autograd.grad(value, [parameters[place] for place in places], allow_unused=True)
            return value.detach(), {place: own for place, own in zip(places, found, strict=True) if own is not None}

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            differentiated()  # Fills the caches, of torch and our own.
            waits = _waits_for_the_gpu(differentiated)
        torch.cuda.current_stream().wait_stream(stream)
        if waits:
            return None

        # Results are copied out at once, so all graphs can share their memory.
        pools = [recording.graph.pool() for recording in self._recordings.values() if recording]
        if not pools:
            self._gradients = batch[0].new_empty(sum(own.numel() for own in parameters if own.requires_grad))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pools[0] if pools else None, stream, capture_error_mode="thread_local"):
            value, gradients = differentiated()
            flat = self._gradients[: sum(gradient.numel() for gradient in gradients.values())]
            if gradients:
                torch.cat([gradient.flatten().to(flat.dtype) for gradient in gradients.values()], out=flat)
        return _Recording(graph, batch, value, flat, list(gradients), [own.shape for own in gradients.values()])


def _waits_for_the_gpu(work: Callable[[], object]) -> bool:
    """Such work cannot be recorded, and a recording that fails leaves torch's random generator unusable."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        try:
            work()
            return bool(caught)
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class _Replay(Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *_: Tensor) -> Tensor:
        recording.graph.replay()
        ctx.shapes = recording.shapes
        ctx.save_for_backward(recording.gradients.clone())  # Another replay may come before the backward pass.
        return recording.value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_value: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        parts = (gradients * to_value).split_with_sizes([shape.numel() for shape in ctx.shapes])
        return None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))
