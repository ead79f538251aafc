"""The command line."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from chunkplan._cli import commands
from chunkplan._cli.arguments import Device, switch
from chunkplan._cli.checkup import examine
from chunkplan._cli.commands import demo, export, info, plan, verify, view
from chunkplan._errors import ChunkplanError
from chunkplan._wording import printable

app = typer.Typer(
    help="Process huge volumes interactively: only what is on screen is computed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


for _command in (view, plan, export, verify, info, demo):
    app.command()(_command)


@app.command()
def ops(
    as_json: Annotated[bool, switch("--json", "Print JSON, with each description.")] = False,
) -> None:
    """List the ops, with their parameters and how each is batched."""
    commands.print_ops(as_json=as_json)


@app.command()
def doctor(device: Device = "auto") -> None:
    """Check this installation and its GPU. The status is 1 if something is wrong."""
    if not examine(device):
        raise typer.Exit(1)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack the letters of a name, or a unit's micro sign.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="chunkplan")
    except ChunkplanError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
