"""Keeps what is slow to build in the user's cache folder. Without one, each process builds for itself."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from platformdirs import user_cache_path

from propc.speclang.errors import PropcError
from propc.speclang.files import write_atomically

_NO_FOLDER = OSError, RuntimeError  # The latter is for a user with no home, as in many containers.


def cache_name(sources: Iterable[bytes], suffix: str) -> str:
    """`sources` are all that the content depends on."""
    return hashlib.sha256(b"".join(sources)).hexdigest() + suffix


def keep(name: str, content: bytes) -> None:
    with suppress(*_NO_FOLDER, PropcError):
        (folder := user_cache_path("propc")).mkdir(0o700, parents=True, exist_ok=True)
        write_atomically({folder / name: hashlib.sha256(content).digest() + content})


def kept(name: str) -> bytes | None:
    """None unless it is there and whole."""
    with suppress(*_NO_FOLDER):
        content = (user_cache_path("propc") / name).read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None
