"""Where the cells to train on come from: a partition of the region, or a data set of boxes."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from propc.runtime.training.draws import Draw
from propc.runtime.training.options import Options, at_least
from propc.runtime.training.targets import Target
from propc.speclang.builder import Box
from propc.speclang.errors import PropcError
from propc.speclang.numbers import Bools, Floats, Ints

Split = tuple[int, int]  # The number of a cell, and the input along which it is halved.
_DATASET_PAGE = 4096
_REGION_PAGE = 256


@dataclass(frozen=True, kw_only=True)
class Refinement(Options):
    """The first two limits count for each original box."""

    max_cells: int = at_least(1, 1024)
    max_depth: int = at_least(0, 12)
    split_count: int = at_least(1, 8)


class Partition:
    """Cells that tile each original box. A split leaves the lower half in place and appends the upper.

    In a constrained region, it is the box around a cell's part of the region that is halved.
    """

    def __init__(self, targets: Sequence[Target], splits: Sequence[Split] = ()) -> None:
        self.targets, self.splits = targets, list[Split]()
        counts = [len(target.lower) for target in targets]
        self._target_of = np.repeat(np.arange(len(targets)), counts)
        self._place_of = np.concatenate([np.arange(count) for count in counts])  # Within its target's draw.
        self._origin_of, self._depth_of = np.arange(sum(counts)), np.zeros(sum(counts), np.int64)
        self._draws = [Draw(target, target.lower, target.upper, target.member_of) for target in targets]
        # [cells, parts]: a box's weight goes in equal shares to the region and to each context of its guards.
        parts = max(target.constraints.parts if target.constraints else 1 for target in targets)
        meets = np.concatenate([_meets(draw, parts) for draw in self._draws])
        self._shares = meets / np.maximum(meets.sum(axis=1, keepdims=True), 1)
        self._weights = self._drawing_weights()
        for run in _independent_runs(splits, len(self)):
            self._split(*np.array(run).T)

    def __len__(self) -> int:
        return len(self._depth_of)

    def draw(self, count: int) -> list[Draw]:
        """By weight and with replacement. Each original box has the same weight, shared out by halves.

        A half with no point of the region leaves its share to the other. Else a region without volume would hardly
        ever be drawn.
        """
        cells = _own_share(lambda total: torch.multinomial(self._weights, total, replacement=True), count)
        if len(self._draws) == 1:
            return [self._draws[0].part(cells)]
        groups = ((draw, self._place_of[cells[self._target_of[cells] == k]]) for k, draw in enumerate(self._draws))
        return [draw.part(places) for draw, places in groups if len(places)]

    def _drawing_weights(self) -> torch.Tensor:
        weights = self._shares.sum(axis=1)
        return torch.from_numpy(weights if weights.any() else np.ones(len(weights)))

    def every(self) -> Iterator[Draw]:
        return iter(self._draws)

    def refine(self, lowest: Floats, limits: Refinement) -> int:
        """Split the worst unresolved cells once, given each cell's `lowest` margin in the order of `every`."""
        cells = np.argsort(self._target_of, kind="stable")[np.argsort(lowest, kind="stable")]
        cells = cells[: np.count_nonzero(lowest <= 0)]
        room, chosen = limits.max_cells - np.bincount(self._origin_of), list[Split]()
        for cell in cells[self._depth_of[cells] < limits.max_depth].tolist():
            if len(chosen) == limits.split_count:
                break
            if room[self._origin_of[cell]] > 0 and (axis := self._widest(cell)) >= 0:
                chosen.append((cell, axis))
                room[self._origin_of[cell]] -= 1
        if chosen:
            self._split(*np.array(chosen).T)
        return len(chosen)

    def updated(self, lowest: Floats, bound: Callable[[Draw], Floats]) -> Floats:
        """`lowest`, from before the last round of splitting, with a new `bound` on the cells that it made."""
        before, by_cell = len(lowest), np.empty(len(self))
        by_cell[np.argsort(self._target_of[:before], kind="stable")] = lowest
        halved = [cell for cell, _ in self.splits[len(self.splits) - (len(self) - before) :]]
        changed = np.array([*halved, *range(before, len(self))], np.int64)
        for owner, draw in enumerate(self._draws):
            if len(own := changed[self._target_of[changed] == owner]):
                by_cell[own] = bound(draw.part(self._place_of[own]))
        return by_cell[np.argsort(self._target_of, kind="stable")]

    def _widest(self, cell: int) -> int:
        """Relative to the original box, the first on ties, and -1 if no input can be halved."""
        draw, place = self._draws[self._target_of[cell]], self._place_of[cell]
        (lower,), (upper,) = _clipped(draw, np.array([place]))
        origin, middle = self._place_of[self._origin_of[cell]], lower / 2 + upper / 2
        # Widths that are rounding alone, as of a pinned decimal, are not worth a split.
        original = draw.target.upper[origin] - draw.target.lower[origin]
        can_split = (lower < middle) & (middle < upper) & (original > 1e-12 * np.abs(middle) + 1e-280)
        shares = np.divide(upper - lower, original, out=np.zeros_like(middle), where=can_split)
        return int(np.argmax(shares > shares.max() * (1 - 1e-9))) if can_split.any() else -1

    def _split(self, cells: Ints, axes: Ints) -> None:
        """Each of the `cells`, which all differ."""
        inputs = np.array([draw.lower.shape[1] for draw in self._draws])
        is_known = cells.dtype.kind == "i" and cells.min() >= 0 and cells.max() < len(self)
        if not (is_known and ((axes >= 0) & (axes < inputs[self._target_of[cells]])).all()):
            raise PropcError("the stored cells do not tile this spec's boxes")
        owners, new_places = self._target_of[cells], np.empty_like(cells)
        meets = np.zeros((2, *self._shares[cells].shape), np.bool_)  # The lower halves, then the upper.
        for owner in np.unique(owners).tolist():
            own, count = owners == owner, len(self._draws[owner].lower)
            places, along = self._place_of[cells[own]], axes[own]
            new_places[own] = count + np.arange(len(places))
            grown = self._draws[owner].part(np.append(np.arange(count), places))
            draw = self._draws[owner] = Draw(grown.target, grown.lower, grown.upper, grown.members)
            lower, upper = _clipped(draw, places)
            middles = (lower / 2 + upper / 2)[np.arange(len(places)), along]
            draw.upper[places, along] = draw.lower[new_places[own], along] = middles
            for half, chosen in enumerate((places, new_places[own])):
                meets[half, own] = _meets(draw.part(chosen), meets.shape[2])
        self._depth_of[cells] += 1
        self._place_of = np.append(self._place_of, new_places)
        self._target_of, self._origin_of, self._depth_of = (
            np.append(column, column[cells]) for column in (self._target_of, self._origin_of, self._depth_of)
        )
        halves = meets * self._shares[cells] / np.maximum(meets.sum(axis=0), 1)
        self._shares[cells] = halves[0]
        self._shares = np.vstack([self._shares, halves[1]])
        self._weights = self._drawing_weights()
        self.splits += zip(cells.tolist(), axes.tolist(), strict=True)


