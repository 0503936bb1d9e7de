"""`propc check`: what a certificate shows of a spec and its models. It never imports the search."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from time import monotonic

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.compiler.system import Models
from propc.runtime.checker.certificate import Proof
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Progress
from propc.speclang.errors import plain
from propc.speclang.printer import format_formula
from propc.speclang.spec import Arithmetic

_MOST_LISTED = 12


def coverage(arithmetic: Arithmetic, allowances: Sequence[str]) -> str:
    """What a proof in `arithmetic` covers, as the end of a sentence."""
    if arithmetic == "real":
        return "real-only: exact arithmetic on the model's weights, not its rounding"
    assumed = f", with the documented allowance for {', '.join(allowances)}" if allowances else ""
    return f"valid for {arithmetic} execution{assumed}"


@dataclass(frozen=True, slots=True)
class PropertyCheck:
    name: str
    reason: str  # Why it is rejected, if it is.
    arithmetic: Arithmetic
    allowances: tuple[str, ...]

    @property
    def accepted(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name}: rejected, because {self.reason}"
        return f"{self.name}: proved with coverage, {coverage(self.arithmetic, self.allowances)}"


@dataclass(frozen=True, slots=True)
class CheckReport:
    properties: tuple[PropertyCheck, ...]
    seconds: float
    scope: tuple[str, ...]  # Sentences on what the proofs leave out.

    @property
    def accepted(self) -> bool:
        return all(prop.accepted for prop in self.properties)

    def __bool__(self) -> bool:
        return self.accepted

    def __str__(self) -> str:
        listed = sorted(self.properties, key=lambda prop: prop.accepted)[:_MOST_LISTED]
        count = f"{sum(prop.accepted for prop in self.properties)} of {len(self.properties)} property(s) proved"
        summary = f"{'accepted' if self.accepted else 'rejected'}: {count}, in {self.seconds:.2f} s."
        more = ["..."] if len(listed) < len(self.properties) else []
        return "\n".join([*map(str, listed), *more, *map(plain, self.scope if self.accepted else ()), summary])


def check_proofs(proofs: Sequence[Proof], spec: CompiledSpec, models: Models) -> CheckReport:
    started, judge = monotonic(), Judge(spec, models)
    by_claim, by_key = defaultdict(list), defaultdict(list)
    for proof in proofs:
        by_claim[proof.claim].append(proof)
    for entry in judge.entries:
        by_key[entry.key].append(entry)
    for entries in by_key.values():
        judge.admit(entries)
    checks = []
    for _, keys in groupby(sorted(by_key), lambda key: key.property):
        subjects = {key: judge.subject(key) for key in keys}
        faults = (_fault(judge, by_key[key], by_claim[subject.claim.digest]) for key, subject in subjects.items())
        first = next(iter(subjects.values()))
        reason = next(filter(None, faults), "")
        checks.append(PropertyCheck(first.claim.property.name, reason, first.arithmetic, first.allowances))
    return CheckReport(tuple(checks), monotonic() - started, tuple(models.scope))


def _fault(judge: Judge, entries: Sequence[Progress], proofs: Sequence[Proof]) -> str:
    """Why `proofs` do not certify the `entries` of one claim, or else nothing."""
    ledger, results, faults = judge.ledger(entries[0].key), [], []
    for proof in proofs:
        try:
            results.append(ledger.subject.rechecked(proof))
        except ValueError as error:
            faults.append(str(error))
    judge.accept(entries, results)
    unproved = (entry for entry in entries if any(verdict.outcome != "certified" for verdict in entry.verdicts))
    if (entry := next(unproved, None)) is None:
        return ""
    if objection := judge.objection(entry):
        return objection
    if faults or not proofs:
        return faults[0] if faults else "the certificate is for another spec, or for other options"
    claim, goal = ledger.subject.claim, int(np.argmin(ledger.margins(entry.member)))
    if family := claim.property.family:
        return f"requirement {goal + 1} is not shown for the member {family.member_name(entry.member)}"
    return f"`{format_formula(claim.statements[goal], claim.signature)}` is not shown on the whole region"
