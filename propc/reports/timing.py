"""Ends a search early enough for its reports to be written within the time-out.

What a report costs depends on the machine, the spec and the counterexamples found. So it is measured, now and then
during the search, by rendering it for a sample of the members.
"""

import math
from collections.abc import Callable, Sequence
from time import thread_time
from typing import NamedTuple

from propc.report import MOST_LISTED, Report
from propc.runtime.clock import Deadline
from propc.runtime.verdicts.outcomes import Progress
from propc.speclang.collector import collector_paused

_SAMPLED_VIOLATED, _SAMPLED_OTHERS = 4, 500
_MANY_INPUTS = 20_000  # Past this, one counterexample is slow enough to be timed alone, and just once.
_SAFETY_FACTOR = 1.3  # For the disk, and for other processes.
_SHARE_BETWEEN_TRIALS = 0.25  # Of the time that is left. So a search that ends early pays for no trial.
_REST_AFTER_TRIAL = 5  # Times as long as the trial took.


class Form(NamedTuple):
    """One form of the report."""

    render: Callable[[Report], object]
    most_listed: float = math.inf  # Properties past this number add nothing to its cost.


_TEXT_FORMS = Form(lambda report: (report.counts, report.coverage, report.scope)), Form(str, MOST_LISTED)


class ReportTimer:
    """Keeps the time for the text report and `forms`, and `fixed_seconds` more, in reserve on `deadline`."""

    def __init__(self, deadline: Deadline, forms: Sequence[Form], fixed_seconds: float) -> None:
        self._deadline = deadline
        self._forms = [*_TEXT_FORMS, *forms]
        self._fixed_seconds = fixed_seconds
        self._searches: dict[int, Sequence[Progress]] = {}  # The latest on each spec.
        self._next_trial = _SHARE_BETWEEN_TRIALS * (deadline.elapsed + deadline.left)
        deadline.reserve(fixed_seconds)

    def watch(self, entries: Sequence[Progress] = ()) -> None:
        """Call it often, with the entries of the search that is running, if one is."""
        if entries:
            self._searches[id(entries[0].property)] = entries
        deadline = self._deadline
        if not self._searches or deadline.passed or deadline.elapsed < self._next_trial:
            return
        started = thread_time()
        deadline.reserve(self._fixed_seconds + _SAFETY_FACTOR * self._estimate())
        rest = _REST_AFTER_TRIAL * (thread_time() - started)
        self._next_trial = deadline.elapsed + max(rest, _SHARE_BETWEEN_TRIALS * deadline.left)

    @collector_paused()
    def _estimate(self) -> float:
        """A counterexample costs far more than any other verdict, so members with one are sampled apart."""
        violated: list[Progress] = []
        others: list[Progress] = []
        for entries in self._searches.values():
            for entry in entries:
                is_violated = "violated" in [verdict.outcome for verdict in entry.verdicts]
                (violated if is_violated else others).append(entry)
        seconds = self._seconds_for(others, _SAMPLED_OTHERS)
        if violated and violated[0].property.signature.input_size > _MANY_INPUTS:
            return seconds + self._seconds_for(violated, 1, warms_up=False)
        return seconds + self._seconds_for(violated, _SAMPLED_VIOLATED)

    def _seconds_for(self, entries: Sequence[Progress], sample_size: int, *, warms_up: bool = True) -> float:
        if not entries:
            return 0.0
        sample = entries[:: math.ceil(len(entries) / sample_size)]

        def sample_report() -> Report:
            return Report.of(sample, 0.0, None, frozenset())

        seconds = _cpu_seconds(sample_report) * len(entries) / len(sample)
        for form in self._forms:
            if warms_up:  # The first run pays for imports and hashes, which are not paid again.
                form.render(sample_report())
            scale = min(len(entries), form.most_listed) / min(len(sample), form.most_listed)
            seconds += scale * _cpu_seconds(form.render, sample_report())
        return seconds


def _cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    """Of this thread alone, since the search runs beside it."""
    started = thread_time()
    work(*arguments)
    return thread_time() - started
