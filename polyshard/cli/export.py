from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from polyshard.cli import options


def export(
    model: options.Model,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    dtype: Annotated[
        str | None, Option(help="fp32, bf16 or fp16. [default: as stored; fp32 with an adapter]")
    ] = None,
    max_shard_size: Annotated[str, Option(help="Of one file of weights.")] = "5GB",
    revision: options.Revision = "main",
    adapter: Annotated[bool, Option("--adapter", help="Write only the adapter, for PEFT.")] = False,
) -> None:
    """Write a model as a Hugging Face folder, with any adapter merged into it."""
    from polyshard.console import plain, show_logs
    from polyshard.weights.export import export
    from polyshard.weights.hub import expand, pin

    show_logs()
    size = options.size("--max-shard-size", max_shard_size)
    origin = export(pin(model, revision), expand(folder), dtype, size, adapter)
    print(plain(f"exported {origin} to {folder}"))
