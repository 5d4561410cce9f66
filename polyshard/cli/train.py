from polyshard.cli import options


def train(
    words: options.Config = None,
    backend: options.Backend = None,
    tp: options.TP = None,
    pp: options.PP = None,
    dp: options.DP = None,
    cp: options.CP = None,
    ep: options.EP = None,
    device: options.Device = None,
    attention: options.Attention = None,
    kernels: options.Kernels = None,
) -> None:
    """Train a model as a TOML file and overrides describe, or go on with a run folder."""
    from polyshard.training.config_file import read_values
    from polyshard.training.start import start

    file, overrides = options.config_words(words)
    flags = {"backend": backend, "device": device, "attention": attention, "kernels": kernels}
    degrees = {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep}
    degrees = {f"parallel.{axis}": degree for axis, degree in degrees.items()}
    given = [f"{key}={value}" for key, value in (flags | degrees).items() if value is not None]
    start(read_values(file, [*overrides, *given]))
