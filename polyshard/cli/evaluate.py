import json
from typing import Annotated

from typer import Option

from polyshard.cli import options

_FORMATS = {
    "perplexity": "perplexity {:,.2f}",
    "tokens": "over {:,} tokens",
    "reward_chosen": "chosen reward {:.3f}",
    "reward_rejected": "rejected reward {:.3f}",
    "reward_margin": "margin {:.3f}",
    "reward_accuracy": "accuracy {:.1%}",
    "accuracy": "accuracy {:.1%}",
    "pairs": "over {:,} pairs",
    "prompts": "over {:,} prompts",
    "rows": "over {:,} rows",
}


def evaluate(
    model: options.Model,
    data: Annotated[list[str], Option(help="A file, folder or glob. Repeat it for several.")],
    seq_len: Annotated[int | None, Option(help="[default: as in train]")] = None,
    pack: Annotated[bool | None, Option(help="[default: as in train]", show_default=False)] = None,
    overlong: Annotated[str | None, Option(help="truncate, drop or error.")] = None,
    column: options.Column = None,
    micro_batch_size: Annotated[int, Option(help="Samples in one pass.")] = 4,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    split_special_tokens: options.SplitSpecialTokens = False,
    objective: Annotated[
        str | None, Option(help="[default: the run's, if the rows suit it]")
    ] = None,
    reward: Annotated[
        list[str] | None,
        Option(help="A file.py:function or a reward model. Repeat it for several."),
    ] = None,
    tool: Annotated[
        list[str] | None, Option(help="A file.py:function for the model. Repeat it for several.")
    ] = None,
    base: options.Base = None,
    revision: options.Revision = "main",
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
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
    """Measure a model's loss over a data set, or score pairs, labelled rows or its answers."""
    from polyshard.core.job import Job
    from polyshard.training import evaluation

    request = evaluation.Request.parse(
        {
            "model": model,
            "revision": revision,
            "base": base,
            "objective": objective,
            "rewards": reward or None,
            "tools": tool or None,
            "data": {
                "path": data,
                "seq_len": seq_len,
                "pack": pack,
                "overlong": overlong,
                "columns": options.columns_of(column),
                "tokenizer": tokenizer,
                "chat_template": chat_template,
                "split_special_tokens": split_special_tokens,
            },
            "micro_batch_size": micro_batch_size,
            "backend": backend,
            "device": device,
            "attention": attention,
            "kernels": kernels,
            "precision": precision,
        }
        | {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep}
    )
    with options.advice_in_flags():
        result = evaluation.start(request)
    if Job.current().rank == 0:
        texts = (_FORMATS.get(name, f"{name} {{:.4f}}").format(x) for name, x in result.items())
        print(json.dumps(result) if as_json else ", ".join(texts), flush=True)
