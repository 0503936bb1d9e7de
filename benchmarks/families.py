"""propc beside other verifiers, on a seeded sample of each family in a corpus. See docs/benchmarks.md."""

import argparse
import compileall
import csv
import gzip
import io
import os
import random
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import tomllib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from queue import SimpleQueue

from measuring import EXAMPLES, ONE_THREAD, PROPC, measure, record

import propc
from propc.runtime.outside.processes import guarded
from propc.runtime.outside.solvers import Solver, answer_in, parse_solver
from propc.speclang.errors import PropcError
from propc.speclang.files import write_atomically
from propc.suites.instances import Instance, read_instances

GRACE_SECONDS, WARM_UP_SECONDS = 2.0, 10.0
VERDICTS = ("sat", "unsat")


@dataclass(frozen=True)
class Task:
    family: str
    instance: Instance
    expected: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.family, self.instance.onnx, self.instance.vnnlib


@dataclass(frozen=True)
class Tool:
    name: str
    text: str  # As for `--solver`.
    options: dict[str, str]  # Further options, from the first pattern that matches FAMILY/ONNX.

    def solver(self, task: Task) -> Solver:
        place = f"{task.family}/{task.instance.onnx}"
        extra = next((words for pattern, words in self.options.items() if fnmatchcase(place, pattern)), "")
        return parse_solver(f"{self.text} {extra}")


@dataclass(frozen=True)
class Row:
    family: str
    onnx: str
    vnnlib: str
    tool: str
    limit: float
    answer: str
    seconds: float
    megabytes: float
    note: str

    @property
    def verdict(self) -> str | None:
        return self.answer if self.answer in VERDICTS else None


class Results:
    """The CSV file, which gains a row for each run."""

    def __init__(self, path: Path, limit: float) -> None:
        self._path, self._limit, self._lock = path, limit, threading.Lock()
        lines = csv.DictReader(io.StringIO(path.read_text(encoding="utf-8") if path.exists() else ""))
        try:
            rows = [Row(**{field.name: field.type(line[field.name]) for field in fields(Row)}) for line in lines]
        except KeyError, TypeError, ValueError:
            raise PropcError(f"{path} is not a file of this script's results") from None
        self._rows = {(row.family, row.onnx, row.vnnlib, row.tool, row.limit): row for row in rows}

    def get(self, task: Task, tool: str) -> Row | None:
        return self._rows.get((*task.key, tool, self._limit))

    def add(self, task: Task, row: Row) -> None:
        with self._lock:
            self._rows[(*task.key, row.tool, row.limit)] = row
            writer = csv.DictWriter(text := io.StringIO(), [field.name for field in fields(Row)], lineterminator="\n")
            writer.writeheader()
            writer.writerows(map(asdict, self._rows.values()))
            write_atomically({self._path: text.getvalue().encode()})


def sample(corpus: Path, families: list[str] | None, count: int, seed: int) -> Iterator[Task]:
    """A family's sample depends on no other family, and a larger one extends a smaller."""
    for family in families or sorted(path.parent.name for path in corpus.glob("*/instances.csv")):
        instances, published = read_instances(corpus / family / "instances.csv"), corpus / family / "expected.csv"
        rows = csv.reader(published.read_text(encoding="utf-8").splitlines() if published.exists() else [])
        expected = {(onnx, vnnlib): verdict for onnx, vnnlib, verdict in filter(None, rows)}
        random.Random(f"{seed} {family}").shuffle(instances)
        yield from (Task(family, one, expected.get((one.onnx, one.vnnlib), "")) for one in instances[:count])


def read_tools(peers: Path | None) -> dict[str, Tool]:
    try:
        tables = tomllib.loads(peers.read_text(encoding="utf-8")) if peers else {}
        tools = {name: Tool(name, table["solver"], table.get("options", {})) for name, table in tables.items()}
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise PropcError(f"cannot read {peers}: {error!r}", hint="each peer is a table with a `solver`") from None
    return {"propc": Tool("propc", f"{shlex.quote(str(PROPC))} verify", {}), **tools}


