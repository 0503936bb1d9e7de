"""Answers in the words of VNN-LIB solvers."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from propc.api import Specification, load, run_search
from propc.compiler.onnx_io import read_onnx
from propc.report import Report
from propc.runtime.clock import Deadline
from propc.runtime.search.options import Options
from propc.speclang.errors import PropcError
from propc.speclang.files import StrPath, check_writable, make_folder, protecting, write_atomically
from propc.speclang.numbers import Floats
from propc.suites.instances import Instance

ANSWERS = {"certified": "unsat", "violated": "sat", "unknown": "unknown", "timeout": "timeout"}


def solver_notes(report: Report) -> Iterator[str]:
    if empty := [prop.name for prop in report.properties if prop.is_empty]:
        yield f"warning: the input region of `{empty[0]}` is empty, so nothing in it is unsafe"
    if report.certified:
        yield from (f"note: the proof is checked, and {text}" for text in report.coverage)
    if report.outcome == "unknown":
        yield f"note: unknown, because {next(r.reason for r in report.requirements if r.reason)}"


def solver_output(report: Report, with_witness: bool = True) -> str:
    """The answer, and after `sat` the witness in the format of the query's version."""
    lines, witness = [ANSWERS[report.outcome].replace("timeout", "timed-out")], report.counterexample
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
        _assignment_file(folder, name): numpy_helper.from_array(values.astype(dtype), name).SerializeToString()
        for name, values in _assignment(report)
    }
    if files:
        make_folder(folder)
        with protecting(report.inputs):
            write_atomically(files)


def check_assignment_folder(spec: Specification, folder: Path) -> None:
    """Refuse before the search what `serialise_assignment` would after it."""
    names = ["X", "Y"]
    if spec.source and spec.source.vnnlib_version == 2:
        signature = spec.compiled.properties[0].signature
        names = [tensor.name for tensor in (*signature.inputs, *signature.outputs)]
    if os.path.isdir(folder):  # noqa: PTH112
        check_writable(_assignment_file(folder, name) for name in names)


def _assignment_file(folder: Path, variable: str) -> Path:
    return folder / f"{variable}.pb"


def decide_query(query: StrPath, networks: Mapping[str, StrPath], deadline: Deadline, attack: bool) -> Report:
    """For an instance of a competition's list."""
    models = dict(networks)

    def open_spec() -> Specification:
        spec = load(query)
        # Unlike the standard's command line, a list also names the file of each `equal-to` network.
        for run in spec.compiled.properties[0].signature.runs:
            both = run.name != run.model and run.name in models and run.model in models
            if both and run.name and read_onnx(models[run.name]) == read_onnx(models[run.model]):
                del models[run.name]
        return spec

    return run_search(open_spec, models, deadline, Options(attack, is_query=True), False)


def run_instance(onnx: str, vnnlib: str, result: Path, deadline: Deadline) -> Report:
    """Writes VNN-COMP's result file, which says `error` until there is an answer."""
    try:
        instance = Instance.within(Path(), onnx, vnnlib, None)
    except PropcError:
        write_atomically({result: b"error\n"})
        raise
    with protecting(instance.files):
        write_atomically({result: b"error\n"})
        report = decide_query(instance.query, instance.models, deadline, attack=True)
        text = solver_output(report) if report.counterexample else ANSWERS[report.outcome]
        write_atomically({result: f"{text}\n".encode()})
    return report
