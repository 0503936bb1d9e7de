"""A suite's results file, and the journal beside it from which an interrupted run resumes."""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from propc.speclang.errors import PropcError
from propc.speclang.files import (
    InputFile,
    check_writable,
    failures_reported,
    open_like,
    packed_for,
    protecting,
    write_atomically,
)
from propc.suites.instances import Instance

FORMAT_VERSION = 1
_FIRST_LINE = f"propc suite journal {FORMAT_VERSION}\n".encode()
_HEADER = "onnx", "vnnlib", "verdict", "seconds"


class Result(NamedTuple):
    fingerprint: str  # Of everything that the verdict depends on.
    verdict: str
    seconds: float


class Results:
    """`done` has the results by row of the list. `earlier` are those that the journal held at the start."""

    def __init__(self, path: Path, instances: Sequence[Instance], journal: BinaryIO) -> None:
        self._path, self._instances, self._journal = path, instances, journal
        self.done: dict[int, Result] = {}
        self.earlier: list[Result] = []
        journal.seek(0)
        if (first := journal.readline(len(_FIRST_LINE))) != _FIRST_LINE[: len(first)]:
            raise PropcError(f"{journal.name} is in the way, and is no journal that this propc reads")
        for line in journal:
            with suppress(TypeError, ValueError):  # A kill may have cut a line off.
                fingerprint, verdict, seconds = json.loads(line)
                self.earlier.append(Result(str(fingerprint), str(verdict), float(seconds)))
        self._record(_FIRST_LINE[len(first) :] or b"\n")

    def forget_earlier(self) -> None:
        self.earlier = []
        self._journal.truncate(len(_FIRST_LINE))

    def add(self, row: int, result: Result) -> None:
        self.done[row] = result
        self._record(f"{json.dumps(result)}\n".encode())
        with failures_reported(f"write {self._path}"), self._path.open("ab") as table:
            table.write(packed_for(self._path, _lines([self._cells(row)])))

    def rewrite(self) -> None:
        """In the order of the list."""
        write_atomically({self._path: _lines([_HEADER, *map(self._cells, sorted(self.done))])})

    def _record(self, line: bytes) -> None:
        with failures_reported(f"write {self._path}"):
            self._journal.write(line)
            self._journal.flush()

    def _cells(self, row: int) -> tuple[str, ...]:
        instance, result = self._instances[row], self.done[row]
        return instance.onnx, instance.vnnlib, result.verdict, f"{result.seconds:.4f}"


@contextmanager
def open_results(path: Path, instances: Sequence[Instance], listing: Path) -> Iterator[Results]:
    """The journal is removed once every instance has a result, or if it holds none."""
    inputs = {InputFile.at(listing), *(file for instance in instances for file in instance.files)}
    journal_path = Path(f"{path}.journal")
    with protecting(inputs):
        check_writable([path, journal_path])
        with failures_reported(f"write {journal_path}"):
            journal = open_like(journal_path, path, append=True)
        try:
            _lock(journal, path)
            results = Results(path, instances, journal)
            try:
                yield results
            finally:
                if len(results.done) == len(instances):
                    results.rewrite()
                if len(results.done) == len(instances) or not (results.done or results.earlier):
                    if sys.platform == "win32":
                        journal.close()
                    journal_path.unlink(missing_ok=True)
        finally:
            with failures_reported(f"write {journal_path}"):  # Closing tries again what a full disk has refused.
                journal.close()


def _lock(journal: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PropcError(f"another run is writing {path}") from None
        except OSError:  # Some network file systems have no locks.
            return


def _lines(rows: Iterable[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
