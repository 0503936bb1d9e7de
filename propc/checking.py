"""`propc check`: what a certificate shows of a spec and its models. It never imports the search."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np

from propc.compiler.compiled import CompiledSpec
from propc.compiler.system import Models, System
from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.claims import claims_of
from propc.runtime.checker.network import Network
from propc.runtime.checker.subject import Subject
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

    @property
    def accepted(self) -> bool:
        return all(prop.accepted for prop in self.properties)

    def __bool__(self) -> bool:
        return self.accepted

    def __str__(self) -> str:
        listed = sorted(self.properties, key=lambda prop: prop.accepted)[:_MOST_LISTED]
        count = f"{sum(prop.accepted for prop in self.properties)} of {len(self.properties)} property(s) proved"
        summary = f"{'accepted' if self.accepted else 'rejected'}: {count}, in {self.seconds:.2f} s."
        return "\n".join([*map(str, listed), *["..."] * (len(listed) < len(self.properties)), summary])


def check_proofs(proofs: Sequence[Proof], spec: CompiledSpec, models: Models) -> CheckReport:
    started, by_claim, checks = monotonic(), defaultdict(list), []
    for proof in proofs:
        by_claim[proof.claim].append(proof)
    networks = dict[System, Network]()
    for prop in spec.properties:
        variants = [Subject(claim, models, spec.arithmetic, networks) for claim in claims_of(prop.statement)]
        reasons = (_fault(subject, by_claim[subject.claim.digest]) for subject in variants)
        first = variants[0]
        checks.append(
            PropertyCheck(
                first.claim.property.name, next(filter(None, reasons), ""), first.arithmetic, first.allowances
            )
        )
    return CheckReport(tuple(checks), monotonic() - started)


def _fault(subject: Subject, proofs: Sequence[Proof]) -> str:
    floors, faults = subject.checked(proofs)
    if (floors >= 0).all():
        return ""
    if faults or not proofs:
        return faults[0] if faults else "the certificate is for another spec, or for other options"
    claim, (root, goal) = subject.claim, np.argwhere(~(floors >= 0))[0]
    if family := claim.property.family:
        return f"requirement {goal + 1} is not shown for the member {family.member_name(claim.root_members[root])}"
    return f"`{format_formula(claim.statements[goal], claim.signature)}` is not shown on the whole region"
