"""The commands that answer as a VNN-LIB solver does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from propc.cli.options import (
    ATTACK,
    CLUSTER,
    JOBS,
    Opener,
    deadline,
    model_option,
    takes_search_options,
    takes_spec,
)
from propc.cli.paths import INPUT, INPUT_TEXT, OUTPUT, OUTPUT_FOLDER
from propc.speclang.errors import PropcError

if TYPE_CHECKING:
    from propc.api import Specification
    from propc.runtime.search.options import Options

_LOWEST_OPSET = 7  # ONNX Runtime promises nothing for older ones.
_NEED_NO_RULE = ("Constant", "ConstantOfShape", "Identity", "Shape", "Size")  # The importer folds these away.


@click.command()
@takes_spec
@model_option("--network", True, "The ONNX network. Repeat it, with names, for a query of several.")
@click.option("--timeout", type=float, help="In seconds. By default there is none.")
@click.option(
    "--serialise-assignments",
    "--assignments",
    "folder",
    type=OUTPUT_FOLDER,
    help="Write a witness to this folder, as a TensorProto for each variable, and not to stdout.",
)
@takes_search_options
def verify(
    open_spec: Opener, models: dict[str, str], timeout: float | None, folder: Path | None, options: Options
) -> None:
    """Answer the VNN-LIB query SPEC with sat, unsat, unknown or timed-out."""
    from propc.api import run_search
    from propc.queries import check_assignment_folder, serialise_assignment, solver_notes, solver_output

    def open_and_check() -> Specification:
        spec = open_spec()
        if folder:
            check_assignment_folder(spec, folder)
        return spec

    report = run_search(open_and_check, models, deadline(timeout), replace(options, is_query=True), True)
    if folder:
        serialise_assignment(report, folder)
    click.echo(solver_output(report, with_witness=not folder))
    for note in solver_notes(report):
        click.echo(note, err=True)


@click.command()
@click.argument("instances", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, required=True, help="The CSV file of results.")
@click.option("--timeout", type=float, help="Seconds for each instance, in place of the list's own.")
@ATTACK
@JOBS
@CLUSTER
@click.option("--memory", type=float, metavar="GIB", help="The most that an instance may take. By default, its share.")
@click.option("--restart", is_flag=True, help="Decide every instance again, even after an interrupted run.")
def suite(instances: Path, output: Path, **settings: Any) -> None:
    """Answer every query in INSTANCES, a CSV file of onnx,vnnlib,timeout. An interrupted run resumes."""
    from propc.suites.running import Settings, run_suite

    clock = deadline(None)
    verdicts = run_suite(instances, output, Settings(**settings))
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())
    click.echo(f"{len(verdicts)} instance(s) in {clock.elapsed:.1f} s: {counts}")


@click.command()
@click.argument("onnx", type=INPUT_TEXT)
@click.argument("vnnlib", type=INPUT_TEXT)
@click.argument("result", type=OUTPUT)
@click.argument("timeout", type=float)
def vnncomp(onnx: str, vnnlib: str, result: Path, timeout: float) -> None:
    """Answer one instance in VNN-COMP's result file. ONNX is a file, or a list of names and files."""
    from propc.queries import run_instance, solver_notes

    for note in solver_notes(run_instance(onnx, vnnlib, result, deadline(timeout))):
        click.echo(note, err=True)


def _opset_versions() -> list[str]:
    """The importer reads every opset, so the range is that of the installed ONNX Runtime, which replays witnesses."""
    import onnx
    from onnx import helper

    from propc.compiler.onnx_head import IR_VERSION, batch_of
    from propc.compiler.onnx_io import Session

    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [batch_of("x", 1)], [batch_of("y", 1)])
    for highest in range(onnx.defs.onnx_opset_version(), _LOWEST_OPSET, -1):
        with suppress(PropcError):
            Session(
                helper.make_model(graph, opset_imports=[helper.make_opsetid("", highest)], ir_version=IR_VERSION), ""
            )
            return [str(_LOWEST_OPSET), str(highest)]
    raise PropcError("ONNX Runtime loads no model")


def _operators() -> list[str]:
    from propc.compiler.onnx_import.moves import MOVED
    from propc.compiler.onnx_import.walk import RULES

    return sorted({*RULES, *MOVED, *_NEED_NO_RULE})


def _element_types() -> list[str]:
    from propc.speclang.spec import ARITHMETICS

    return list(ARITHMETICS)


_CAPABILITIES: dict[str, tuple[str, Callable[[], list[str]]]] = {
    "--onnx-opset-versions": ("The lowest and the highest opset.", _opset_versions),
    "--onnx-element-types": ("The types that a query may declare.", _element_types),
    "--onnx-operators": ("The operators that a model may use.", _operators),
    "--vnnlib-versions": ("The lowest and the highest version.", lambda: ["1.0", "2.0"]),
    "--hidden-node-theories": ("Hidden tensors.", lambda: ["NH", "H"]),
    "--multiple-input-output-theories": ("Several inputs and outputs.", lambda: ["SIO", "MIO"]),
    "--multiple-network-theories": ("Several networks.", lambda: ["SNET", "MENET", "MINET", "MNET"]),
    "--multiple-node-comparison-theories": ("Comparisons across tensors.", lambda: ["SNC", "MNC"]),
    "--arithmetic-complexity-theories": ("What an assertion may compute.", lambda: ["BND", "OUTC", "LIN"]),
    "--optimised-disjunctive-reasoning": ("Whether `or` is handled without multiplying out.", lambda: ["true"]),
    "--serialise-assignments": ("Whether `verify` takes this option.", lambda: ["true"]),
}
# The standard's own example spells this flag otherwise.
_SPELLINGS = {"--multiple-input-output-theories": ["--multiple-inputs-output-theories"]}


@click.command(
    params=[
        click.Option([flag, *_SPELLINGS.get(flag, [])], is_flag=True, help=purpose)
        for flag, (purpose, _) in _CAPABILITIES.items()
    ]
)
def supports(**flags: bool) -> None:
    """Report one capability, as the VNN-LIB standard lays down."""
    asked = [f"--{name.replace('_', '-')}" for name, is_set in flags.items() if is_set]
    if len(asked) != 1:
        raise click.UsageError("give one capability")
    click.echo("\n".join(_CAPABILITIES[asked[0]][1]()))


COMMANDS = [verify, supports, suite, vnncomp]
