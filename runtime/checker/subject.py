"""A claim together with its models, and what a certificate shows of them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from propc.runtime.checker.audit import Audit
from propc.runtime.checker.certificate import Proof
from propc.runtime.checker.claims import Claim
from propc.runtime.checker.curves import CURVES
from propc.runtime.checker.network import Network, Nonlinear, lowered
from propc.runtime.checker.slopes import SlopeAudit, difference_rows
from propc.runtime.checker.steps import Tighten
from propc.speclang.numbers import Floats, Ints
from propc.speclang.spec import Arithmetic

if TYPE_CHECKING:
    from propc.compiler.system import Models, System

_WORTH_LOOPS = 64  # Domains.
_WEAKEST_FIRST: list[Arithmetic] = ["real", "float64", "float32"]  # Each allows for all errors of those before.


class Subject:
    """`asked` is the spec's arithmetic. Without one, a proof covers the type in which the models compute."""

    def __init__(self, claim: Claim, models: Models, asked: Arithmetic | None, networks: dict[System, Network]) -> None:
        is_shared = (claim.shared != np.arange(len(claim.shared))).any()
        self.claim, self.system = claim, models.system(claim.signature, claim.shared if is_shared else None)
        self._asked, self._networks = asked, networks

    @property
    def deployed(self) -> Arithmetic:
        return "float64" if self.system.net.dtype == np.float64 else "float32"

    @property
    def arithmetic(self) -> Arithmetic:
        return "real" if self._asked == "real" else max(self.deployed, self._asked or "real", key=_WEAKEST_FIRST.index)

    @cached_property
    def network(self) -> Network:
        if self.system not in self._networks:
            self._networks[self.system] = lowered(self.system.net)
        return self._networks[self.system]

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

    def audit(self, roots: Ints, arithmetic: Arithmetic, by_slopes: bool = False) -> Audit:
        if not (
            0 < len(np.unique(roots)) == len(roots) and 0 <= roots.min() <= roots.max() < len(self.claim.root_ends)
        ):
            raise ValueError("its roots are not the claim's")
        if np.inf in self.claim.property.rounding_error:
            raise ValueError("no proof covers the rounding in the query's assertions")
        if not by_slopes:
            return Audit(self.claim, self.network, arithmetic, roots)
        single = self.system.single_run
        if not (single and self.has_differences and np.isfinite(self.claim.root_ends[roots]).all()):
            raise ValueError("the claim is not on a difference between two bounded runs")
        return SlopeAudit(self.claim, lowered(single.net), arithmetic, roots)

    def checked(self, proofs: Iterable[Proof]) -> Checked:
        """Redo every proof that is meant for this claim."""
        floors, faults = np.full((len(self.claim.root_members), len(self.claim.statements)), -np.inf), []
        for proof in proofs:
            if proof.models != self.model_digests:
                faults.append("the certificate is for another model")
            elif _WEAKEST_FIRST.index(proof.arithmetic) < _WEAKEST_FIRST.index(self.arithmetic):
                faults.append(f"the certificate is for {proof.arithmetic} arithmetic, not {self.arithmetic}")
            else:
                try:
                    with np.errstate(all="ignore"):
                        audit = self.audit(proof.roots, proof.arithmetic, proof.by_slopes)
                        tightened = sum(step.domains.size for step in proof.steps if isinstance(step, Tighten))
                        audit.walk.is_compiled = tightened > _WORTH_LOOPS
                        for step in proof.steps:
                            audit.apply(step)
                        np.maximum.at(floors, proof.roots, audit.result())
                except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
                    faults.append(f"a step of the proof is invalid: {error}")
        return Checked(floors, faults)


class Checked(NamedTuple):
    floors: Floats  # Roots by goals: a lower bound on the margin, of zero or more, where the goal is proved.
    faults: list[str]
