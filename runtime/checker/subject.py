"""A claim together with its models, and the results of proofs about them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING
from uuid import UUID
from weakref import WeakKeyDictionary

import numpy as np

from propc.runtime.checker.audit import Audit, Books
from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.curves import CURVES
from propc.runtime.checker.identity import digest_of
from propc.runtime.checker.network import Network, Nonlinear, lowered
from propc.runtime.checker.slopes import SlopeAudit, difference_rows
from propc.runtime.checker.steps import Step, Tighten
from propc.runtime.clock import Deadline
from propc.speclang.errors import PropcError
from propc.speclang.frozen import Sealed, frozen
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.compiler.system import Models, System

_WORTH_LOOPS = 64  # Domains.
_WEAKEST_FIRST: list[Arithmetic] = ["real", "float64", "float32"]  # Each allows for all errors of those before.
_networks = WeakKeyDictionary["System", Network]()


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """What an audit has shown. Only a `Subject` makes one, and only that subject can open it."""

    audit_id: UUID  # A later result of one audit has all that an earlier one has.
    _subject: Subject | str  # On its way between processes, the subject's identity.
    _arithmetic: Arithmetic
    _by_slopes: bool
    _roots: Ints
    _steps: tuple[Step, ...]
    _margins: Floats  # By root and goal: a lower bound, of zero or more, where the goal is proved.


@dataclass(frozen=True, slots=True, eq=False)
class Loan:
    """Some open domains of an audit, on their way to another process or back."""

    _identity: str
    _arithmetic: Arithmetic
    _roots: Ints
    _books: Books


class Subject(Sealed):
    """`asked` is the spec's arithmetic. Without one, a proof covers the type in which the models compute."""

    def __init__(self, claim: Claim, models: Models, asked: Arithmetic | None) -> None:
        is_shared = (claim.shared != np.arange(len(claim.shared))).any()
        self.claim = claim
        self.system = models.system(claim.signature, claim.shared if is_shared else None)
        self._asked = asked
        self._audits = WeakKeyDictionary[Audit, Ints]()  # Those that began with whole roots, and which roots.

    @property
    def deployed(self) -> Arithmetic:
        return "float64" if self.system.net.dtype == np.float64 else "float32"

    @property
    def arithmetic(self) -> Arithmetic:
        return "real" if self._asked == "real" else max(self.deployed, self._asked or "real", key=_WEAKEST_FIRST.index)

    @property
    def network(self) -> Network:
        if self.system not in _networks:
            _networks[self.system] = lowered(self.system.net)
        return _networks[self.system]

    @cached_property
    def allowances(self) -> tuple[str, ...]:
        """The functions whose accuracy in the runtime is assumed."""
        if self.arithmetic == "real":
            return ()
        kinds = {step.kind for step in self.network.steps if isinstance(step, Nonlinear)} & {*CURVES, "power"}
        return tuple(sorted(kinds))

    @cached_property
    def has_differences(self) -> bool:
        return self.system.single_run is not None and bool(difference_rows(self.claim))

    @cached_property
    def model_digests(self) -> tuple[str, ...]:
        """By run: the SHA-256 of the ONNX model, or of a module's weights."""
        return tuple(
            hashlib.sha256(
                model.proto.SerializeToString()
                if hasattr(model, "proto")
                else b"".join(weight.tobytes() for weight in model.net.weights.values())
            ).hexdigest()
            for model in self.system.models
        )

    @cached_property
    def identity(self) -> str:
        """Another process has the same only for the very same claim and network. Raises `NoRule` if there is none."""
        claim = self.claim
        return digest_of((claim.digest, claim.logic.goals, claim.property.rounding_error, self._asked, self.system.net))

    def require_identity(self, expected: str) -> None:
        if self.identity != expected:
            hint = "a worker needs the same libraries, and the same code for a module; or export the module to ONNX"
            raise PropcError("a worker has another model or spec than this process", hint=hint)

    def audit(
        self, roots: Ints, arithmetic: Arithmetic, by_slopes: bool = False, deadline: Deadline | None = None
    ) -> Audit:
        roots = frozen(np.array(roots, np.int64))
        are_distinct = 0 < len(np.unique(roots)) == len(roots)
        if not (are_distinct and 0 <= roots.min() <= roots.max() < len(self.claim.root_ends)):
            raise ValueError("its roots are not the claim's")
        if np.inf in self.claim.property.rounding_error:
            raise ValueError("no proof covers the rounding in the query's assertions")
        single = self.system.single_run
        if not by_slopes:
            audit = Audit(self.claim, self.network, arithmetic, roots, deadline)
        elif single and self.has_differences and np.isfinite(self.claim.root_ends[roots]).all():
            audit = SlopeAudit(self.claim, lowered(single.net), arithmetic, roots, deadline)
        else:
            raise ValueError("the claim is not on a difference between two bounded runs")
        self._audits[audit] = roots
        return audit

    def result(self, audit: Audit) -> Result:
        """So far. `audit` must come from `self.audit`."""
        roots, by_slopes = self._audits[audit], isinstance(audit, SlopeAudit)
        return Result(audit.id, self, audit.arithmetic, by_slopes, roots, audit.log(), audit.result())

    def rechecked(self, proof: Proof) -> Result:
        """Redo a stored proof. A `ValueError` says why it does not apply."""
        if proof.models != self.model_digests:
            raise ValueError("the certificate is for another model")
        if not self._is_covered_by(proof.arithmetic):
            raise ValueError(f"the certificate is for {proof.arithmetic} arithmetic, not {self.arithmetic}")
        try:
            with np.errstate(all="ignore"):
                audit = self.audit(proof.roots, proof.arithmetic, proof.by_slopes)
                if sum(step.domains.size for step in proof.steps if isinstance(step, Tighten)) > _WORTH_LOOPS:
                    audit.walk.use_compiled_loops()
                for step in proof.steps:
                    audit.apply(step)
                return self.result(audit)
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            raise ValueError(f"a step of the proof is invalid: {error}") from error

    def _is_covered_by(self, arithmetic: Arithmetic) -> bool:
        return _WEAKEST_FIRST.index(arithmetic) >= _WEAKEST_FIRST.index(self.arithmetic)

    def opened(self, result: Result) -> tuple[Ints, Floats]:
        """Its roots, and their margins by goal. Raises unless it is about this claim, network and arithmetic."""
        if isinstance(result._subject, str):
            self.require_identity(result._subject)
        elif result._subject is not self:
            raise ValueError("the result is about another claim")
        if not self._is_covered_by(result._arithmetic):
            raise ValueError(f"the result is for {result._arithmetic} arithmetic, not {self.arithmetic}")
        return result._roots.copy(), result._margins.copy()

    def proof(self, result: Result) -> Proof:
        """What a certificate keeps of a result."""
        digests = self.claim.digest, self.model_digests
        return Proof(*digests, result._arithmetic, result._by_slopes, result._roots.copy(), result._steps)

    def portable(self, result: Result) -> Result:
        """The same, for another process that has this claim and network."""
        self.opened(result)
        return replace(result, _subject=self.identity)

    def lend(self, audit: Audit, domains: Ints) -> Loan:
        """The domains stay open in `audit` until the loan is taken back."""
        return Loan(self.identity, audit.arithmetic, self._audits[audit], audit._lend(domains))

    def borrow(self, loan: Loan, deadline: Deadline) -> Audit:
        """An audit in which only the lent domains are open, numbered from 0. It has no result of its own."""
        self.require_identity(loan._identity)
        audit = Audit(self.claim, self.network, loan._arithmetic, loan._roots, deadline)
        audit._borrow(loan._books)
        return audit

    def repay(self, audit: Audit) -> Loan:
        """All that a borrowing audit has found."""
        if audit.claim is not self.claim:
            raise ValueError("the audit is about another claim")
        return Loan(self.identity, audit.arithmetic, audit.roots, audit._books())

    def take_back(self, audit: Audit, repaid: Loan) -> Ints:
        """Go on as if the borrower had worked in `audit`. Returns the numbers that its domains now have."""
        self.require_identity(repaid._identity)
        return audit._take_back(repaid._books)
