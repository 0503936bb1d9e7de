"""Hands jobs to lanes, each of which runs one at a time, and their results back to the one thread that asks."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

import psutil

from propc.runtime.cores import usable_cores
from propc.runtime.workers.build import build_digest
from propc.runtime.workers.messages import Context, Failure, Job, Order
from propc.runtime.workers.process import WorkerProcess
from propc.speclang.errors import PropcError

Lane = Callable[[Order, Context | None], bytes | Failure]
Receiver = Callable[[Any], None]  # Of a job's result, or of its `Failure`.

_IDLE_SECONDS = 0.2
_MEMORY_SHARE = 0.9


class Pool:
    """`size` is the number of lanes, which may change."""

    def __init__(self) -> None:
        self.size, self.unfinished, self._is_open = 0, 0, True
        self._waiting = SimpleQueue[tuple[Order, Context | None, Receiver]]()
        self._finished = SimpleQueue[tuple[Receiver, bytes | Failure] | Exception]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls off whatever is unfinished."""
        self._is_open = False

    @property
    def has_room(self) -> bool:
        """A few jobs wait in line, so that no lane idles while the next is prepared."""
        return self.unfinished < self.size + 1 + self.size // 4

    def submit(self, job: Job, receive: Receiver) -> None:
        order = Order(pickle.dumps(job.call), job.seconds, job.context.key if job.context else None, build_digest())
        self._waiting.put((order, job.context, receive))
        self.unfinished += 1

    def collect(self, seconds: float) -> None:
        """Pass on the results that have come, or wait up to `seconds` for one."""
        while True:
            try:
                finished = self._finished.get(timeout=seconds)
            except Empty:
                return
            if isinstance(finished, Exception):
                raise finished
            (receive, result), seconds = finished, 0
            self.unfinished -= 1
            if isinstance(result, Failure) and result.kind == "outdated":
                raise PropcError(result.message)
            receive(result if isinstance(result, Failure) else pickle.loads(result))

    def _in_background(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._finished.put(error)

        threading.Thread(target=guarded, name="propc-lane", daemon=True).start()

    def _serve(self, lane: Lane, is_alive: Callable[[], bool] = lambda: True) -> None:
        while self._is_open and is_alive():
            with suppress(Empty):
                order, context, receive = self._waiting.get(timeout=_IDLE_SECONDS)
                self._finished.put((receive, lane(order, context)))


class LocalPool(Pool):
    def __init__(self, size: int, memory: int | None) -> None:
        super().__init__()
        self.size, self._memory = size, memory or int(_MEMORY_SHARE * psutil.virtual_memory().available / size)
        self._processes = [WorkerProcess(max(1, usable_cores() // size) if size > 1 else None) for _ in range(size)]
        for process in self._processes:
            self._in_background(partial(self._serve, partial(self._run, process)))

    def _run(self, process: WorkerProcess, order: Order, context: Context | None) -> bytes | Failure:
        return process.run(order, context.opener if context else None, self._memory, lambda: self._is_open)

    def close(self) -> None:
        super().close()
        for process in self._processes:
            process.stop()