def unpacked(path: Path, folder: Path) -> Path:
    folder.mkdir()
    target = folder / path.name.removesuffix(".gz")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return target


def network_name(query: Path) -> str:
    """A 1.0 query declares none, and then any name serves."""
    with query.open(errors="replace") as lines:
        declared = (re.match(r"[^;]*\(declare-network\s+([^\s()]+)", line) for line in lines)
        return next((found[1] for found in declared if found), "N")


def run(tool: Tool, task: Task, limit: float) -> Row:
    """In a new folder, so that no tool finds a cache of an earlier run beside its inputs."""
    solver = tool.solver(task)
    with tempfile.TemporaryDirectory(prefix="families-") as name:
        scratch = Path(name)
        query = unpacked(task.instance.query, scratch / "query")
        networks = {
            network or network_name(query): unpacked(path, scratch / f"network{number}")
            for number, (network, path) in enumerate(task.instance.models.items())
        }
        try:
            command = guarded(solver.command(query, networks, limit, scratch), scratch)
        except PropcError as error:
            return Row(*task.key, tool.name, limit, "error", 0.0, 0.0, error.message)
        options = {"cwd": scratch, "env": os.environ | ONE_THREAD, "stdin": subprocess.DEVNULL}
        done = measure(*command, limit=limit + GRACE_SECONDS, stop=signal.SIGTERM, start_new_session=True, **options)
        answer = answer_in(solver.result(done.stdout, scratch)) or ("timeout" if done.seconds > limit else "error")
    last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2][:200]
    note = last_line if answer in ("error", "unknown") else ""
    return Row(*task.key, tool.name, limit, answer, round(done.seconds, 3), round(done.megabytes), note)


def warm_up(tool: Tool, task: Task) -> None:
    """Untimed, so that neither compiling nor a cold disk counts against a tool."""
    if tool.name == "propc":
        # Installing a peer compiled its bytecode, which an editable install leaves undone.
        for folder in (package := Path(propc.__file__).parent), *filter(Path.is_symlink, package.iterdir()):
            compileall.compile_dir(folder, quiet=2)
        measure(PROPC, "certify", EXAMPLES / "controller.prop", "--model", EXAMPLES / "controller.onnx")
    run(tool, task, WARM_UP_SECONDS)


def run_all(jobs: list[tuple[Tool, Task]], results: Results, limit: float, cores: list[int]) -> None:
    waiting, outcomes = iter(jobs), SimpleQueue()

    def lane(core: int) -> None:
        os.sched_setaffinity(0, {core})  # For this thread, and so for the processes that it starts.
        try:
            for tool, task in waiting:
                results.add(task, row := run(tool, task, limit))
                outcomes.put(row)
        except Exception as error:
            outcomes.put(error)

    for tool, task in {tool.name: (tool, task) for tool, task in reversed(jobs)}.values():
        warm_up(tool, task)
    for core in cores:
        threading.Thread(target=lane, args=(core,), daemon=True).start()
    for number in range(1, len(jobs) + 1):
        if isinstance(row := outcomes.get(), Exception):
            raise row
        place = f"{number}/{len(jobs)} {row.family} {Path(row.vnnlib).name}"
        print(f"{place} {row.tool}: {row.answer} in {row.seconds:.1f} s {row.note}", file=sys.stderr)


def solved(task: Task, row: Row | None) -> bool:
    return bool(row and row.verdict and row.seconds <= row.limit and task.expected in ("", row.verdict))


def time_ratios(tasks: list[Task], peer: str, results: Results) -> list[float]:
    pairs = ((task, results.get(task, "propc"), results.get(task, peer)) for task in tasks)
    return [b.seconds / a.seconds for task, a, b in pairs if solved(task, a) and solved(task, b)]


