"""Runs another program under the guard, with its output in files."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from propc.speclang.limits import MAX_TEXT_BYTES

_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Finished:
    code: int | None  # None if it had to be stopped.
    stdout: str
    stderr: str


def guarded(command: Sequence[str], scratch: Path) -> list[str]:
    """`command`, made to end with all its descendants on SIGTERM, or when this process ends.

    In that last case nobody else can remove `scratch`, so the guard does.
    """
    guard = Path(__file__).with_name("guard.py")
    return [sys.executable, "-I", "-S", str(guard), str(os.getpid()), str(scratch), *command]


def text_of(path: Path) -> str:
    """What another program wrote, or nothing if it wrote no such file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_TEXT_BYTES).decode(errors="replace")
    return ""


def run_until(command: Sequence[str], scratch: Path, must_stop: Callable[[], bool]) -> Finished:
    """It is also stopped once it has printed more than can be read."""
    logs = scratch / "stdout.txt", scratch / "stderr.txt"
    with logs[0].open("wb") as stdout, logs[1].open("wb") as stderr:
        # In a session of its own, the guard outlives a signal to the whole of our process group.
        guard = subprocess.Popen(
            guarded(command, scratch), stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
        try:
            while (code := guard.poll()) is None and not must_stop():
                if sum(os.fstat(log.fileno()).st_size for log in (stdout, stderr)) > MAX_TEXT_BYTES:
                    break
                with suppress(subprocess.TimeoutExpired):
                    guard.wait(_POLL_SECONDS)
        finally:
            guard.terminate()
            guard.wait()
    return Finished(code, *map(text_of, logs))
