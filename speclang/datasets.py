"""Arrays that `--data` binds: NumPy files, CSV files, or arrays in memory."""

import csv
import io
import os
import re
from collections.abc import Mapping
from itertools import filterfalse
from typing import Any

import numpy as np

from propc.speclang.csv_layout import (
    WITH_DECIMAL_COMMA,
    Row,
    check_commas,
    check_header_and_index,
    check_header_by_length,
)
from propc.speclang.errors import LimitError, PropcError
from propc.speclang.files import StrPath, format_suffix, read_bytes, read_source
from propc.speclang.limits import MAX_MATRIX_ENTRIES, MAX_TENSOR_AXES
from propc.speclang.numbers import Array, parse_number
from propc.speclang.tensors import Notation, Quantity

_ANY_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_USUAL_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,100}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:[eE][-+]?0*[0-9]{1,2})?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_DECIMAL_COMMA = re.compile(WITH_DECIMAL_COMMA)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_TAB_BETWEEN_CELLS = re.compile(r"[^,\s] *\t[ \t]*[^,\s]")
_MOST_REPEATED = 1 << 16  # Past this many distinct cells, looking for repeats costs more than it saves.


def load_data(name: str, source: Any) -> Quantity:
    return Quantity(load_array(name, source), holds="numbers", notation=Notation.DATA)


def check_lengths(sources: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Refuse a CSV file that the other `arrays` show to have a header. Both are by the data's name."""
    for name, array in arrays.items():
        source = sources[name]
        if isinstance(source, str | os.PathLike) and format_suffix(source) == ".csv":
            check_header_by_length(
                source, array, {len(other) for other in arrays.values() if other is not array and other.ndim}
            )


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


def csv_rows(path: StrPath) -> list[Row]:
    """The line number and the trimmed cells of each row that is not blank, without empty cells at its end."""
    text = read_source(path).text
    outside_lists = re.sub(r"\[\([^\]\n]{0,9999}\]", "", text)  # A list of networks has commas of its own.
    delimiter = next((mark for mark in ",;\t" if mark in outside_lists), ",")
    rows = [(line, cells) for line, cells in _split(path, text, delimiter) if cells]
    for _, cells in rows:
        while not cells[-1]:
            cells.pop()
    return rows


def _split(path: StrPath, text: str, delimiter: str) -> list[Row]:
    """Every row, with its cells trimmed. A blank one has no cells, and a delimiter at a line's end starts none."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    known: dict[str, str] = {}  # Where data repeats its values, one text serves them all.
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if len(known) < _MOST_REPEATED:
                cells = list(map(known.setdefault, cells, cells, strict=True))
            if not any(cells):
                cells = []
            elif not cells[-1]:
                cells.pop()
            rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise PropcError(f"{path}:{reader.line_num}: {error}") from error
    return rows


def _read_csv(path: StrPath) -> Array:
    """Rows by columns, or a vector if there is one column. Decimals keep their exact value."""
    text = read_source(path).text
    lines, delimiter = text.split("\n"), _delimiter(text)
    every_row = _split(path, text, delimiter)
    rows = [(line, cells) for line, cells in every_row if cells]
    if not rows:
        return np.empty(0)
    if delimiter == "," and "," in text:
        check_commas(path, rows, lines)
    if "," in text and (delimiter != "," or '"' in text):
        rows = _with_decimal_points(path, rows, lines)
    is_whole = _check_numbers(path, rows)
    _check_widths(path, rows)
    if len(rows) < len(every_row):
        _check_blank_rows(path, every_row, lines, delimiter)
    check_header_and_index(path, rows)
    array = np.array([cells for _, cells in rows], object)
    if is_whole:
        array = array.astype(np.int64)
    return array[:, 0] if array.shape[1] == 1 else array


def _delimiter(text: str) -> str:
    """Where semicolons or tabs part the cells, a comma is part of a number."""
    if ";" in text:
        return ";"
    return "\t" if "\t" in text and ("," not in text or _TAB_BETWEEN_CELLS.search(text)) else ","


def _with_decimal_points(path: StrPath, rows: list[Row], lines: list[str]) -> list[Row]:
    """`rows` with a point for each decimal comma, if that is all that a comma in a cell can be."""
    commas = [(line, cell) for line, cells in rows for cell in cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
    if not commas:
        return rows
    line, cell = commas[0]
    is_lone_column = all(len(cells) == 1 for _, cells in rows) and '"' not in lines[line - 1]
    if is_lone_column:  # As in `1,5;`, where the semicolon may end a row of two.
        problem = "may be one number with a decimal comma, or two columns"
    elif all(_THOUSANDS.fullmatch(other) for _, other in commas):
        problem = "may have a decimal comma or a thousands separator"
    elif any("." in other and other[-1].isdigit() for _, cells in rows for other in cells):
        problem = "has a comma, and other numbers have a decimal point"
    else:
        return [(number, [_pointed(other) for other in cells]) for number, cells in rows]
    hint = "write numbers such as 1234.5, with a decimal point, and one kind of mark between them"
    raise PropcError(f"{path}:{line}: `{cell[:40]}` {problem}", hint=hint)


def _pointed(cell: str) -> str:
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _check_numbers(path: StrPath, rows: list[Row]) -> bool:
    """Refuse a cell that is no number, and say whether all are integers."""
    checked: set[str] = set()
    is_whole = True
    for line, cells in rows:
        if not checked.issuperset(cells):
            for cell in filterfalse(_USUAL_NUMBER.fullmatch, cells):
                if problem := _problem_with(cell):
                    place = f"{path}:{line}: column {cells.index(cell) + 1}"
                    raise PropcError(f"{place} holds {cell[:40]!r}, {problem}", hint=_advice(cell, line == rows[0][0]))
            is_whole = is_whole and all(map(_INTEGER.fullmatch, cells))
            checked.update(cells if len(checked) < _MOST_REPEATED else ())
    return is_whole


def _problem_with(cell: str) -> str | None:
    if not _ANY_NUMBER.fullmatch(cell):
        return "which is not a number"
    try:
        parse_number(cell)
    except PropcError as error:
        return f"and {error.message}"
    return None


def _advice(cell: str, is_first_row: bool) -> str:
    if _ANY_NUMBER.fullmatch(cell):
        return "round it to a number within the limits"
    if not cell:
        hint = "fill in the blank cell, or delete its row from every data file"
    else:
        hint = "write numbers such as -0.25 or 1e-3, with a decimal point, and with commas between them"
    if is_first_row and not cell[:1].isdigit():
        hint += "\n      if this line is a header, delete it, or save with `to_csv(header=False, index=False)`"
    return hint


def _check_widths(path: StrPath, rows: list[Row]) -> None:
    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            hint = "fill in any blank cell, delete any header, and write decimal points, not decimal commas"
            raise PropcError(f"{path}:{line}: this row has {len(cells)} numbers, and the first has {width}", hint=hint)


def _check_blank_rows(path: StrPath, rows: list[Row], lines: list[str], delimiter: str) -> None:
    """Skipping a row of missing values would drop a member, and part later rows from theirs in other files."""
    last_filled = max(line for line, cells in rows if cells)
    is_one_column = all(len(cells) <= 1 for _, cells in rows)
    for line, cells in rows:
        if cells:
            continue
        has_blank_cells = delimiter in lines[line - 1] or '"' in lines[line - 1]  # Such as `,,` or `""`.
        if has_blank_cells or (is_one_column and line < last_filled):
            hint = "fill it in, or delete the line, and the same row of any data file that goes with this one"
            raise PropcError(f"{path}:{line}: this row is blank", hint=hint)
