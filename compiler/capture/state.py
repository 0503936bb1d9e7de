"""A snapshot of all that a module can reach, to tell what a call has changed and to undo it.

It follows what containers hold, and a module's layers, tensors and hooks. It follows any other attribute or global only
once running code mentions its name, or else it would take in a trainer, its replay buffer and in the end the process.
"""

import dis
import gc
import io
import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from propc.compiler.capture.contents import (
    ABSENT,
    CONTAINERS,
    GENERATORS,
    attributes_of,
    copy_of,
    is_unchanged,
    items_of,
    put_attribute,
    put_data,
    put_items,
)
from propc.compiler.capture.sources import outside_source
from propc.compiler.capture.traced import Traced

_LIKE_AN_ITERATOR = "like any iterator, it keeps state that no torch operation shows"
_SCALARS = (bool, bytes, complex, float, int, str, type(None), torch.device, torch.dtype, torch.Size, range, np.generic)
_METHODS = (BuiltinMethodType, MethodType, MethodWrapperType, classmethod, staticmethod)
_REGISTRIES = ("_buffers", "_modules", "_parameters")  # Their keys are the names of attributes.
_TORCHS_OWN = frozenset(vars(nn.Module()))
_BY_COMPUTED_NAME = ("__dict__", "__getattr__", "__getattribute__", "attrgetter", "getattr", "vars")

IsOverwritten = Callable[[object, object], bool]


class Change(NamedTuple):
    name: str
    holder: object


