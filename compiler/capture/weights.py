"""Recipes for the tensors of a module that do not depend on its input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map


@dataclass(frozen=True, slots=True)
class Cast:
    """Brings a tensor to a type and a device. `own` does so for the module's, if it has moved since its capture."""

    dtype: torch.dtype | None = None
    device: torch.device | None = None
    own: Cast | None = None
    keeps_integers: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.dtype is None or (tensor.dtype == self.dtype and tensor.device == self.device):
            return tensor
        return tensor.to(self.device, None if self.keeps_integers and not tensor.is_floating_point() else self.dtype)


# Computes a weight from the module's parameters as they are now.
Recipe = Callable[[Cast], Tensor]


@dataclass(frozen=True, slots=True)
class Rounded:
    """A recipe for a weight that the module does not hold, and that takes `roundings` to work out."""

    recipe: Recipe
    roundings: int

    def __call__(self, cast: Cast) -> Tensor:
        return self.recipe(cast)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recipes:
    """A parameter or buffer is looked up on every use. Any other tensor is kept as it was when captured."""

    def __init__(self, module: nn.Module) -> None:
        self._live: dict[int, tuple[Tensor, Recipe]] = {}  # Holding each tensor keeps its id its own.
        self._owners: dict[int, tuple[Tensor, Recipe]] = {}
        for owner in module.modules():
            for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
                if tensor.numel():
                    self._live[id(tensor)] = self._owners[storage_of(tensor)] = tensor, _looking_up(owner, name)

    def is_live(self, tensor: Tensor) -> bool:
        return id(tensor) in self._live or (tensor.numel() > 0 and storage_of(tensor) in self._owners)

    def of(self, tensor: Tensor) -> Recipe:
        if id(tensor) in self._live:
            return self._live[id(tensor)][1]
        if self.is_live(tensor):  # Such as `weight.data`, which no operator announces.
            whole, recipe = self._owners[storage_of(tensor)]
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            if layout == (whole.shape, whole.stride(), whole.storage_offset()):
                return lambda cast: recipe(cast).detach()
            raise NotImplementedError("it reads part of a parameter through `.data`")
        kept = tensor.detach().clone()
        return lambda cast: cast(kept)

    def derive(self, operator: Callable[..., Any], arguments: Any, result: Any) -> None:
        """Record that `result` is `operator(*arguments[0], **arguments[1])`."""
        recipes = tree_map(lambda leaf: _Ingredient(self.of(leaf)) if isinstance(leaf, Tensor) else leaf, arguments)
        for place, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor):
                self._live[id(tensor)] = tensor, _applying(operator, recipes, place)
                if tensor.numel():
                    self._owners.setdefault(storage_of(tensor), self._live[id(tensor)])


class _Ingredient:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


def _looking_up(owner: nn.Module, name: str) -> Recipe:
    return lambda cast: cast(getattr(owner, name))


def _applying(operator: Callable[..., Any], recipes: Any, place: int) -> Recipe:
    positional, named = recipes
    if operator is torch.ops.aten.t.default:  # Every linear layer does this, so it skips the general route.
        return lambda cast: positional[0].recipe(cast).t()

    def recipe(cast: Cast) -> Tensor:
        # In the module's own precision, or a threshold or a rounding could come out differently.
        own = cast.own or (cast if cast.keeps_integers else Cast())
        args, kwargs = tree_map(lambda i: i.recipe(own) if isinstance(i, _Ingredient) else i, (positional, named))
        return cast(tree_leaves(operator(*args, **kwargs))[place])

    return recipe
