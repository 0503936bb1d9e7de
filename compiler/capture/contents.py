"""Reads the contents of each kind of mutable object, and puts them back."""

import array
import random
import threading
from collections import deque
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from propc.compiler.capture.memory import Layout
from propc.compiler.capture.traced import is_plain

ABSENT = object()
CONTAINERS = (dict, set, list, deque, bytearray, array.array, CellType)
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)


def items_of(container: Any) -> dict[Any, Any]:
    """Any container as a new dictionary."""
    if isinstance(container, dict):
        return dict(container.items())
    if isinstance(container, set):
        return dict.fromkeys(container)
    if isinstance(container, bytearray | array.array):
        return {bytes(container): None}
    if isinstance(container, CellType):
        with suppress(ValueError):
            return {0: container.cell_contents}
        return {}
    return dict(enumerate(container))


def put_items(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, CellType):
        if items:
            container.cell_contents = items[0]
        else:
            del container.cell_contents
    elif isinstance(container, bytearray | array.array):
        (content,) = items
        container[:] = content if isinstance(container, bytearray) else array.array(container.typecode, content)
    else:
        container.clear()
        if isinstance(container, dict | set):
            container.update(items)
        else:
            container.extend(items.values())


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: slot for names in classes for name, slot in names.items() if isinstance(slot, MemberDescriptorType)}


def _instance_dict(value: Any) -> Any:
    """Without asking the object, whose `__getattr__` may do anything."""
    if isinstance(value, threading.local):
        return vars(value)
    with suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return dict(vars(value))
    attributes = dict(_instance_dict(value))
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    if isinstance(value, Tensor) and value.is_leaf:
        attributes["grad"] = value.grad
    return attributes


def put_attribute(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) or name in _slots(type(owner)) or (isinstance(owner, Tensor) and name == "grad"):
        base: Any = type if isinstance(owner, type) else object
        if value is ABSENT:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)
        return
    attributes = owner if type(owner) is dict else _instance_dict(owner)
    if value is ABSENT:
        del attributes[name]
    else:
        attributes[name] = value


class _TensorCopy(NamedTuple):
    alias: Tensor
    content: Tensor


def copy_of(value: Any) -> Any:
    """Of a tensor, an array or the state of a random generator. None if there is nothing to compare."""
    if isinstance(value, Tensor):
        return _TensorCopy(value.data, value.detach().clone()) if is_plain(value) else None
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable else None
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value.getstate()
    return value.state


def is_unchanged(value: Any, saved: Any) -> bool:
    if saved is None:
        return True
    if isinstance(value, Tensor):
        is_in_place = value.untyped_storage() is saved.alias.untyped_storage()
        return is_in_place and Layout.of(value) == Layout.of(saved.alias) and are_equal(value, saved.content)
    return _is_same_state(value if isinstance(value, np.ndarray) else copy_of(value), saved)


def _is_same_state(now: Any, saved: Any) -> bool:
    if isinstance(saved, dict):
        return all(_is_same_state(now[key], saved[key]) for key in saved)
    if isinstance(saved, np.ndarray):
        return bool(now.shape == saved.shape and now.tobytes() == saved.tobytes())
    return torch.equal(now, saved) if isinstance(saved, Tensor) else bool(now == saved)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """A NaN equals a NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def put_data(value: Any, saved: Any) -> None:
    if isinstance(value, Tensor):
        value.data = saved.alias
        if not are_equal(value, saved.content):
            value.data.copy_(saved.content)
    elif isinstance(value, np.ndarray):
        value[...] = saved
    elif isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(saved)
    elif isinstance(value, random.Random):
        value.setstate(saved)
    else:
        value.state = saved
