"""The torch back end: margins as a min/max module."""

import torch
from torch import Tensor, nn

from propc.compiler.circuit import Circuit
from propc.compiler.gates import Level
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
    """`head(y, x=None, member=None)` gives batch by requirements, in `y`'s dtype. It has no parameters."""

    on_inputs: Tensor | None
    on_outputs: Tensor
    offsets: Tensor
    roots: Tensor
    member_rows: Tensor | None
    member_offsets: Tensor

    def __init__(self, circuit: Circuit) -> None:
        super().__init__()
        on_inputs, on_outputs = circuit.matrices()
        (levels, roots), members = circuit.gates.schedule, circuit.members
        buffers = {
            "on_inputs": on_inputs,
            "on_outputs": on_outputs,
            "offsets": circuit.offsets.nearest,
            "roots": roots[members.roots] if members else roots,
            "member_rows": members and members.rows,
            "member_offsets": members and members.offsets(),
        }
        for name, array in buffers.items():
            self.register_buffer(name, None if array is None else torch.tensor(array))
        self.levels = nn.Sequential(*map(_Gates, levels))

    def forward(self, y: Tensor, x: Tensor | None = None, member: Tensor | None = None) -> Tensor:
        products = _times(y, self.on_outputs, "y")
        if self.on_inputs is not None:
            if x is None:
                raise PropcError("this spec reads inputs", hint="call `head(y, x)`")
            products = products + _times(x, self.on_inputs, "x")
        return self.from_products(products, member)

    def from_products(self, products: Tensor, member: Tensor | None) -> Tensor:
        """Margins from `C_y y + C_x x`. This is monotone, so it also takes lower bounds to lower bounds."""
        rows = products + self.offsets.to(products)
        if self.member_rows is None:
            return self.levels(rows)[:, self.roots]  # type: ignore[no-any-return]
        if member is None:
            raise PropcError("this spec has a family", hint="pass `member`, with an index for each sample")
        rows = rows.index_add(1, self.member_rows, self.member_offsets[member].to(rows))
        return torch.gather(self.levels(rows), 1, self.roots[member])

    def margins(self, x: Array, y: Array, member: Array) -> Array:
        margins: Tensor = self(torch.tensor(y), torch.tensor(x), torch.tensor(member))
        return margins.numpy()


def _times(batch: Tensor, matrix: Tensor, name: str) -> Tensor:
    if batch.shape[1:].numel() != matrix.shape[1] or not batch.is_floating_point():
        found = f"{batch.dtype} of shape {list(batch.shape)}"
        raise PropcError(f"`{name}` must be a batch of {matrix.shape[1]} floats each, and it is {found}")
    return batch.reshape(len(batch), matrix.shape[1]) @ matrix.to(batch).T
