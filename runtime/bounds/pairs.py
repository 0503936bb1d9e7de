"""Which row of coefficients is bounded on which box."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from propc.speclang.numbers import Ints


@dataclass(frozen=True, slots=True)
class Pairs:
    """Pair i is row `rows[i]` on box `boxes[i]`. Without `rows`, it is row i.

    In a grid, each box has `per_box` consecutive pairs. Torch then broadcasts, and no index goes to its device.
    """

    boxes: Ints
    rows: Ints | None = None
    per_box: int | None = None

    @staticmethod
    def grid(boxes: int, per_box: int, *, shares_rows: bool = False) -> Pairs:
        box_of, row_of = np.divmod(np.arange(boxes * per_box), per_box)
        return Pairs(box_of, row_of if shares_rows else None, per_box)

    def __len__(self) -> int:
        return len(self.boxes)

    def with_own_rows(self) -> Pairs:
        return Pairs(self.boxes, None, self.per_box)

    def grouped(self, by_pair: Tensor) -> Tensor:
        """[groups, pairs of a group, ...], where the pairs of a group have one box."""
        return torch.unflatten(by_pair, 0, (-1, self.per_box or 1))

    def grouped_rows(self, by_row: Tensor) -> Tensor:
        """Broadcasts as `grouped` does."""
        return self.grouped(by_row if self.per_box else _taken(by_row, self.rows))

    def grouped_boxes(self, by_box: Tensor) -> Tensor:
        """[groups, 1, ...]"""
        return (by_box if self.per_box else _taken(by_box, self.boxes))[:, None]

    def of_rows(self, by_row: Tensor) -> Tensor:
        """[pairs, ...]"""
        if self.per_box and self.rows is not None:
            return by_row.expand(len(self) // self.per_box, *by_row.shape).flatten(0, 1)
        return _taken(by_row, self.rows)

    def of_boxes(self, by_box: Tensor) -> Tensor:
        """[pairs, ...]"""
        return self.grouped_boxes(by_box).expand(-1, self.per_box or 1, *by_box.shape[1:]).flatten(0, 1)


def _taken(tensor: Tensor, places: Ints | None) -> Tensor:
    if places is None:
        return tensor
    return tensor.index_select(0, torch.from_numpy(places).to(tensor.device))
