"""The jobs that `features.py` times. Each module has `jobs(scratch, scale, random)`, where `scale` is 1 or 10."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """One feature on a generated input, beside the nearest peer or the plainest work that it cannot avoid."""

    name: str
    size: str  # The input, in words.
    call: Callable[[], object]  # Through the API. It must raise if the feature fails.
    yardstick: str
    yardstick_call: Callable[[], object]
    words: Sequence[object] = ()  # The same job as a `propc` command that exits with 0, if there is one.
