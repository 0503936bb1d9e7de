"""Reading files that may be gzipped, and writing files atomically."""

import gzip
import os
import zlib
from pathlib import Path

from propc.speclang.errors import PropcError, Source
from propc.speclang.limits import MAX_MODEL_BYTES, MAX_TEXT_BYTES

StrPath = str | os.PathLike[str]
_CHUNK_BYTES = 1 << 20


def format_suffix(path: StrPath) -> str:
    """The suffix that names the format: `.onnx` for `net.onnx.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def _is_gzipped(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


def read_bytes(path: StrPath, limit: int = MAX_MODEL_BYTES) -> bytes:
    chunks = []
    try:
        with gzip.open(path) if _is_gzipped(path) else Path(path).open("rb") as file:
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
    return Source(str(path), text.replace("\r\n", "\n").replace("\r", "\n"))


def write_atomically(path: StrPath, content: bytes) -> None:
    """Either `path` holds all of `content` afterwards, or it is untouched."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise PropcError(f"cannot write {path}: it is not a regular file")
    partial = target.parent / f".propc-{os.urandom(8).hex()}.partial"
    try:
        try:
            partial.write_bytes(gzip.compress(content, mtime=0) if _is_gzipped(path) else content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PropcError(f"cannot write {path}: {error.strerror}") from error
