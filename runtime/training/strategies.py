"""The training strategies. Each is its options, and the property term that it makes of a batch of cells."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from propc.runtime.bounds.intervals import Interval
from propc.runtime.bounds.propagation import Method, method_named
from propc.runtime.training.attack import domain_of
from propc.runtime.training.options import Options, at_least, flag, non_negative, one_of, positive, whole_numbers
from propc.runtime.training.views import View
from propc.speclang.errors import PropcError


def _cross_entropy(margins: Tensor) -> Tensor:
    return torch.nn.functional.softplus(torch.logsumexp(-margins, 1))


@dataclass(frozen=True, kw_only=True)
class Strategy(Options):
    loss: str = one_of("hinge", "cross_entropy")
    gradient_clip: float | None = positive(None)

    sound_method: ClassVar[Method] = "IBP"

    @property
    def diagnostic_method(self) -> Method:
        """For the sound bounds that diagnostics, refinement and selection use."""
        return self.sound_method

    def penalty(self, margins: Tensor, target: float) -> Tensor:
        if self.loss == "hinge":
            return (target - margins).relu().sum() / len(margins)
        return _cross_entropy(margins).mean()

    def term(self, view: View, target: float) -> Tensor:
        return self.penalty(view.lower_margins(self.diagnostic_method), target)


@dataclass(frozen=True, kw_only=True)
class _Retaining(Strategy):
    relu_upper_retention: float = positive(1.0, most=1)

    def intervals(self, view: View, box: Interval | None = None) -> Tensor:
        return view.lower_margins("IBP", self.relu_upper_retention, box)


@dataclass(frozen=True, kw_only=True)
class _Attacking(Strategy):
    pgd_steps: int = at_least(0, 8)
    pgd_restarts: int = at_least(1, 1)
    pgd_step_size: float = positive(0.5)
    pgd_decay_factor: float = positive(0.1)
    pgd_decay_checkpoints: tuple[int, ...] = whole_numbers()
    pgd_early_stopping: bool = flag()
    pgd_region_factor: float = positive(1.0)

    @torch.no_grad()
    def attack(self, view: View) -> tuple[Tensor, Tensor]:
        """For each cell the worst point that PGD meets, a violation before any other, and whether it is one."""
        weights = {name: weight.detach() for name, weight in view.weights.items()}
        domain = domain_of(view, self.pgd_region_factor)

        def badness(points: Tensor) -> tuple[Tensor, Tensor]:
            margins, fails = view.at(points, weights)
            return -margins.amin(1) if self.loss == "hinge" else _cross_entropy(margins), fails

        best, (best_badness, best_fails) = domain.middle, badness(domain.middle)
        for _ in range(self.pgd_restarts):
            points = domain.random()
            for step in range(self.pgd_steps + 1):
                with torch.enable_grad():
                    scores, fails = badness(points.requires_grad_())
                    total = scores.sum()
                is_better = torch.where(fails == best_fails, scores > best_badness, fails)
                if self.pgd_early_stopping:
                    is_better &= ~best_fails
                best, best_badness = (
                    torch.where(is_better[:, None].to(points.device), points, best),
                    torch.where(is_better, scores, best_badness),
                )
                best_fails = best_fails | fails
                if step == self.pgd_steps or not total.requires_grad or (self.pgd_early_stopping and best_fails.all()):
                    break
                decay = self.pgd_decay_factor ** sum(checkpoint <= step for checkpoint in self.pgd_decay_checkpoints)
                (gradient,) = torch.autograd.grad(total, points)
                points = domain.ascend(points, gradient, self.pgd_step_size * decay, is_last=step + 1 == self.pgd_steps)
        return best, best_fails

    def attacked(self, view: View) -> Tensor:
        return view.at(self.attack(view)[0])[0]


@dataclass(frozen=True, kw_only=True)
class Ibp(_Retaining):
    def term(self, view: View, target: float) -> Tensor:
        return self.penalty(self.intervals(view), target)


@dataclass(frozen=True, kw_only=True)
class Crown(Strategy):
    sound_method: ClassVar[Method] = "CROWN"


@dataclass(frozen=True, kw_only=True)
class CrownIbp(Strategy):
    beta: float = non_negative(1.0, most=1)

    sound_method: ClassVar[Method] = "CROWN-IBP"

    def term(self, view: View, target: float) -> Tensor:
        margins = _blend(self.beta, lambda: view.lower_margins("CROWN-IBP"), lambda: view.lower_margins("IBP"))
        return self.penalty(margins, target)


@dataclass(frozen=True, kw_only=True)
class Pgd(_Attacking):
    def term(self, view: View, target: float) -> Tensor:
        return self.penalty(self.attacked(view), target)


@dataclass(frozen=True, kw_only=True)
class _Blending(_Attacking, _Retaining):
    alpha: float = non_negative(0.5, most=1)


@dataclass(frozen=True, kw_only=True)
class MtlIbp(_Blending):
    def term(self, view: View, target: float) -> Tensor:
        return _blend(
            self.alpha,
            lambda: self.penalty(self.intervals(view), target),
            lambda: self.penalty(self.attacked(view), target),
        )


@dataclass(frozen=True, kw_only=True)
class CcIbp(_Blending):
    def term(self, view: View, target: float) -> Tensor:
        return self.penalty(_blend(self.alpha, lambda: self.intervals(view), lambda: self.attacked(view)), target)


@dataclass(frozen=True, kw_only=True)
class ExpIbp(_Blending):
    def term(self, view: View, target: float) -> Tensor:
        def logarithm(margins: Tensor) -> Tensor:
            return self.penalty(margins, target).clamp_min(torch.finfo(margins.dtype).tiny).log()

        return _blend(self.alpha, lambda: logarithm(self.intervals(view)), lambda: logarithm(self.attacked(view))).exp()


@dataclass(frozen=True, kw_only=True)
class Sabr(_Attacking, _Retaining):
    subselection_ratio: float = non_negative(0.1, most=1)

    def term(self, view: View, target: float) -> Tensor:
        cells, point = view.cells, view.into_region(self.attack(view)[0])
        reach = cells.radius * self.subselection_ratio
        centre = torch.clamp(point, cells.lower + reach, cells.upper - reach)
        box = Interval(torch.maximum(centre - reach, cells.lower), torch.minimum(centre + reach, cells.upper))
        return self.penalty(self.intervals(view, box), target)


@dataclass(frozen=True, kw_only=True)
class IbpR(_Attacking, _Retaining):
    rho: float = non_negative(2e-4)
    regularisation_mask: bool = flag()

    def term(self, view: View, target: float) -> Tensor:
        points, fails = self.attack(view)
        areas = view.relu_area(self.relu_upper_retention) * ~(fails & self.regularisation_mask)
        return self.penalty(view.at(points)[0], target) + self.rho * areas.mean()


@dataclass(frozen=True, kw_only=True)
class Gls(Strategy):
    """Its term is plain. `smoothing.py` smooths the whole objective over the parameters."""

    estimator: str = one_of("rgs", "pgpe")
    samples: int = at_least(1, 2)
    sigma: float = positive(1e-3)
    bound_method: str = "CROWN"
    sigma_decay_factor: float = positive(0.4)
    sigma_decay_milestones: tuple[int, ...] = whole_numbers()
    sigma_lr: float = positive(1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        method_named(self.bound_method)
        if self.estimator == "pgpe" and (self.samples % 2 or self.sigma_decay_milestones):
            raise PropcError("PGPE needs an even number of `samples`, and takes no `sigma_decay_milestones`")

    @property
    def diagnostic_method(self) -> Method:
        return method_named(self.bound_method)


def _blend(share: float, first: Callable[[], Tensor], second: Callable[[], Tensor]) -> Tensor:
    """A part with no share is not computed."""
    if share in (0, 1):
        return first() if share else second()
    return share * first() + (1 - share) * second()


_ESTABLISHED: dict[str, type[Strategy]] = {"IBP": Ibp, "CROWN-IBP": CrownIbp, "CROWN": Crown}
STRATEGIES: dict[str, type[Strategy]] = {
    **_ESTABLISHED,
    "PGD": Pgd,
    "MTL-IBP": MtlIbp,
    "CC-IBP": CcIbp,
    "EXP-IBP": ExpIbp,
    "SABR": Sabr,
    "IBP-R": IbpR,
    "GLS": Gls,
}


def strategy_named(name: str, options: Mapping[str, Any]) -> Strategy:
    key = str(name).upper().replace("_", "-")
    if key not in STRATEGIES:
        raise PropcError(f"propc does not train with `{name}`", hint=f"choose from {', '.join(STRATEGIES)}")
    strategy = STRATEGIES[key].of(options, key)
    if key not in _ESTABLISHED:
        warnings.warn(f"{key} comes from classification, and is experimental for properties", stacklevel=4)
    if isinstance(strategy, ExpIbp) and strategy.loss == "hinge":
        warnings.warn("under the hinge, a factor of zero leaves Exp-IBP without a gradient", stacklevel=4)
    return strategy
