"""Counts the time that a search spends inside the checker."""

from time import perf_counter

from propc.runtime.checker.audit import Audit

spent = [0.0]
_apply = Audit.apply


def _timed(audit: Audit, step: object) -> object:
    started = perf_counter()
    try:
        return _apply(audit, step)
    finally:
        spent[0] += perf_counter() - started


Audit.apply = _timed