@dataclass(slots=True)
class _Namespace:
    """The attributes of an object or a class, or a dictionary of globals."""

    owner: Any
    saved: dict[str, Any]
    mentioned: set[str]  # The names to follow.
    compared: set[str] | None = None  # None stands for all. Libraries and other threads may change the rest.
    followed: set[str] = field(default_factory=set)

    def newly_mentioned(self) -> list[tuple[str, Any]]:
        names = (self.saved.keys() & self.mentioned) - self.followed
        self.followed |= names
        return [(name, self.saved[name]) for name in names]

    def rebound(self) -> list[tuple[str, Any, Any]]:
        """Each name, with its old and its new value. Those that an import adds are left out."""
        now = self.owner if type(self.owner) is dict else attributes_of(self.owner)
        if _have_same_items(now, self.saved):
            return []
        names = self.saved.keys() | now.keys() if self.compared is None else self.compared
        triples = ((name, self.saved.get(name, ABSENT), now.get(name, ABSENT)) for name in names)
        return [(name, old, new) for name, old, new in triples if old is not new and not isinstance(new, ModuleType)]


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self._seen: dict[int, object] = {}  # Holding each object keeps its id its own.
        self._containers: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        self._data: list[tuple[str, Any, Any]] = []  # Tensors, arrays and random generators.
        self._namespaces: list[_Namespace] = []
        self._globals: dict[int, _Namespace] = {}
        self._hidden_state: dict[str, str] = {}  # By name, the reason.
        self._unmentioned: list[tuple[str, Any]] = []  # Attributes of modules.
        self._codes: set[tuple[CodeType, int]] = set()
        self._names: set[str] = set()  # That any code has mentioned.
        self._user_names: set[str] = set()
        global_hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        self._visit([(type(module).__name__, module), ("a global hook", global_hooks)])

    def follow(self, code: CodeType, user_globals: dict[str, Any] | None) -> None:
        """This code is about to run. It comes with its globals unless it is a library's."""
        if (code, id(user_globals)) in self._codes:
            return
        self._codes.add((code, id(user_globals)))
        names = _names_in(code)
        self._names.update(names)
        pending: list[tuple[str, Any]] = []
        if user_globals is not None:
            self._user_names.update(names)
            if id(user_globals) not in self._globals:
                used: set[str] = set()
                self._globals[id(user_globals)] = _Namespace(user_globals, dict(user_globals), used, used)
                self._namespaces.append(self._globals[id(user_globals)])
            self._globals[id(user_globals)].mentioned.update(_globals_in(code))
            # An import inside a function leaves no global to follow.
            pending += _imported_by(code, user_globals.get("__package__"))
        for namespace in self._namespaces:
            if not names.isdisjoint(namespace.saved):
                pending += namespace.newly_mentioned()
        self._visit(pending)
        while self._unmentioned and self.mentions(_BY_COMPUTED_NAME):
            self._visit([self._unmentioned.pop()])

    def note_call(self, name: str) -> None:
        """The user's code has called the function of this name, maybe under another."""
        self._user_names.add(name)

    def mentions(self, names: Collection[str]) -> str | None:
        """One of these names that the user's code has mentioned."""
        return min(self._user_names.intersection(names), default=None)

    def used_hidden_state(self) -> tuple[str, str] | None:
        """The name of something, such as an iterator, whose state can be neither compared nor put back, and why."""
        name = self.mentions(self._hidden_state)
        return None if name is None else (name, self._hidden_state[name])

    def _visit(self, pending: list[tuple[str, Any]]) -> None:
        """Each object comes with the name of the attribute or variable that leads to it."""
        while pending:
            name, value = pending.pop()
            if type(value) in weakref.ProxyTypes:
                with suppress(ReferenceError, AttributeError):
                    pending.append((name, value.__repr__.__self__))
            elif not isinstance(value, (*_SCALARS, Traced)):
                is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
                if hasattr(type(value), "__next__") and not is_file:
                    self._hidden_state[name] = _LIKE_AN_ITERATOR
                if reason := _unwatched_source(value):
                    self._hidden_state[name] = reason
                if isinstance(value, np.random.BitGenerator | np.random.SeedSequence):
                    self._hidden_state["spawn"] = _LIKE_AN_ITERATOR  # It counts its children.
                if type(value) is type(_names_in):
                    self._hidden_state["cache_info"] = _LIKE_AN_ITERATOR  # It counts its calls.
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending += self._save(name, value)

    def _save(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yields the objects that `value` leads to."""
        if isinstance(value, CONTAINERS):
            items = items_of(value)
            self._containers[id(value)] = name, value, items
            yield from ((key if name in _REGISTRIES else name, item) for key, item in items.items())
            if isinstance(value, dict | set):
                yield from ((name, key) for key in items if not isinstance(key, _SCALARS))
            if type(value).__module__ in ("builtins", "collections"):
                return
        elif isinstance(value, (Tensor, np.ndarray, *GENERATORS)):
            self._data.append((name, value, copy_of(value)))
            if isinstance(value, np.ndarray) and value.dtype == object:
                yield from ((name, item) for item in value.flat)
        else:
            yield from _fixed_parts(name, value)
        if isinstance(value, ModuleType):
            namespace = _Namespace(vars(value), dict(vars(value)), self._user_names, self._user_names)
        elif isinstance(value, type):
            yield from ((name, base) for base in value.__bases__)
            namespace = _Namespace(value, attributes_of(value), self._names, self._user_names)
        else:
            yield name, type(value)
            attributes = attributes_of(value)
            namespace = _Namespace(value, attributes, self._names)
            if isinstance(value, nn.Module):
                for key, attribute in attributes.items():
                    if key in _TORCHS_OWN or isinstance(attribute, Tensor):
                        yield key, attribute
                    else:
                        self._unmentioned.append((key, attribute))
        self._namespaces.append(namespace)
        yield from namespace.newly_mentioned()

    def changed_data(self) -> list[Change]:
        """The tensors, arrays and random generators that are not as they were."""
        return [Change(name, value) for name, value, saved in self._data if not is_unchanged(value, saved)]

    def changed_names(self, is_overwritten: IsOverwritten = lambda old, new: False) -> Iterator[str]:
        """The attributes, variables and containers that hold something that the next call could tell from the old."""
        for name, container, saved in self._containers.values():
            now = items_of(container)
            if not _have_same_items(now, saved) and not self._are_alike(saved, now, is_overwritten):
                rebound = (key for key in now if not self._is_alike(saved.get(key), now[key], is_overwritten))
                yield next(rebound, name) if name in _REGISTRIES else name
        for namespace in self._namespaces:
            for name, old, new in namespace.rebound():
                if not self._is_alike(old, new, is_overwritten):
                    yield name

    def _are_alike(self, old: Mapping[Any, Any], new: Mapping[Any, Any], is_overwritten: IsOverwritten) -> bool:
        if len(old) != len(new) or any(a is not b and a != b for a, b in zip(old, new, strict=True)):
            return False
        return all(self._is_alike(a, b, is_overwritten) for a, b in zip(old.values(), new.values(), strict=True))

    def _is_alike(self, old: Any, new: Any, is_overwritten: IsOverwritten) -> bool:
        if old is new or is_overwritten(old, new):
            return True
        if type(old) is not type(new):
            return False
        if isinstance(old, _SCALARS):
            return repr(old) == repr(new)  # That tells 0.0 from -0.0, and no NaN from another.
        # A container that was there before may be reached by another name too, so only a new one can stand in.
        if isinstance(old, tuple | list | dict) and id(new) not in self._containers:
            before = self._containers[id(old)][2] if id(old) in self._containers else items_of(old)
            return self._are_alike(before, items_of(new), is_overwritten)
        return False

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        has_changed = False
        for _, container, saved in self._containers.values():
            if not _have_same_items(items_of(container), saved):
                put_items(container, saved)
                has_changed = True
        for namespace in reversed(self._namespaces):  # Of two for the same globals, the first has the older values.
            for name, old, _ in namespace.rebound():
                put_attribute(namespace.owner, name, old)
                has_changed = True
        for _, value, saved in self._data:
            if not is_unchanged(value, saved):
                put_data(value, saved)
                has_changed = True
        return has_changed


def _have_same_items(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    """The very same objects, in the same order."""
    return list(first) == list(second) and all(map(operator.is_, first.values(), second.values(), strict=True))


def _unwatched_source(value: Any) -> str | None:
    """Python reports no call that one C function makes of another, as in `partial(time.time)`."""
    if not isinstance(value, partial | defaultdict):
        return None
    called = value.func if isinstance(value, partial) else value.default_factory
    return outside_source(called) if isinstance(called, BuiltinFunctionType) else None


def _fixed_parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `value` holds other than as attributes or as items that can change."""
    if isinstance(value, FunctionType):
        code = value.__code__
        yield from zip(code.co_freevars, value.__closure__ or (), strict=True)
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
        return
    parts: Collection[Any] = ()
    if isinstance(value, tuple | frozenset):
        parts = value
    elif isinstance(value, _METHODS):
        parts = getattr(value, "__self__", None), getattr(value, "__func__", None)
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, property):
        parts = [value.fget]
    elif isinstance(value, weakref.ref):
        parts = [value()]
    elif isinstance(value, np.random.Generator):
        parts = [value.bit_generator]
    elif type(value) is type(_names_in):  # A cache may fill, but what it hands out may be mutable.
        parts = [tuple(part.values()) if isinstance(part, dict) else part for part in gc.get_referents(value)]
    else:
        with suppress(BufferError, TypeError, ValueError):  # Any object may offer its bytes, as those of ctypes do.
            parts = [np.frombuffer(value, np.uint8)]
    yield from ((name, part) for part in parts)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """With its strings, which it may give to `getattr`."""
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset([code.co_name, *code.co_names, *code.co_freevars, *code.co_varnames, *strings])


def _imported_by(code: CodeType, package: object) -> list[tuple[str, ModuleType]]:
    """The loaded modules that its import statements may name, be they absolute or relative."""
    packages = str(package).split(".")
    prefixes = ["", *(".".join(packages[:depth]) + "." for depth in range(1, len(packages) + 1))]
    names = [(prefix + name).rstrip(".") for imported in _imports_in(code) for name in imported for prefix in prefixes]
    return [(name, sys.modules[name]) for name in names if name in sys.modules]


@lru_cache(maxsize=1024)
def _imports_in(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Each module's name, with that of its top package."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    if "__import__" in code.co_names or "import_module" in code.co_names:
        names += [constant for constant in code.co_consts if isinstance(constant, str)]
    return tuple((name, name.partition(".")[0]) for name in names)


@lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> frozenset[str]:
    if "globals" in code.co_names:
        return _names_in(code)
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
