"""`PropertyModelWrapper`: a model, its task and its properties, trained and certified together."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from propc.compiler.compiled import CompiledSpec
from propc.compiler.storage import spec_hash
from propc.compiler.system import Models
from propc.progress import bar
from propc.properties import Compilable, PropertySpec
from propc.runtime.bounds.propagation import method_named
from propc.runtime.search.options import Options
from propc.runtime.training import checkpoints
from propc.runtime.training.cells import BoxDataset, Cells, DatasetCells, Partition
from propc.runtime.training.certification import Certification, refined
from propc.runtime.training.loop import Loader, Settings, TaskLoss, Trainer
from propc.runtime.training.objective import Objective
from propc.runtime.training.strategies import strategy_named
from propc.runtime.training.targets import Engine, targets_of
from propc.speclang.arguments import MODULE, NUMBER, checks_arguments
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, write_atomically

_DATASET_LIMITS = "a property data set takes neither refinement nor complete verification"


class PropertyModelWrapper:
    """`docs/training.md` lists the options."""

    @checks_arguments(model=MODULE)
    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int],
        properties: Compilable | Iterable[Compilable],
        task_loss: TaskLoss,
        num_epochs: int,
        *,
        training_method: str = "CROWN-IBP",
        training_options: Mapping[str, Any] | None = None,
        verification_model: nn.Module | None = None,
        verification_input_shape: Sequence[int] | None = None,
        property_dataset: BoxDataset | None = None,
        engine: str = "propc",
        bound_opts: Mapping[str, Any] | None = None,
        device: str | torch.device = "cpu",
        optimizer_func: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        lr_scheduler_func: Callable[..., torch.optim.lr_scheduler.LRScheduler] | None = None,
        lr_scheduler_kwargs: Mapping[str, Any] | None = None,
        checkpoint_save_path: StrPath | None = None,
        checkpoint_save_interval: int = 10,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        self.model, self.verification_model = model, model if verification_model is None else verification_model
        _check_extends(self.verification_model, model)
        try:
            torch.zeros(1, device=torch.device(device)).cpu()  # Moving to `meta` would wipe the weights.
            self.verification_model.to(device)
        except (AssertionError, RuntimeError, TypeError) as error:  # A build of torch without CUDA asserts.
            raise PropcError(f"cannot use the device {device!r}: {error}") from error
        self._settings = Settings.of({"num_epochs": num_epochs, **settings}, "PropertyModelWrapper")
        self._shape, self._engine = (
            tuple(verification_input_shape or input_shape),
            Engine(engine, dict(bound_opts or {})),
        )
        self._properties, self._dataset, self._shows_progress = _listed(properties), property_dataset, progress
        if property_dataset is not None and (self._properties[1:] or not isinstance(self._properties[0], PropertySpec)):
            raise PropcError("a property data set goes with exactly one `PropertySpec`")
        if property_dataset is not None and self._settings.refinement:
            raise PropcError(_DATASET_LIMITS)
        if not isinstance(checkpoint_save_interval, int) or checkpoint_save_interval < 1:
            raise PropcError("`checkpoint_save_interval` must be a whole number, 1 or more")
        self._folder, self._interval = checkpoint_save_path, checkpoint_save_interval

        strategy = strategy_named(training_method, training_options or {})
        cells, _, compiled = self._cells(self._properties, property_dataset)
        objective = Objective(cells, strategy, self._settings.margin, self._settings.property_batch_size)
        optimiser = optimizer_func([p for p in model.parameters() if p.requires_grad], lr=self._settings.lr)
        scheduler = lr_scheduler_func(optimiser, **(lr_scheduler_kwargs or {})) if lr_scheduler_func else None
        self._trainer = Trainer(
            model, self.verification_model, task_loss, objective, self._settings, optimiser, scheduler
        )
        weights = self.verification_model.state_dict()
        self._configuration = asdict(self._settings) | {
            "training_method": type(strategy),
            "training_options": asdict(strategy),
            "properties": spec_hash(compiled),
            "model": [(name, str(w.dtype), list(w.shape)) for name, w in weights.items() if isinstance(w, Tensor)],
            "task_loss": [task_loss, getattr(task_loss, "reduction", None)],
            "optimizer_func": [type(optimiser), getattr(optimizer_func, "keywords", {})],
            "lr_scheduler_func": [type(scheduler), dict(lr_scheduler_kwargs or {})],
            "engine": asdict(self._engine),
        }
        self._resumption: dict[str, Any] | None = None  # The random state and the loaders' sizes after the last epoch.
        self._is_loaded = self._is_selected = False

    def __call__(self, inputs: Tensor) -> Any:
        return self.model(inputs)

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._trainer.history

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return self._trainer.epoch

    @property
    def selected_epoch(self) -> int | None:
        return self._trainer.best["epoch"] if self._is_selected and self._trainer.best else None

    def _cells(
        self, properties: Sequence[Compilable], dataset: BoxDataset | None
    ) -> tuple[Cells, Models, CompiledSpec]:
        """Fresh cells on a fresh capture of the model, and the properties as one spec."""
        first, *others = (spec.compiled_for(self.verification_model, self._shape) for spec in properties)
        compiled = first.joined(others)
        models = Models(compiled, self.verification_model, self._shape)
        targets = list(targets_of(compiled, models, self._engine, in_model_units=True))
        if dataset is not None and (targets[1:] or compiled.properties[0].family):
            raise PropcError("a property data set goes with exactly one formula")
        cells = Partition(targets) if dataset is None else DatasetCells(targets[0], dataset)
        return cells, models, compiled

    @checks_arguments()
    def train_model(
        self, train_loader: Loader, val_loader: Loader | None = None, end_epoch: int | None = None
    ) -> nn.Module:
        """Train up to `end_epoch`, or to the end. There, with a `val_loader`, the best epoch's weights are selected."""
        self._check_is_trajectory()
        trainer, last = self._trainer, self._settings.num_epochs
        end = last if end_epoch is None else end_epoch
        if not self.epoch <= end <= last:
            raise PropcError(f"`end_epoch` must be from {self.epoch} to {last}, not {end}")
        loaders = [train_loader] if val_loader is None else [train_loader, val_loader]
        if not all(hasattr(loader, "__len__") and len(loader) for loader in loaders):  # type: ignore[arg-type]
            raise PropcError("a loader must have a length, and at least one batch")
        sizes = [[len(loader), len(getattr(loader, "dataset", loader))] for loader in loaders]  # type: ignore[arg-type]
        if self._is_loaded and self._resumption:
            if self._resumption["sizes"] not in (None, sizes):
                raise PropcError("the loaders differ in number or size from those of the checkpoint")
            checkpoints.restore_random_state(self._resumption["random"], loaders if self._resumption["sizes"] else [])
        self._is_loaded = False
        with bar((end - self.epoch) * sizes[0][0], unit="batch", disable=not self._shows_progress) as shown:
            while self.epoch < end:
                trainer.run_epoch(train_loader, val_loader, shown.update)
                self._resumption = {"random": checkpoints.random_state(loaders), "sizes": sizes}
                shown.set_postfix(
                    {key: self.history[-1][key] for key in ("epoch", "task_loss", "minimum_lower_bound")}, False
                )
                if self._folder is not None and (self.epoch == end or not self.epoch % self._interval):
                    self._save_in(Path(self._folder))
        if end == last and trainer.best:
            trainer.restore_model(trainer.best)
            self._is_selected = True
        return self.model

    def _check_is_trajectory(self) -> None:
        if self._is_selected:
            raise PropcError(
                "the selected weights are for inference, and no run continues from them", hint="load a checkpoint"
            )

    def _save_in(self, folder: Path) -> None:
        _make_folder(folder)
        names = (folder / f"epoch_{self.epoch:04}{f'_{k}' if k > 1 else ''}.npz" for k in count(1))
        self.save_checkpoint(next(name for name in names if not name.exists()))

    def _described(self) -> dict[str, Any]:
        described = self._configuration | {
            "property_dataset": None if self._dataset is None else self._dataset.to_dict()
        }
        return dict(json.loads(json.dumps(described, default=_name_of)))

    @checks_arguments()
    def save_checkpoint(self, path: StrPath) -> None:
        self._check_is_trajectory()
        resumption = self._resumption or {"random": checkpoints.random_state([]), "sizes": None}
        checkpoints.save(
            path, {"configuration": self._described(), "resumption": resumption, **self._trainer.state_dict()}
        )

    @checks_arguments()
    def load_checkpoint(self, path: StrPath) -> None:
        """The next `train_model` then goes on exactly as the saved run would have."""
        state = checkpoints.load(path)
        for key, value in self._described().items():
            if (stored := state.get("configuration", {}).get(key)) != value:
                raise PropcError(f"{path} was saved with another `{key}`: {str(stored)[:200]}, not {str(value)[:200]}")
        try:
            self._trainer.load_state_dict(state)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise PropcError(f"{path} is damaged: {error!r}") from error
        self._resumption, self._is_loaded, self._is_selected = state["resumption"], True, False

    @checks_arguments(timeout=NUMBER)
    def certify_properties(
        self,
        method: str = "CROWN",
        complete: bool = False,
        results_path: StrPath | None = None,
        timeout: float = 60,
        *,
        refine: bool = False,
        properties: Compilable | Iterable[Compilable] | None = None,
        solver: str | None = None,
    ) -> dict[str, Any]:
        """Bound every cell afresh. With `complete`, the search gets `timeout` seconds for each that stays open."""
        if solver is not None and not complete:
            raise PropcError("a `solver` goes with `complete=True`")
        if complete and not timeout > 0:
            raise PropcError(f"`timeout` must be positive, not {timeout}")
        if (
            results_path is not None
            and Path(results_path).exists()
            and (Path(results_path).is_file() or any(Path(results_path).iterdir()))
        ):
            raise PropcError(f"{results_path} is in use, and results are never overwritten")
        dataset = self._dataset if properties is None else None
        if dataset is not None and (complete or refine):
            raise PropcError(_DATASET_LIMITS)
        specs = self._properties if properties is None else _listed(properties)
        asked = {spec.arithmetic for spec in specs}
        arithmetic = asked.pop() if len(asked) == 1 else None  # The model's own type covers every other.
        cells, models, compiled = self._cells(specs, dataset)
        chosen, size, trained = method_named(method), self._settings.property_batch_size, self._trainer.objective.cells
        if isinstance(cells, Partition):
            cells = Partition(
                cells.targets, trained.splits if properties is None and isinstance(trained, Partition) else ()
            )
            cells = refined(cells, chosen, size, self._settings) if refine else cells
        options = Options(is_query=True, solver=solver, solver_files=results_path)
        compiled = replace(compiled, arithmetic=arithmetic, replay=None)
        report = Certification(compiled, models, timeout if complete else None, options).report(cells, chosen, size)
        if results_path is not None:
            _make_folder(Path(results_path))
            write_atomically({Path(results_path, "report.json"): json.dumps(report, indent=1).encode()})
        return report


def _listed(properties: Compilable | Iterable[Compilable]) -> list[Compilable]:
    listed = list(properties) if isinstance(properties, Iterable) and not isinstance(properties, str) else [properties]
    specs = [spec for spec in listed if isinstance(spec, Compilable)]
    if not specs or len(specs) < len(listed):
        raise PropcError("`properties` takes one or more `PropertySpec`s, or specs from `propc.load`")
    return specs


def _check_extends(whole: nn.Module, model: nn.Module) -> None:
    own = set(map(id, model.parameters()))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise PropcError("the model has no trainable parameter")
    if not any(child is model for child in whole.modules()):
        raise PropcError("`verification_model` must hold the very same model object, not a copy")
    for name, parameter in whole.named_parameters():
        if parameter.requires_grad and id(parameter) not in own:
            raise PropcError(
                f"`verification_model` adds the trainable parameter `{name}`", hint="freeze it, or make it a buffer"
            )


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PropcError(f"cannot make the folder {folder}: {error.strerror}") from error


def _name_of(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)
