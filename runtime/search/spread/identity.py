"""Tells whether a worker has the very claim and network that its caller has.

The files do not show that: a worker imports a module's class for itself, and may get other code.
"""

import hashlib
from dataclasses import fields, is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from propc.runtime.checker.subject import Subject
from propc.speclang.errors import PropcError

_known = WeakKeyDictionary[Subject, str]()


def identity(subject: Subject) -> str:
    """Raises `NoRule` for models without a net."""
    if subject not in _known:
        _feed(digest := hashlib.sha256(), (subject.claim.digest, subject.arithmetic, subject.system.net))
        _known[subject] = digest.hexdigest()
    return _known[subject]


def require_same(subject: Subject, expected: str) -> None:
    if identity(subject) != expected:
        hint = "a worker needs the same libraries, and the same code for a module; or export the module to ONNX"
        raise PropcError("a worker has another model or spec than this process", hint=hint)


def _feed(digest: Any, value: Any) -> None:
    digest.update(type(value).__name__.encode())
    if is_dataclass(value):
        _feed(digest, [getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, dict):
        _feed(digest, sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, list | tuple):
        digest.update(b"%d;" % len(value))
        for item in value:
            _feed(digest, item)
    elif isinstance(value, np.ndarray):
        digest.update(repr((value.dtype.str, value.shape)).encode())
        digest.update(value.tobytes())
    else:
        digest.update(f"{value!r};".encode())
