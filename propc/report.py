"""What `certify` found, as objects and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context, Decimal
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from propc.checking import coverage
from propc.compiler.compiled import CompiledProperty
from propc.counterexample import Counterexample
from propc.reports.files import save
from propc.reports.texts import requirement_texts
from propc.runtime.checker.certificate import dump_certificate
from propc.runtime.verdicts.outcomes import WORST_FIRST, Outcome, Progress, Verdict, worst
from propc.speclang.arguments import MODULE, checks_arguments
from propc.speclang.collector import collector_paused
from propc.speclang.errors import PropcError, plain
from propc.speclang.files import InputFile, StrPath, protecting, write_atomically
from propc.speclang.spec import Arithmetic, Spec

if TYPE_CHECKING:
    from torch.nn import Module

    from propc.compiler.system import System
    from propc.runtime.outside.ask import SolverResult

MOST_LISTED = 24  # Properties or requirements. Past this, the text gives counts and the first few.


def _margin(verdict: Verdict) -> float | None:
    return verdict.seen_margin if verdict.outcome == "violated" else verdict.proved_margin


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
        return self._owner.texts[self._place]

    @property
    def margin(self) -> float | None:
        """If certified, a proved lower bound on the margin. If violated, the counterexample's margin."""
        return _margin(self._verdict)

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
    outcome: Outcome

    @staticmethod
    def of(entry: Progress) -> PropertyReport:
        verdicts = tuple(entry.verdicts)
        outcome = worst({verdict.outcome for verdict in verdicts})
        return PropertyReport(entry, verdicts, outcome)

    @property
    def name(self) -> str:
        return self.entry.property.member_name(self.entry.member)

    def __repr__(self) -> str:
        return f"PropertyReport(name={self.name!r}, outcome={self.outcome!r})"

    @cached_property
    def compiled(self) -> CompiledProperty:
        return self.entry.property.member(self.entry.member)

    @property
    def texts(self) -> list[str]:
        """Those of its requirements."""
        return requirement_texts(self.entry.property, self.entry.member)

    @property
    def kind(self) -> Hashable:
        """Reports of the same kind differ only in their `name`, `texts` and `margins`."""
        if self.outcome == "violated":
            return id(self)
        entry = self.entry
        verdicts = [(v.outcome, v.reason, v.arithmetic, v.allowances, id(v.outside)) for v in self._verdicts]
        return entry.property.case_of(entry.member), entry.subject, *verdicts

    @property
    def margins(self) -> list[tuple[float | None, float | None]]:
        """The `margin` and the `lowest_seen` of each requirement."""
        return [(_margin(verdict), verdict.seen_margin) for verdict in self._verdicts]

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
            lines.append(f"  ... {len(requirements)} requirements in all: {tally(_outcomes(requirements))}")
        lines += [f"  Unknown, because {reason}." for reason in dict.fromkeys(r.reason for r in listed if r.reason)]
        if any(requirement.outcome == "timeout" for requirement in requirements):
            lines.append(f"  Time ran out with about {min(self.entry.share_done, 0.999):.1%} of the region settled.")
        for requirement in [r for r in listed if r.counterexample][:3]:
            span = self.compiled.cases[0].requirements[requirement._place].span
            lines += ["", plain(f"  Counterexample to {requirement.text}" + (f"  ({span})" if span else ""))]
            lines += [f"    {line}" for line in str(requirement.counterexample).splitlines()]
        return "\n".join(lines)


def _first_few[Item: (RequirementReport, PropertyReport)](
    items: Sequence[Item], most: int = MOST_LISTED
) -> Sequence[Item]:
    if len(items) <= most:
        return items
    return sorted(items, key=lambda item: WORST_FIRST.index(item.outcome))[: most // 4]


def _outcomes(items: Sequence[RequirementReport | PropertyReport]) -> Counter[Outcome]:
    return Counter(item.outcome for item in items)


def tally(counts: Counter[Outcome]) -> str:
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in WORST_FIRST if counts[outcome])


