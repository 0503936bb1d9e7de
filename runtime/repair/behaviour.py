"""The original's behaviour on samples, and how far another network is from it."""

from typing import Literal

import numpy as np

from propc.speclang.numbers import Array, Floats, Ints

Decision = Literal["argmax", "argmin", "none"]
DECISIONS: tuple[Decision, ...] = ("argmax", "argmin", "none")

_SOFTNESS, _WIDENING = 4.0, 0.3
_NEAR_TIE = 0.03  # The share of the samples whose gap counts as small.
_SCORE_WEIGHTS = {"argmax": 0.3, "argmin": 0.3, "none": 10.0}


def ranking(outputs: Array, decision: Decision) -> Ints:
    """The chosen output comes first."""
    return np.argsort(outputs if decision == "argmin" else -outputs, axis=0, kind="stable")


class Behaviour:
    """A decision changes once a gap between two scores closes. So the residuals are each gap's change relative to its
    size, and the change of the scores themselves.
    """

    def __init__(self, points: Array, outputs: Array, decision: Decision, random: np.random.Generator) -> None:
        self.points, self.outputs, self.decision, self._random = points, outputs, decision, random
        self._order = ranking(outputs, decision)
        gaps = np.abs(self.gaps(outputs, self._order))
        spread = float(outputs.std(axis=1).mean()) + 1e-3 * float(np.abs(outputs).mean()) + 1e-20
        smallest = gaps.min(axis=0, initial=np.inf)
        # A change of this size starts to matter.
        self.unit = max(float(np.quantile(smallest, _NEAR_TIE)), 1e-4 * spread) if len(gaps) else 0.01 * spread
        self._gap_weights = 1 / (gaps + self.unit)
        self._score_weight = _SCORE_WEIGHTS[decision] / (max(spread, self.unit) * len(outputs) ** 0.5)
        importance = (1 / (smallest + self.unit)).astype(np.float64) ** 2
        chances = 0.7 * importance / importance.sum() + 0.3 / len(smallest) if len(gaps) else np.ones(len(smallest))
        self._cumulative, self._corrections = np.cumsum(chances / chances.sum()), chances.mean() / chances

    def with_outputs(self, outputs: Array) -> Behaviour:
        return Behaviour(self.points, outputs, self.decision, self._random)

    def gaps(self, outputs: Array, order: Ints) -> Array:
        ranked = np.take_along_axis(outputs, order, axis=0)
        return np.asarray(ranked[1:] - (ranked[:-1] if self.decision == "none" else ranked[:1]))

    def draw(self, count: int) -> Batch:
        """Samples near a tie come more often, and count for less."""
        # In order, the look-ups stay in the cache.
        places = np.searchsorted(self._cumulative[:-1], np.sort(self._random.random(count)))
        scale = np.sqrt(self._corrections[places] / count).astype(self.outputs.dtype)
        weights = np.vstack([self._gap_weights[:, places], np.full_like(self.outputs[:, places], self._score_weight)])
        return Batch(self, self.points[:, places], self.outputs[:, places], self._order[:, places], weights, scale)

    def spread(self, on_gaps: Array, order: Ints) -> Array:
        """The transpose of `gaps`."""
        ranked, result = np.zeros((2, *order.shape), on_gaps.dtype)
        ranked[1:] = on_gaps
        if self.decision == "none":
            ranked[:-1] -= on_gaps
        else:
            ranked[0] = -on_gaps.sum(axis=0)
        np.put_along_axis(result, order, ranked, axis=0)
        return np.asarray(result)


class Batch:
    def __init__(
        self, owner: Behaviour, points: Array, outputs: Array, order: Ints, weights: Array, scale: Array
    ) -> None:
        self._owner, self.points, self.outputs, self._order = owner, points, outputs, order
        self._relative, self._weights = weights, weights * scale

    def soften(self, outputs: Array) -> None:
        """A gap that widens changes no decision. And where the spec forces a large change, its square must not
        outweigh all the rest.
        """
        relative, gaps = (
            self._changes(outputs - self.outputs) * self._relative,
            self._owner.gaps(self.outputs, self._order),
        )
        self._weights = self._weights / np.sqrt(1 + _SOFTNESS * np.abs(relative))
        self._weights[: len(gaps)] *= np.where(relative[: len(gaps)] * gaps > 0, _WIDENING, 1)

    def _changes(self, change: Array) -> Array:
        return np.vstack([self._owner.gaps(change, self._order), change])

    def residuals(self, change: Array) -> Floats:
        """Linear in the `change` of the outputs. The loss is half the sum of their squares."""
        return np.asarray(self._changes(change) * self._weights)

    def on_outputs(self, on_residuals: Array) -> Array:
        on_gaps, on_scores = np.split(on_residuals * self._weights, [len(self.outputs) - 1])
        return np.asarray(self._owner.spread(on_gaps, self._order) + on_scores)
