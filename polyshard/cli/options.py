"""Arguments and flags that several commands take."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from polyshard.core.errors import InputError

Backend = Annotated[str | None, Option(help="torch, oneflow or paddle.")]
TP = Annotated[int | None, Option(help="Tensor-parallel degree.")]
PP = Annotated[int | None, Option(help="Pipeline-parallel degree.")]
DP = Annotated[int | None, Option(help="Data-parallel degree.")]
CP = Annotated[int | None, Option(help="Context-parallel degree.")]
EP = Annotated[int | None, Option(help="Divides the experts over this many of the dp x cp ranks.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, or cuda:N for all ranks on one GPU.")]
Attention = Annotated[str | None, Option(help="auto, or the name of a kernel to force.")]
Kernels = Annotated[str | None, Option(help="auto, or plain for stock operations only.")]
Precision = Annotated[str, Option(help="fp32, bf16, fp16, or auto: bf16 on a GPU that has it.")]
Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A hub name, Hugging Face folder, checkpoint or run folder."),
]
Revision = Annotated[str, Option(help="Of a model on the hub: a branch, a tag or a commit.")]
Tokenizer = Annotated[str | None, Option(help="In place of the model's own.")]
Config = Annotated[list[str] | None, Argument(metavar="[RUN.toml] [section.key=value ...]")]


def config_words(words: list[str] | None) -> tuple[Path | None, list[str]]:
    """The config file, if the first word names one, and the overrides."""
    if words and ("=" not in words[0] or os.path.isfile(words[0])):  # noqa: PTH113  (never raises)
        return Path(words[0]), words[1:]
    return None, words or []


def size(flag: str, text: str) -> int:
    """In bytes, from the likes of 80GiB and 500 MB."""
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if text.strip()[-1:].isalpha():
            spelled = text.strip().lower().removesuffix("b") + "b"
            if found := TypeAdapter(ByteSize).validate_python(spelled):
                return int(found)
    raise InputError(f"{flag} is {text!r}; give a size with its unit, such as 2GB or 80GiB")
