"""Reading files that may be gzipped, and writing files atomically."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from propc.speclang.errors import PropcError, Source
from propc.speclang.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES

StrPath = str | os.PathLike[str]
_CHUNK_BYTES = 1 << 20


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
    def at(path: StrPath, find_parts: Callable[[Path], Iterable[Path]] | None = None) -> "InputFile":
        """The path is made absolute, since a report may be saved after a change of directory."""
        return InputFile(Path(path).absolute(), find_parts)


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
    try:
        with gzip.open(path) if unpack and _is_gzipped(path) else Path(path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                chunks.append(chunk)
                if len(chunks) * _CHUNK_BYTES > limit:
                    raise PropcError(f"{path} holds more than the limit of {limit >> 20} MiB")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise PropcError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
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


def _target(path: Path, protected: set[Path]) -> Path:
    target = _real(path)
    if target in protected or (target.exists() and not target.is_file()):
        raise PropcError(f"cannot write {path}: it is {'an input' if target in protected else 'not a regular file'}")
    return target


def check_writable(path: Path, sources: Iterable[StrPath]) -> None:
    """Refuse early what `write_atomically` would refuse after long work."""
    try:
        if not os.access(_target(path, {_real(source) for source in sources}).parent, os.W_OK):
            raise PropcError(f"cannot write {path}: its folder is missing or read-only")
    except (OSError, ValueError) as error:
        raise PropcError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def write_atomically(files: Mapping[Path, bytes], sources: Iterable[StrPath] = ()) -> None:
    """Write each file whole or not at all, and none of them over one of `sources`."""
    protected = {_real(source) for source in sources}
    partials: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            target = _target(path, protected)
            partials[path] = target.parent / f".propc-{os.urandom(8).hex()}.partial"
            partials[path].write_bytes(packed_for(path, content))
        for path, partial in partials.items():
            partial.replace(_real(path))
    except (OSError, ValueError) as error:
        raise PropcError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()
