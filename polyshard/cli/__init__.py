"""The `polyshard` command. One file a subcommand: parse, call, print."""

import gc
from importlib.metadata import version
from typing import Annotated

import typer

from polyshard.cli.compare import compare
from polyshard.cli.doctor import doctor
from polyshard.cli.evaluate import evaluate
from polyshard.cli.export import export
from polyshard.cli.generate import generate
from polyshard.cli.launch import launch
from polyshard.cli.parity import parity
from polyshard.cli.plan import plan
from polyshard.cli.train import train
from polyshard.console import stderr
from polyshard.core.errors import InputError, RunError
from polyshard.launch.failure import Stopped, leave
from polyshard.tokenization import auto_tokenizer

app = typer.Typer(
    help="One transformer definition, any framework, any parallel layout, the same run.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"polyshard {version('polyshard')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(train)
app.command("eval")(evaluate)
app.command()(generate)
app.command()(export)
app.command()(parity)
app.command()(compare)
app.command()(plan)
app.command(context_settings={"allow_interspersed_args": False})(launch)
app.command()(doctor)


def main() -> None:
    auto_tokenizer.imports_torch = False
    try:
        app(prog_name="polyshard")
    except (InputError, RunError) as error:
        leave(str(error), 2 if isinstance(error, InputError) else 1)
    except Stopped as stopped:
        leave("", int(stopped.code or 0))
    finally:
        stderr.show_cursor()  # a rank that was ended may have left its progress bar's hidden
        gc.freeze()  # or the interpreter's exit spends a second collecting a framework's objects
