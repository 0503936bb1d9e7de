"""Deadlines that hold even while a step cannot be interrupted."""

import math
import threading
from collections.abc import Callable
from contextvars import copy_context
from time import monotonic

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
        self._end = math.inf if seconds is None else self._started + seconds

    @property
    def elapsed(self) -> float:
        return monotonic() - self._started

    @property
    def left(self) -> float:
        return max(0.0, self._end - monotonic())

    @property
    def passed(self) -> bool:
        return monotonic() >= self._end

    def run(self, job: Callable[[], None], tick: Callable[[], None] = lambda: None) -> None:
        """Run `job`, which should watch `passed`. If it overruns, leave it to stop by itself, and return.

        `tick` is called now and then while the job runs.
        """
        failures: list[BaseException] = []

        def guarded() -> None:
            try:
                job()
            except BaseException as error:
                failures.append(error)

        # In our context, so that the files which the job reads count as our inputs.
        thread = threading.Thread(target=copy_context().run, args=[guarded], name=_JOB_THREAD, daemon=True)
        thread.start()
        try:
            while thread.is_alive() and (left := self._end + _GRACE_SECONDS - monotonic()) > 0:
                thread.join(min(left, _TICK_SECONDS))
                tick()
        finally:
            self._end = min(self._end, monotonic())
        if failures:
            raise failures[0]


def has_overrun() -> bool:
    """Whether a job that `Deadline.run` has left behind is still running."""
    return any(thread.name == _JOB_THREAD for thread in threading.enumerate())
