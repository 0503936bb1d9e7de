"""Ways to turn a loss into the parameters' gradients: plainly, or smoothed over the parameters."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from propc.runtime.training.strategies import Gls, Strategy
from propc.speclang.errors import PropcError

Loss = Callable[[], Tensor]
_MOST_SIGMA_CHANGE = 0.02


class Gradient:
    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        self.module, self._clip = module, strategy.gradient_clip
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def compute(self, loss: Loss) -> None:
        """Set each parameter's `grad`."""
        for parameter in self.parameters:
            parameter.grad = None
        _finite(loss(), "loss").backward()
        self._clip_and_check()

    def _clip_and_check(self) -> None:
        if gradients := [parameter.grad for parameter in self.parameters if parameter.grad is not None]:
            norm = _finite(nn.utils.get_total_norm(gradients), "gradient")
            if self._clip:
                nn.utils.clip_grads_with_norm_(self.parameters, self._clip, norm)

    def end_epoch(self, epochs_done: int) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    @contextmanager
    def _shifted(self, shifts: Sequence[Tensor | float]) -> Iterator[None]:
        """Parameters and buffers are put back bit for bit, also on failure."""
        tensors = [*self.parameters, *self.module.buffers()]
        saved = [tensor.detach().clone() for tensor in tensors]
        try:
            with torch.no_grad():
                for parameter, shift in zip(self.parameters, shifts, strict=True):
                    parameter.add_(shift)
            yield
        finally:
            with torch.no_grad():
                for tensor, original in zip(tensors, saved, strict=True):
                    tensor.copy_(original)


class Rgs(Gradient):
    """The mean of the gradients at randomly shifted parameters."""

    def __init__(self, module: nn.Module, strategy: Gls) -> None:
        super().__init__(module, strategy)
        self._strategy, self.sigma = strategy, strategy.sigma

    def compute(self, loss: Loss) -> None:
        means = [torch.zeros_like(parameter) for parameter in self.parameters]
        for _ in range(self._strategy.samples):
            with self._shifted([self.sigma * torch.randn_like(parameter) for parameter in self.parameters]):
                super().compute(loss)
            for mean, parameter in zip(means, self.parameters, strict=True):
                mean += 0 if parameter.grad is None else parameter.grad / self._strategy.samples
        for mean, parameter in zip(means, self.parameters, strict=True):
            parameter.grad = mean

    def end_epoch(self, epochs_done: int) -> None:
        self.sigma *= self._strategy.sigma_decay_factor if epochs_done in self._strategy.sigma_decay_milestones else 1

    def state_dict(self) -> dict[str, Any]:
        return {"sigma": self.sigma}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sigma = float(state["sigma"])


class Pgpe(Gradient):
    """From the loss at pairs of opposite shifts, without a backward pass. Each parameter learns its own sigma."""

    def __init__(self, module: nn.Module, strategy: Gls) -> None:
        super().__init__(module, strategy)
        self._pairs = strategy.samples // 2
        self.sigmas = [torch.full_like(parameter, strategy.sigma) for parameter in self.parameters]
        self._optimiser = torch.optim.Adam(self.sigmas, lr=strategy.sigma_lr)

    @torch.no_grad()
    def compute(self, loss: Loss) -> None:
        def at(shifts: Sequence[Tensor | float]) -> Tensor:
            with self._shifted(shifts):
                return _finite(loss(), "loss")

        centre = at([0.0] * len(self.sigmas))
        gradients = [(torch.zeros_like(sigma), torch.zeros_like(sigma)) for sigma in self.sigmas]
        for _ in range(self._pairs):
            shifts = [sigma * torch.randn_like(sigma) for sigma in self.sigmas]
            above, below = at(shifts), at([-shift for shift in shifts])
            for (of_mean, of_sigma), shift, sigma in zip(gradients, shifts, self.sigmas, strict=True):
                of_mean += shift * (above - below) / self._pairs
                of_sigma += ((above + below) / 2 - centre) * (shift**2 - sigma**2) / sigma / self._pairs
        for parameter, sigma, pair in zip(self.parameters, self.sigmas, gradients, strict=True):
            parameter.grad, sigma.grad = pair
        self._clip_and_check()
        before = [sigma.clone() for sigma in self.sigmas]
        self._optimiser.step()
        for sigma, old in zip(self.sigmas, before, strict=True):
            sigma.clamp_(old * (1 - _MOST_SIGMA_CHANGE), old * (1 + _MOST_SIGMA_CHANGE))

    def state_dict(self) -> dict[str, Any]:
        return {"sigmas": self.sigmas, "optimiser": self._optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state["optimiser"])
        for sigma, stored in zip(self.sigmas, state["sigmas"], strict=True):
            sigma.copy_(stored)


def gradient_for(module: nn.Module, strategy: Strategy) -> Gradient:
    if isinstance(strategy, Gls):
        return (Rgs if strategy.estimator == "rgs" else Pgpe)(module, strategy)
    return Gradient(module, strategy)


def _finite(value: Tensor, what: str) -> Tensor:
    if not math.isfinite(value.item()):
        raise PropcError(f"the {what} is not finite", hint="lower the learning rate, or set `gradient_clip`")
    return value
