"""What is known of each requirement."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from propc.compiler.compiled import CompiledProperty
from propc.runtime.checker.ledger import Ledger
from propc.runtime.checker.subject import Subject
from propc.runtime.replay.witness import Witness
from propc.speclang.numbers import Bools, Floats
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.runtime.outside.ask import SolverResult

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
    arithmetic: Arithmetic | None = None  # What the proof covers.
    allowances: tuple[str, ...] = ()  # The functions whose accuracy it assumes.
    outside: SolverResult | None = None


_TIMEOUT = Verdict("timeout")


class Key(NamedTuple):
    """Names one claim: the place of a property in the spec, and a variant of it."""

    property: int
    variant: int


class Progress:
    """What is known so far of one property, or one member of a family. Another thread may read it at any time.

    Anyone may settle a requirement as unknown or violated. Only the judge can certify one.
    """

    __slots__ = (
        "_is_open",
        "_key",
        "_ledgers",
        "_member",
        "_property",
        "_verdicts",
        "boxes",
        "is_empty",
        "missing_rule",
        "open_points",
        "share_done",
    )

    def __init__(self, prop: CompiledProperty, place: int, member: int, ledgers: Mapping[Key, Ledger]) -> None:
        self._property, self._member, self._ledgers = prop, member, ledgers
        self._key = Key(place, int(prop.family.variant_of[member]) if prop.family else 0)
        count = len(prop.cases[self._key.variant].requirements)
        self._verdicts, self._is_open = [_TIMEOUT] * count, [True] * count
        self.is_empty = False
        self.missing_rule = ""  # Why its models have no bounds, if they have none.
        self.boxes = 0
        self.share_done = 0.0
        self.open_points: list[Floats] = []  # In the domains that were last left open.

    @property
    def key(self) -> Key:
        return self._key

    @property
    def member(self) -> int:
        return self._member

    @property
    def ledger(self) -> Ledger | None:
        """None until work on its claim has begun."""
        return self._ledgers.get(self._key)

    @property
    def subject(self) -> Subject | None:
        return self.ledger.subject if self.ledger else None

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return tuple(self._verdicts)

    @property
    def open(self) -> Bools:
        """By requirement: whether work on it may go on."""
        return np.array(self._is_open)

    def give_up(self, requirements: Bools, reason: str) -> None:
        """No proof will be found of these. They are unknown, but stay open for the attack."""
        for place in np.flatnonzero(requirements & self.open).tolist():
            self._verdicts[place] = Verdict("unknown", reason=reason)

    def settle(self, place: int, verdict: Verdict) -> None:
        """A counterexample, once found, stands."""
        if verdict.outcome == "certified":
            raise ValueError("only the judge can certify a requirement")
        if self._verdicts[place].witness is None:
            self._verdicts[place], self._is_open[place] = verdict, False

    def note_margin(self, place: int, seen: float) -> None:
        """The lowest at any point that was replayed."""
        if self._verdicts[place].outcome == "certified":
            self._verdicts[place] = replace(self._verdicts[place], seen_margin=seen)

    def _certify(self, place: int, verdict: Verdict) -> None:
        if self._verdicts[place].outcome not in ("certified", "violated"):
            self._verdicts[place], self._is_open[place] = verdict, False

    @property
    def property(self) -> CompiledProperty:  # Last, since it hides the decorator.
        return self._property
