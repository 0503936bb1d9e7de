"""A spec as one more term in the user's own training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from propc.compiler.system import Models, ModelSources
from propc.properties import Compilable
from propc.runtime.training.cells import Partition, Refinement, Split
from propc.runtime.training.objective import Objective
from propc.runtime.training.options import at_least, positive
from propc.runtime.training.strategies import Gls, strategy_named
from propc.runtime.training.targets import Engine, targets_of
from propc.speclang.arguments import Kind, checks_arguments
from propc.speclang.errors import PropcError


def _is_state(state: Any) -> bool:
    return isinstance(state, Mapping) and "calls" in state and isinstance(state.get("splits"), Sequence)


_STATE = Kind("from `state_dict()`", _is_state)


@dataclass(frozen=True, kw_only=True)
class _Settings(Refinement):
    margin: float = positive(1e-3)
    batch_size: int = at_least(1, 32)
    refine_every: int = at_least(0, 32)


class Penalty:
    """Each call draws cells and bounds them with the model's parameters as they are then.

    It is no `nn.Module`, so keeping it in a module adds nothing to that module's state.
    """

    @checks_arguments()
    def __init__(
        self,
        spec: Compilable,
        model: ModelSources,
        method: str,
        *,
        input_shape: Sequence[int] | None = None,
        engine: str = "propc",
        bound_opts: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._compiled, self._model = spec.compiled_for(model, input_shape), model
        self._input_shape, self._engine = input_shape or spec.input_shape, Engine(engine, dict(bound_opts or {}))
        own = {name: options.pop(name) for name in _Settings.names() if name in options}
        if any(prop.family for prop in self._compiled.properties):
            own.setdefault("refine_every", 0)  # A round would bound the whole data set.
        self._settings, self._strategy = _Settings(**own), strategy_named(method, options)
        if isinstance(self._strategy, Gls) or self._strategy.gradient_clip:
            hint = "use `PropertyModelWrapper`, or clip in your own loop"
            raise PropcError(
                "GLS and `gradient_clip` act on the whole objective, which a penalty never sees", hint=hint
            )
        self._calls, self._objective = 0, self._build(())

    def _build(self, splits: Sequence[Split]) -> Objective:
        models = Models(self._compiled, self._model, self._input_shape)
        cells = Partition(list(targets_of(self._compiled, models, self._engine, in_model_units=True)), splits)
        return Objective(cells, self._strategy, self._settings.margin, max(256, self._settings.batch_size))

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._settings.refine_every and not self._calls % self._settings.refine_every:
            self.refine()
        return self._objective.term(self._objective.cells.draw(self._settings.batch_size))

    @property
    def cells(self) -> int:
        return len(self._objective.cells)

    def minimum_lower_bound(self) -> float:
        """Over every cell, in the model's units. If it is positive, the spec holds up to rounding."""
        return float(self._objective.lowest_margins().min())

    def refine(self) -> None:
        """Split the worst unresolved cells once."""
        self._partition.refine(self._objective.lowest_margins(), self._settings)

    @property
    def _partition(self) -> Partition:
        assert isinstance(self._objective.cells, Partition)
        return self._objective.cells

    def state_dict(self) -> dict[str, Any]:
        return {"calls": self._calls, "splits": [list(split) for split in self._partition.splits]}

    @checks_arguments(state=_STATE)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._objective.cells, self._calls = Partition(self._partition.targets, state["splits"]), state["calls"]

    def __getstate__(self) -> dict[str, Any]:
        """A copy must capture its own copy of the model."""
        return {**vars(self), "_objective": None, "_pending": self.state_dict()["splits"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "_objective"})

    def __getattr__(self, name: str) -> Any:
        # The copy of a model that holds this penalty is not whole until copying ends, so it is captured on first use.
        if name != "_objective" or "_pending" not in vars(self):
            raise AttributeError(name)
        self._objective = self._build(vars(self).pop("_pending"))
        return self._objective
