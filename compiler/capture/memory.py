"""What the storage behind a traced tensor holds.

A tensor is a layout over a storage. Following storages makes views and in-place writes right without a rule for each.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from propc.compiler.capture.builder import Builder
from propc.compiler.capture.weights import Call, Derived, Literal, Weight, present_value
from propc.speclang.numbers import Array, Bools, Ints

# Numbers of elements that may be carried along, but never computed with.
UNINITIALISED, POSITION, INFINITE = -1, -2, -3
_REASONS = {
    UNINITIALISED: "it reads uninitialised memory",
    POSITION: "it reads the position of a maximum",
    INFINITE: "it reads a NaN or an infinity",
}


def require_usable(numbers: Ints) -> None:
    if numbers.size and numbers.min() < 0:
        raise NotImplementedError(_REASONS[int(numbers.min())])


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def view(self, storage: Array) -> Array:
        """Of an array with an entry for each element of the storage."""
        strides = [stride * storage.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(storage[self.offset :], self.shape, strides)


class Memory:
    """It holds a `weight` until a value that depends on the input is written to it, and element `numbers` after.

    `owner` is the tensor that the storage was made for. `call` counts the calls of the module, and is None for memory
    that the module had before.
    """

    def __init__(self, owner: Tensor, call: int | None, weight: Weight | None = None) -> None:
        self.call = call
        self.dtype = owner.dtype
        self.weight = weight  # In the owner's shape.
        self.writes = 0
        self._owner = Layout.of(owner)
        self._size = owner.untyped_storage().nbytes() // owner.element_size()
        self._numbers: Ints | None = None if weight else np.full(self._size, UNINITIALISED)
        self._is_unset: Bools | None = None  # Of a weight that began as `torch.empty`.

    def mark_uninitialised(self) -> None:
        self._is_unset = np.ones(self._size, bool)

    def has_unset(self, layout: Layout | None = None) -> bool:
        """Among these elements of a weight, or among all."""
        if self._is_unset is None:
            return False
        return bool((layout.view(self._is_unset) if layout else self._is_unset).any())

    def require_set(self, layout: Layout | None = None) -> None:
        if self.has_unset(layout):
            raise NotImplementedError(_REASONS[UNINITIALISED])

    def positions(self, layout: Layout) -> Ints:
        return layout.view(np.arange(self._size))

    def read_numbers(self, layout: Layout) -> Ints:
        assert self._numbers is not None
        return layout.view(self._numbers).copy()

    def write_numbers(self, build: Builder, layout: Layout, numbers: Ints) -> None:
        layout.view(self.hold_numbers(build))[...] = numbers.reshape(layout.shape)
        self.writes += 1

    def read_weight(self, layout: Layout, device: torch.device) -> Weight:
        assert self.weight
        if layout == self._owner:
            return self.weight
        return Derived(Call(torch.ops.aten.take.default, (self.weight, self._picks(layout, device)), {}), layout.shape)

    def write_weight(self, layout: Layout, device: torch.device, weight: Weight) -> None:
        assert self.weight
        if layout != self._owner:
            arguments = self.weight, self._picks(layout, device), weight
            weight = Derived(Call(torch.ops.aten.put.default, arguments, {}), self.weight.shape)
        self.weight = weight
        if self._is_unset is not None:
            layout.view(self._is_unset)[...] = False
        self.writes += 1

    def _picks(self, layout: Layout, device: torch.device) -> Weight:
        """The places of these elements among the owner's."""
        places = np.full(self._size, -1)
        owned = self._owner.view(places)
        owned[...] = np.arange(owned.size).reshape(owned.shape)
        picks = layout.view(places)
        if (picks < 0).any():
            raise NotImplementedError("it reads memory outside a tensor")
        return Literal(torch.tensor(picks.copy(), device=device))

    def hold_numbers(self, build: Builder) -> Ints:
        """If it holds a weight, that becomes a constant node."""
        if self._numbers is not None:
            return self._numbers
        assert self.weight
        weight, is_infinite = self.weight, ~present_value(self.weight).isfinite()
        if is_infinite.any():  # No node may hold it, even if it is written over later.
            arguments = weight, Literal(is_infinite), 0
            weight = Derived(Call(torch.ops.aten.masked_fill.Scalar, arguments, {}), weight.shape)
        numbers = np.full(self._size, UNINITIALISED)
        self._owner.view(numbers)[...] = np.where(is_infinite.cpu().numpy(), INFINITE, build.constant(weight))
        if self._is_unset is not None:
            numbers[self._is_unset] = UNINITIALISED
        self._numbers = numbers
        self.weight = self._is_unset = None
        return numbers
