"""What `certify` found, as objects and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context, Decimal
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from propc.checking import coverage
from propc.compiler.compiled import CompiledProperty
from propc.counterexample import Counterexample, plain
from propc.reports.files import save
from propc.runtime.checker.certificate import dump_certificate
from propc.runtime.search.outcomes import WORST_FIRST, Outcome, Progress, Verdict, worst
from propc.speclang.errors import PropcError
from propc.speclang.files import InputFile, StrPath, protecting, write_atomically
from propc.speclang.printer import format_formula
from propc.speclang.spec import Arithmetic, Spec

if TYPE_CHECKING:
    from propc.runtime.outside.ask import SolverResult

_MOST_LISTED = 24  # Properties or requirements. Past this, the text gives counts and the first few.


@dataclass(frozen=True)
class RequirementReport:
    _owner: PropertyReport = field(repr=False)
    _place: int = field(repr=False)
    _verdict: Verdict

    @property
    def outcome(self) -> Outcome:
        return self._verdict.outcome

    @property
    def text(self) -> str:
        prop = self._owner.compiled
        return format_formula(prop.cases[0].requirements[self._place].formula, prop.signature)

    @property
    def margin(self) -> float | None:
        """If certified, a proved lower bound on the margin. If violated, the counterexample's margin."""
        return self._verdict.seen_margin if self.outcome == "violated" else self._verdict.proved_margin

    @property
    def lowest_seen(self) -> float | None:
        """The lowest margin at any point that was replayed."""
        return self._verdict.seen_margin

    @property
    def arithmetic(self) -> Arithmetic | None:
        """If certified, what the proof covers. None for an empty region."""
        return self._verdict.arithmetic

    @property
    def allowances(self) -> tuple[str, ...]:
        """The functions whose accuracy in the runtime the proof assumes."""
        return self._verdict.allowances

    @property
    def solver_result(self) -> SolverResult | None:
        """What an outside solver said, if one was asked."""
        return self._verdict.outside

    @property
    def reason(self) -> str:
        """Why the outcome is unknown."""
        return self._verdict.reason

    @property
    def counterexample(self) -> Counterexample | None:
        witness = self._verdict.witness
        return Counterexample(witness, self._owner.compiled, self._place) if witness else None

    @property
    def summary(self) -> str:
        if self.margin is None:
            return ""
        if self.outcome == "violated":
            return f"margin {self.margin:.4g}"
        floor = Context(3, ROUND_FLOOR).plus(Decimal(self.margin))
        return f"margin >= {float(floor):g}" + (
            "" if self.lowest_seen is None else f", lowest seen {self.lowest_seen:.3g}"
        )


@dataclass(frozen=True)
class PropertyReport:
    """On one property, or one member of a family."""

    entry: Progress = field(repr=False)
    _verdicts: tuple[Verdict, ...] = field(repr=False)
    name: str

    @cached_property
    def compiled(self) -> CompiledProperty:
        return self.entry.property.member(self.entry.member)

    @property
    def outcome(self) -> Outcome:
        return worst(verdict.outcome for verdict in self._verdicts)

    @property
    def requirements(self) -> list[RequirementReport]:
        return [RequirementReport(self, place, verdict) for place, verdict in enumerate(self._verdicts)]

    @property
    def boxes(self) -> int:
        """How many boxes the search bounded."""
        return self.entry.boxes

    @property
    def is_empty(self) -> bool:
        return self.entry.is_empty

    def __str__(self) -> str:
        description, requirements = self.entry.property.description, self.requirements
        lines = [plain(f"{self.name}: {self.outcome}" + (f'  "{description}"' if description else ""))]
        listed = _first_few(requirements)
        width = min(60, max(len(requirement.text) for requirement in listed))
        lines += [plain(f"  {r.outcome:<9}  {r.text:<{width}}  {r.summary}").rstrip() for r in listed]
        if len(listed) < len(requirements):
            lines.append(f"  ... {len(requirements)} requirements in all: {_counts(requirements)}")
        lines += [f"  Unknown, because {reason}." for reason in dict.fromkeys(r.reason for r in listed if r.reason)]
        if any(requirement.outcome == "timeout" for requirement in requirements):
            lines.append(f"  Time ran out with about {min(self.entry.share_done, 0.999):.1%} of the region settled.")
        for requirement in [r for r in listed if r.counterexample][:3]:
            span = self.compiled.cases[0].requirements[requirement._place].span
            lines += ["", plain(f"  Counterexample to {requirement.text}" + (f"  ({span})" if span else ""))]
            lines += [f"    {line}" for line in str(requirement.counterexample).splitlines()]
        return "\n".join(lines)


