"""Decides a spec's requirements, in this process or with a pool of others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from propc.runtime.clock import Deadline
from propc.runtime.search.devices import check_device
from propc.runtime.search.options import Options
from propc.runtime.search.turns import work_on
from propc.runtime.verdicts.judge import Judge

if TYPE_CHECKING:
    from propc.runtime.workers import Pool


def decide(judge: Judge, deadline: Deadline, options: Options, pool: Pool | None = None) -> None:
    """Work on the judge's entries until they are settled or time is out."""
    check_device(options.device)
    entries = judge.entries
    if pool is None:
        work_on(entries, judge, deadline, options)
        return
    from propc.runtime.search.spread.crew import Crew
    from propc.runtime.search.spread.members import Members

    crew = Crew(pool, judge, deadline, options)
    work_on(Members(crew).spread(entries) if len(entries) > 1 else entries, judge, deadline, options, crew)
