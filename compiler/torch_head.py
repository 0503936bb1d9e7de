"""The torch back end: margins as a module of minima and maxima, or of ReLUs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from propc.compiler.circuit import Circuit, check_entries
from propc.compiler.gates import Gates
from propc.compiler.relu_form import Sparse, relu_stages
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Array

_Maximum = Callable[[Tensor, Tensor], Tensor]


class _Fixed(nn.Module):
    """Holds arrays as buffers, so that they move with the module and never train."""

    def __init__(self, **arrays: Array | None) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, None if array is None else torch.tensor(array))


class _Level(_Fixed):
    min_left: Tensor | None
    min_right: Tensor
    max_left: Tensor | None
    max_right: Tensor

    def __init__(self, maximum: _Maximum, **picks: Array | None) -> None:
        super().__init__(**picks)
        self._maximum = maximum

    def forward(self, values: Tensor) -> Tensor:
        parts = [values]
        if self.min_left is not None:
            parts.append(torch.min(values.index_select(1, self.min_left), values.index_select(1, self.min_right)))
        if self.max_left is not None:
            parts.append(self._maximum(values.index_select(1, self.max_left), values.index_select(1, self.max_right)))
        return torch.cat(parts, dim=1)


class _Pick(_Fixed):
    picks: Tensor

    def forward(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.picks)


class _Linear(_Fixed):
    """With a bias even if it is zero, since auto_LiRPA 0.3 bounds only that form of a product well."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        super().__init__(weight=weight, bias=np.zeros(len(weight), weight.dtype) if bias is None else bias)

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values, _like(self.weight, values), _like(self.bias, values))


class _Stage(nn.Module):
    def __init__(self, kept: _Linear, differences: _Linear, steps: _Linear) -> None:
        super().__init__()
        self.kept, self.excess = kept, nn.Sequential(differences, nn.ReLU(), steps)

    def forward(self, values: Tensor) -> Tensor:
        result: Tensor = self.kept(values) + self.excess(values)
        return result


def _like(constant: Tensor, values: Tensor) -> Tensor:
    return constant if constant.dtype == values.dtype else constant.to(values.dtype)


def min_max_gates(gates: Gates, maximum: _Maximum = torch.max) -> nn.Module:
    """From batch by leaves to batch by roots. It is monotone, so it also takes lower bounds to lower bounds."""
    levels, roots = gates.schedule
    modules = []
    for level in levels:
        kinds = {"min": ~level.is_max, "max": level.is_max}
        sides = {"left": level.left, "right": level.right}
        picks = {f"{k}_{s}": side[own] if own.any() else None for k, own in kinds.items() for s, side in sides.items()}
        modules.append(_Level(maximum, **picks))
    is_plain = not levels and np.array_equal(roots, np.arange(gates.leaves))
    return nn.Sequential(*modules, *([] if is_plain else [_Pick(picks=roots)]))


def _relu_gates(gates: Gates) -> nn.Module:
    def dense(matrix: Sparse) -> _Linear:
        check_entries(*matrix.shape, "a layer of the head")
        weight = np.zeros(matrix.shape, np.float32)
        weight[matrix.rows, matrix.columns] = matrix.entries
        return _Linear(weight)

    def picking(picks: Array, width: int) -> _Linear:
        return dense(Sparse((len(picks), width), np.arange(len(picks)), picks, np.ones(len(picks))))

    stages = [_Stage(picking(s.kept, s.width), dense(s.differences), dense(s.steps)) for s in relu_stages(gates)]
    return nn.Sequential(*stages) if stages else picking(gates.schedule[1], gates.leaves)


class MarginHead(_Fixed):
    """`head(y, x=None, member=None)` gives batch by requirements, in `y`'s dtype. It has no parameters."""

    member_rows: Tensor
    member_offsets: Tensor
    member_roots: Tensor | None

    def __init__(self, circuit: Circuit, *, relu: bool = False) -> None:
        (on_inputs, on_outputs), members = circuit.matrices(), circuit.members
        super().__init__(
            member_rows=members.rows if members else None,
            member_offsets=members.offsets() if members else None,
            member_roots=members.roots if members else None,
        )
        self.on_inputs = None if on_inputs is None else _Linear(on_inputs)
        self.on_outputs = _Linear(on_outputs, circuit.offsets.nearest)
        self.gates = (_relu_gates if relu else min_max_gates)(circuit.gates)

    def forward(self, y: Tensor, x: Tensor | None = None, member: Tensor | None = None) -> Tensor:
        rows = _times(y, self.on_outputs, "y")
        if self.on_inputs is not None:
            if x is None:
                raise PropcError("this spec reads inputs", hint="call `head(y, x)`")
            rows = rows + _times(x, self.on_inputs, "x")
        if self.member_roots is None:
            margins: Tensor = self.gates(rows)
            return margins
        if member is None:
            raise PropcError("this spec has a family", hint="pass `member`, with an index for each sample")
        rows = rows.index_add(1, self.member_rows, _like(self.member_offsets[member], rows))
        return torch.gather(self.gates(rows), 1, self.member_roots[member])

    def margins(self, x: Array, y: Array, member: Array) -> Array:
        margins: Tensor = self(torch.tensor(y), torch.tensor(x), torch.tensor(member))
        return margins.numpy()


def _times(batch: Tensor, layer: _Linear, name: str) -> Tensor:
    width = layer.weight.shape[1]
    if not isinstance(batch, Tensor):
        raise PropcError(f"`{name}` must be a tensor, not a {type(batch).__name__}")
    if not torch.jit.is_tracing() and (batch.shape[1:].numel() != width or not batch.is_floating_point()):  # type: ignore[attr-defined, no-untyped-call]
        found = f"{batch.dtype} of shape {list(batch.shape)}"
        raise PropcError(f"`{name}` must be a batch of {width} floats each, and it is {found}")
    rows: Tensor = layer(batch if batch.ndim == 2 else batch.reshape(len(batch), -1))
    return rows
