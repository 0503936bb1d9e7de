"""Adds up the results on one claim. A goal is proved for a member once it is proved on every root of that member."""

from uuid import UUID

import numpy as np

from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.subject import Result, Subject
from propc.speclang.frozen import Sealed
from propc.speclang.numbers import Floats


class Ledger(Sealed):
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._margins = np.full((len(subject.claim.root_members), len(subject.claim.statements)), -np.inf)
        self._results: dict[UUID, Result] = {}

    def enter(self, result: Result) -> None:
        roots, margins = self.subject.opened(result)
        self._margins[roots] = np.where(margins >= 0, np.maximum(self._margins[roots], margins), self._margins[roots])
        self._results[result.audit_id] = result

    def margins(self, member: int) -> Floats:
        """By goal: a lower bound on its margin, of zero or more, if it is proved. Infinite if there are no roots."""
        claim = self.subject.claim
        if claim.property.family and claim.property.family.variant_of[member] != claim.variant:
            raise ValueError("the member is not of this claim")
        return np.asarray(self._margins[claim.roots_of(member)].min(axis=0, initial=np.inf))

    def results(self) -> list[Result]:
        return list(self._results.values())

    def proofs(self) -> list[Proof]:
        return list(map(self.subject.proof, self.results()))
