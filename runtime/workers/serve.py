"""A worker process. It reads orders on stdin and replies on stdout, and ends as soon as its stdin closes."""

import gc
import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from propc.runtime.children import open_answers
from propc.runtime.clock import has_overrun
from propc.runtime.workers.build import build_digest
from propc.runtime.workers.messages import Failure, Order, Reply
from propc.speclang.errors import PropcError


def _listen(orders: SimpleQueue[tuple[Order, bytes | None]]) -> None:
    try:
        while True:
            orders.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _warm_up() -> None:
    """So that no job's clock pays for these."""
    import propc.runtime.search.decide  # noqa: F401
    from propc.runtime.bounds.box_bounds import load_kernel

    build_digest()
    load_kernel()
    gc.freeze()


def _carry_out(order: Order, opener: bytes | None, context: list[Any]) -> Reply:
    if order.build != build_digest():
        return Reply(Failure("outdated", "a worker has another build of propc; install the same one everywhere"), True)
    try:
        if opener is not None:
            context.clear()
            context.append(pickle.loads(opener)())
        result = pickle.loads(order.call)(*(context if order.context_key else ()))
        return Reply(pickle.dumps(result), has_overrun())
    except PropcError as error:
        return Reply(Failure("refused", str(error)), has_overrun() or opener is not None)
    except MemoryError:
        return Reply(Failure("memory", "it ran out of memory"), True)
    except Exception as error:
        return Reply(Failure("crashed", f"it failed with {error!r}"), True)


def main() -> None:
    with suppress(OSError):  # Out of memory, Linux then ends this process and not its owner.
        Path("/proc/self/oom_score_adj").write_text("1000")
    replies = open_answers()
    orders, context = SimpleQueue[tuple[Order, bytes | None]](), list[Any]()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    _warm_up()
    reply = Reply(b"", False)  # The first says that it is ready.
    with suppress(BrokenPipeError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            reply = _carry_out(*orders.get(), context)
    os._exit(0)


if __name__ == "__main__":
    main()
