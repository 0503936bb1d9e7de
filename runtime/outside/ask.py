"""Asks another solver about a plain property, and believes no more of its answer than it must."""

import hashlib
import math
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from propc.compiler.compiled import Case, CompiledProperty, CompiledSpec
from propc.compiler.lint import emptiness, unboundedness
from propc.compiler.system import Models
from propc.runtime.clock import Deadline
from propc.runtime.outside.processes import Finished, run_until
from propc.runtime.outside.question import NETWORK, Question, pose
from propc.runtime.outside.solvers import Answer, Solver, answer_in
from propc.runtime.replay.problem import Problem
from propc.runtime.replay.witness import Witness, Witnesses
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, failures_reported, write_atomically

_GRAPH, _QUERY = "margin.onnx", "query.vnnlib"
_MOST_BOXES = 16  # Those in which points are replayed.
_MOST_QUOTED = 200
_MOST_KEPT = 1 << 22  # The end of each log.


@dataclass(frozen=True, slots=True)
class SolverResult:
    """`sat` has been replayed on the user's model. `unsat` is the solver's word on the graph, and is not checked."""

    answer: Answer
    solver: str
    reason: str = ""  # Why it is unknown, or how the witness was found if not by the solver.
    witnesses: Mapping[int, Witness] = field(default_factory=dict)  # By the requirement's place in the property.
    graph_sha256: str = ""
    query_sha256: str = ""
    folder: Path | None = None  # Holds the graph, the query and what the solver wrote.
    seconds: float = 0.0


def ask_solver(
    solver: Solver,
    spec: CompiledSpec,
    prop: CompiledProperty,
    models: Models,
    timeout: float | None,
    *,
    requirements: Sequence[int] | None = None,
    keep_in: StrPath | None = None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> SolverResult:
    """Whether the plain `prop` of `spec` can break one of `requirements`, by default any.

    The files are kept in a new folder inside `keep_in`. Only a bad argument, or a folder that cannot be written,
    raises: whatever the solver does, and a model that it cannot be given, make a result.
    """
    deadline, (case,) = Deadline(timeout), prop.cases
    places = range(len(case.requirements)) if requirements is None else requirements
    if prop.family or not places:
        raise ValueError("a solver takes a plain property, and at least one of its requirements")
    prop = replace(prop, cases=(Case(case.region, tuple(case.requirements[place] for place in places)),))
    try:
        if error := emptiness(prop) or unboundedness(prop):
            raise error
        problem, question = Problem(spec, prop, models), pose(prop, models, solver.vnnlib_version)
    except PropcError as error:
        return SolverResult("unknown", solver.name, f"{solver.name} cannot be asked: {error.message}")

    def must_stop() -> bool:
        return deadline.passed or is_cancelled()

    folder = None if keep_in is None else _new_folder(Path(keep_in), question)
    seconds = math.inf if timeout is None else timeout - deadline.elapsed
    run, result = _run(solver, question, seconds, must_stop, folder)
    answer, reason = _claim(solver, run, result, must_stop())
    witnesses = Witnesses(problem)
    with np.errstate(all="ignore"):
        if answer == "sat":
            answer, reason = _replay(solver, result, problem, witnesses)
        elif answer == "unsat":
            answer, reason = _challenge(spec, problem, witnesses)
    return SolverResult(
        answer,
        solver.name,
        reason and f"{solver.name} {reason}",
        {places[goal]: witness for goal, witness in witnesses.found.items()},
        hashlib.sha256(question.graph).hexdigest(),
        hashlib.sha256(question.query).hexdigest(),
        folder,
        deadline.elapsed,
    )


def _files(folder: Path, question: Question) -> dict[Path, bytes]:
    return {folder / _GRAPH: question.graph, folder / _QUERY: question.query}


def _new_folder(parent: Path, question: Question) -> Path:
    with failures_reported(f"make a folder in {parent}"):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="query-", dir=parent))
    write_atomically(_files(folder, question))
    return folder


def _run(
    solver: Solver, question: Question, seconds: float, must_stop: Callable[[], bool], folder: Path | None
) -> tuple[Finished, str]:
    """The solver works on copies, since some write caches and changed graphs beside their inputs."""
    try:
        with tempfile.TemporaryDirectory(prefix="propc-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            write_atomically(_files(scratch, question))
            command = solver.command(scratch / _QUERY, {NETWORK: scratch / _GRAPH}, seconds, scratch)
            run = run_until(command, scratch, must_stop)
            result = solver.result(run.stdout, scratch)
    except OSError as error:
        raise PropcError(f"cannot start {solver.name}: {error.strerror or error}") from error
    if folder:
        log = f"{shlex.join(command)}\n\n{run.stdout[-_MOST_KEPT:]}\n{run.stderr[-_MOST_KEPT:]}"
        write_atomically({folder / "result.txt": result.encode(), folder / "log.txt": log.encode(errors="replace")})
    return run, result


def _claim(solver: Solver, run: Finished, result: str, is_late: bool) -> tuple[Answer, str]:
    if run.code is None:
        return ("timeout", "") if is_late else ("unknown", "was stopped, since it printed too much")
    answer = answer_in(result)
    # The standard lays down no exit codes, and some solvers have one for each answer. Only `unsat` rests on trust.
    if run.code and answer in (None, "unsat"):
        return "unknown", f"failed with exit code {run.code}{_last_words(run.stderr, run.stdout)}"
    if answer is None:
        return "unknown", f"gave no answer{_last_words(result, run.stderr)}"
    if answer == "unsat" and (doubt := solver.doubt(run.stdout)):
        return "unknown", f"said unsat, but {doubt}"
    return answer, "said unknown" if answer == "unknown" else ""


def _last_words(*logs: str) -> str:
    line = next(filter(None, map(str.strip, logs)), "").rpartition("\n")[2][:_MOST_QUOTED]
    return line and f": {line!r}"


def _replay(solver: Solver, result: str, problem: Problem, witnesses: Witnesses) -> tuple[Answer, str]:
    distinct = np.unique(problem.shared)
    try:
        given = np.array([float(value) for value in solver.inputs(result, len(distinct))])
    except ValueError:
        given = np.zeros(0)
    if len(given) != len(distinct) or not np.isfinite(given).all():
        return "unknown", "said sat, but gave no witness that can be read"
    # Solvers allow themselves some slack, so the point may lie just outside its box.
    outside = np.maximum(problem.lower[:, distinct] - given, given - problem.upper[:, distinct]).max(axis=1)
    for box in np.argsort(outside)[:_MOST_BOXES].tolist():
        witnesses.replay(given[np.searchsorted(distinct, problem.shared)], box)
        if witnesses.found:
            return "sat", ""
    return "unknown", "said sat, but its witness does not break the requirement on the model itself"


def _challenge(spec: CompiledSpec, problem: Problem, witnesses: Witnesses) -> tuple[Answer, str]:
    """A replayed witness outranks the solver's word."""
    for box, (lower, upper) in enumerate(zip(problem.lower[:_MOST_BOXES], problem.upper, strict=False)):
        for point in ((lower + upper) / 2, lower, upper):
            witnesses.replay(point, box)
    if witnesses.found:
        return "sat", "said unsat, but the model fails at a centre or a corner of the region"
    if witnesses.saw_non_finite:
        return "unknown", "said unsat, but the model's outputs are not all finite on the region"
    if spec.arithmetic not in (None, "real"):
        return "unknown", f"said unsat over the reals, but the spec is about {spec.arithmetic}"
    return "unsat", ""
