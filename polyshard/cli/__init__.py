"""The `polyshard` command. One file a subcommand: parse, call, print."""

import os
import sys

import typer

from polyshard.cli.doctor import doctor
from polyshard.cli.generate import generate
from polyshard.cli.launch import launch
from polyshard.cli.train import train
from polyshard.core.errors import InputError, RunError
from polyshard.training.console import stderr

app = typer.Typer(
    help="One transformer definition, any framework, any parallel layout, the same run.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(generate)
app.command(context_settings={"allow_interspersed_args": False})(launch)
app.command()(doctor)


def main() -> None:
    try:
        app(prog_name="polyshard")
    except (InputError, RunError) as error:
        stderr.print(f"error: {error}", soft_wrap=True)
        _leave(2 if isinstance(error, InputError) else 1)
    finally:
        stderr.show_cursor()  # a rank that was ended may have left its progress bar's hidden


def _leave(status: int) -> None:
    """At once: under another launcher, a framework's exit handler would wait for the peers."""
    stderr.show_cursor()
    sys.stdout.flush()
    os._exit(status)
