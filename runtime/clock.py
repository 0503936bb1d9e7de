"""Deadlines that hold even while a step cannot be interrupted."""

import math
import threading
from collections.abc import Callable
from contextvars import copy_context
from time import monotonic

from propc.speclang.errands import Abandoned, Errands
from propc.speclang.errors import PropcError

DEFAULT_TIMEOUT = 300.0
_GRACE_SECONDS = 0.3
_TICK_SECONDS = 0.2
_JOB_THREAD = "propc-job"


class Deadline:
    def __init__(self, seconds: float | None, started: float | None = None) -> None:
        if seconds is not None and not seconds >= 0:
            raise PropcError(f"the time-out must be a number of seconds, 0 or more, and not {seconds}")
        self._started = started or monotonic()
        self._limit = math.inf if seconds is None else self._started + seconds
        self._reserved = 0.0
        self._outer: Deadline | None = None

    def within(self, seconds: float | None = None) -> Deadline:
        """A deadline that passes `seconds` from now, or with this one if that is sooner. It has the same start."""
        inner = Deadline(None if seconds is None else self.elapsed + seconds, self._started)
        inner._outer = self
        return inner

    def reserve(self, seconds: float) -> None:
        """Pass `seconds` early, for work that has to follow. This replaces any earlier reserve."""
        if not self.passed:  # Whoever has seen it pass has stopped for good.
            self._reserved = seconds

    @property
    def _end(self) -> float:
        outer_end = self._outer._end if self._outer else math.inf
        return min(self._limit, outer_end) - self._reserved

    @property
    def elapsed(self) -> float:
        return monotonic() - self._started

    @property
    def left(self) -> float:
        return max(0.0, self._end - monotonic())

    @property
    def passed(self) -> bool:
        return monotonic() >= self._end

    def run(self, job: Callable[[], None], *ticks: Callable[[], None]) -> None:
        """Run `job`, which should watch `passed`. If it overruns, leave it to stop by itself, and return.

        `ticks` are called now and then while the job runs, and once it has ended.
        """
        failures: list[BaseException] = []

        def guarded() -> None:
            try:
                job()
            except Abandoned:
                pass
            except BaseException as error:
                failures.append(error)

        # In our context, so that the files which the job reads count as our inputs.
        errands = Errands()
        arguments = [errands.run_job, guarded]
        thread = threading.Thread(target=copy_context().run, args=arguments, name=_JOB_THREAD, daemon=True)
        thread.start()
        try:
            is_running = True
            while is_running and (left := self._end + _GRACE_SECONDS - monotonic()) > 0:
                is_running = errands.serve(min(left, _TICK_SECONDS))
                for tick in ticks:
                    tick()
            if not is_running:
                thread.join()
        finally:
            errands.close()
            self._limit = min(self._limit, monotonic())
        if failures:
            raise failures[0]


def has_overrun() -> bool:
    """Whether a job that `Deadline.run` has left behind is still running."""
    return any(thread.name == _JOB_THREAD for thread in threading.enumerate())
