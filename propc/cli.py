"""The command line. Each command imports what it needs, so that none pays for another's libraries."""

from __future__ import annotations

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from propc import __version__
from propc.runtime.clock import DEFAULT_TIMEOUT, Deadline
from propc.speclang.errors import PropcError

if TYPE_CHECKING:
    from propc.api import Specification

VIOLATED, BAD_INPUT, UNDECIDED = 1, 2, 3

Opener = Callable[[], "Specification"]
Command = Callable[..., None]

_FILE = click.Path(path_type=Path)
_SEMANTICS = click.option(
    "--output-semantics",
    type=click.Choice(["unsafe", "safe"]),
    default="unsafe",
    show_default=True,
    help="Whether a VNN-LIB file's output assertions describe the bad case or the good one.",
)
_ARITHMETIC = click.option(
    "--arithmetic", type=click.Choice(["real", "float32", "float64"]), help="What a proof must cover."
)
_ATTACK = click.option("--attack/--no-attack", default=True, help="Without the attack, bounds alone decide.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except PropcError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(UNDECIDED)


def _pairs(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """`NAME=VALUE` options. A model may come without a name."""
    pairs: dict[str, str] = {}
    for text in values:
        name, equals, value = text.partition("=")
        if option.name == "models" and (not equals or os.path.exists(text)):  # noqa: PTH110
            name, value = "", text
        elif not (name and value):
            raise click.BadParameter(f"expected {option.metavar}, not {text!r}")
        if name.strip() in pairs:
            raise click.BadParameter(f"`{name}` is given twice" if name else "several models need names: NAME=FILE")
        pairs[name.strip()] = value
    return pairs


def _models(flag: str, required: bool, purpose: str) -> Callable[[Command], Command]:
    return click.option(
        flag, "models", multiple=True, required=required, callback=_pairs, metavar="[NAME=]FILE", help=purpose
    )


def _takes_spec(command: Command) -> Command:
    """Adds SPEC and its options, and hands the command a function that loads it."""

    @click.argument("spec", type=_FILE)
    @click.option("-D", "defines", multiple=True, callback=_pairs, metavar="NAME=VALUE", help="Set a `param`.")
    @click.option(
        "--data", multiple=True, callback=_pairs, metavar="NAME=FILE", help="Bind `data` to a .npy or .csv file."
    )
    @click.option(
        "--property", "properties", multiple=True, metavar="NAME", help="Take only this property. Repeatable."
    )
    @_ARITHMETIC
    @_SEMANTICS
    @wraps(command)
    def with_spec(spec: Path, **options: Any) -> None:
        from propc.api import load

        names = ("defines", "data", "properties", "arithmetic", "output_semantics")
        command(partial(load, spec, **{name: options.pop(name) for name in names}), **options)

    return with_spec


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def commands() -> None:
    """Compile specifications of neural networks, and prove or refute them.

    \b
    Exit codes: 0 done or certified, 1 violated, 2 bad input, 3 unknown or out of time.
    """


@commands.command("compile")
@_takes_spec
@click.option("-o", "--output", type=_FILE, required=True, help="An .onnx, .npz or .vnnlib file.")
@_models("--model", False, "Check the spec against this network and, in an .onnx output, put it before the head.")
@click.option("--vnnlib-version", type=click.Choice(["1", "1.0", "2", "2.0"]), help="By default, the lowest that fits.")
@click.option("--check-torch", is_flag=True, help="Compare the torch head with the spec as well.")
def compile_command(
    open_spec: Opener, output: Path, models: dict[str, str], vnnlib_version: str | None, check_torch: bool
) -> None:
    """Compile SPEC to an ONNX graph, to matrices or to VNN-LIB."""
    from propc.compiler.lint import emptiness

    spec, version = open_spec(), int(vnnlib_version[0]) if vnnlib_version else None
    written = spec.save(output, models or None, vnnlib_version=version, check_torch=check_torch)
    if empty := next(filter(None, (emptiness(prop) for prop in spec.compiled.properties if not prop.family)), None):
        click.echo(f"warning: {empty}", err=True)
    click.echo("\n".join(f"wrote {name}" for name in written))


@commands.command()
@click.argument("query", type=_FILE)
@click.option("-o", "--output", type=_FILE, help="By default, the text goes to stdout.")
@_ARITHMETIC
@_SEMANTICS
def vnnlib2prop(query: Path, output: Path | None, arithmetic: Any, output_semantics: Any) -> None:
    """Translate the VNN-LIB file QUERY to a readable .prop spec."""
    from propc.compiler.passes import simplify_spec
    from propc.speclang.files import read_source, write_atomically
    from propc.speclang.spec_printer import format_spec
    from propc.speclang.vnnlib import parse_vnnlib

    spec = parse_vnnlib(read_source(query), output_semantics).with_arithmetic(arithmetic)
    text = format_spec(simplify_spec(spec))
    if output:
        write_atomically({output: text.encode()}, [query])
    else:
        click.echo(text, nl=False)


@commands.command()
@_takes_spec
@_models("--model", False, "Check that the spec fits this network.")
def lint(open_spec: Opener, models: dict[str, str]) -> None:
    """Look for mistakes in SPEC. Exits 2 for an error, and 0 for warnings alone."""
    findings = open_spec().lint(models or None)
    counts = Counter(finding.severity for finding in findings)
    click.echo(
        "".join(f"{finding}\n\n" for finding in findings)
        + f"{counts['error']} error(s), {counts['warning']} warning(s)"
    )
    sys.exit(BAD_INPUT if counts["error"] else 0)


@commands.command()
@_takes_spec
@_models("--model", True, "The ONNX network. Repeat it, with names, for a spec of several.")
@click.option("--timeout", type=float, default=DEFAULT_TIMEOUT, show_default=True, help="In seconds; `inf` for none.")
@_ATTACK
def certify(open_spec: Opener, models: dict[str, str], timeout: float, attack: bool) -> None:
    """Prove that a network meets SPEC, or show a counterexample."""
    from propc.api import run_search
    from propc.runtime.search.decide import Options

    report = run_search(open_spec, models, _deadline(timeout), Options(attack), True)
    click.echo(report)
    sys.exit({"certified": 0, "violated": VIOLATED}.get(report.outcome, UNDECIDED))


@commands.command()
@_takes_spec
@_models("--network", True, "The ONNX network. Repeat it, with names, for a query of several.")
@click.option("--timeout", type=float, help="In seconds. By default there is none.")
@_ATTACK
def verify(open_spec: Opener, models: dict[str, str], timeout: float | None, attack: bool) -> None:
    """Answer the VNN-LIB query SPEC with sat, unsat, unknown or timed-out."""
    from propc.api import run_search
    from propc.queries import solver_notes, solver_output
    from propc.runtime.search.decide import Options

    report = run_search(open_spec, models, _deadline(timeout), Options(attack, is_query=True), True)
    click.echo(solver_output(report))
    for note in solver_notes(report):
        click.echo(note, err=True)


@commands.command()
@click.argument("instances", type=_FILE)
@click.option("-o", "--output", type=_FILE, required=True, help="The CSV file of results.")
@click.option("--timeout", type=float, help="Seconds for each instance, in place of the list's own.")
@_ATTACK
def suite(instances: Path, output: Path, timeout: float | None, attack: bool) -> None:
    """Answer every query in INSTANCES, a CSV file of onnx,vnnlib,timeout."""
    from propc.queries import run_suite

    clock = Deadline(timeout)
    gc.enable()
    verdicts = run_suite(instances, output, timeout, attack)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())
    click.echo(f"{len(verdicts)} instance(s) in {clock.elapsed:.1f} s: {counts}")


def _deadline(timeout: float | None) -> Deadline:
    """Counted from the start of the command, imports included."""
    gc.enable()
    return Deadline(timeout, click.get_current_context().find_root().obj)


def main() -> None:
    # Reading a spec makes many small objects and no cycles, so collecting would only cost time.
    gc.disable()
    try:
        commands(obj=monotonic(), prog_name="propc")
    except SystemExit as stop:
        # A job that overran its deadline may still be running, and must not hold up the exit.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(stop.code if isinstance(stop.code, int) else 0)
