"""One plain property on its models, in the numbers that they see."""

from functools import cached_property

import numpy as np

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledProperty, CompiledSpec
from propc.compiler.layers import Layers
from propc.compiler.system import Models
from propc.speclang.numbers import Array, Floats


class Problem:
    """A goal is a requirement, together with the region's condition."""

    def __init__(self, spec: CompiledSpec, prop: CompiledProperty, models: Models) -> None:
        (self.case,), self.signature, self.replay = prop.cases, prop.signature, spec.replay
        shared, inputs = self.case.region.shared, np.arange(prop.signature.input_size)
        self.system = models.system(prop.signature, shared)
        self.shared = self.system.shared
        self.boxes = [box.for_model(prop.signature) for box in self.case.region.boxes]
        # Nothing reads an input that is shared from another, so it is pinned and never split.
        self.lower = np.array([box.lower.round(np.float64, up=False) for box in self.boxes]) * (self.shared == inputs)
        self.upper = np.array([box.upper.round(np.float64, up=True) for box in self.boxes]) * (self.shared == inputs)
        self.circuit = Circuit.of(CompiledSpec((prop,), spec.arithmetic, spec.models))
        self.on_inputs, self.on_outputs = self.circuit.matrices()

    @cached_property
    def layers(self) -> Layers:
        return self.system.layers.followed_by(self.on_inputs, self.on_outputs, self.circuit.offsets.nearest)

    @cached_property
    def fast_layers(self) -> Layers:
        return self.layers.astype(self.system.dtype)

    def margins(self, points: Floats) -> Floats:
        """Goals by points, for a point in each row."""
        return self.from_rows(self.layers.forward(points.T)[0])

    def from_rows(self, rows: Array) -> Array:
        margins = self.circuit.gates.evaluate(rows)
        return np.where(np.isnan(margins), np.inf, margins)
