"""Deadlines that hold even while a step cannot be interrupted."""

import math
import threading
from collections.abc import Callable
from time import monotonic

from propc.speclang.errors import PropcError

_GRACE_SECONDS = 0.4


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and not seconds >= 0:
            raise PropcError(f"the time-out must be a number of seconds, 0 or more, and not {seconds}")
        self._started = monotonic()
        self._end = math.inf if seconds is None else self._started + seconds

    @property
    def elapsed(self) -> float:
        return monotonic() - self._started

    @property
    def passed(self) -> bool:
        return monotonic() >= self._end

    def run(self, job: Callable[[], None]) -> None:
        """Run `job`, which should watch `passed`. If it overruns, leave it to stop by itself, and return."""
        failures: list[BaseException] = []

        def guarded() -> None:
            try:
                job()
            except BaseException as error:
                failures.append(error)

        thread = threading.Thread(target=guarded, name="propc-job", daemon=True)
        thread.start()
        try:
            thread.join(min(self._end + _GRACE_SECONDS - monotonic(), threading.TIMEOUT_MAX / 2))
        finally:
            self._end = min(self._end, monotonic())
        if failures:
            raise failures[0]
