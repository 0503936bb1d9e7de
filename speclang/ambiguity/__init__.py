"""Refuses `.prop` text that has two reasonable readings, since a proof of the wrong one would mislead."""

from propc.speclang.errors import PropcError, Span


def two_readings(message: str, span: Span, first: str, second: str) -> PropcError:
    """An error that says how to write each reading, one on a line."""
    return PropcError(message, span, f"{first}\n      {second}")
