"""Reading files that may be gzipped, and writing files atomically and never over an input.

Every command, and every call of the API that writes, runs inside `protecting()`. There `read_bytes` records each
file that it opens, and `write_atomically` refuses to replace one. So no caller has to list its inputs.
"""

import gzip
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from propc.speclang.errors import PropcError, Source
from propc.speclang.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES

StrPath = str | os.PathLike[str]
_CHUNK_BYTES = 1 << 20
_OWNER_ONLY, _DEFAULT_MODE = 0o700, 0o666


@dataclass(frozen=True, slots=True)
class CarriedFile:
    """A file's name and unpacked content, which stands in for its path where there is no shared disk."""

    name: str
    content: bytes = field(repr=False)

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that no output may replace. `find_parts` lists the other files that it consists of, such as weights."""

    path: Path
    find_parts: Callable[[Path], Iterable[Path]] | None = None

    @staticmethod
    def at(path: StrPath, find_parts: Callable[[Path], Iterable[Path]] | None = None) -> InputFile:
        """The path is made absolute, since a report may be saved after a change of directory."""
        return InputFile(Path(path).absolute(), find_parts)


_protected: ContextVar[set[InputFile] | None] = ContextVar("protected", default=None)


@contextmanager
def protecting(known: Iterable[InputFile] = ()) -> Iterator[set[InputFile]]:
    """Nothing inside may replace `known`, a file that is read inside, or an input of an enclosing block.

    `known` matters where time may run out before a file is read.
    Yields the set of them all, for a result to keep if it can write files later.
    """
    enclosing = _protected.get()
    inputs = {*known, *(enclosing or ())}
    token = _protected.set(inputs)
    try:
        yield inputs
    finally:
        _protected.reset(token)
        if enclosing is not None:
            enclosing.update(inputs)


def protect(path: StrPath) -> None:
    """For an input that is not read through `read_bytes`."""
    inputs = _protected.get()
    if inputs is not None:
        inputs.add(InputFile.at(path))


@contextmanager
def failures_reported(action: str) -> Iterator[None]:
    """Turns a failure of the file system into the diagnostic "cannot `action`: cause"."""
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise PropcError(f"cannot {action}: {getattr(error, 'strerror', None) or error}") from error


def format_suffix(path: StrPath) -> str:
    """The suffix that names the format: `.onnx` for `net.onnx.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def _is_gzipped(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


def packed_for(path: StrPath, content: bytes) -> bytes:
    """As it is written to `path`. Packed parts may follow one another in a file."""
    return gzip.compress(content, 6, mtime=0) if _is_gzipped(path) else content


def read_bytes(path: StrPath, limit: int = MAX_MODEL_BYTES, *, unpack: bool = True) -> bytes:
    if isinstance(path, CarriedFile):
        return path.content
    chunks = []
    with failures_reported(f"read {path}"):
        protect(path)
        with gzip.open(path) if unpack and _is_gzipped(path) else Path(path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                chunks.append(chunk)
                if len(chunks) * _CHUNK_BYTES > limit:
                    raise PropcError(f"{path} holds more than the limit of {limit >> 20} MiB")
    return b"".join(chunks)


def read_source(path: StrPath) -> Source:
    try:
        text = read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PropcError(f"{path}:{line}: this is not UTF-8 text", hint="save the file as UTF-8") from error
    return Source(str(path), text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises for a loop of links.


def _identity(path: Path) -> object:
    """The same for all names of a file, hard links included."""
    try:
        status = _real(path).stat()
    except ValueError:  # No file can have this name.
        return path
    except OSError:
        return _real(path)
    return status.st_dev, status.st_ino


def _input_at(path: Path) -> Path | None:
    """The input that is the same file as `path`, if there is one."""
    inputs = _protected.get() or set()
    # The loops go over copies, since a job that overran its deadline may still be reading.
    if _real(path).exists():  # Otherwise there is nothing to lose, and no need to open models for their parts.
        for whole in inputs.copy():
            if whole.find_parts:
                inputs.update(map(InputFile, whole.find_parts(whole.path)))
                inputs.add(InputFile(whole.path))
                inputs.discard(whole)
    identity = _identity(path)
    return next((file.path for file in inputs.copy() if _identity(file.path) == identity), None)


def _taken(path: Path, by: str) -> PropcError:
    return PropcError(f"cannot write {path}: it is an input or another output", hint=f"it is the same file as {by}")


def check_distinct(outputs: Iterable[Path]) -> None:
    seen: dict[object, Path] = {}
    for path in outputs:
        identity = _identity(path)
        if identity in seen:
            raise _taken(path, f"the output {seen[identity]}")
        seen[identity] = path


def check_writable(outputs: Iterable[Path]) -> None:
    """Refuse what `write_atomically` would. Call it before long work, so that none is lost to a bad path."""
    paths = list(outputs)
    for path in paths:
        with failures_reported(f"write {path}"):
            if source := _input_at(path):
                raise _taken(path, f"the input {source}")
            if path.exists() and not path.is_file():
                raise PropcError(f"cannot write {path}: it is not a regular file")
            folder = _real(path).parent
            # `realpath` cancels `missing/..`, which the system does not.
            if not (path.parent.is_dir() and folder.is_dir() and os.access(folder, os.W_OK)):
                raise PropcError(f"cannot write {path}: its folder is missing or read-only")
    check_distinct(paths)


def make_folder(folder: Path) -> None:
    with failures_reported(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)


def open_like(path: Path, original: Path, *, append: bool = False) -> BinaryIO:
    """Open `path` for writing. If that creates it, only the owner of an existing `original` can read it."""
    mode = original.stat().st_mode & _OWNER_ONLY if original.exists() else _DEFAULT_MODE
    opener = partial(os.open, mode=mode)
    return open(path, "a+b", opener=opener) if append else open(path, "xb", opener=opener)


def _copy_permissions(original: Path, copy: Path) -> None:
    if sys.platform != "win32":
        status = original.stat()
        with suppress(OSError):  # Only a member of the group may do this,
            os.chown(copy, -1, status.st_gid)
        with suppress(OSError):  # and only root this.
            os.chown(copy, status.st_uid, -1)
    shutil.copymode(original, copy)


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Write each file whole or not at all. One that exists keeps its mode."""
    check_writable(files)
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            drafts[path] = _real(path).parent / f".propc-{os.urandom(8).hex()}.partial"
            with failures_reported(f"write {path}"):
                with open_like(drafts[path], path) as draft:
                    draft.write(packed_for(path, content))
                if path.exists():
                    _copy_permissions(path, drafts[path])
        for path, finished in drafts.items():
            with failures_reported(f"write {path}"):
                finished.replace(_real(path))
    finally:
        for leftover in drafts.values():
            with suppress(OSError):
                leftover.unlink()
