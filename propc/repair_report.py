"""What `propc.repair` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from propc.report import Report
from propc.reports.files import save
from propc.runtime.repair.behaviour import Decision
from propc.runtime.repair.sampling import Changes
from propc.speclang.affine import FIRST_OUTPUT
from propc.speclang.arguments import checks_arguments
from propc.speclang.errors import plain
from propc.speclang.files import StrPath
from propc.speclang.spec import Signature


@dataclass(frozen=True)
class RepairReport:
    repaired: bool
    output: Path
    report: Report  # On the written network, or else on the last one that was tried.
    changes: Changes | None
    rounds: int  # Of training.
    seconds: float
    _decision: Decision = field(repr=False)
    _signature: Signature = field(repr=False)

    def __bool__(self) -> bool:
        return self.repaired

    def __str__(self) -> str:
        clock = f"{self.rounds} round(s) of training, in {self.seconds:.1f} s"
        if not (self.repaired and self.changes):
            left = ", ".join([prop.name for prop in self.report.properties if prop.outcome != "certified"][:5])
            return plain(
                f"not repaired: time ran out after {clock}, with {left or 'the spec'} unproved. Nothing is written."
            )
        lines = [str(self.report), "", *map(plain, self.change_lines())]
        return "\n".join([*lines, f"repaired: wrote {self.output}, after {clock}."])

    def change_lines(self) -> list[str]:
        if not (changes := self.changes):
            return []

        def name(output: int) -> str:
            tensor, element = self._signature.locate(FIRST_OUTPUT + output)
            return tensor.element_name(element)

        what = "The order of the scores" if self._decision == "none" else f"The {self._decision}"
        lines = [f"{what} changed on {changes.changed:,} of {changes.samples:,} {changes.source}."]
        if changes.changed:
            lines[0] += f" {changes.agreement:.3%} agree."
            lines.append(f"  {changes.changed_in_regions:,} of those lie in a property's region.")
            lines += [f"  {count:,} went from {name(a)} to {name(b)}." for a, b, count in changes.switches[:3]]
        tensor, element = self._signature.locate(FIRST_OUTPUT + changes.largest_change_output)
        size = f"{changes.largest_change * float(tensor.scaling(element)[1]):.3g} {tensor.unit or ''}".rstrip()
        return [*lines, f"The largest change of an output is {size}, in {name(changes.largest_change_output)}."]

    @checks_arguments()
    def save(
        self,
        *,
        json: StrPath | None = None,
        junit: StrPath | None = None,
        html: StrPath | None = None,
        plot: Sequence[str] = (),
    ) -> None:
        save(self.report, self, json, junit, html, plot)

    def _repr_html_(self) -> str:
        from propc.reports.page import fragment

        return fragment(self.report, repair=self)
