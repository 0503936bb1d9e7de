"""Progress bars on stderr, which appear only once work takes a while."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from propc.speclang.errors import plain

if TYPE_CHECKING:
    from propc.runtime.verdicts.outcomes import Progress

_DELAY_SECONDS, _LOG_INTERVAL_SECONDS = 1.0, 5.0


class _Bar(tqdm):  # type: ignore[type-arg]
    """With a thread lock. The default is a multiprocessing lock, which starts a resource tracker process."""


_Bar.set_lock(threading.RLock())


def bar(total: float, **options: Any) -> tqdm[Any]:
    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return _Bar(total=total, delay=_DELAY_SECONDS, mininterval=interval, miniters=0, leave=False, **options)


@contextmanager
def search_bar(entries: list[Progress], is_shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function that brings the bar up to date with `entries`."""
    if not is_shown:
        yield lambda: None
        return
    with bar(1.0, bar_format="{percentage:5.1f}% of the region |{bar}| {elapsed}{postfix}") as shown:
        is_announced = False

        def tick() -> None:
            nonlocal is_announced
            if entries and not is_announced:
                is_announced = True
                for reason in dict.fromkeys(entry.missing_rule for entry in entries if entry.missing_rule):
                    shown.write(
                        plain(f"No proof is possible, because {reason}. Looking for a counterexample."), sys.stderr
                    )
            boxes = sum(entry.boxes for entry in entries)
            shown.set_postfix_str(f"{boxes:,} boxes" if boxes else "preparing", refresh=False)
            shown.update(min(1.0, sum(entry.share_done for entry in entries) / max(1, len(entries))) - shown.n)

        yield tick
