"""What a search has found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from propc.compiler.compiled import CompiledProperty
from propc.runtime.search.tree import SplitTree
from propc.runtime.search.witness import Witness

Outcome = Literal["certified", "violated", "unknown", "timeout"]
WORST_FIRST: tuple[Outcome, ...] = ("violated", "timeout", "unknown", "certified")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    """Nothing decided counts as a time-out."""
    return min(outcomes, key=WORST_FIRST.index, default="timeout")


@dataclass(frozen=True, slots=True)
class Verdict:
    """On one requirement. Its lowest margin on the region lies between `proved_margin` and `seen_margin`."""

    outcome: Outcome
    proved_margin: float | None = None
    seen_margin: float | None = None
    witness: Witness | None = None
    reason: str = ""


@dataclass(slots=True)
class Progress:
    """What is known so far of one property, or one member of a family. Another thread may read it at any time."""

    property: CompiledProperty
    member: int
    verdicts: list[Verdict]
    is_empty: bool = False
    boxes: int = 0
    share_done: float = 0.0
    tree: SplitTree | None = None  # That of the margin rule.
