"""Text with blanks. A family's members mostly have the same report, so it is laid out once and then filled in."""

from secrets import token_hex

BLANK = token_hex(16)  # Random, so that no spec contains it.


def template(text: str, blank: str = BLANK) -> str:
    """`text` for the `%` operator, which takes one string for each `blank`."""
    return text.replace("%", "%%").replace(blank, "%s")