@dataclass(frozen=True)
class Report:
    properties: tuple[PropertyReport, ...]  # Empty if time ran out before the spec and the model were read.
    seconds: float
    source: Spec | None = field(repr=False)
    inputs: frozenset[InputFile] = field(repr=False)  # Files that must not be written over.

    @staticmethod
    def of(entries: Sequence[Progress], seconds: float, source: Spec | None, inputs: frozenset[InputFile]) -> Report:
        with collector_paused():
            return Report(tuple(map(PropertyReport.of, entries)), seconds, source, inputs)

    @staticmethod
    def joined(reports: Sequence[Report], inputs: frozenset[InputFile]) -> Report:
        """Nothing is decided if one of them has decided nothing."""
        properties = [prop for report in reports for prop in report.properties] * all(r.properties for r in reports)
        return Report(tuple(properties), sum(report.seconds for report in reports), None, inputs)

    @property
    def outcome(self) -> Outcome:
        return worst({prop.outcome for prop in self.properties})

    @property
    def certified(self) -> bool:
        """Whether every requirement is proved on its whole region."""
        return self.outcome == "certified"

    @property
    def requirements(self) -> list[RequirementReport]:
        return [requirement for prop in self.properties for requirement in prop.requirements]

    @cached_property
    def counts(self) -> Counter[Outcome]:
        """How many requirements have each outcome."""
        return Counter([verdict.outcome for prop in self.properties for verdict in prop._verdicts])

    @property
    def counterexample(self) -> Counterexample | None:
        """The first one."""
        requirements = (r for prop in self.properties if prop.outcome == "violated" for r in prop.requirements)
        return next((r.counterexample for r in requirements if r.outcome == "violated"), None)

    @property
    def coverage(self) -> list[str]:
        """What the proofs cover, in words."""
        kinds = dict.fromkeys((v.arithmetic, v.allowances) for prop in self.properties for v in prop._verdicts)
        return [coverage(arithmetic, allowances) for arithmetic, allowances in kinds if arithmetic]

    @property
    def scope(self) -> list[str]:
        """Sentences on what the proofs leave out: other sizes of a symbolic axis, or what a module hides."""
        return list(dict.fromkeys(sentence for system in self._proved_systems() for sentence in system.scope))

    def _proved_systems(self) -> list[System]:
        proved = (prop for prop in self.properties if any(verdict.arithmetic for verdict in prop._verdicts))
        subjects = dict.fromkeys(prop.entry.subject for prop in proved)
        return [subject.system for subject in subjects if subject]

    @checks_arguments()
    def save_certificate(self, path: StrPath) -> None:
        """For `propc.check`."""
        if not self.certified:
            raise PropcError(f"there is no certificate, since the outcome is {self.outcome}")
        ledgers = dict.fromkeys(prop.entry.ledger for prop in self.properties)
        content = dump_certificate([proof for ledger in ledgers if ledger for proof in ledger.proofs()])
        with protecting(self.inputs):
            write_atomically({Path(path): content})

    @checks_arguments(module=MODULE)
    def save_graph(self, path: StrPath, module: Module | None = None) -> None:
        """Writes, as ONNX, the graph that was captured from a torch module and that the proofs are about.

        `module` says which, if the spec runs several.
        """
        from propc.compiler.torch_model import TorchModel

        models = dict.fromkeys(model for system in self._proved_systems() for model in system.models)
        captured = [model for model in models if isinstance(model, TorchModel)]
        captured = [model for model in captured if module is None or model.module is module]
        if not captured:
            raise PropcError(f"the report has no proof about {'a torch module' if module is None else 'that module'}")
        if len({id(model.module) for model in captured}) > 1:
            raise PropcError("the proofs are about several modules", hint="pass the one to save as `module`")
        # The graph with the most hidden outputs also has the module's own.
        graph = max(captured, key=lambda model: len(model.output_ports)).to_onnx()
        with protecting(self.inputs):
            write_atomically({Path(path): graph.SerializeToString()})

    def to_dict(self) -> dict[str, Any]:
        """What the JSON file holds."""
        from propc.reports.document import document

        return document(self)

    @checks_arguments()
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
        listed, total = _first_few(self.properties), self.counts.total()
        blocks = list(map(str, listed))
        if len(listed) < len(self.properties):
            blocks.append(f"... {len(self.properties)} properties in all: {tally(_outcomes(self.properties))}")
        counts = f"{tally(self.counts)} of {total} requirement(s)" if total else "nothing was decided"
        summary = f"{self.outcome}: {counts}, in {self.seconds:.2f} s."
        notes = [f"The checker accepted the proofs. They are {text}." for text in self.coverage]
        return "\n\n".join([*blocks, "\n".join([*notes, *map(plain, self.scope), summary])])
