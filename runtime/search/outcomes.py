"""What a search has found."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from propc.compiler.compiled import CompiledProperty
from propc.runtime.checker.audit import Audit
from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.slopes import SlopeAudit
from propc.runtime.checker.steps import Step
from propc.runtime.checker.subject import Subject
from propc.runtime.search.witness import Witness
from propc.speclang.numbers import Floats, Ints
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


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """An audit's steps, which may still grow. Hashing waits until a certificate is wanted."""

    subject: Subject
    arithmetic: Arithmetic
    by_slopes: bool
    roots: Ints
    steps: Sequence[Step]

    @staticmethod
    def of(subject: Subject, audit: Audit, roots: Ints) -> Evidence:
        return Evidence(subject, audit.arithmetic, isinstance(audit, SlopeAudit), roots, audit.log)

    def proof(self) -> Proof:
        digests = self.subject.claim.digest, self.subject.model_digests
        return Proof(*digests, self.arithmetic, self.by_slopes, self.roots, list(self.steps))


@dataclass(slots=True)
class Progress:
    """What is known so far of one property, or one member of a family. Another thread may read it at any time."""

    property: CompiledProperty
    member: int
    verdicts: list[Verdict]
    is_empty: bool = False
    boxes: int = 0
    share_done: float = 0.0
    subject: Subject | None = None
    open_points: list[Floats] = field(default_factory=list)  # In the domains that were last left open.
    evidence: list[Evidence] = field(default_factory=list)
