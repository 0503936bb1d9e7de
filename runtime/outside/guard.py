"""A script that runs a command and leaves none of its descendants behind: `guard.py OWNER SCRATCH COMMAND...`.

It is a process of its own so that it still acts when its owner is killed, or exits without cleaning up.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_WATCH_SECONDS = 0.05
_CANNOT_RUN, _SIGNALLED = 127, 128  # As a shell reports them.


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_orphans() -> None:
    """Each one that ends leaves its own children to this process."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _run(owner: int, command: list[str]) -> int:
    stops = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    # A stop has to wait until there is a handler that knows the child.
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigmask=(), setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN

    def on_signal(number: int, _: object) -> None:
        if number in stops or os.getppid() != owner:
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)

    for number in (*stops, signal.SIGALRM):
        signal.signal(number, on_signal)
    signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, {*stops, signal.SIGALRM})
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    return code if code >= 0 else _SIGNALLED - code


def main(owner: int, scratch: str, command: list[str]) -> int:
    # As a reaper, this process inherits even those descendants that leave the command's process group.
    is_reaper = sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    code = _run(owner, command)
    if is_reaper:
        _end_orphans()
    if os.getppid() != owner:
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    return code


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
