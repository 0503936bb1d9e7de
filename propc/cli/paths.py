"""The types of the options that name files. From them, every command checks its outputs before it starts."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

import click

from propc.compiler.carrying import files_with_weights
from propc.speclang.files import check_distinct, check_writable, protecting

INPUT = click.Path(path_type=Path, readable=False)
INPUT_TEXT = click.Path(readable=False)  # More than a path, such as NAME=FILE.
OUTPUT = click.Path(path_type=Path, readable=False)
OUTPUT_IN_ANY_FOLDER = click.Path(path_type=Path, readable=False)  # The command makes the folder if need be.
OUTPUT_FOLDER = click.Path(path_type=Path, readable=False, file_okay=False)

_STREAMS = Path("/dev/stdout"), Path("/dev/stderr")  # The shell may have sent these to a file.


def guard_files(command: click.Command) -> None:
    """Make `command` and its subcommands refuse an output that is an input, or is another output."""
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            guard_files(subcommand)
        return
    callback = command.callback
    assert callback

    @wraps(callback)
    def guarded(**options: Any) -> None:
        def given(*types: click.ParamType[Any]) -> list[Any]:
            values = (options.get(option.name or "") for option in command.params if option.type in types)
            return [value for value in values if value]

        with protecting(files_with_weights(*given(INPUT, INPUT_TEXT))):
            check_writable(given(OUTPUT))
            check_writable(path for path in given(OUTPUT_IN_ANY_FOLDER) if os.path.isdir(path.parent))  # noqa: PTH112
            outputs = given(OUTPUT, OUTPUT_IN_ANY_FOLDER, OUTPUT_FOLDER)
            for stream in _STREAMS:
                check_distinct([stream, *outputs])
            callback(**options)

    command.callback = guarded
