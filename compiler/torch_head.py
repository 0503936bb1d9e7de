"""The torch back end: margins as a min/max module."""

import torch
from torch import Tensor, nn

from propc.compiler.circuit import Circuit, Level
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array


class _Gates(nn.Module):
    left: Tensor
    right: Tensor
    is_max: Tensor

    def __init__(self, level: Level) -> None:
        super().__init__()
        self.register_buffer("left", torch.tensor(level.left))
        self.register_buffer("right", torch.tensor(level.right))
        self.register_buffer("is_max", torch.tensor(level.is_max))

    def forward(self, values: Tensor) -> Tensor:
        left, right = values[:, self.left], values[:, self.right]
        gates = torch.where(self.is_max, torch.maximum(left, right), torch.minimum(left, right))
        return torch.cat([values, gates], dim=1)


class MarginHead(nn.Module):
    """`head(y, x=None)` gives batch by requirements. It has no parameters, and computes in `y`'s dtype."""

    on_inputs: Tensor | None
    on_outputs: Tensor
    offsets: Tensor
    roots: Tensor

    def __init__(self, circuit: Circuit) -> None:
        super().__init__()
        on_inputs, on_outputs = circuit.matrices()
        levels, roots = circuit.gates.schedule
        self.register_buffer("on_inputs", None if on_inputs is None else torch.tensor(on_inputs))
        self.register_buffer("on_outputs", torch.tensor(on_outputs))
        self.register_buffer("offsets", torch.tensor(circuit.offsets.nearest))
        self.register_buffer("roots", torch.tensor(roots))
        self.levels = nn.Sequential(*map(_Gates, levels))

    def forward(self, y: Tensor, x: Tensor | None = None) -> Tensor:
        rows = _times(y, self.on_outputs, "y") + self.offsets.to(y)
        if self.on_inputs is not None:
            if x is None:
                raise PropcError("this spec reads inputs", hint="call `head(y, x)`")
            rows = rows + _times(x, self.on_inputs, "x")
        return self.combine(rows)

    def combine(self, rows: Tensor) -> Tensor:
        """The requirements' margins from the rows' values. It is monotone, so it also maps lower bounds."""
        values: Tensor = self.levels(rows)
        return values[:, self.roots]

    def margins(self, x: Array, y: Array) -> Array:
        margins: Tensor = self(torch.tensor(y), torch.tensor(x))
        return margins.numpy()


def _times(batch: Tensor, matrix: Tensor, name: str) -> Tensor:
    if batch.shape[1:].numel() != matrix.shape[1] or not batch.is_floating_point():
        found = f"{batch.dtype} of shape {list(batch.shape)}"
        raise PropcError(f"`{name}` must be a batch of {matrix.shape[1]} floats each, and it is {found}")
    return batch.reshape(len(batch), matrix.shape[1]) @ matrix.to(batch).T
