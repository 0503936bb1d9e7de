"""Keeps one worker process, and replaces it when it dies, hangs or grows too large."""

import pickle
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from propc.runtime.children import OPENING, start_module
from propc.runtime.clock import Deadline
from propc.runtime.workers.messages import Failure, Order, Reply

_ATTEMPTS = 3  # A process may be killed from outside, through no fault of its job.
_GRACE_SECONDS, _START_SECONDS, _WATCH_SECONDS = 2.0, 180.0, 0.05
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


class WorkerProcess:
    """For one thread to use, though any may `stop` it. With `threads` None, it takes what its owner would."""

    def __init__(self, threads: int | None) -> None:
        self._settings = dict.fromkeys(_THREAD_SETTINGS, str(threads)) if threads else {}
        self._start()

    def _start(self) -> None:
        self._child = start_module("propc.runtime.workers.serve", self._settings)
        self._is_ready = False
        self._context_key: str | None = None

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()

    def run(self, order: Order, opener: bytes | None, memory: int, is_wanted: Callable[[], bool]) -> bytes | Failure:
        """`opener` is that of the order's context."""
        result: bytes | Failure = Failure("crashed", "it was called off")
        for _ in range(_ATTEMPTS):
            if not is_wanted():
                break
            if self._child.poll() is not None:
                self._start()
            was_warm = self._is_ready
            reply = Reply(b"", False) if was_warm else self._exchange(None, _START_SECONDS, memory, is_wanted)
            if has_started := not reply.is_spent:
                is_new = order.context_key not in (None, self._context_key)
                self._is_ready, self._context_key = True, order.context_key or self._context_key
                reply = self._exchange((order, opener if is_new else None), order.seconds, memory, is_wanted)
            if reply.is_spent:
                self.stop()
            if not isinstance(result := reply.result, Failure):
                break
            # A warm process may hold the memory of earlier jobs, or code that has since been upgraded.
            if has_started and result.kind not in ("crashed", *(("memory", "outdated") if was_warm else ())):
                break
        return result

    def _exchange(self, message: object, seconds: float | None, memory: int, is_wanted: Callable[[], bool]) -> Reply:
        clock, replies = Deadline(None if seconds is None else seconds + _GRACE_SECONDS), SimpleQueue[Reply | None]()
        threading.Thread(target=_converse, args=(self._child, message, replies), daemon=True).start()
        while is_wanted():
            with suppress(Empty):
                if reply := replies.get(timeout=_WATCH_SECONDS):
                    return reply
                break
            if clock.passed:
                return Reply(Failure("hung", "it did not stop in time", clock.elapsed), True)
            with suppress(psutil.Error):
                if psutil.Process(self._child.pid).memory_info().rss > memory:
                    problem = f"it took more than its {memory / 2**30:.3g} GiB of memory"
                    return Reply(Failure("memory", problem, clock.elapsed), True)
        self.stop()
        code = self._child.returncode
        ending = f"signal {-code}" if code < 0 else f"exit code {code}"
        return Reply(Failure("crashed", f"its process ended with {ending}", clock.elapsed), True)


def _converse(child: subprocess.Popen[bytes], message: object, replies: SimpleQueue[Reply | None]) -> None:
    """On a thread of its own, since a stuck process blocks writing as well as reading."""
    assert child.stdin and child.stdout
    try:
        if message is not None:
            pickle.dump(message, child.stdin)
            child.stdin.flush()
        elif not any(line.endswith(OPENING) for line in child.stdout):
            raise EOFError
        replies.put(pickle.load(child.stdout))
    except EOFError, OSError, ValueError, pickle.UnpicklingError:
        with suppress(OSError):
            child.stdin.close()
        replies.put(None)
