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
    max_shard_size: Annotated[str, Option(help="The size limit of one file of weights.")] = "5GB",
    revision: options.Revision = "main",
    adapter: Annotated[bool, Option("--adapter", help="Write only the adapter, for PEFT.")] = False,
    base: options.Base = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier export in DIR.")
    ] = False,
) -> None:
    """Write a model as a Hugging Face folder, with any adapter merged into it."""
    from polyshard.console import plain, show_logs
    from polyshard.settings import byte_size
    from polyshard.weights.export.folder import export

    show_logs()
    size = byte_size("--max-shard-size", max_shard_size)
    source = export(
        model,
        folder,
        adapter=adapter,
        dtype=dtype,
        max_shard_size=size,
        revision=revision,
        base=base,
        overwrite=overwrite,
    )
    print(plain(f"exported {source} to {folder}"))