def _first_few(items: Sequence[Item], most: int = _MOST_LISTED) -> Sequence[Item]:
    if len(items) <= most:
        return items
    return sorted(items, key=lambda item: WORST_FIRST.index(item.outcome))[: most // 4]


def _counts(items: Sequence[RequirementReport | PropertyReport]) -> str:
    counts = Counter(item.outcome for item in items)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in WORST_FIRST if counts[outcome])


Item = TypeVar("Item", RequirementReport, PropertyReport)


@dataclass(frozen=True)
class Report:
    properties: tuple[PropertyReport, ...]  # Empty if time ran out before the spec and the model were read.
    seconds: float
    source: Spec | None = field(repr=False)
    inputs: frozenset[InputFile] = field(repr=False)  # Files that must not be written over.

    @staticmethod
    def of(entries: Sequence[Progress], seconds: float, source: Spec | None, inputs: frozenset[InputFile]) -> Report:
        reports = (PropertyReport(e, tuple(e.verdicts), e.property.member_name(e.member)) for e in entries)
        return Report(tuple(reports), seconds, source, inputs)

    @staticmethod
    def joined(reports: Sequence[Report], inputs: frozenset[InputFile]) -> Report:
        """Nothing is decided if one of them has decided nothing."""
        properties = [prop for report in reports for prop in report.properties] * all(r.properties for r in reports)
        return Report(tuple(properties), sum(report.seconds for report in reports), None, inputs)

    @property
    def outcome(self) -> Outcome:
        return worst(prop.outcome for prop in self.properties)

    @property
    def certified(self) -> bool:
        """Whether every requirement is proved on its whole region."""
        return self.outcome == "certified"

    @property
    def requirements(self) -> list[RequirementReport]:
        return [requirement for prop in self.properties for requirement in prop.requirements]

    @property
    def counterexample(self) -> Counterexample | None:
        """The first one."""
        return next((r.counterexample for r in self.requirements if r.outcome == "violated"), None)

    @property
    def coverage(self) -> list[str]:
        """What the proofs cover, in words."""
        kinds = dict.fromkeys((v.arithmetic, v.allowances) for prop in self.properties for v in prop._verdicts)
        return [coverage(arithmetic, allowances) for arithmetic, allowances in kinds if arithmetic]

    def save_certificate(self, path: StrPath) -> None:
        """For `propc.check`."""
        if not self.certified:
            raise PropcError(f"there is no certificate, since the outcome is {self.outcome}")
        evidence = dict.fromkeys(part for prop in self.properties for part in prop.entry.evidence)
        content = dump_certificate([part.proof() for part in evidence])
        with protecting(self.inputs):
            write_atomically({Path(path): content})

    def to_dict(self) -> dict[str, Any]:
        """What the JSON file holds."""
        from propc.reports.document import document

        return document(self)

    def save(
        self,
        *,
        json: StrPath | None = None,
        junit: StrPath | None = None,
        html: StrPath | None = None,
        plot: Sequence[str] = (),
    ) -> None:
        """`plot` names the two inputs that the page's pictures show."""
        save(self, None, json, junit, html, plot)

    def _repr_html_(self) -> str:
        from propc.reports.page import fragment

        return fragment(self)

    def __bool__(self) -> bool:
        return self.certified

    def __str__(self) -> str:
        listed, requirements = _first_few(self.properties), self.requirements
        blocks = list(map(str, listed))
        if len(listed) < len(self.properties):
            blocks.append(f"... {len(self.properties)} properties in all: {_counts(self.properties)}")
        counts = (
            f"{_counts(requirements)} of {len(requirements)} requirement(s)" if requirements else "nothing was decided"
        )
        summary = f"{self.outcome}: {counts}, in {self.seconds:.2f} s."
        notes = [f"The checker accepted the proofs. They are {text}." for text in self.coverage]
        return "\n\n".join([*blocks, "\n".join([*notes, summary])])
