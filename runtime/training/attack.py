"""Where PGD may go: a box around each cell, or the part of that which lies in a constrained region."""

import numpy as np
import torch
from torch import Tensor

from propc.runtime.training.draws import Draw
from propc.runtime.training.views import View


class BoxDomain:
    """Each cell, scaled by `factor` about its middle. Points are [cells, inputs]."""

    def __init__(self, view: View, factor: float) -> None:
        self.middle, self._reach = view.box.centre, view.box.radius * factor
        self._lower = view.box.lower if factor == 1 else self.middle - self._reach
        self._upper = view.box.upper if factor == 1 else self.middle + self._reach

    def random(self) -> Tensor:
        return torch.lerp(self._lower, self._upper, torch.rand_like(self._lower))

    def ascend(self, points: Tensor, gradient: Tensor, size: float, *, is_last: bool) -> Tensor:
        return torch.clamp(points.addcmul(self._reach, gradient.sign(), value=size), self._lower, self._upper)


class RegionDomain:
    """Points are float64 on the CPU, since a region without volume may hold no float32."""

    def __init__(self, view: View, factor: float) -> None:
        assert view.regions
        self._regions = view.regions
        centre, self._reach = view.cells.centre.numpy(), view.cells.radius.numpy() * factor
        self.middle = view.into_region(view.cells.centre)
        if factor != 1:
            # A smaller box must still hold a point of the region.
            lower = np.minimum(centre - self._reach, self.middle.numpy())
            upper = np.maximum(centre + self._reach, self.middle.numpy())
            scaled = Draw(view.target, lower, upper, view.draw.members).regions()
            assert scaled
            self._regions = scaled
        self._parts = np.zeros(len(centre), np.int64)

    def random(self) -> Tensor:
        """Each point starts in a random context of the guards, and its steps stay there."""
        regions = self._regions
        shares = torch.rand(regions.lower.shape, dtype=torch.float64).numpy()
        slopes = torch.randn(regions.lower.shape, dtype=torch.float64).numpy()
        parts = torch.randint(min(1, regions.constraints.parts - 1), regions.constraints.parts, self._parts.shape)
        uniform = regions.lower + shares * (regions.upper - regions.lower)
        points, self._parts = regions.sample(uniform, slopes, parts.numpy())
        return torch.from_numpy(points)

    def ascend(self, points: Tensor, gradient: Tensor, size: float, *, is_last: bool) -> Tensor:
        """The last step may cross the whole cell, as in Frank-Wolfe. Short ones never leave a piece of the region."""
        reach = self._regions.upper - self._regions.lower if is_last else size * self._reach
        return torch.from_numpy(self._regions.descend(points.detach().numpy(), -gradient.numpy(), reach, self._parts))


def domain_of(view: View, factor: float) -> BoxDomain | RegionDomain:
    return RegionDomain(view, factor) if view.regions else BoxDomain(view, factor)
