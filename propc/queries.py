"""Answers in the words of VNN-LIB solvers, for one query or a list of them."""

import ast
import csv
import io
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from propc.api import load, run_search
from propc.compiler.system import ModelSources
from propc.notes import solver_notes
from propc.progress import bar
from propc.report import Report
from propc.runtime.clock import Deadline
from propc.runtime.search.decide import Options
from propc.speclang.datasets import csv_rows
from propc.speclang.errors import PropcError
from propc.speclang.files import write_atomically

_ANSWERS = {"certified": "unsat", "violated": "sat", "unknown": "unknown", "timeout": "timeout"}
_SAVE_SECONDS = 2.0


def solver_output(report: Report) -> str:
    """The answer, and after `sat` the witness in the format of the query's version."""
    lines, witness = [_ANSWERS[report.outcome].replace("timeout", "timed-out")], report.counterexample
    if witness is None:
        return lines[0]
    sides = witness.model_input.tolist(), witness.model_output.tolist()
    if not (report.source and report.source.vnnlib_version == 2):
        pairs = (
            f"({letter}_{k} {value!r})"
            for letter, side in zip("XY", sides, strict=True)
            for k, value in enumerate(side)
        )
        return "sat\n(" + "\n ".join(pairs) + ")"
    signature, values = witness.signature, list(map(iter, sides))
    for run in range(len(signature.runs)):
        for tensors, side in zip((signature.inputs, signature.outputs), values, strict=True):
            for tensor in (tensor for tensor in tensors if tensor.run == run):
                lines.append(f"{tensor.name} {report.source.arithmetic} [{','.join(map(str, tensor.shape))}]")
                lines += [repr(next(side)) for _ in range(tensor.size)]
    return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class _Instance:
    onnx: str
    vnnlib: str
    models: ModelSources
    query: Path
    timeout: float | None


def _instances(path: Path) -> list[_Instance]:
    def located(name: str) -> Path:
        # Published lists leave out the `.gz` of files that are stored packed.
        file = path.parent / name
        packed = Path(f"{file}.gz")
        return packed if not os.path.exists(file) and os.path.exists(packed) else file  # noqa: PTH110

    instances: list[_Instance] = []
    for line, cells in csv_rows(path):
        if not instances and [cell.lower() for cell in cells[:2]] == ["onnx", "vnnlib"]:
            continue
        hint = "each row is `onnx,vnnlib,timeout`, with commas and a time-out in seconds"
        if len(cells) not in (2, 3) or not all(cells):
            raise PropcError(
                f"{path}:{line}: expected 2 or 3 filled columns, and found {sum(map(bool, cells))}", hint=hint
            )
        try:
            timeout = float(cells[2]) if cells[2:] else None
            Deadline(timeout)
        except (ValueError, PropcError):
            raise PropcError(f"{path}:{line}: {cells[2]!r} is not a number of seconds", hint=hint) from None
        models: ModelSources = located(cells[0])
        if cells[0].startswith("[("):
            try:
                models = {str(name): located(file) for name, file in ast.literal_eval(cells[0])}
            except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                raise PropcError(f"{path}:{line}: expected a list such as [('f', 'a.onnx'), ('g', 'b.onnx')]") from None
        instances.append(_Instance(cells[0], cells[1], models, located(cells[1]), timeout))
    if not instances:
        raise PropcError(f"{path} lists no instance")
    return instances


def run_suite(listing: Path, results: Path, timeout: float | None, attack: bool) -> list[str]:
    """Decide every instance, saving the results as they come. Returns the verdicts."""
    from propc.runtime.bounds.box_bounds import load_kernel

    instances, verdicts, table = _instances(listing), [], io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["onnx", "vnnlib", "verdict", "seconds"])

    def save() -> Deadline:
        write_atomically({results: table.getvalue().encode()}, [listing])
        return Deadline(_SAVE_SECONDS)

    next_save = save()
    load_kernel()
    try:
        with bar(len(instances), unit="instance") as shown:
            for instance in instances:
                deadline = Deadline(instance.timeout if timeout is None else timeout)
                try:
                    report = run_search(
                        partial(load, instance.query), instance.models, deadline, Options(attack, True), False
                    )
                    verdicts.append(_ANSWERS[report.outcome])
                    notes = [note for note in solver_notes(report) if note.startswith("warning")]
                except PropcError as error:
                    verdicts.append("error")
                    notes = [f"error: {error}"]
                writer.writerow([instance.onnx, instance.vnnlib, verdicts[-1], f"{deadline.elapsed:.4f}"])
                for note in notes:
                    shown.write(note, file=sys.stderr)
                shown.update()
                next_save = save() if next_save.passed else next_save
    finally:
        save()
    return verdicts
