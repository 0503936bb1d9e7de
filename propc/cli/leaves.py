"""The commands for TorchLean's leaf artifacts and bound certificates."""

import click


@click.group()
def leaves() -> None:
    """Check and convert TorchLean's leaf artifacts and bound certificates."""
