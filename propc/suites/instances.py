"""A competition's list of instances."""

import ast
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from propc.compiler.carrying import files_with_weights
from propc.runtime.clock import Deadline
from propc.speclang.datasets import csv_rows
from propc.speclang.errors import PropcError
from propc.speclang.files import InputFile


@dataclass(frozen=True, slots=True)
class Instance:
    """A row of the list. `onnx` and `vnnlib` are as written there."""

    onnx: str
    vnnlib: str
    models: Mapping[str, Path]  # A lone model has no name.
    query: Path
    timeout: float | None

    @staticmethod
    def within(folder: Path, onnx: str, vnnlib: str, timeout: float | None) -> Instance:
        def located(name: str) -> Path:
            # Published lists leave out the `.gz` of files that are stored packed.
            file = folder / name
            packed = Path(f"{file}.gz")
            return packed if not os.path.exists(file) and os.path.exists(packed) else file  # noqa: PTH110

        try:
            named = ast.literal_eval(onnx) if onnx.startswith("[") and onnx.endswith("]") else [("", onnx)]
            models = {str(name): located(file) for name, file in named}
        except MemoryError, RecursionError, SyntaxError, TypeError, ValueError:
            raise PropcError("expected a list such as [('f', 'a.onnx'), ('g', 'b.onnx')]") from None
        return Instance(onnx, vnnlib, models, located(vnnlib), timeout)

    @property
    def files(self) -> list[InputFile]:
        return [InputFile.at(self.query), *files_with_weights(self.models)]


def read_instances(path: Path) -> list[Instance]:
    instances: list[Instance] = []
    for line, cells in csv_rows(path):
        if not instances and [cell.lower() for cell in cells[:2]] == ["onnx", "vnnlib"]:
            continue
        hint = "each row is `onnx,vnnlib,timeout`, with commas and a time-out in seconds"
        if len(cells) not in (2, 3) or not all(cells):
            raise PropcError(
                f"{path}:{line}: expected 2 or 3 filled columns, and found {sum(map(bool, cells))}", hint=hint
            )
        try:
            timeout = float(cells[2]) if cells[2:] else None
            Deadline(timeout)
        except ValueError, PropcError:
            raise PropcError(f"{path}:{line}: {cells[2]!r} is not a number of seconds", hint=hint) from None
        try:
            instances.append(Instance.within(path.parent, cells[0], cells[1], timeout))
        except PropcError as error:
            raise PropcError(f"{path}:{line}: {error.message}") from None
    if not instances:
        raise PropcError(f"{path} lists no instance")
    return instances
