"""The commands that translate or examine a spec."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from propc.cli.options import (
    ARITHMETIC,
    BAD_INPUT,
    SEMANTICS,
    Opener,
    model_option,
    takes_spec,
)
from propc.cli.paths import INPUT, OUTPUT


@click.command("compile")
@takes_spec
@click.option("-o", "--output", type=OUTPUT, required=True, help="An .onnx, .npz or .vnnlib file.")
@model_option("--model", False, "Check the spec against this network and, in an .onnx output, put it before the head.")
@click.option("--vnnlib-version", type=click.Choice(["1", "1.0", "2", "2.0"]), help="By default, the lowest that fits.")
@click.option("--check-torch", is_flag=True, help="Compare the torch head with the spec as well.")
def compile_command(
    open_spec: Opener, output: Path, models: dict[str, str], vnnlib_version: str | None, check_torch: bool
) -> None:
    """Compile SPEC to an ONNX graph, to matrices or to VNN-LIB."""
    from propc.compiler.lint import emptiness

    spec, version = open_spec(), int(vnnlib_version[0]) if vnnlib_version else None
    written = spec.save(output, models or None, vnnlib_version=version, check_torch=check_torch)
    plain_properties = (prop for prop in spec.compiled.properties if not prop.family)
    if empty := next(filter(None, (emptiness(prop, exactly=True) for prop in plain_properties)), None):
        click.echo(f"warning: {empty}", err=True)
    click.echo("\n".join(f"wrote {name}" for name in written))


@click.command()
@click.argument("query", type=INPUT)
@click.option("-o", "--output", type=OUTPUT, help="By default, the text goes to stdout.")
@ARITHMETIC
@SEMANTICS
def vnnlib2prop(query: Path, output: Path | None, arithmetic: Any, output_semantics: Any) -> None:
    """Translate the VNN-LIB file QUERY to a readable .prop spec."""
    from propc.compiler.passes import simplify_spec
    from propc.speclang.files import read_source, write_atomically
    from propc.speclang.spec_printer import format_spec
    from propc.speclang.vnnlib import parse_vnnlib

    spec = parse_vnnlib(read_source(query), output_semantics).with_arithmetic(arithmetic)
    text = format_spec(simplify_spec(spec))
    if output:
        write_atomically({output: text.encode()})
    else:
        click.echo(text, nl=False)


@click.command()
@takes_spec
@model_option("--model", False, "Check that the spec fits this network.")
def lint(open_spec: Opener, models: dict[str, str]) -> None:
    """Look for mistakes in SPEC. Exits 2 for an error, and 0 for warnings alone."""
    findings = open_spec().lint(models or None)
    counts = Counter(finding.severity for finding in findings)
    click.echo(
        "".join(f"{finding}\n\n" for finding in findings)
        + f"{counts['error']} error(s), {counts['warning']} warning(s)"
    )
    sys.exit(BAD_INPUT if counts["error"] else 0)


COMMANDS = [compile_command, vnnlib2prop, lint]