def _clipped(draw: Draw, places: Ints) -> tuple[Floats, Floats]:
    """The boxes around the parts of the region that these cells hold."""
    cells = draw.part(places)
    clipped = cells.regions() or cells
    return clipped.lower, clipped.upper


def _meets(draw: Draw, parts: int) -> Bools:
    """[cells, parts]: whether a cell may hold a point of the region, and of each context of the guards."""
    meets = np.zeros((len(draw.lower), parts), np.bool_)
    for start in range(0, len(meets), _REGION_PAGE):
        page = slice(start, start + _REGION_PAGE)
        if regions := draw.part(page).regions():
            meets[page, : regions.constraints.parts] = regions.meets(regions.constraints.parts)
        else:
            meets[page, 0] = True
    return meets


def _independent_runs(splits: Sequence[Split], cells: int) -> Iterator[list[Split]]:
    """Runs in which no split reads a cell that another of them makes, starting from this many `cells`."""
    run: dict[int, int] = {}
    for cell, axis in splits:
        if run and (cell in run or cell >= cells):
            yield list(run.items())
            cells, run = cells + len(run), {}
        run[cell] = axis
    if run:
        yield list(run.items())


class BoxDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Box: ...

    def to_dict(self) -> dict[str, Any]: ...


class DatasetCells:
    """Boxes that are made on demand, all under the formula of one target."""

    def __init__(self, target: Target, dataset: BoxDataset) -> None:
        if not (isinstance(dataset, Sized) and len(dataset) and callable(getattr(dataset, "to_dict", None))):
            raise PropcError("a property data set needs at least one box, and a `to_dict` that describes it")
        self.targets, self.dataset = [target], dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def draw(self, count: int) -> list[Draw]:
        return [self._boxes(_own_share(lambda total: torch.randint(len(self), (total,)), count).tolist())]

    def every(self) -> Iterator[Draw]:
        return (self._boxes(range(len(self))[k : k + _DATASET_PAGE]) for k in range(0, len(self), _DATASET_PAGE))

    def _boxes(self, indices: Sequence[int]) -> Draw:
        boxes, (target,) = [self.dataset[index] for index in indices], self.targets
        for index, box in zip(indices, boxes, strict=True):
            if not isinstance(box, Box) or box.lower.size != target.lower.shape[1]:
                raise PropcError(
                    f"item {index} of the property data set is not a `Box` of {target.lower.shape[1]} inputs"
                )
        lower, upper = np.stack([box.lower.ravel() for box in boxes]), np.stack([box.upper.ravel() for box in boxes])
        return Draw(target, lower, upper, np.zeros(len(boxes), np.int64))


Cells = Partition | DatasetCells


def _own_share(drawn: Callable[[int], torch.Tensor], count: int) -> Ints:
    """Processes that share a seed draw for all and keep their part, so that they get different cells."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return drawn(count).numpy()
    world = torch.distributed.get_world_size()
    return drawn(count * world).numpy()[torch.distributed.get_rank() :: world]
