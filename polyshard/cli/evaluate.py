from typing import Annotated

from typer import Option

from polyshard.cli import options


def evaluate(
    model: options.Model,
    data: Annotated[list[str], Option(help="A file, folder or glob. Repeat it for several.")],
    seq_len: Annotated[int | None, Option(help="[default: the run's, or as in train]")] = None,
    overlong: Annotated[str | None, Option(help="truncate, drop or error.")] = None,
    column: Annotated[list[str] | None, Option(help="Such as text=body, or source=1.")] = None,
    micro_batch_size: Annotated[int, Option(help="Samples in one pass.")] = 4,
    tokenizer: options.Tokenizer = None,
    chat_template: Annotated[str | None, Option(help="A file, or a model that has one.")] = None,
    revision: options.Revision = "main",
    as_json: Annotated[bool, Option("--json", help='{"loss", "perplexity", "tokens"}.')] = False,
    backend: options.Backend = "torch",
    tp: options.TP = 1,
    pp: options.PP = 1,
    dp: options.DP = 1,
    cp: options.CP = 1,
    ep: options.EP = 1,
    device: options.Device = "auto",
    attention: options.Attention = "auto",
    kernels: options.Kernels = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Measure a model's loss and perplexity over a data set."""
    from polyshard.launch import launcher
    from polyshard.training import evaluation

    pairs = (text.partition("=") for text in column or ())
    columns = {ours: int(theirs) if theirs.isdecimal() else theirs for ours, _, theirs in pairs}
    source = {"path": data, "seq_len": seq_len, "overlong": overlong, "tokenizer": tokenizer}
    request = evaluation.Request.parse(
        {
            "model": model,
            "data": source | {"columns": columns, "chat_template": chat_template},
            "as_json": as_json,
        }
        | {"micro_batch_size": micro_batch_size, "backend": backend, "device": device}
        | {"attention": attention, "kernels": kernels, "precision": precision}
        | {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep, "revision": revision}
    )
    is_rank = launcher.is_rank(request.layout)
    prepared = evaluation.Evaluation.prepare(request)
    if is_rank:
        prepared.run()
    else:
        launcher.launch_module(evaluation.__name__, request, request.layout)
