"""Lets a job on a thread of its own have the user's code run on the user's thread.

A torch module may read thread-local settings, and nothing may touch it once the user has it back after a time-out.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic
from typing import Any

_errands: ContextVar[Errands | None] = ContextVar("errands", default=None)


class Abandoned(BaseException):
    """Ends a job for which nobody waits any more."""


def on_users_thread[Result](action: Callable[[], Result]) -> Result:
    errands = _errands.get()
    return action() if errands is None else errands.request(action)


class Errands:
    def __init__(self) -> None:
        self._queue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()  # None says that the job has ended.
        self._lock = Lock()
        self._is_open = True

    def run_job(self, job: Callable[[], None]) -> None:
        """On the job's thread, in a context of its own."""
        _errands.set(self)
        try:
            job()
        finally:
            self._queue.put(None)

    def request[Result](self, action: Callable[[], Result]) -> Result:
        future = Future[Result]()
        with self._lock:
            if not self._is_open:
                raise Abandoned
            self._queue.put((action, future))
        return future.result()

    def serve(self, seconds: float) -> bool:
        """On the waiting thread, for about that long. Returns whether the job is still running."""
        end = monotonic() + seconds
        while (left := end - monotonic()) > 0:
            try:
                errand = self._queue.get(timeout=left)
            except Empty:
                break
            if errand is None:
                return False
            action, future = errand
            try:
                future.set_result(on_users_thread(action))
            except Exception as error:
                future.set_exception(error)
            except BaseException:  # Such as an interrupt, which ends the waiting.
                future.set_exception(Abandoned())
                raise
        return True

    def close(self) -> None:
        with self._lock:
            self._is_open = False
        while not self._queue.empty():
            if errand := self._queue.get():
                errand[1].set_exception(Abandoned())
