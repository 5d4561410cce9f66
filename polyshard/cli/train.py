from pathlib import Path
from typing import Annotated

from typer import Argument

from polyshard.cli import options
from polyshard.core.job import Job
from polyshard.training import launcher, trainer
from polyshard.training.config import read_config
from polyshard.training.metrics import check_out
from polyshard.training.run import Run
from polyshard.weights.hub import expand


def train(
    config_file: Annotated[Path, Argument(metavar="RUN.toml")],
    overrides: Annotated[list[str] | None, Argument(metavar="[section.key=value ...]")] = None,
    backend: options.Backend = None,
    tp: options.TP = None,
    pp: options.PP = None,
    dp: options.DP = None,
    device: options.Device = None,
    attention: options.Attention = None,
) -> None:
    """Train a model as a TOML file describes."""
    flags = {"backend": backend, "device": device, "attention": attention}
    degrees = {"parallel.tp": tp, "parallel.pp": pp, "parallel.dp": dp}
    given = [f"{key}={value}" for key, value in (flags | degrees).items() if value is not None]
    config = read_config(config_file, [*(overrides or []), *given])
    is_rank = launcher.is_rank(config.parallel.degrees)
    if Job.current().rank == 0:
        check_out(expand(config.out))
    run = Run.prepare(config)
    if is_rank:
        trainer.train(run)
    else:
        del run  # the ranks make their own
        launcher.launch_module(trainer.__name__, config, config.parallel.degrees)
