from pathlib import Path
from typing import Annotated

import typer

from polyshard.core.job import Job
from polyshard.core.mesh import check_degrees
from polyshard.training import launcher, trainer
from polyshard.training.config import read_config
from polyshard.training.metrics import check_out
from polyshard.training.run import Run


def train(
    config_file: Annotated[Path, typer.Argument(metavar="RUN.toml")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[section.key=value ...]")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="torch, oneflow or paddle.")] = None,
    tp: Annotated[int | None, typer.Option(help="Tensor-parallel degree.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline-parallel degree.")] = None,
    dp: Annotated[int | None, typer.Option(help="Data-parallel degree.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
) -> None:
    """Train a model as a TOML file describes."""
    flags = {
        "backend": backend,
        "parallel.tp": tp,
        "parallel.pp": pp,
        "parallel.dp": dp,
        "device": device,
    }
    given = [f"{key}={value}" for key, value in flags.items() if value is not None]
    config, job = read_config(config_file, [*(overrides or []), *given]), Job.current()
    if job.size > 1:
        check_degrees(config.parallel.degrees, job)
    if job.rank == 0:
        check_out(Path(config.out).expanduser())
    run = Run.prepare(config)
    if job.size == config.parallel.ranks:
        trainer.train(run)
    else:
        del run  # the ranks make their own
        launcher.launch(["-m", trainer.__name__, config.model_dump_json()], config.parallel.ranks)
