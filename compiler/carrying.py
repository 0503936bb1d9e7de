"""The files that a model consists of. Most models need no parsing for that, so this is quick to import."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from propc.speclang.errors import PropcError
from propc.speclang.files import CarriedFile, InputFile, StrPath, read_bytes


def may_have_weight_files(content: bytes) -> bool:
    """Every tensor that is kept in another file has an entry named `location`."""
    return b"location" in content


def carried_model(path: StrPath) -> CarriedFile:
    """The model as one file that needs no disk."""
    content = read_bytes(path)
    if may_have_weight_files(content):
        from propc.compiler.onnx_io import read_onnx

        content = read_onnx(path).SerializeToString()
    return CarriedFile(str(path), content)


def files_with_weights(*sources: object) -> list[InputFile]:
    """The files among `sources`, each with its weights if it is ONNX, whatever its suffix.

    A source may be a tuple or a mapping of others. What is in memory is passed over.
    """
    files = []
    for source in sources:
        if isinstance(source, Mapping):
            files += files_with_weights(*source.values())
        elif isinstance(source, tuple):
            files += files_with_weights(*source)
        elif isinstance(source, str | os.PathLike) and not isinstance(source, CarriedFile):
            files.append(InputFile.at(source, _weight_files))
    return files


def _weight_files(path: Path) -> list[Path]:
    with suppress(PropcError, OSError):  # What cannot be read is reported by whoever needs it.
        # Reading a pipe would use it up.
        if path.is_file() and may_have_weight_files(content := read_bytes(path)):
            from propc.compiler.onnx_io import parse_onnx, weight_files

            # Runtimes differ in whether they look beside a link or beside its target.
            model = parse_onnx(content, path)
            return weight_files(model, path.parent) + weight_files(model, path.resolve().parent)
    return []
