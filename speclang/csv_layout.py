"""Refuses a data file whose cells are all numbers, but which may well be another table than they spell.

A header or a decimal comma that is taken for data moves or changes the region, and the proof would not notice.
"""

import re
from collections.abc import Collection, Container, Sequence
from itertools import chain

from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.numbers import Array

Row = tuple[int, list[str]]  # The line number and the cells.

WITH_DECIMAL_COMMA = r"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"
_WHOLE = re.compile(r"[-+]?[0-9]+")
_ITEM = rf"(?:{WITH_DECIMAL_COMMA}|{_WHOLE.pattern})"
_SPACED_ITEMS = re.compile(rf"{_ITEM}(?:,?\s+{_ITEM})*")  # `0,5`, `7` or `0,5, 0,25`.
_FRACTION = re.compile(r"[0-9]+(?:[eE][-+]?[0-9]+)?")
_SPLIT_BEFORE_A_ZERO = re.compile(r"(?<![^,])-?(?:0|[1-9][0-9]*),0[0-9]+")  # `3,05` or `1,000`.
_WITH_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(?:\.[0-9]{3})+,[0-9]+")  # In `1.250,5`, the point is no decimal.
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+\.[0-9]+")  # `1,250.5`.
_GROUP_WITH_A_ZERO = re.compile(r"(?<![^,\s])[-+]?[1-9][0-9]{0,2},0[0-9]{2}(?:\.[0-9]*)?(?![^,\s])")  # `1,050.5`.
_PADDED_CELL = re.compile(r",0[0-9]{2}")
_FIRST_COMMA = re.compile(WITH_DECIMAL_COMMA)
_SAVE_BARE = "save with `to_csv(header=False, index=False)`"


def check_commas(path: StrPath, rows: Sequence[Row], lines: Sequence[str]) -> None:
    """For a file with commas between its cells: refuse it if they may well be parts of numbers."""
    if any("." in line and not _WITH_THOUSANDS.fullmatch(line) for line in lines):
        _check_thousands(path, rows, lines)
    elif not _is_binary_table(rows):
        _check_decimal_commas(path, rows, lines)


def _check_thousands(path: StrPath, rows: Sequence[Row], lines: Sequence[str]) -> None:
    texts = {number: lines[number - 1].strip(", \t") for number, _ in rows}
    suspect = _GROUPED if all(map(_GROUPED.fullmatch, texts.values())) else _GROUP_WITH_A_ZERO
    for number, text in texts.items():
        if (suspect is _GROUPED or _PADDED_CELL.search(text)) and (found := suspect.search(text)):
            message = f"{path}:{number}: `{found[0]}` may be one number with a thousands separator, or several columns"
            hint = (
                f"for one number, write no separators, as in `{found[0].replace(',', '')}`\n"
                f"      for columns, write `{found[0].replace(',', '.0,')}`"
            )
            raise PropcError(message, hint=hint)


def _check_decimal_commas(path: StrPath, rows: Sequence[Row], lines: Sequence[str]) -> None:
    texts = {number: lines[number - 1].strip(", \t") for number, _ in rows if "." not in lines[number - 1]}
    if all(map(_SPACED_ITEMS.fullmatch, texts.values())) or _are_split_decimals(texts.values()):
        suspect = _FIRST_COMMA
    elif any(",0" in text for text in texts.values()):
        suspect = _SPLIT_BEFORE_A_ZERO
    else:
        return
    for number, text in texts.items():
        if found := suspect.search(text):
            pair = found[0]
            message = f"{path}:{number}: `{pair}` may be one number with a decimal comma, or two columns"
            hint = (
                f"for one number, write decimal points throughout, as in `{pair.replace(',', '.')}`\n"
                f"      for columns, give any one number a decimal point, as in `{pair.replace(',', '.0,')}`"
            )
            raise PropcError(message, hint=hint)


def _are_split_decimals(lines: Collection[str]) -> bool:
    """Whether the cells pair up as whole parts and fractions, and the two kinds differ as no columns of integers do.

    Any even number of unsigned integers pairs up, a row of pixels too, so that alone shows nothing.
    """
    wholes: set[str] = set()
    fractions: set[str] = set()
    for line in lines:
        cells = line.split(",")
        wholes.update(cells[::2])
        fractions.update(cells[1::2])
        if len(cells) % 2:
            return False
    if not all(map(_WHOLE.fullmatch, wholes)) or not all(map(_FRACTION.fullmatch, fractions)):
        return False
    if "-0" in wholes or not all(map(str.isdigit, fractions)):  # No integer is written `-0` or `5E-03`.
        return True
    largest_whole = max(abs(float(whole)) for whole in wholes)
    nonzero = [value for value in map(float, fractions) if value]
    return largest_whole <= 1 or largest_whole < min(nonzero, default=0)


def check_header_and_index(path: StrPath, rows: Sequence[Row]) -> None:
    """Refuse the numbers that pandas writes above the columns, or before the rows. `rows` have equal lengths."""
    if len(rows) < 2 or _is_binary_table(rows):
        return
    line, first_row = rows[0]
    if_data = f"if it is data, write its first number as `{first_row[0]}.0`"
    if _is_numbered_header(first_row, rows[1:]):
        hint = f"delete the line, or {_SAVE_BARE}\n      {if_data}"
        raise PropcError(f"{path}:{line}: this row may be a header that numbers the columns", hint=hint)
    if len(first_row) > 1 and all(cells[0] == str(place) for place, (_, cells) in enumerate(rows)):
        hint = f"delete the column, or {_SAVE_BARE}\n      {if_data}"
        raise PropcError(f"{path}:{line}: column 1 may be an index that numbers the rows", hint=hint)


def check_header_by_length(path: StrPath, array: Array, other_lengths: Container[int]) -> None:
    """pandas heads labels with `0` and one-hot pairs with `0,1`. Only the other arrays' lengths give that away."""
    if array.dtype.kind != "i" or len(array) - 1 not in other_lengths or len(array) in other_lengths:
        return
    first_row = array[:1].ravel().tolist()
    if first_row == list(range(len(first_row))):
        header = ",".join(map(str, first_row))
        message = f"{path}:1: this `{header}` may be a header, since the file has one row more than other data"
        hint = f"delete the line, or {_SAVE_BARE}\n      if it is data, write its first number as `0.0`"
        raise PropcError(message, hint=hint)


def _is_numbered_header(first_row: list[str], later_rows: Sequence[Row]) -> bool:
    if not first_row[0].isdigit():
        return False
    start = int(first_row[0])
    if first_row != [str(start + column) for column in range(len(first_row))]:
        return False
    are_whole = map(_WHOLE.fullmatch, chain.from_iterable(cells for _, cells in later_rows))
    if start == 0:
        return len(first_row) > 1 or not all(are_whole)  # A column of labels may well start with `0`.
    # A count from elsewhere is common in data too. It stands out only above a table of floats.
    return len(first_row) > 1 and not any(are_whole)


def _is_binary_table(rows: Sequence[Row]) -> bool:
    """One-hot rows and masks. Two columns also spell numbers such as 0.1, so they must be one-hot in both classes."""
    if not all({"0", "1"}.issuperset(cells) for _, cells in rows):
        return False
    widths = {len(cells) for _, cells in rows}
    if widths == {2}:
        return {tuple(cells) for _, cells in rows} == {("0", "1"), ("1", "0")}
    return len(widths) == 1
