"""Decides the instances of a list, each in a worker process that gets its files with the job."""

import hashlib
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from propc.compiler.carrying import carried_model
from propc.progress import bar
from propc.runtime.clock import Deadline
from propc.runtime.workers import Failure, Job, Pool, open_pool
from propc.runtime.workers.build import build_digest
from propc.speclang.errors import PropcError
from propc.speclang.files import CarriedFile, read_bytes
from propc.speclang.limits import MAX_TEXT_BYTES
from propc.suites.instances import Instance, read_instances
from propc.suites.results import Result, Results, open_results

_FILES_KEPT = 4
_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Settings:
    timeout: float | None = None  # In place of each row's own.
    attack: bool = True
    jobs: int = 1
    cluster: str | None = None
    memory: float | None = None  # GiB.
    restart: bool = False

    def __post_init__(self) -> None:
        Deadline(self.timeout)
        if self.memory is not None and not 0 < self.memory < 2**30:
            raise PropcError(f"the memory must be a positive number of GiB, and not {self.memory}")


class _Answer(NamedTuple):
    verdict: str
    seconds: float
    notes: Sequence[str]


class _Question(NamedTuple):
    query: CarriedFile
    models: Mapping[str, CarriedFile]
    timeout: float | None
    attack: bool

    def answer(self) -> _Answer:
        from propc.queries import ANSWERS, decide_query, solver_notes

        deadline = Deadline(self.timeout)
        try:
            report = decide_query(self.query, self.models, deadline, self.attack)
        except PropcError as error:
            return _Answer("error", deadline.elapsed, [f"error: {error}"])
        warnings = [note for note in solver_notes(report) if note.startswith("warning")]
        return _Answer(ANSWERS[report.outcome], deadline.elapsed, warnings)


class _Questions:
    """Reads instances. The last few files are kept, since neighbouring rows share them."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._read = settings, lru_cache(_FILES_KEPT)(_read)

    def of(self, instance: Instance) -> tuple[_Question, str]:
        """With its fingerprint."""
        timeout = instance.timeout if self._settings.timeout is None else self._settings.timeout
        (query, digest), models = self._read(instance.query, _carried_query), dict[str, CarriedFile]()
        facts = [build_digest(), instance.onnx, instance.vnnlib, timeout, self._settings.attack, digest]
        for name, path in instance.models.items():
            models[name], digest = self._read(path, carried_model)
            facts.append(digest)
        question = _Question(query, models, timeout, self._settings.attack)
        return question, hashlib.sha256(repr(facts).encode()).hexdigest()


def _carried_query(path: Path) -> CarriedFile:
    return CarriedFile(str(path), read_bytes(path, MAX_TEXT_BYTES))


def _read(path: Path, carry: Callable[[Path], CarriedFile]) -> tuple[CarriedFile, str]:
    file = carry(path)
    return file, hashlib.sha256(file.content).hexdigest()


def run_suite(listing: Path, output: Path, settings: Settings) -> list[str]:
    """Returns the verdicts, in the order of the list."""
    instances, questions = read_instances(listing), _Questions(settings)
    memory = int(settings.memory * 2**30) if settings.memory else None
    jobs = min(settings.jobs, len(instances))
    with open_results(output, instances, listing) as results, open_pool(jobs, settings.cluster, memory) as pool:
        if settings.restart:
            results.forget_earlier()
        _take_over(results, instances, questions)
        _decide(results, instances, questions, pool)
    return [results.done[row].verdict for row in range(len(instances))]


def _take_over(results: Results, instances: Sequence[Instance], questions: _Questions) -> None:
    """An earlier result counts only for the very same files and settings, and only once. An error is tried again."""
    earlier = defaultdict[str, list[Result]](list)
    for result in results.earlier:
        earlier[result.fingerprint] += [result] * (result.verdict != "error")
    for row, instance in enumerate(instances if earlier else ()):
        with suppress(PropcError):
            if found := earlier[questions.of(instance)[1]]:
                results.done[row] = found.pop(0)
    results.rewrite()
    if earlier:
        print(f"resuming, with {len(results.done)} of {len(instances)} instance(s) done", file=sys.stderr)


def _decide(results: Results, instances: Sequence[Instance], questions: _Questions, pool: Pool) -> None:
    waiting = deque(row for row in range(len(instances)) if row not in results.done)

    def receive(row: int, fingerprint: str, answer: _Answer | Failure) -> None:
        if isinstance(answer, Failure):
            severity, verdict = ("warning", "timeout") if answer.kind == "hung" else ("error", "error")
            note = f"{severity}: {instances[row].vnnlib} on {instances[row].onnx}: {answer.message}"
            answer = _Answer(verdict, answer.seconds, [note])
        results.add(row, Result(fingerprint, answer.verdict, answer.seconds))
        for note in answer.notes:
            shown.write(note, file=sys.stderr)

    with bar(len(instances), unit="instance", initial=len(results.done)) as shown:
        while waiting or pool.unfinished:
            if waiting and pool.has_room:
                try:
                    question, fingerprint = questions.of(instances[row := waiting.popleft()])
                except PropcError as error:
                    receive(row, "", _Answer("error", 0.0, [f"error: {error}"]))
                else:
                    pool.submit(Job(question.answer, question.timeout), partial(receive, row, fingerprint))
            else:
                pool.collect(_TICK_SECONDS)
            shown.update(len(results.done) - shown.n)
