"""The one training loop, and everything that a checkpoint must hold to resume it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from propc.compiler.torch_model import evaluating
from propc.runtime.training.cells import Partition, Refinement
from propc.runtime.training.objective import Objective
from propc.runtime.training.options import at_least, flag, non_negative, positive
from propc.runtime.training.smoothing import gradient_for
from propc.speclang.errors import PropcError

Loader = Iterable[Any]  # Of `(input, target)`, with a length.
TaskLoss = Callable[[Tensor, Any], Tensor]


@dataclass(frozen=True, kw_only=True)
class Settings(Refinement):
    num_epochs: int = at_least(1, 1)
    property_weight: float = non_negative(1.0)
    margin: float = positive(1e-3)
    warm_up_epochs: int = at_least(0, 0)
    weight_ramp_epochs: int = at_least(0, 0)
    property_batch_size: int = at_least(1, 32)
    match_property_batch_size: bool = flag()
    refinement: bool = flag()
    population_bn: bool = flag()
    lr: float = positive(1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warm_up_epochs + self.weight_ramp_epochs > self.num_epochs:
            raise PropcError("`warm_up_epochs` and `weight_ramp_epochs` together exceed `num_epochs`")

    def ramp(self, epoch: int, done: float) -> float:
        """The share of the property weight in `epoch`, once the part `done` of its batches is over."""
        if epoch < self.warm_up_epochs:
            return 0.0
        return (
            min(1.0, (epoch - self.warm_up_epochs + done) / self.weight_ramp_epochs) if self.weight_ramp_epochs else 1.0
        )


class Trainer:
    """`whole` is the module that properties speak of. It holds `model`, and has no other trainable parameter."""

    def __init__(
        self,
        model: nn.Module,
        whole: nn.Module,
        task_loss: TaskLoss,
        objective: Objective,
        settings: Settings,
        optimiser: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
    ) -> None:
        self.model, self.whole, self.task_loss = model, whole, task_loss
        self.objective, self.settings, self.optimiser, self.scheduler = objective, settings, optimiser, scheduler
        self.gradient = gradient_for(whole, objective.strategy)
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] | None = None

    @property
    def epoch(self) -> int:
        return len(self.history)

    def run_epoch(self, loader: Loader, validation: Loader | None, on_batch: Callable[[], object]) -> None:
        settings, batches = self.settings, len(loader)  # type: ignore[arg-type]
        with evaluating(self.whole):
            losses = []
            for batch, (inputs, targets) in enumerate(self._batches(loader)):
                losses.append(self._step(inputs, targets, settings.ramp(self.epoch, (batch + 1) / batches)))
                on_batch()
            task_loss, property_loss = (sum(column) / len(losses) for column in zip(*losses, strict=True))
            if settings.population_bn:
                self._estimate_statistics(loader)
            if isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(task_loss + property_loss)
            elif self.scheduler:
                self.scheduler.step()
            self.gradient.end_epoch(self.epoch + 1)
            entry = {"epoch": self.epoch + 1, "task_loss": task_loss, "property_loss": property_loss} | self._diagnose()
            entry["validation_loss"] = None if validation is None else self._validate(validation)
        if validation is not None and settings.ramp(self.epoch, 1) == 1:
            self._consider(entry)
        self.history.append(entry)

    def _batches(self, loader: Loader) -> Iterator[tuple[Tensor, Any]]:
        device = self.gradient.parameters[0].device
        for batch in loader:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise PropcError("a loader must yield pairs of input and target")
            yield batch[0].to(device), batch[1].to(device) if isinstance(batch[1], Tensor) else batch[1]

    def _step(self, inputs: Tensor, targets: Any, ramp: float) -> tuple[float, float]:
        settings, parts = self.settings, []
        count = len(inputs) if settings.match_property_batch_size else settings.property_batch_size
        draws = self.objective.cells.draw(count) if ramp * settings.property_weight else []

        def loss() -> Tensor:
            task = self.task_loss(self.model(inputs), targets)
            term = self.objective.term(draws) if draws else task.new_zeros(())
            parts.append((task.item(), term.item()))
            return task + settings.property_weight * ramp * term

        self.gradient.compute(loss)
        self.optimiser.step()
        return parts[0]

    @torch.no_grad()
    def _estimate_statistics(self, loader: Loader) -> None:
        """BatchNorm's statistics become the plain mean over the task's batches."""
        norms = {m: m.momentum for m in self.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
        # A lone vector has no variance.
        batches = (inputs for inputs, _ in self._batches(loader) if len(inputs) > 1 or inputs.ndim > 2)
        try:
            for number, inputs in enumerate(batches if norms else ()):
                for norm in () if number else norms:
                    norm.reset_running_stats()
                    norm.train().momentum = None
                self.model(inputs)
        finally:
            for norm, momentum in norms.items():
                norm.eval().momentum = momentum

    def _diagnose(self) -> dict[str, Any]:
        settings, objective = self.settings, self.objective
        if self.epoch < settings.warm_up_epochs:
            return {
                "phase": "warm-up",
                "cells": len(objective.cells),
                "certified_cells": None,
                "minimum_lower_bound": None,
            }
        lowest = objective.refine(settings) if settings.refinement else objective.lowest_margins()
        return {
            "phase": "ramp" if self.epoch < settings.warm_up_epochs + settings.weight_ramp_epochs else "full",
            "cells": len(lowest),
            "certified_cells": int((lowest > 0).sum()),
            "minimum_lower_bound": float(lowest.min()),
        }

    @torch.no_grad()
    def _validate(self, loader: Loader) -> float:
        pairs = [
            (self.task_loss(self.model(x), targets).item() * len(x), len(x)) for x, targets in self._batches(loader)
        ]
        return sum(total for total, _ in pairs) / sum(count for _, count in pairs)

    def _consider(self, entry: dict[str, Any]) -> None:
        """A certified epoch beats any other. Those rank by task loss, and the others by their bound first."""
        rank = [min(entry["minimum_lower_bound"], 0.0), entry["minimum_lower_bound"] > 0, -entry["validation_loss"]]
        if self.best is None or rank > self.best["rank"]:
            weights = copy.deepcopy(self.whole.state_dict())
            self.best = {"rank": rank, "epoch": entry["epoch"], "weights": weights, "splits": self._splits()}

    def _splits(self) -> list[tuple[int, int]]:
        return list(self.objective.cells.splits) if isinstance(self.objective.cells, Partition) else []

    def restore_model(self, state: dict[str, Any]) -> None:
        """The weights and the cells alone."""
        if isinstance(self.objective.cells, Partition):
            self.objective.cells = Partition(self.objective.cells.targets, state["splits"])
        self.whole.load_state_dict(state["weights"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.whole.state_dict(),
            "splits": self._splits(),
            "optimiser": self.optimiser.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "smoothing": self.gradient.state_dict(),
            "history": self.history,
            "best": self.best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restore_model(state)
        self.optimiser.load_state_dict(state["optimiser"])
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        self.gradient.load_state_dict(state["smoothing"])
        self.history, self.best = state["history"], state["best"]
