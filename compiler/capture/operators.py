"""What the tracer and the enclosures both need to know about torch's ATen operators."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

Operator = Any  # One overload, such as `torch.ops.aten.add.Tensor`.

# These only move elements, so running one on element numbers shows where each goes.
MOVES = frozenset(
    {"cat", "clone", "constant_pad_nd", "copy", "diag_embed", "embedding", "fill", "flip", "gather", "index"}
    | {"index_put", "index_select", "masked_fill", "put", "repeat", "roll", "stack", "take", "tril", "triu", "where"}
    | {"reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "upsample_nearest2d"}
    | {"_to_copy", "_unsafe_index"}
)
ZERO_FILLING_MOVES = frozenset({"diag_embed", "tril", "triu"})
INDEX_ARGUMENTS = ("condition", "index", "indices", "mask")  # They say where a move takes or puts elements.


@cache
def name_of(operator: Operator) -> str:
    """The same for all overloads, in place or not. An operator from outside ATen never has the name of one in it."""
    name: str = operator.overloadpacket.__name__
    return name.removesuffix("_") if operator.namespace == "aten" else f"{operator.namespace}::{name}"


def by_name(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def replaced(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """An operator's arguments or results, with `replace` applied to each one of that `kind`."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list):
        return [replaced(item, kind, replace) for item in value]
    if isinstance(value, tuple):
        return tuple(replaced(item, kind, replace) for item in value)
    if isinstance(value, dict):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    return value


def leaves(value: Any, kind: type | tuple[type, ...] = Tensor) -> Iterator[Any]:
    """Those of an operator's arguments or results that are of that `kind`."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, kind)


def unhonoured_argument(rule: Callable[..., Any], named: Mapping[str, Any]) -> str | None:
    """A rule honours the arguments that it has parameters for."""
    parameters = _parameter_names(rule)
    return next((name for name in named if name not in parameters), None)


@cache
def _parameter_names(rule: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(rule).parameters)


def puts_twice(shape: Sequence[int], indices: Sequence[Tensor | None]) -> bool:
    """Whether `index_put` would write an element twice. Which value then stays is undefined."""
    places = replaced(indices, Tensor, Tensor.cpu)
    counts = torch.ops.aten.index_put(torch.zeros(tuple(shape)), places, torch.ones(()), accumulate=True)
    return bool((counts > 1).any())
