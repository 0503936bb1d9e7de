"""The tensors of a module that do not depend on its input, as expressions in its parameters.

Training evaluates them in torch, so that gradients reach the parameters. Proofs enclose them; see `constants.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from propc.compiler.capture.operators import Operator, leaves, replaced
from propc.compiler.enclosure import Enclosure
from propc.speclang.numbers import Array


class Weight:
    """It `is_live` if it depends on a parameter or a buffer, and so changes as the module trains."""

    def __init__(self, shape: Sequence[int], operands: Sequence[Weight] = ()) -> None:
        self.shape = tuple(shape)
        self.operands = operands
        self.is_live: bool = any(operand.is_live for operand in operands)


class Stored(Weight):
    """A parameter or a buffer. It is looked up on every use."""

    def __init__(self, owner: nn.Module, name: str, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.owner = owner
        self.name = name
        self.is_live = True


class Literal(Weight):
    """Any other tensor that the module has, as it was when captured. A Python number is one in float64."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape)
        self.tensor = tensor

    @staticmethod
    def of(numbers: Array | float) -> Literal:
        return Literal(torch.tensor(numbers, dtype=torch.float64, device="cpu"))


@dataclass(frozen=True, slots=True)
class Call:
    """An operator, with a `Weight` for each tensor among its arguments."""

    operator: Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: str = ""  # In the module, for messages.
    is_view: bool = False
    short_format: str = ""  # If torch may compute it with fewer bits than its type has.


class Derived(Weight):
    """One of the results of an operator that the module applies to other weights."""

    def __init__(self, call: Call, shape: Sequence[int], result: int = 0) -> None:
        super().__init__(shape, list(leaves((call.args, call.kwargs), Weight)))
        self.call = call
        self.result = result
        self._is_transpose = call.operator is torch.ops.aten.t.default
        self._is_in_place = call.operator._schema.is_mutable

    def compute(self, value_of: Callable[[Weight], Tensor]) -> Tensor:
        if self._is_transpose:  # Every linear layer does this, so it skips the general route.
            return value_of(self.operands[0]).t()
        args, kwargs = replaced((self.call.args, self.call.kwargs), Weight, value_of)
        if self._is_in_place:
            args = (args[0].clone(), *args[1:])
        result: Tensor = list(leaves(self.call.operator(*args, **kwargs)))[self.result]
        return result


class Moved(Weight):
    """Another weight, in the arrangement that a node needs."""

    def __init__(self, source: Weight, move: Callable[[Tensor], Tensor], shape: Sequence[int]) -> None:
        super().__init__(shape, [source])
        self.move = move


class Lowered(Weight):
    """A weight that the module never holds and a node needs, such as the reciprocal of a divisor."""

    def __init__(
        self,
        name: str,
        operands: Sequence[Weight],
        compute: Callable[..., Tensor],
        enclose: Callable[..., Enclosure],
    ) -> None:
        super().__init__(operands[0].shape, operands)
        self.name = name  # Of the operator that is lowered, for messages.
        self.compute = compute
        self.enclose = enclose


def in_order(weights: Iterable[Weight]) -> list[Weight]:
    """With all that they depend on, each after its operands. A chain may be too long for recursion."""
    ordered: dict[Weight, None] = {}
    pending = list(weights)
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


@dataclass(frozen=True, slots=True)
class Cast:
    """Brings a tensor to a type and a device. With neither, it changes nothing."""

    dtype: torch.dtype | None = None
    device: torch.device | None = None
    keeps_integers: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.dtype is None or (tensor.dtype == self.dtype and tensor.device == self.device):
            return tensor
        return tensor.to(self.device, None if self.keeps_integers and not tensor.is_floating_point() else self.dtype)


_UNCHANGED = Cast()


class Recipes:
    """Computes named weights from the module's parameters as they are now."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._fixed: dict[Weight, Tensor] = {}
        self._fixed_casts: dict[tuple[Weight, Cast], Tensor] = {}
        self._stored: list[Stored] = []
        self._steps: list[Weight] = []
        for weight in in_order(weights.values()):
            if isinstance(weight, Literal):
                self._fixed[weight] = weight.tensor
            elif isinstance(weight, Derived) and not weight.is_live:
                self._fixed[weight] = weight.compute(self._fixed.__getitem__)
            elif isinstance(weight, Stored):
                self._stored.append(weight)
            else:
                self._steps.append(weight)

    def stored(self) -> dict[Weight, Tensor]:
        """The parameters and buffers that the weights depend on."""
        return {weight: getattr(weight.owner, weight.name) for weight in self._stored}

    def compute(
        self, cast: Cast = _UNCHANGED, to_module: Cast = _UNCHANGED, stored: Mapping[Weight, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """`to_module` gives the module's type and device, if it has moved since its capture.

        `stored` has tensors to take the place of the module's own.
        """
        values = dict(self.stored() if stored is None else stored)

        def value_of(weight: Weight, how: Cast) -> Tensor:
            return how(values[weight]) if weight in values else self._fixed_value(weight, how)

        for weight in self._steps:
            if isinstance(weight, Derived):
                # In the module's own precision, or a threshold could come out differently.
                values[weight] = weight.compute(lambda operand: value_of(operand, to_module))
            elif isinstance(weight, Moved):
                values[weight] = weight.move(value_of(weight.operands[0], cast))
            elif isinstance(weight, Lowered):
                values[weight] = weight.compute(*(value_of(operand, cast) for operand in weight.operands))
        return {name: value_of(weight, cast) for name, weight in self._weights.items()}

    def _fixed_value(self, weight: Weight, cast: Cast) -> Tensor:
        """It is moved to a device just once."""
        if (weight, cast) not in self._fixed_casts:
            with torch.inference_mode(False):
                self._fixed_casts[weight, cast] = cast(self._fixed[weight])
        return self._fixed_casts[weight, cast]


def present_value(weight: Weight) -> Tensor:
    return Recipes({"": weight}).compute()[""]
