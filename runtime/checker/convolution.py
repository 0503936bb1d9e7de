"""A convolution with many channels as a matrix that is never written out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from propc.speclang.frozen import frozen_property
from propc.speclang.numbers import Array, Bools, Ints


@dataclass(frozen=True, eq=False)
class Side:
    """Some elements of an image, each numbered channel times `area` plus position."""

    elements: Ints
    area: int

    @frozen_property
    def layout(self) -> tuple[Ints, Ints, Ints]:
        """The positions in use, and for each element its place among them and its channel."""
        channels, positions = np.divmod(self.elements, self.area)
        is_used = np.bincount(positions, minlength=self.area) > 0
        return np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[positions], channels


@dataclass(frozen=True, eq=False)
class Convolution:
    """Tap t multiplies the channels at `reads[t, p]` by `weights[t]`, and adds them at the position p."""

    weights: Array  # Taps by input channels by output channels.
    reads: Ints  # -1 for padding.
    rows: Side
    columns: Side
    is_transposed: bool = False
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        sizes = len(self.rows.elements), len(self.columns.elements)
        return sizes[::-1] if self.is_transposed else sizes

    @property
    def T(self) -> Convolution:
        return replace(self, is_transposed=not self.is_transposed)

    def __abs__(self) -> Convolution:
        return replace(self, weights=np.abs(self.weights))

    def sum(self, axis: Literal[1]) -> Array:
        return (self @ np.ones((self.shape[1], 1)))[:, 0]

    def __getitem__(self, key: Any) -> Convolution:
        """Rows, or after a colon columns."""
        if isinstance(key, tuple):
            return replace(self, columns=Side(self.columns.elements[key[1]], self.columns.area))
        return replace(self, rows=Side(self.rows.elements[key], self.rows.area))

    def columns_read(self) -> Bools:
        is_read = np.zeros(self.columns.area + 1, np.bool_)
        is_read[self.reads[:, self.rows.layout[0]]] = True
        return is_read[self.columns.elements % self.columns.area]

    @frozen_property
    def _product(self) -> Product:
        places, positions = np.full(self.columns.area + 1, -1), self.columns.layout[0]
        places[positions] = np.arange(len(positions))
        by_tap = places[self.reads[:, self.rows.layout[0]]]
        pairs = tuple((own[own >= 0], np.flatnonzero(own >= 0)) for own in by_tap)
        if self.is_transposed:
            weights = self.weights.swapaxes(1, 2).copy()
            return Product(weights, tuple(pair[::-1] for pair in pairs), self.rows.layout, self.columns.layout)
        return Product(self.weights, pairs, self.columns.layout, self.rows.layout)

    def __matmul__(self, values: Array) -> Array:
        return self._product @ values

    def moved(self, move: Callable[[Any], Any], zeros: Callable[..., Any]) -> Product:
        """For another type or device."""
        own = self._product
        *pairs, source, target = (tuple(map(move, arrays)) for arrays in (*own.pairs, own.source, own.target))
        return Product(move(own.weights), pairs, source, target, zeros)


@dataclass(frozen=True, eq=False)
class Product:
    weights: Array
    pairs: Sequence[tuple[Ints, ...]]  # By tap: the places that it reads, and those that it adds to. Neither repeats.
    source: tuple[Ints, ...]
    target: tuple[Ints, ...]
    zeros: Callable[..., Any] = np.zeros
    ndim = 2

    def __matmul__(self, values: Array) -> Array:
        image = self.zeros((len(self.source[0]), values.shape[1], self.weights.shape[1]), dtype=values.dtype)
        result: Array = self.zeros((len(self.target[0]), values.shape[1], self.weights.shape[2]), dtype=values.dtype)
        image[self.source[1], :, self.source[2]] = values
        for weight, (read, written) in zip(self.weights, self.pairs, strict=True):
            product = image[read].reshape(-1, len(weight)) @ weight
            result[written] += product.reshape(len(written), *result.shape[1:])
        return result[self.target[1], :, self.target[2]]
