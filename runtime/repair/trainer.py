"""Lowers the change of behaviour plus a rising penalty on the spec's shortfalls, by natural gradient steps."""

from collections.abc import Iterable, Sequence

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.compiler.evaluation import Evaluator
from propc.compiler.net import Net
from propc.compiler.system import Models
from propc.runtime.clock import Deadline
from propc.runtime.repair.behaviour import Behaviour
from propc.runtime.repair.metric import Metric, Weights
from propc.runtime.repair.pressure import Pressure
from propc.runtime.repair.tying import Tie, ties_for
from propc.runtime.verdicts.outcomes import Progress

_REFRESH_STEPS, _FEWEST_REFRESHES, _MOST_REFRESHES, _CALM_REFRESHES = 8, 30, 120, 3
_FIRST_SHARE, _HALVING_REFRESHES = 0.3, 6
_LEAST_WEIGHT, _MOST_WEIGHT = 2e-5, 1e9
_RISE, _FALL = 1.4, 1.1  # Of a property's weight, at a refresh at which it falls short or does not.
_FIRST_TARGET, _SHARE_OF_VIOLATION = 3.0, 0.05
_WIDE_GROWTH = 2.5  # With many inputs, a proof needs far more room than the worst point does.
_WATCHED_FROM_THE_START = 32  # Of more members than this, only those that have failed are trained on.
_STRIDES = 2.0 ** np.arange(-4, 2.5)


