"""Arrays that `--data` binds: NumPy files, CSV files, or arrays in memory."""

import csv
import io
import os
import re
from itertools import filterfalse
from typing import Any

import numpy as np

from propc.speclang.errors import LimitError, PropcError
from propc.speclang.files import StrPath, format_suffix, read_bytes, read_source
from propc.speclang.limits import MAX_MATRIX_ENTRIES, MAX_TENSOR_AXES
from propc.speclang.numbers import Array
from propc.speclang.tensors import Quantity

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,100}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:[eE][-+]?0*[0-9]{1,2})?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_MOST_REPEATED = 1 << 16  # Past this many distinct cells, looking for repeats costs more than it saves.


def load_data(name: str, source: Any) -> Quantity:
    return Quantity(load_array(name, source), holds="numbers")


def load_array(name: str, source: Any) -> Array:
    """Integers, floats or the texts of decimals."""
    origin = f"the data `{name}`"
    if isinstance(source, str | os.PathLike):
        origin = str(source)
        readers = {".npy": _read_npy, ".csv": _read_csv}
        if format_suffix(source) not in readers:
            raise PropcError(f"{origin}: data must be a `.npy` or a `.csv` file")
        source = readers[format_suffix(source)](source)
    else:
        try:
            source = _numeric(np.asarray(source).copy(), origin)
        except (TypeError, ValueError, RuntimeError) as error:
            raise PropcError(f"{origin} is not an array of numbers: {error}") from error
    if not source.size:
        raise PropcError(f"{origin} is empty")
    if source.size > MAX_MATRIX_ENTRIES or source.ndim > MAX_TENSOR_AXES:
        raise LimitError(f"{origin} is past the limit of {MAX_MATRIX_ENTRIES:,} numbers in {MAX_TENSOR_AXES} axes")
    return np.asarray(source)


def _numeric(array: Array, origin: str) -> Array:
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise PropcError(f"{origin} holds {array.dtype}, not integers or floats")
    if array.dtype.kind == "f" and not (finite := np.abs(array) < np.float64(1e300)).all():
        raise PropcError(f"{origin} holds {array[~finite][0]} at index {np.argwhere(~finite)[0].tolist()}")
    return array.astype(np.uint8 if array.dtype.kind == "b" else array.dtype.newbyteorder("="), copy=False)


def _read_npy(path: StrPath) -> Array:
    try:
        return _numeric(np.lib.format.read_array(io.BytesIO(read_bytes(path)), allow_pickle=False), str(path))
    except (ValueError, EOFError, MemoryError, OverflowError, SyntaxError) as error:
        raise PropcError(f"{path} is not a NumPy file of numbers: {error}") from error


def csv_rows(path: StrPath) -> list[tuple[int, list[str]]]:
    """The line number and the trimmed cells of each row that is not blank, without empty cells at its end."""
    text = read_source(path).text
    outside_lists = re.sub(r"\[\([^\]\n]{0,9999}\]", "", text)  # A list of networks has commas of its own.
    delimiter = next((mark for mark in ",;\t" if mark in outside_lists), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    known: dict[str, str] = {}  # Where data repeats its values, one text serves them all.
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if len(known) < _MOST_REPEATED:
                cells = list(map(known.setdefault, cells, cells))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise PropcError(f"{path}:{reader.line_num}: {error}") from error
    return rows


def _read_csv(path: StrPath) -> Array:
    """Rows by columns, or a vector if there is one column. Decimals keep their exact value."""
    rows = csv_rows(path)
    checked: set[str] = set()
    is_whole = True
    for line, cells in rows:
        if not checked.issuperset(cells):
            for cell in filterfalse(_NUMBER.fullmatch, cells):
                place = f"{path}:{line}: column {cells.index(cell) + 1}"
                hint = "write numbers such as -0.25 or 1e-3, with commas between them and no header"
                raise PropcError(f"{place} holds {cell[:40]!r}, which is not a number", hint=hint)
            is_whole = is_whole and all(map(_INTEGER.fullmatch, cells))
            checked.update(cells if len(checked) < _MOST_REPEATED else ())
        if len(cells) != len(rows[0][1]):
            raise PropcError(f"{path}:{line}: this row has {len(cells)} numbers, and the first has {len(rows[0][1])}")
    array = np.array([cells for _, cells in rows], object)
    if is_whole:
        array = array.astype(np.int64)
    return array[:, 0] if array.shape[1:] == (1,) else array
