"""One property on one model, in the numbers that the model sees."""

from functools import cached_property

import numpy as np

from propc.compiler.circuit import Circuit
from propc.compiler.compiled import CompiledProperty
from propc.compiler.layers import Layers
from propc.compiler.model import Model
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array, Floats
from propc.speclang.spec import Signature


def check_bounded(prop: CompiledProperty, signature: Signature) -> None:
    for box in prop.boxes:
        for side, end in (("lower", box.lower), ("upper", box.upper)):
            for variable in np.flatnonzero(np.isinf(end.nearest))[:1].tolist():
                message = f"in property `{prop.name}`, `{signature.name(variable)}` has no {side} bound"
                raise PropcError(message, prop.span, "give it a range where it is declared, or assume one")


class Problem:
    """A goal is a requirement, together with the region's condition."""

    def __init__(self, prop: CompiledProperty, signature: Signature, model: Model) -> None:
        self.property, self.signature, self.model = prop, signature, model
        self.boxes = [box.for_model(signature) for box in prop.boxes]
        self.lower = np.array([box.lower.round(np.float64, up=False) for box in self.boxes])
        self.upper = np.array([box.upper.round(np.float64, up=True) for box in self.boxes])
        self.circuit = Circuit.of(prop.goals, signature)
        self.on_inputs, self.on_outputs = self.circuit.matrices()
        self.layers = model.layers.followed_by(self.on_inputs, self.on_outputs, self.circuit.offsets.nearest)

    @cached_property
    def fast_layers(self) -> Layers:
        return self.layers.astype(self.model.dtype)

    def margins(self, points: Floats) -> Floats:
        """Goals by points, for a point in each row."""
        return self.from_rows(self.layers.forward(points.T)[0])

    def from_rows(self, rows: Array) -> Array:
        margins = self.circuit.gates.evaluate(rows)
        return np.where(np.isnan(margins), np.inf, margins)
