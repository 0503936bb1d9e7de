"""The checkers' names, and what one of them concludes."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["pass", "rejected", "undecided"]
Level = Literal["structural", "recomputed", "proved with coverage"]

COVERAGE_EFFORT = 300_000_000

LEAF, IBP_OUTPUT, IBP_NODE = "abcrown-leaf", "ibp-output", "ibp-node"
CROWN_NODE, ALPHA_BETA_NODE = "crown-node", "alpha-beta-crown-node"
CHECKERS: dict[str, tuple[Level, str]] = {
    LEAF: ("structural", "each leaf lies in the root and claims a bound above its threshold"),
    IBP_OUTPUT: ("recomputed", "one node's box contains the binary64 interval bounds"),
    IBP_NODE: ("recomputed", "every node's box contains the binary32 interval bounds"),
    CROWN_NODE: ("recomputed", "as ibp-node, and every affine bound equals its binary32 replay"),
    ALPHA_BETA_NODE: ("recomputed", "as crown-node, with ReLU phases that the intervals justify"),
}


@dataclass(frozen=True, slots=True)
class Verdict:
    """True only for a pass. `summary` says what a pass established, or else why there is none."""

    checker: str
    outcome: Outcome
    level: Level
    summary: str
    findings: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.outcome == "pass"

    def __str__(self) -> str:
        last = f"[{self.checker}] {self.outcome} (level: {self.level})"
        return "\n".join([*self.findings, f"{last}: {self.summary}" if self else last])
