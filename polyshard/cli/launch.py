from pathlib import Path
from typing import Annotated

import typer

from polyshard.core.errors import InputError


def launch(
    nproc: Annotated[int, typer.Option(help="How many ranks: tp x cp x dp x pp.")],
    script: Annotated[Path, typer.Argument(metavar="SCRIPT")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG ...]")] = None,
) -> None:
    """Run a Python script on local ranks, which polyshard.init joins."""
    from polyshard.launch import launcher

    if nproc < 1:
        raise InputError(f"--nproc is {nproc}; use 1 or more")
    if not script.is_file():
        raise InputError(f"{script} is not a file; give a Python script, relative to {Path.cwd()}")
    launcher.launch([str(script), *(arguments or [])], nproc)
