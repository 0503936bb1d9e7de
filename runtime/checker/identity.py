"""Hashes a claim and a network, to tell whether another process has the very same.

The files do not show that: a worker imports a module's class for itself, and may get other code.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def digest_of(value: object) -> str:
    digest = hashlib.sha256()
    _feed(digest, value)
    return digest.hexdigest()


def _feed(digest: Any, value: Any) -> None:
    digest.update(type(value).__name__.encode())
    if is_dataclass(value):
        _feed(digest, [getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Mapping):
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
