"""What passes between a pool and its workers. It is pickled in transit, and never stored."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, eq=False)
class Context:
    """A pickled function whose result many jobs need. A worker process receives and calls it once."""

    opener: bytes = field(repr=False)
    key: str = field(default_factory=lambda: os.urandom(16).hex())


class Job(NamedTuple):
    """With a `context`, `call` gets its result as the one argument."""

    call: Callable[..., Any]
    seconds: float | None = None  # Soon after this, its process is killed.
    context: Context | None = None


class Order(NamedTuple):
    """A job in transit. Only the worker process looks inside `call`."""

    call: bytes
    seconds: float | None
    context_key: str | None
    build: str


class Failure(NamedTuple):
    """A job that raises `PropcError` is refused. No caller sees `outdated`, which the pool raises."""

    kind: Literal["refused", "crashed", "hung", "memory", "outdated"]
    message: str
    seconds: float = 0.0


class Reply(NamedTuple):
    result: bytes | Failure
    is_spent: bool  # Whether the process must not serve again.
