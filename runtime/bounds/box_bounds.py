"""Runs the kernel on a batch of boxes, on every core."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from propc.compiler.layers import Layer, Layers
from propc.runtime.bounds.kernel.data import UNSTABLE, Batch, pack, scratch
from propc.runtime.checker.chains import load_loops
from propc.runtime.cores import usable_cores
from propc.runtime.native.loop import Loop
from propc.speclang.numbers import Array, Bools, Floats

_MOST_THREADS = 8
_WORTH_A_THREAD = 150e-6  # Seconds of work.


def _source() -> Any:
    from propc.runtime.bounds.kernel.boxes import bound_boxes

    return bound_boxes


bound_boxes = Loop(_source, Path(__file__).with_name("kernel").glob("*.py"))


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "propc")


class BoxBounds:
    """Lower bounds on `clauses`, each a disjunction of the rows that `layers` computes."""

    def __init__(self, layers: Layers, clauses: Sequence[Sequence[int]]) -> None:
        self._network = pack(layers, clauses)
        self._scratch = [scratch(self._network)]
        self.rounding = self._network.rounding
        self.cores = min(_MOST_THREADS, usable_cores())
        self.seconds_per_box = 0.0  # On one core, in the last batch.

    def nothing_known(self, count: int) -> tuple[Array, Floats]:
        """States and bounds that hold on any `count` boxes."""
        clauses = len(self._network.clause_starts) - 1
        return np.full((count, self._network.ends[-2]), UNSTABLE, np.int8), np.full((count, clauses), -np.inf)

    def __call__(self, lower: Floats, upper: Floats, wanted: Bools, states: Array, bounds: Floats) -> Batch:
        """Updates `states` and `bounds` in place."""
        count = len(lower)
        batch = Batch(lower, upper, wanted, states, bounds, lower.copy(), np.zeros_like(lower), np.zeros(count))
        threads = max(1, min(self.cores, count, int(count * self.seconds_per_box / _WORTH_A_THREAD)))
        self._scratch += [scratch(self._network) for _ in range(len(self._scratch), threads)]
        others = [
            _helpers(os.getpid()).submit(bound_boxes, self._network, *self._scratch[k], batch, k, threads)
            for k in range(1, threads)
        ]
        started = perf_counter()
        bound_boxes(self._network, *self._scratch[0], batch, 0, threads)
        self.seconds_per_box = (perf_counter() - started) / -(-count // threads)
        for other in others:
            other.result()
        return batch


@cache
def load_kernel() -> None:
    """Load the machine code of the kernel and of the checker that follows it, or compile that the first time."""
    load_loops()
    one = np.ones((1, 1))
    bounds = BoxBounds(Layers(1, (Layer(0, one, one[0], one, one[0], 0),)), [[0]])
    bounds(one, one, one > 0, *bounds.nothing_known(1))
