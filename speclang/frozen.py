"""Makes values read-only, so that code that is not trusted can be shown them."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property, wraps
from typing import Any

import numpy as np

from propc.speclang.affine import Affine
from propc.speclang.errors import Span
from propc.speclang.formula import Atom
from propc.speclang.spec import Signature

_IMMUTABLE = (Affine, Atom, Signature, Span, str, int, float, type(None))  # Not worth a walk.


def frozen[T](value: T) -> T:
    """Returns `value`, once every array in it is read-only: in tuples, mappings, dataclasses and sparse matrices."""
    pending: list[Any] = [value]
    seen: set[int] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, _IMMUTABLE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, np.ndarray):
            item.flags.writeable = False
        elif isinstance(item, list | dict | set):
            raise TypeError(f"a {type(item).__name__} cannot be made read-only")
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, Mapping):
            pending += item.values()
        elif is_dataclass(item):
            pending += (getattr(item, field.name) for field in fields(item) if field.compare)
        elif hasattr(item, "indptr"):
            pending += item.data, item.indices, item.indptr
    return value


def frozen_property[T](compute: Callable[[Any], T]) -> cached_property[T]:
    """A cached property whose value is read-only."""
    return cached_property(wraps(compute)(lambda self: frozen(compute(self))))


class Sealed:
    """Each public attribute is set once, and is read-only from then on. Only the object changes its private ones."""

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            if name in vars(self) or hasattr(type(self), name):
                raise AttributeError(f"`{type(self).__name__}.{name}` is read-only")
            frozen(value)
        super().__setattr__(name, value)
