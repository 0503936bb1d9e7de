"""Refuses a data file whose cells are all numbers, but which may well be another table than they spell.

A header or a decimal comma that is taken for data moves or changes the region, and the proof would not notice.
"""

import re
from collections.abc import Container, Sequence
from itertools import chain

from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath
from propc.speclang.numbers import Array

Row = tuple[int, list[str]]  # The line number and the cells.

WITH_DECIMAL_COMMA = r"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"
_WHOLE = re.compile(r"[-+]?[0-9]+")
_ITEM = rf"(?:{WITH_DECIMAL_COMMA}|{_WHOLE.pattern})"
_SPACED_ITEMS = re.compile(rf"{_ITEM}(?:,?\s+{_ITEM})*")  # `0,5`, `7` or `0,5, 0,25`.
_SPLIT_FRACTIONS = re.compile(r"-?0,0*[1-9][0-9]*(?:,-?0,0*[1-9][0-9]*)+")  # `0,5,0,25`.
_SPLIT_BEFORE_A_ZERO = re.compile(r"(?<![^,])-?(?:0|[1-9][0-9]*),0[0-9]+")  # `3,05` or `1,000`.
_WITH_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(?:\.[0-9]{3})+,[0-9]+")  # In `1.250,5`, the point is no decimal.
_FIRST_COMMA = re.compile(WITH_DECIMAL_COMMA)
_SAVE_BARE = "save with `to_csv(header=False, index=False)`"


def check_commas(path: StrPath, rows: Sequence[Row], lines: Sequence[str]) -> None:
    """For a file with commas between its cells: refuse it if they can be read as decimal commas."""
    if any("." in line and not _WITH_THOUSANDS.fullmatch(line) for line in lines) or _is_binary_table(rows):
        return
    texts = {number: lines[number - 1].strip(", \t") for number, _ in rows if "." not in lines[number - 1]}
    if all(map(_SPACED_ITEMS.fullmatch, texts.values())) or all(map(_SPLIT_FRACTIONS.fullmatch, texts.values())):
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


def check_lone_header(path: StrPath, column: Array, other_lengths: Container[int]) -> None:
    """pandas heads a lone column with `0`. Above labels, only the lengths of the other arrays give it away."""
    starts_with_zero = column.ndim == 1 and column.dtype.kind == "i" and column[0] == 0
    if starts_with_zero and len(column) - 1 in other_lengths and len(column) not in other_lengths:
        message = f"{path}:1: this `0` may be a header, since the file has one row more than other data"
        raise PropcError(message, hint=f"delete the line, or {_SAVE_BARE}\n      if it is data, write it as `0.0`")


def _is_numbered_header(first_row: list[str], later_rows: Sequence[Row]) -> bool:
    if not first_row[0].isdigit():
        return False
    start = int(first_row[0])
    if first_row != [str(start + column) for column in range(len(first_row))]:
        return False
    if start == 0 and len(first_row) > 1:
        return True
    if start != 0 and len(first_row) == 1:
        return False
    # A lone `0`, or a count from elsewhere, is common in data too. It stands out only above a table of floats.
    return not any(map(_WHOLE.fullmatch, chain.from_iterable(cells for _, cells in later_rows)))


def _is_binary_table(rows: Sequence[Row]) -> bool:
    """One-hot rows and masks. Rows that all spell `0,1` or `0,0` are left out, since 0.1 is a likely number."""
    if not all({"0", "1"}.issuperset(cells) for _, cells in rows):
        return False
    widths = {len(cells) for _, cells in rows}
    return len(widths) == 1 and (widths != {2} or any(cells[0] == "1" for _, cells in rows))
