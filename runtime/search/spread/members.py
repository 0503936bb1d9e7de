"""Sends whole properties and members to workers, in groups that take about a second."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from propc.compiler.net import NoRule
from propc.runtime.checker.subject import Result
from propc.runtime.clock import Deadline
from propc.runtime.search.options import Options
from propc.runtime.search.spread.crew import Crew
from propc.runtime.search.turns import work_on
from propc.runtime.verdicts.judge import Judge
from propc.runtime.verdicts.outcomes import Key, Progress, Verdict
from propc.runtime.workers import Failure
from propc.speclang.numbers import Bools

_GROUP_SECONDS, _LARGEST_GROUP = 1.0, 1024
_LEAST_SECONDS, _MOST_FIRST_SECONDS, _GROWTH = 2.0, 8.0, 4  # For one member. What stays open then gets more.
_SHARE_OF_REST = 0.5  # A job may wait in line, and what it finds must be back before the time-out.
_WAIT_SECONDS = 0.05


class _Found(NamedTuple):
    """On one member. What the worker has proved is in the checker's results, and not here."""

    unproved: dict[int, Verdict]  # By requirement, those that are settled as violated or unknown.
    boxes: int
    share_done: float


class _Answer(NamedTuple):
    members: list[_Found]
    results: list[Result]
    seconds: float


class _Group(NamedTuple):
    """Members of one claim, each with its open requirements."""

    key: Key
    identity: str
    members: list[tuple[int, Bools]]
    seconds: float
    options: Options

    def decide(self, shared: Judge) -> _Answer:
        deadline, subject = Deadline(self.seconds), shared.subject(self.key)
        subject.require_identity(self.identity)
        judge = shared.part(self.key, [member for member, _ in self.members])
        for entry, (_, is_open) in zip(judge.entries, self.members, strict=True):
            for place in np.flatnonzero(~is_open).tolist():
                entry.settle(place, Verdict("unknown"))
        work_on(judge.entries, judge, deadline, self.options)
        found = [_Found(_unproved(entry), entry.boxes, entry.share_done) for entry in judge.entries]
        return _Answer(found, list(map(subject.portable, judge.ledger(self.key).results())), deadline.elapsed)


def _unproved(entry: Progress) -> dict[int, Verdict]:
    settled = zip(entry.verdicts, ~entry.open, strict=True)
    return {
        place: verdict
        for place, (verdict, is_final) in enumerate(settled)
        if is_final and (verdict.witness or verdict.reason)
    }


class Members:
    def __init__(self, crew: Crew) -> None:
        self._crew, self._group_size, self._open = crew, 1, 0
        self._waiting = deque[tuple[Progress, int]]()  # Each with how often it has run out of time.
        self._hard: list[Progress] = []
        self._is_refuted = False

    def spread(self, entries: Sequence[Progress]) -> list[Progress]:
        """Returns the hard ones, once they are too few to keep the workers busy."""
        crew, pool = self._crew, self._crew.pool
        self._waiting += ((entry, 0) for entry in sorted(entries, key=lambda entry: entry.key))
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
        key, group = first.key, list[Progress]()
        while len(group) < size and self._waiting and self._waiting[0][1] == tries:
            if self._waiting[0][0].key != key:
                break
            group.append(self._waiting.popleft()[0])
        share = crew.deadline.left * lanes / self._open if self._open > lanes else 0
        seconds = min(max(share, _LEAST_SECONDS), _MOST_FIRST_SECONDS) * _GROWTH ** min(tries, 32) * len(group)
        members = [(entry.member, entry.open) for entry in group]
        seconds = min(seconds, crew.deadline.left * _SHARE_OF_REST)
        try:
            job = _Group(key, crew.judge.subject(key).identity, members, seconds, crew.options)
        except NoRule:  # Nothing could show that a worker has this very model.
            self._hard += group
        else:
            crew.submit(job.decide, seconds, partial(self._receive, group, tries))

    def _receive(self, group: list[Progress], tries: int, answer: _Answer | Failure) -> None:
        if isinstance(answer, Failure):
            self._fail(group, tries, answer)
            return
        self._group_size = max(1, min(int(len(group) * min(4, _GROUP_SECONDS / answer.seconds)), _LARGEST_GROUP))
        judge = self._crew.judge
        judge.admit(group)
        judge.accept(group, answer.results)
        for entry, found in zip(group, answer.members, strict=True):
            entry.boxes, entry.share_done = entry.boxes + found.boxes, found.share_done
            for place, verdict in found.unproved.items():
                entry.settle(place, verdict)
            self._is_refuted |= any(verdict.witness for verdict in entry.verdicts)
            if not entry.open.any():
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
        for place in np.flatnonzero(entry.open).tolist():
            entry.settle(place, unknown)
