"""Sends whole properties and members to workers, in groups that take about a second."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from propc.compiler.net import NoRule
from propc.runtime.checker.certificate import Proof
from propc.runtime.clock import Deadline
from propc.runtime.search.options import Options
from propc.runtime.search.outcomes import Evidence, Progress, Verdict
from propc.runtime.search.spread.crew import Crew
from propc.runtime.search.spread.identity import identity, require_same
from propc.runtime.search.subjects import Subjects
from propc.runtime.search.turns import work_on
from propc.runtime.workers import Failure

_GROUP_SECONDS, _LARGEST_GROUP = 1.0, 1024
_LEAST_SECONDS, _MOST_FIRST_SECONDS, _GROWTH = 2.0, 8.0, 4  # For one member. What stays open then gets more.
_SHARE_OF_REST = 0.5  # A job may wait in line, and what it finds must be back before the time-out.
_WAIT_SECONDS = 0.05


class _Found(NamedTuple):
    verdicts: list[Verdict]
    is_empty: bool
    boxes: int
    share_done: float
    proofs: list[Proof]  # Members that were swept together share theirs.


class _Group(NamedTuple):
    """Members of one property, each with its verdicts so far."""

    key: tuple[int, int]
    identity: str
    members: list[tuple[int, list[Verdict]]]
    seconds: float
    options: Options

    def decide(self, subjects: Subjects) -> tuple[list[_Found], float]:
        require_same(subjects[self.key], self.identity)
        prop, deadline = subjects.spec.properties[self.key[0]], Deadline(self.seconds)
        entries = [Progress(prop, member, verdicts) for member, verdicts in self.members]
        work_on(entries, subjects, deadline, self.options)
        proofs = {part: part.proof() for part in {part for entry in entries for part in entry.evidence}}
        found = [
            _Found(e.verdicts, e.is_empty, e.boxes, e.share_done, [proofs[p] for p in e.evidence]) for e in entries
        ]
        return found, deadline.elapsed


class Members:
    def __init__(self, crew: Crew) -> None:
        self._crew, self._group_size, self._open = crew, 1, 0
        self._waiting = deque[tuple[Progress, int]]()  # Each with how often it has run out of time.
        self._hard: list[Progress] = []
        self._is_refuted = False

    def spread(self, entries: Sequence[Progress]) -> list[Progress]:
        """Returns the hard ones, once they are too few to keep the workers busy."""
        crew, pool = self._crew, self._crew.pool
        self._waiting += ((entry, 0) for entry in sorted(entries, key=crew.subjects.key_of))
        self._open = len(entries)
        while (self._waiting or pool.unfinished) and not crew.deadline.passed:
            if self._waiting and pool.has_room:
                self._send()
            else:
                pool.collect(_WAIT_SECONDS)
            if self._is_refuted and crew.options.is_query:
                return []
        return self._hard

    def _send(self) -> None:
        crew, (first, tries), lanes = self._crew, self._waiting[0], max(1, self._crew.pool.size)
        size = 1 if tries else max(1, min(self._group_size, len(self._waiting) // (2 * lanes)))
        key, group = crew.subjects.key_of(first), list[Progress]()
        while len(group) < size and self._waiting and self._waiting[0][1] == tries:
            if crew.subjects.key_of(self._waiting[0][0]) != key:
                break
            group.append(self._waiting.popleft()[0])
        share = crew.deadline.left * lanes / self._open if self._open > lanes else 0
        seconds = min(max(share, _LEAST_SECONDS), _MOST_FIRST_SECONDS) * _GROWTH ** min(tries, 32) * len(group)
        members = [(entry.member, entry.verdicts) for entry in group]
        seconds, subject = min(seconds, crew.deadline.left * _SHARE_OF_REST), crew.subjects[key]
        for entry in group:
            entry.subject = subject
        try:
            job = _Group(key, identity(subject), members, seconds, crew.options)
        except NoRule:  # Nothing could show that a worker has this very model.
            self._hard += group
        else:
            crew.submit(job.decide, seconds, partial(self._receive, group, tries))

    def _receive(self, group: list[Progress], tries: int, result: tuple[list[_Found], float] | Failure) -> None:
        if isinstance(result, Failure):
            self._fail(group, tries, result)
            return
        self._group_size = max(1, min(int(len(group) * min(4, _GROUP_SECONDS / result[1])), _LARGEST_GROUP))
        subject, evidence = self._crew.subjects[self._crew.subjects.key_of(group[0])], dict[int, Evidence]()
        for proof in {id(proof): proof for found in result[0] for proof in found.proofs}.values():
            evidence[id(proof)] = Evidence(subject, proof.arithmetic, proof.by_slopes, proof.roots, proof.steps)
        for entry, found in zip(group, result[0], strict=True):
            entry.evidence = [*entry.evidence, *(evidence[id(proof)] for proof in found.proofs)]
            entry.is_empty, entry.boxes, entry.share_done = found.is_empty, entry.boxes + found.boxes, found.share_done
            entry.verdicts[:] = found.verdicts
            self._is_refuted |= any(verdict.witness for verdict in found.verdicts)
            if all(verdict.outcome != "timeout" for verdict in found.verdicts):
                self._open -= 1
            elif self._open > self._crew.pool.size:
                self._waiting.append((entry, tries + 1))
            else:
                self._hard.append(entry)

    def _fail(self, group: list[Progress], tries: int, failure: Failure) -> None:
        """Each goes again alone, so that only the one at fault stays unknown."""
        if len(group) > 1:
            self._waiting += ((entry, tries + 1) for entry in group)
            return
        if failure.kind == "hung":
            self._hard += group
            return
        (entry,), self._open = group, self._open - 1
        unknown = Verdict("unknown", reason=f"its worker failed: {failure.message}")
        entry.verdicts[:] = [unknown if verdict.outcome == "timeout" else verdict for verdict in entry.verdicts]
