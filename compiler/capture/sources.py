"""The ways in which Python code gets a value from outside a call: chance, the clock, the system or another thread."""

from io import BytesIO, StringIO
from typing import Any

_RANDOM, _CLOCK = "it is random", "it reads the clock"
_OUTSIDE, _THREAD = "it asks the operating system", "it works with another thread or process"
# The standard library's ways to a value from outside the call: by C module, or else by name or by Python module.
_SOURCES = {
    **dict.fromkeys(["_random", "_uuid", "_ssl", "urandom", "getrandom", "Generator.seed"], _RANDOM),
    **dict.fromkeys(["time", "datetime.now", "datetime.utcnow", "datetime.today", "date.today"], _CLOCK),
    **dict.fromkeys(["posix", "nt", "io", "_io", "_socket", "mmap", "resource", "select", "fromfile"], _OUTSIDE),
    **dict.fromkeys(["concurrent", "multiprocessing", "subprocess", "_queue"], _THREAD),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread", "Queue.get", "Condition.wait"], _THREAD),
}
_HARMLESS = ("flush", "fspath", "sleep", "write", "_path_norm", "_path_split")


def outside_source(function: Any) -> str | None:
    """For a function that is written in C: why a module may not call it, if so."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if name.startswith(_HARMLESS) or isinstance(owner, BytesIO | StringIO):
        return None
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    modules = [function.__module__, *(base.__module__ for base in classes if name in vars(base))]
    return next((_SOURCES[source] for source in (function.__qualname__, *modules) if source in _SOURCES), None)


def thread_source(package: str, qualified_name: str) -> str | None:
    """The same for a Python function."""
    return _THREAD if _THREAD in (_SOURCES.get(package), _SOURCES.get(qualified_name)) else None
