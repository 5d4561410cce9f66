"""The flags that say where a command runs."""

from typing import Annotated

from typer import Option

Backend = Annotated[str | None, Option(help="torch, oneflow or paddle.")]
TP = Annotated[int | None, Option(help="Tensor-parallel degree.")]
PP = Annotated[int | None, Option(help="Pipeline-parallel degree.")]
DP = Annotated[int | None, Option(help="Data-parallel degree.")]
Device = Annotated[str | None, Option(help="auto, cpu or cuda.")]
Attention = Annotated[str | None, Option(help="auto, or the name of a kernel to force.")]
