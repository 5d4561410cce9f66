from polyshard.cli import options


def train(
    config_file: options.Config,
    overrides: options.Overrides = None,
    backend: options.Backend = None,
    tp: options.TP = None,
    pp: options.PP = None,
    dp: options.DP = None,
    device: options.Device = None,
    attention: options.Attention = None,
    kernels: options.Kernels = None,
) -> None:
    """Train a model as a TOML file describes, or resume its run."""
    from polyshard.core.job import Job
    from polyshard.launch import launcher
    from polyshard.training import loop
    from polyshard.training.config import read_config
    from polyshard.training.folder import RunFolder
    from polyshard.training.run import Run

    flags = {"backend": backend, "device": device, "attention": attention, "kernels": kernels}
    degrees = {"parallel.tp": tp, "parallel.pp": pp, "parallel.dp": dp}
    given = [f"{key}={value}" for key, value in (flags | degrees).items() if value is not None]
    config = read_config(config_file, [*(overrides or []), *given])
    is_rank = launcher.is_rank(config.parallel.layout)
    run = Run.prepare(config)
    if Job.current().rank == 0:
        RunFolder(run).check()
    if is_rank:
        loop.train(run)
    else:
        del run  # the ranks make their own
        launcher.launch_module(loop.__name__, config, config.parallel.layout, saves=True)
