from typing import Annotated

from typer import Option

from polyshard.cli import options
from polyshard.core.errors import InputError


def generate(
    model: options.Model,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(help="Rows as for train, or a prompt a line; - is standard input. Repeatable."),
    ] = None,
    n: Annotated[int, Option(help="Samples of each prompt.")] = 1,
    max_new_tokens: Annotated[int | None, Option(help="[default: 64, or what fits]")] = None,
    temperature: Annotated[
        float | None, Option(help="Sample, instead of picking the best.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    min_p: Annotated[
        float | None, Option(help="Sample among tokens with this share of the best's probability.")
    ] = None,
    repetition_penalty: Annotated[float | None, Option(help="[default: the model's, or 1]")] = None,
    generation_config: Annotated[
        bool, Option(help="Obey the model's generation_config.json.")
    ] = True,
    seed: Annotated[int, Option(help="The seed for sampling.")] = 0,
    end_token: Annotated[
        list[int] | None, Option(help="An id to stop at, in place of the model's.")
    ] = None,
    stop: Annotated[
        list[str] | None, Option(help="A text to stop at. Repeat it for several.")
    ] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each token's log-probability to the JSON.")
    ] = False,
    batch_size: Annotated[
        int | None, Option(help="The most samples that a replica decodes at once.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(help="The most tokens in a replica's KV cache.")
    ] = None,
    prefill_chunk: Annotated[int, Option(help="Tokens of a prompt in one pass.")] = 512,
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template. With no prompts, hold a conversation.")
    ] = False,
    system: Annotated[str | None, Option(help="The system message of a chat.")] = None,
    column: options.Column = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    split_special_tokens: options.SplitSpecialTokens = False,
    revision: options.Revision = "main",
    base: options.Base = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each sample.")
    ] = False,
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
    """Continue prompts or the rows of a file, and print the new text as it comes."""
    from polyshard.tools.prompting.command import start
    from polyshard.tools.prompting.request import Request

    if not data and (column or split_special_tokens):
        flag = "--column" if column else "--split-special-tokens"
        raise InputError(f"{flag} has no effect without --data; leave it out")
    rows = {
        "path": data,
        "columns": options.columns_of(column),
        "split_special_tokens": split_special_tokens,
    }
    generation = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "generation_config": generation_config,
        "seed": seed,
        "n": n,
        "stop": stop or None,
        "logprobs": logprobs,
        "batch_size": batch_size,
        "cache_tokens": cache_tokens,
        "end_tokens": end_token or None,
        "prefill_chunk": prefill_chunk,
    }
    request = Request.parse(
        {
            "model": model,
            "revision": revision,
            "base": base,
            "tokenizer": tokenizer,
            "chat_template": chat_template,
            "prompts": prompt or [],
            "data": rows if data else None,
            "generation": generation,
            "chat": chat,
            "system": system,
            "as_json": as_json,
            "backend": backend,
            "device": device,
            "attention": attention,
            "kernels": kernels,
            "precision": precision,
        }
        | {"tp": tp, "pp": pp, "dp": dp, "cp": cp, "ep": ep}
    )
    with options.advice_in_flags():
        start(request)
