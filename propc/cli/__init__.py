"""The command line. Each command imports what it needs, so that none pays for another's libraries."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress
from time import monotonic

import click

from propc import __version__
from propc.cli import leaves, proofs, repairs, solver, specs
from propc.cli.options import BAD_INPUT, UNDECIDED
from propc.cli.paths import guard_files
from propc.speclang.errors import PropcError

_ALL = [*specs.COMMANDS, *proofs.COMMANDS, *repairs.COMMANDS, *solver.COMMANDS, leaves.leaves]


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


@click.group(cls=_Commands, commands=_ALL, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
@click.version_option(__version__, "--name", message="propc", help="Show the solver's name and exit.")
def commands() -> None:
    """Compile specifications of neural networks, and prove or refute them.

    \b
    Exit codes: 0 done or certified, 1 violated or rejected, 2 bad input, 3 unknown or out of time.
    """


guard_files(commands)


def main() -> None:
    gc.disable()  # For the whole of one command, as `collector_paused` does for a call.
    # Idle BLAS threads would spin for long on the cores that the search's own threads need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "14")
    try:
        commands(obj=monotonic(), prog_name="propc")
    except SystemExit as stop:
        # A job that overran its deadline may still be running, and must not hold up the exit.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(stop.code if isinstance(stop.code, int) else 0)
