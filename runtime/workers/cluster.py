"""A pool on Dask distributed. Each of a Dask worker's threads is a lane, with a worker process of its own."""

import logging
import os
import sys
import threading
import warnings
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from queue import Empty, SimpleQueue
from time import sleep
from typing import Any

import distributed
import psutil

from propc.runtime.workers.messages import Context, Failure, Order
from propc.runtime.workers.pool import Pool
from propc.runtime.workers.process import WorkerProcess
from propc.speclang.errors import PropcError

_CONNECT_SECONDS, _CENSUS_SECONDS = 10.0, 1.0

_idle_processes = SimpleQueue[WorkerProcess]()  # On a Dask worker. They stay warm between jobs and between runs.


def _run_on_worker(order: Order, opener: bytes | None, memory: int | None) -> bytes | Failure:
    worker: Any = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    share = (worker.memory_manager.memory_limit or psutil.virtual_memory().total) // worker.state.nthreads
    try:
        process = _idle_processes.get_nowait()
    except Empty:
        process = WorkerProcess(threads=1)
    try:
        return process.run(order, opener, memory or share, lambda: task.state != "cancelled")
    finally:
        _idle_processes.put(process)


class ClusterPool(Pool):
    """`address` is the scheduler's, or the file in which it wrote that."""

    def __init__(self, address: str, memory: int | None) -> None:
        super().__init__()
        self._address, self._memory = address, memory
        self._contexts, self._lock = dict[str, Any](), threading.Lock()
        self._lanes: dict[str, object] = {}  # By worker: a token, which its lanes keep for as long as it is there.
        if not address:  # Dask would start a cluster of its own.
            raise PropcError("the cluster's address is empty")
        try:
            where = {"scheduler_file" if os.path.isfile(address) else "address": address}  # noqa: PTH113
            self._client: Any = distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # Dask's errors share no base class.
            hint = "give a Dask scheduler's address, such as tcp://127.0.0.1:8786, or its scheduler file"
            raise PropcError(
                f"cannot reach the cluster at {address}: {str(error) or 'no such address'}", hint=hint
            ) from error
        self._quiet = ExitStack()  # Dask logs tracebacks for what becomes an error here.
        self._quiet.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
        self._count_workers()
        self._in_background(self._follow_workers)

    def close(self) -> None:
        super().close()
        with self._quiet:
            self._client.close()

    def _lost(self, error: BaseException) -> PropcError:
        return PropcError(f"lost the cluster at {self._address}: {error}")

    def _follow_workers(self) -> None:
        was_empty = False
        while self._is_open:
            if not (self.size or was_empty):
                print(f"waiting for workers to join {self._address}", file=sys.stderr)
            was_empty = not self.size
            sleep(_CENSUS_SECONDS)
            if self._is_open:
                self._count_workers()

    def _count_workers(self) -> None:
        try:
            threads: dict[str, int] = self._client.nthreads()
        except Exception as error:
            raise self._lost(error) from error
        known, self.size = self._lanes, sum(threads.values())
        self._lanes = {worker: known.get(worker, object()) for worker in threads}
        for worker in threads.keys() - known.keys():
            is_alive = partial(lambda worker, token: self._lanes.get(worker) is token, worker, self._lanes[worker])
            for _ in range(threads[worker]):
                self._in_background(partial(self._serve, partial(self._run, worker), is_alive))

    def _run(self, worker: str, order: Order, context: Context | None) -> bytes | Failure:
        """If `worker` is lost, Dask runs the job on another."""
        try:
            with self._lock, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # Scattered data would die with its worker.
                if context and context.key not in self._contexts:
                    self._contexts[context.key] = self._client.submit(bytes, context.opener, key=context.key)
                arguments = order, self._contexts[context.key] if context else None, self._memory
                placing = {"workers": [worker], "allow_other_workers": True}
                future = self._client.submit(_run_on_worker, *arguments, pure=False, **placing)
            result: bytes | Failure = future.result()
        except distributed.KilledWorker:
            return Failure("crashed", "every worker that ran it was lost")
        except CancelledError as error:
            raise self._lost(error) from error
        except Exception as error:
            hint = "its scheduler and workers need the same propc as this machine"
            raise PropcError(f"the cluster at {self._address} cannot run a job: {error!r}", hint=hint) from error
        return result
