"""Hands what the search leaves open to another solver."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from propc.runtime.clock import Deadline
from propc.runtime.search.decide import decide
from propc.runtime.search.options import Options
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Verdict

if TYPE_CHECKING:
    from propc.runtime.outside.ask import SolverResult
    from propc.runtime.workers import Pool

_OWN_SHARE, _MOST_OWN_SECONDS = 0.25, 60.0


def decide_and_hand_over(
    judge: Judge,
    deadline: Deadline,
    options: Options,
    pool: Pool | None = None,
) -> None:
    """As `decide`, which goes first. With a solver, the members that stay open then share the rest of the time."""
    if options.solver is None:
        decide(judge, deadline, options, pool)
        return
    from propc.runtime.outside.ask import ask_solver
    from propc.runtime.outside.solvers import parse_solver

    solver = parse_solver(options.solver)
    decide(judge, Deadline(min(_OWN_SHARE * deadline.left, _MOST_OWN_SECONDS)), options, pool)
    waiting = [entry for entry in judge.entries if any(v.outcome in ("unknown", "timeout") for v in entry.verdicts)]
    for done, entry in enumerate(waiting):
        if deadline.passed or (options.is_query and any(v.witness for e in judge.entries for v in e.verdicts)):
            return
        places = [k for k, verdict in enumerate(entry.verdicts) if verdict.outcome in ("unknown", "timeout")]
        result = ask_solver(
            solver,
            judge.spec,
            entry.property.member(entry.member),
            judge.models,
            deadline.left / (len(waiting) - done),
            requirements=places,
            keep_in=options.solver_files,
            is_cancelled=lambda: deadline.passed,
        )
        for place in places:
            entry.settle(place, replace(_verdict(result, place, entry.verdicts[place]), outside=result))


def _verdict(result: SolverResult, place: int, own: Verdict) -> Verdict:
    if witness := result.witnesses.get(place):
        return Verdict("violated", seen_margin=witness.margin, witness=witness)
    if result.answer == "unsat":
        graph = f"the graph with SHA-256 {result.graph_sha256}" + (f" in {result.folder}" if result.folder else "")
        return Verdict("unknown", reason=f"{result.solver} says unsat for {graph}, and propc has not checked that")
    return Verdict("unknown", reason=result.reason) if result.answer == "unknown" else own
