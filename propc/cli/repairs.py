"""The command that repairs a network."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from propc.cli.options import UNDECIDED, deadline, spec_options
from propc.cli.outputs import Outputs, takes_outputs
from propc.cli.paths import INPUT, OUTPUT
from propc.runtime.clock import DEFAULT_TIMEOUT
from propc.speclang.errors import PropcError


@click.command()
@click.argument("specs", type=INPUT, nargs=-1, required=True)
@spec_options
@click.option("--model", type=INPUT, required=True, help="The ONNX network. It is never changed.")
@click.option("-o", "--output", type=OUTPUT, required=True, help="Where the repaired network goes.")
@click.option("--domain", type=INPUT, help="A spec whose input range is where the behaviour should be kept.")
@click.option(
    "--samples", type=INPUT, help="Keep the behaviour on these inputs: a .npy or .csv file with one in each row."
)
@click.option(
    "--decision",
    type=click.Choice(["argmax", "argmin", "none"]),
    default="none",
    help="The choice to preserve. Without one, the scores and their order are.",
)
@click.option("--timeout", type=float, default=DEFAULT_TIMEOUT, show_default=True, help="In seconds; `inf` for none.")
@takes_outputs
def repair(
    specs: Sequence[Path],
    model: Path,
    output: Path,
    timeout: float,
    outputs: Outputs,
    properties: Sequence[str],
    **options: Any,
) -> None:
    """Change a network's weights until it provably meets SPECS."""
    from propc import repairing
    from propc.api import load
    from propc.speclang.files import format_suffix

    clock, own = deadline(timeout), {name: options.pop(name) for name in ("domain", "samples", "decision")}

    def opened(path: Path) -> Any:
        """Each option goes to the specs of its own format, unless there is none."""
        formats = {"defines": ".prop", "data": ".prop", "output_semantics": ".vnnlib"}
        others = set(map(format_suffix, specs)) - {format_suffix(path)}
        return load(path, **{name: value for name, value in options.items() if formats.get(name) not in others})

    loaded = list(map(opened, specs))
    for name in set(properties).difference(*(spec.properties for spec in loaded)):
        raise PropcError(f"no spec has a property `{name}`")
    for spec in loaded:
        spec.compiled = spec.compiled.select(set(properties) & set(spec.properties))
    chosen = [spec for spec in loaded if not properties or set(properties) & set(spec.properties)]
    work = clock.within()
    result = repairing.run_repair(chosen, model, output, work, outputs.timer(work).watch, progress=True, **own)
    click.echo(result)
    outputs.write(result.report, clock, result)
    sys.exit(0 if result.repaired else UNDECIDED)


COMMANDS = [repair]
