from typing import Annotated

from typer import Option

from polyshard.cli import options


def generate(
    model: options.Model,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(help="[default: 64, or what fits]")] = None,
    temperature: Annotated[
        float | None, Option(help="Sample, instead of picking the best.")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    seed: Annotated[int, Option(help="The seed for sampling.")] = 0,
    end_token: Annotated[
        list[int] | None, Option(help="An id to stop at, in place of the model's.")
    ] = None,
    prefill_chunk: Annotated[int, Option(help="Tokens of a prompt in one pass.")] = 512,
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template. With no prompt, hold a conversation.")
    ] = False,
    system: Annotated[str | None, Option(help="The system message of a chat.")] = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = "main",
    base: options.Base = None,
    as_json: Annotated[bool, Option("--json", help='A line a prompt: {"ids", "text"}.')] = False,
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
    """Continue prompts, and print the new text as it comes."""
    from polyshard.tools.prompting import Request, start

    generation = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "end_tokens": end_token or None,
        "prefill_chunk": prefill_chunk,
    }
    request = Request.parse(
        {
            "model": model,
            "revision": revision,
            "base": base,
            "tokenizer": tokenizer,
            "prompts": prompt or [],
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
    start(request)
