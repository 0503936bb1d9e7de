"""Decides a spec's requirements, in this process or with a pool of others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from propc.compiler.compiled import CompiledSpec
from propc.compiler.system import Models
from propc.runtime.clock import Deadline
from propc.runtime.search.devices import check_device
from propc.runtime.search.options import Options
from propc.runtime.search.outcomes import Progress, Verdict
from propc.runtime.search.subjects import Subjects
from propc.runtime.search.turns import has_points, work_on

if TYPE_CHECKING:
    from propc.runtime.workers import Pool


def decide(
    spec: CompiledSpec,
    models: Models,
    progress: list[Progress],
    deadline: Deadline,
    options: Options,
    pool: Pool | None = None,
) -> None:
    """Fill `progress` with an entry for each property and member, and work on them until done or out of time."""
    check_device(options.device)
    subjects = Subjects(spec, models)
    for prop in spec.properties:
        has_points(prop.member(0), subjects, options)
    progress[:] = [
        Progress(prop, member, [Verdict("timeout")] * len(prop.case_of(member).requirements))
        for prop in spec.properties
        for member in range(prop.member_count)
    ]
    if pool is None:
        work_on(progress, subjects, deadline, options)
        return
    from propc.runtime.search.spread.crew import Crew
    from propc.runtime.search.spread.members import Members

    crew = Crew(pool, subjects, deadline, options)
    work_on(Members(crew).spread(progress) if len(progress) > 1 else progress, subjects, deadline, options, crew)