class Trainer:
    """It changes the weights with those `names`. `count` samples make a batch."""

    def __init__(self, model: Net, names: Sequence[str], behaviour: Behaviour, count: int) -> None:
        evaluator = Evaluator(model, np.float32)
        self._evaluator, self._names, self._behaviour, self._count = evaluator, names, behaviour, count
        self._random = np.random.default_rng(1)
        self._pressures: dict[tuple[int, int], Pressure] = {}
        self._metric = Metric(evaluator, names, behaviour, count, self._random)
        self._stride, self._model, self._start = 1.0, model, self.weights
        self._ties: list[Tie] = []
        self._tried_tying: set[Pressure] = set()
        self._is_just_tied = False

    @property
    def weights(self) -> Weights:
        return {name: self._evaluator.weights[name] for name in self._names}

    def heed(self, spec: CompiledSpec, models: Models, entries: Iterable[Progress]) -> None:
        """Take in what the search found. A goal that it did not prove gets a higher target."""
        is_small = sum(prop.member_count for prop in spec.properties) <= _WATCHED_FROM_THE_START
        for entry in entries:
            is_open = np.array([verdict.outcome != "certified" for verdict in entry.verdicts])
            key = id(entry.property), entry.member
            if entry.is_empty or not (is_open.any() or (is_small and key not in self._pressures)):
                continue
            if is_new := key not in self._pressures:
                member, count = entry.property.member(entry.member), max(4, self._count // 8)
                self._pressures[key] = Pressure(spec, member, models, self._evaluator, count, self._random)
                self._pressures[key].weight = _LEAST_WEIGHT
            pressure, unit = self._pressures[key], self._behaviour.unit
            if not is_new and any(verdict.outcome == "timeout" for verdict in entry.verdicts) and self._tie(pressure):
                continue
            found = [verdict.witness.model_input for verdict in entry.verdicts if verdict.witness]
            if found := [*found, *(entry.open_points[: self._count] if is_open.any() else ())]:
                pressure.remember(np.array(found).T)
            lowest = np.min([pressure.refresh() for _ in range(3)], axis=0)
            if is_new:  # What holds with little room is kept, and not pushed.
                pressure.targets = np.minimum(_FIRST_TARGET * unit, 0.7 * np.maximum(lowest, 0))
            # A goal that was too close to prove needs more room than it has. One that failed needs some at all.
            is_violated = np.array([verdict.outcome == "violated" for verdict in entry.verdicts])
            raised = np.where(is_violated, 1.3 * pressure.targets, 1.3 * pressure.targets + 0.5 * np.maximum(lowest, 0))
            raised *= _WIDE_GROWTH if pressure.problem.is_wide else 1
            raised = np.maximum(raised, np.maximum(_FIRST_TARGET * unit, -_SHARE_OF_VIOLATION * lowest))
            pressure.targets = np.where(is_open & (np.abs(lowest) < 1e8), raised, pressure.targets)

    def _tie(self, pressure: Pressure) -> bool:
        """Start again from weights under which the property holds by construction, if there are such."""
        if pressure in self._tried_tying:
            return False
        self._tried_tying.add(pressure)
        if not (ties := ties_for(pressure.problem, self._model, self._start, self._behaviour)):
            return False
        self._ties += ties
        self._move(self._start, self._start, 0)
        self._start, pressure.weight = self.weights, _LEAST_WEIGHT
        self._behaviour = self._behaviour.with_outputs(self._evaluator.outputs(self._behaviour.points))
        pressure.targets[:], self._is_just_tied = 0, True
        return True

    def train(self, deadline: Deadline) -> None:
        """Until every margin that can be found has stayed above half of its target for a while."""
        calm, is_just_tied, self._is_just_tied = 0, self._is_just_tied, False
        for count in range(_MOST_REFRESHES):
            is_calm = True
            for pressure in self._pressures.values():
                is_short = (pressure.refresh() < pressure.targets / 2).any()
                pressure.weight = float(
                    np.clip(pressure.weight * (_RISE if is_short else 1 / _FALL), _LEAST_WEIGHT, _MOST_WEIGHT)
                )
                is_calm &= not is_short
            calm = calm + 1 if is_calm else 0
            is_settled = calm >= _CALM_REFRESHES and count >= _FEWEST_REFRESHES
            if deadline.passed or is_settled or (is_just_tied and is_calm and not count):
                return
            for _ in range(_REFRESH_STEPS):
                self._step(_FIRST_SHARE / (1 + count / _HALVING_REFRESHES))

    def _step(self, share: float) -> None:
        """Goes `share` of the best stride for one batch, since the rest would mostly follow its noise."""
        evaluator, batch, unit = self._evaluator, self._behaviour.draw(self._count), self._behaviour.unit
        pressures = list(self._pressures.values())
        if len(pressures) > 8:
            chances = np.array([pressure.weight for pressure in pressures]) ** 0.5
            pressures = [pressures[k] for k in self._random.choice(len(pressures), 8, False, chances / chances.sum())]
        parts = [batch.points, *(pressure.fed(pressure.points) for pressure in pressures)]
        points, ends = np.hstack(parts), np.cumsum([part.shape[1] for part in parts[:-1]])
        outputs, values = evaluator.forward(points)
        own, *others = np.hsplit(outputs, ends)
        batch.soften(own)
        residuals = batch.residuals(own - batch.outputs)
        shortfalls = [pressure.shortfall(part) for pressure, part in zip(pressures, others, strict=True)]
        weights = [pressure.weight / (unit**2 * pressure.points.shape[1]) for pressure in pressures]
        on_outputs = [batch.on_outputs(residuals)]
        for weight, (amounts, gradient) in zip(weights, shortfalls, strict=True):
            on_outputs.append(-weight * np.resize(np.maximum(amounts, 0), gradient.shape[1]) * gradient)
        pulled = evaluator.pulled(values, np.hstack(on_outputs))
        direction = self._metric.solve(evaluator.weight_gradients(values, pulled, self._names))

        # One trial step shows how the outputs move, and the best stride along that line follows.
        before = self.weights
        self._move(before, direction, self._stride)
        moved, *others = np.hsplit(evaluator.forward(points)[0] - outputs, ends)
        change, strides = batch.residuals(moved), np.append(0, _STRIDES)
        losses = strides * (residuals * change).sum() + strides**2 / 2 * (change * change).sum()
        for weight, (amounts, gradient), part in zip(weights, shortfalls, others, strict=True):
            gains = (gradient * part).sum(axis=0).reshape(-1, len(amounts)).sum(axis=0)
            losses += weight / 2 * (np.maximum(amounts - strides[:, None] * gains, 0) ** 2).sum(axis=1)
        best = float(strides[np.nan_to_num(losses, nan=np.inf).argmin()])
        self._move(before, direction, share * best * self._stride)
        # A trial that moves nothing but the last digits says nothing.
        is_blind = np.abs(np.hstack([moved, *others])).max() <= 1e-5 * np.abs(outputs).max()
        self._stride = min(1e6, self._stride * (2.0 if is_blind else best**0.5 or 0.5))

    def _move(self, start: Weights, direction: Weights, stride: float) -> None:
        for name, weight in start.items():
            self._evaluator.weights[name] = (
                weight - (stride * direction[name]).astype(weight.dtype) if stride else weight
            )
        for tie in self._ties:
            self._evaluator.weights.update(tie.imposed(self._evaluator.weights))
