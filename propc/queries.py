"""Answers in the words of VNN-LIB solvers, for one query or a list of them."""

import ast
import csv
import io
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from propc.api import Specification, load, run_search
from propc.notes import solver_notes
from propc.progress import bar
from propc.report import Report
from propc.runtime.clock import Deadline
from propc.runtime.search.decide import Options
from propc.speclang.datasets import csv_rows
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, read_bytes, write_atomically
from propc.speclang.numbers import Floats

_ANSWERS = {"certified": "unsat", "violated": "sat", "unknown": "unknown", "timeout": "timeout"}
_SAVE_SECONDS = 2.0


def solver_output(report: Report, with_witness: bool = True) -> str:
    """The answer, and after `sat` the witness in the format of the query's version."""
    lines, witness = [_ANSWERS[report.outcome].replace("timeout", "timed-out")], report.counterexample
    if witness is None or not with_witness:
        return lines[0]
    if not (report.source and report.source.vnnlib_version == 2):
        pairs = (
            f"({name}_{k} {value!r})" for name, values in _assignment(report) for k, value in enumerate(values.tolist())
        )
        return "sat\n(" + "\n ".join(pairs) + ")"
    for name, values in _assignment(report):
        lines.append(f"{name} {report.source.arithmetic} [{','.join(map(str, values.shape))}]")
        lines += [np.format_float_positional(value, trim="0") for value in values.flat]  # 2.0 has no exponents.
    return "\n".join(lines)


def _assignment(report: Report) -> Iterator[tuple[str, Floats]]:
    """The witness's tensors as a 2.0 query declares them, or else the flat X and Y."""
    if (witness := report.counterexample) is None:
        return
    if not (report.source and report.source.vnnlib_version == 2):
        yield from (("X", witness.model_input), ("Y", witness.model_output))
        return
    signature, sides = witness.signature, (iter(witness.model_input), iter(witness.model_output))
    for run in range(len(signature.runs)):
        for tensors, side in zip((signature.inputs, signature.outputs), sides, strict=True):
            for tensor in (tensor for tensor in tensors if tensor.run == run):
                yield tensor.name, np.fromiter(side, np.float64, tensor.size).reshape(tensor.shape)


def serialise_assignment(report: Report, folder: Path) -> None:
    """After `sat`, a TensorProto for each variable. ONNX has no `real`, so that is written as float64."""
    dtype = np.float32 if report.source and report.source.arithmetic == "float32" else np.float64
    files = {
        folder / f"{name}.pb": numpy_helper.from_array(values.astype(dtype), name).SerializeToString()
        for name, values in _assignment(report)
    }
    if files:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise PropcError(f"cannot make {folder}: {getattr(error, 'strerror', None) or error}") from error
        write_atomically(files)


@dataclass(frozen=True, slots=True)
class Instance:
    """A row of a competition's list. `onnx` and `vnnlib` are as written there."""

    onnx: str
    vnnlib: str
    models: Mapping[str, Path]  # A lone model has no name.
    query: Path
    timeout: float | None

    @staticmethod
    def within(folder: Path, onnx: str, vnnlib: str, timeout: float | None) -> "Instance":
        def located(name: str) -> Path:
            # Published lists leave out the `.gz` of files that are stored packed.
            file = folder / name
            packed = Path(f"{file}.gz")
            return packed if not os.path.exists(file) and os.path.exists(packed) else file  # noqa: PTH110

        try:
            named = ast.literal_eval(onnx) if onnx.startswith("[(") else [("", onnx)]
            models = {str(name): located(file) for name, file in named}
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            raise PropcError("expected a list such as [('f', 'a.onnx'), ('g', 'b.onnx')]") from None
        return Instance(onnx, vnnlib, models, located(vnnlib), timeout)

    def decide(self, deadline: Deadline, attack: bool) -> Report:
        models = dict(self.models)

        def open_spec() -> Specification:
            spec = load(self.query)
            # Unlike the standard's command line, a list also names the file of each `equal-to` network.
            for run in spec.compiled.properties[0].signature.runs:
                both = run.name != run.model and run.name in models and run.model in models
                if both and run.name and read_bytes(models[run.name]) == read_bytes(models[run.model]):
                    del models[run.name]
            return spec

        return run_search(open_spec, models, deadline, Options(attack, is_query=True), False)


def run_instance(onnx: str, vnnlib: str, result: Path, deadline: Deadline) -> Report:
    """Writes VNN-COMP's result file, which says `error` until there is an answer."""
    inputs: list[StrPath] = [onnx, vnnlib]
    try:
        instance = Instance.within(Path(), onnx, vnnlib, None)
        inputs += [instance.query, *instance.models.values()]
    finally:
        write_atomically({result: b"error\n"}, inputs)
    report = instance.decide(deadline, attack=True)
    text = solver_output(report) if report.counterexample else _ANSWERS[report.outcome]
    write_atomically({result: f"{text}\n".encode()}, inputs)
    return report


def read_instances(path: Path) -> list[Instance]:
    instances: list[Instance] = []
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
        try:
            instances.append(Instance.within(path.parent, cells[0], cells[1], timeout))
        except PropcError as error:
            raise PropcError(f"{path}:{line}: {error.message}") from None
    if not instances:
        raise PropcError(f"{path} lists no instance")
    return instances


def run_suite(listing: Path, results: Path, timeout: float | None, attack: bool) -> list[str]:
    """Decide every instance, saving the results as they come. Returns the verdicts."""
    from propc.runtime.bounds.box_bounds import load_kernel
    from propc.runtime.checker.chains import load_loops

    instances, verdicts, table = read_instances(listing), [], io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["onnx", "vnnlib", "verdict", "seconds"])

    def save() -> Deadline:
        write_atomically({results: table.getvalue().encode()}, [listing])
        return Deadline(_SAVE_SECONDS)

    next_save = save()
    load_kernel()
    load_loops()
    try:
        with bar(len(instances), unit="instance") as shown:
            for instance in instances:
                deadline = Deadline(instance.timeout if timeout is None else timeout)
                try:
                    report = instance.decide(deadline, attack)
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