def table_line(title: str, tasks: list[Task], tools: list[str], results: Results) -> list[str]:
    cells = [title, str(len(tasks))]
    for tool in tools:
        rows = [(task, row) for task in tasks if (row := results.get(task, tool))]
        wrong = sum(bool(row.verdict) and task.expected not in ("", row.verdict) for task, row in rows)
        count = f"{sum(solved(*pair) for pair in rows)}{'' if len(rows) == len(tasks) else f' of {len(rows)}'}"
        cells.append(f"{count} ({wrong} wrong)" if wrong else count)
    for peer in tools[1:]:
        ratios = time_ratios(tasks, peer, results)
        cells.append(f"{statistics.geometric_mean(ratios):.1f} ({len(ratios)})" if ratios else "-")
    return cells


def print_table(tasks: list[Task], tools: list[str], results: Results) -> None:
    tools = [tool for tool in tools if tool == "propc" or any(results.get(task, tool) for task in tasks)]
    header = ["Family", "Instances", *tools, *(f"{peer} / propc" for peer in tools[1:])]
    lines = [header, ["---"] * len(header)]
    for family in dict.fromkeys(task.family for task in tasks):
        lines.append(table_line(family, [task for task in tasks if task.family == family], tools, results))
    lines.append(table_line("All", tasks, tools, results))
    print(*(f"| {' | '.join(cells)} |" for cells in lines), sep="\n")
    print("\nInstances solved, then the geometric mean of the time ratio on those (how many) that both solve.")
    for tool in tools:
        peak = max((row.megabytes for task in tasks if (row := results.get(task, tool))), default=0)
        print(f"{tool}: at most {peak:.0f} MB")
        if tool == "propc":
            record("families megabytes", peak)
    if means := [statistics.geometric_mean(r) for peer in tools[1:] if (r := time_ratios(tasks, peer, results))]:
        own, *others = (sum(solved(task, results.get(task, tool)) for task in tasks) for tool in tools)
        record("families lead", own - max(others)), record("families ratio", min(means))
    for task in tasks:
        said = {tool: row.verdict for tool in tools if (row := results.get(task, tool)) and row.verdict}
        if len({*said.values(), task.expected} - {""}) > 1:
            print(f"contradiction: {' '.join(task.key)}: expected {task.expected or 'nothing'}, and got {said}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = {"type": lambda text: text.split(","), "metavar": "A,B"}
    parser.add_argument("corpus", type=Path, help="a folder of families, each with an instances.csv")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the CSV file to extend")
    parser.add_argument("--peers", type=Path, help="a TOML file of the other verifiers")
    parser.add_argument("--tools", **names, help="run only these; the table still shows all")
    parser.add_argument("--families", **names)
    parser.add_argument("-n", "--count", type=int, default=4, help="instances a family")
    parser.add_argument("--limit", type=float, default=30.0, help="seconds for a whole process")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lanes", type=int, default=1, help="runs at a time, each on a core of its own")
    parser.add_argument("--again", action="store_true", help="replace the chosen tools' earlier results")
    given, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if not (1 <= given.lanes <= len(cores) and given.count > 0 and given.limit > 0):
        parser.error(f"--lanes must be from 1 to {len(cores)}, and --count and --limit positive")
    tools, results = read_tools(given.peers), Results(given.output, given.limit)
    if unknown := set(given.tools or ()) - tools.keys():
        parser.error(f"there is no tool {min(unknown)}; choose from {', '.join(tools)}")
    if not (tasks := list(sample(given.corpus, given.families, given.count, given.seed))):
        parser.error(f"{given.corpus} holds no family")
    chosen = [tools[name] for name in given.tools or tools]
    jobs = [(tool, task) for task in tasks for tool in chosen if given.again or not results.get(task, tool.name)]
    run_all(jobs, results, given.limit, cores[: given.lanes])
    print_table(tasks, list(tools), results)


if __name__ == "__main__":
    try:
        main()
    except (PropcError, OSError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes")
