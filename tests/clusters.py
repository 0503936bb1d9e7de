"""A real Dask scheduler and its workers, each a process that listens on 127.0.0.1 alone."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)
    return found


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    """Its processes run in `folder`, so they cannot find what a client names by a relative path."""

    def __init__(self, folder, workers):
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []
        self.scheduler = self._start("scheduler", "--port", "0")
        wait_for(lambda: self.file.exists() and self.file.read_text().rstrip().endswith("}"))
        self.address = self.file.read_text().split('"address": "')[1].partition('"')[0]
        for _ in range(workers):
            self.add_worker()

    def _start(self, *words, **options):
        command = [sys.executable, "-m", "dask", *words, *LOOPBACK, "--scheduler-file", self.file]
        return subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL, **options)

    def add_worker(self, **options):
        self.workers.append(self._start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", ".", **options))

    def wait_for_workers(self):
        import distributed

        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=120)

    def close(self):
        for process in (*self.workers, self.scheduler):
            kill_tree(process)
