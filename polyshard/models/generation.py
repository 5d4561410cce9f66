"""Generation with a KV cache, under any layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from polyshard.core import addressed, schedules
from polyshard.core.attention.cache import Cache
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch import Batch, Sample, Step
from polyshard.core.errors import InputError, RunError
from polyshard.core.executor import Executor
from polyshard.core.layers import check_ids
from polyshard.core.sharding import divide
from polyshard.models.causal_lm import CausalLM
from polyshard.models.sampling import Sampling
from polyshard.models.spec import Spec

DEFAULT_NEW_TOKENS = 64


class Generation(Sampling):
    max_new_tokens: PositiveInt | None = None
    end_tokens: list[NonNegativeInt] | None = None
    prefill_chunk: PositiveInt = 512

    def ends(self, spec: Spec) -> list[int]:
        if self.end_tokens is not None:
            return self.end_tokens
        return (
            [spec.eos_token_id] if isinstance(spec.eos_token_id, int) else spec.eos_token_id or []
        )

    def budgets(self, spec: Spec, prompts: Sequence[Array]) -> list[int]:
        """The most new tokens for each prompt. Refuses what the model cannot do."""
        if not prompts:
            raise InputError("there are no prompts; give one or more")
        check_ids(np.array(self.end_tokens or [0]), spec.vocab_size, "end token")
        budgets = []
        for number, prompt in enumerate(prompts, 1):
            if prompt.ndim != 1:
                raise InputError(
                    "prompts must be a list of lists of token ids, such as [[1, 2, 3]]"
                )
            if len(prompt) == 0:
                raise InputError(f"prompt {number} is empty; give it at least one token")
            check_ids(prompt, spec.vocab_size, "token id")
            spec.check_length(len(prompt), f"the length of prompt {number}")
            room = spec.positions - len(prompt) + 1  # the last new token is never fed back
            budgets.append(self.max_new_tokens or min(DEFAULT_NEW_TOKENS, room))
            if budgets[-1] > room:
                raise InputError(
                    f"max_new_tokens is {budgets[-1]}, but prompt {number} takes {len(prompt)} of "
                    f"the model's {spec.positions} positions; use {room} or fewer"
                )
        return budgets


def generate(
    model: CausalLM,
    prompts: Iterable[Sequence[int] | Tensor],
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    end_tokens: Iterable[int] | None = None,
    prefill_chunk: int = 512,
    on_token: Callable[[int, int], None] | None = None,
) -> list[list[int]]:
    """The new ids of each prompt, up to and with its end token. Greedy by default.

    Every rank passes the same prompts, unpadded, and gets all the results; replicas divide the
    work. `on_token(prompt's index, id)` is called as each token is picked.
    """
    settings = Generation.parse(
        {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "end_tokens": None if end_tokens is None else list(end_tokens),
            "prefill_chunk": prefill_chunk,
        }
    )
    arrays = [np.asarray(p) if np.isscalar(p) else model.ops.host(p) for p in prompts]
    results: list[list[int]] = [[] for _ in arrays]
    for index, token, _ in stream(model, arrays, settings):
        results[index].append(token)
        if on_token:
            on_token(index, token)
    return results


def stream(
    model: CausalLM, prompts: Sequence[Array], settings: Generation
) -> Iterator[tuple[int, int, bool]]:
    """(A prompt's index, its next token, whether that is its last), as tokens are picked."""
    ops, mesh = model.ops, model.mesh
    budgets, ends = settings.budgets(model.spec, prompts), settings.ends(model.spec)
    texts = [prompt.tolist() for prompt in prompts]
    limits = [len(text) + budget for text, budget in zip(texts, budgets, strict=True)]
    streams = _streams(texts)
    mine = divide(len(texts), mesh.dp.size)[mesh.dp.rank]
    cache = Cache(ops, len(mine), max((limits[i] for i in mine), default=1) - 1)

    fed = dict.fromkeys(range(len(texts)), 0)  # tokens in the cache, for each unfinished prompt
    while fed:
        # A pass gives each prompt its next chunk, which after its prefill is one token.
        spans = {
            i: range(n, min(n + settings.prefill_chunk, len(texts[i]))) for i, n in fed.items()
        }
        fed = {i: span.stop for i, span in spans.items()}
        samples = [
            Sample(i - mine.start, np.array(texts[i][span.start : span.stop]), np.array(span), None)
            for i, span in spans.items()
            if i in mine
        ]
        ready = [i for i in fed if fed[i] == len(texts[i])]
        picks = np.zeros(len(texts), np.int64)
        for sample, logits in zip(samples, _last_logits(model, samples, cache), strict=False):
            if (i := mine.start + sample.number) in ready:
                picks[i] = settings.pick(logits, streams[i], fed[i])
        if ready and mesh.size > 1:  # one rank of each replica has picked; the rest hold zeros
            shared = mesh.dp.all_reduce(mesh.pp.all_reduce(mesh.tp.all_reduce(ops.tensor(picks))))
            picks = ops.numpy(shared)
        for i in ready:
            texts[i].append(int(picks[i]))
            if is_last := texts[i][-1] in ends or len(texts[i]) == limits[i]:
                del fed[i]
            yield i, texts[i][-1], is_last


def _last_logits(model: CausalLM, samples: Sequence[Sample], cache: Cache) -> Iterable[Array]:
    """Each sample's logits after its last token, on the replica's one rank that picks."""
    if not samples:
        return ()
    executor = Executor(model, [Batch(samples, Step(), cache)])
    with model.ops.no_grad():
        executor.run(schedules.forward_only)
    if not executor.is_last or model.mesh.tp.rank > 0:
        return ()
    logits = model.ops.numpy(executor.results[0])
    if not np.isfinite(logits).all():
        raise RunError("the model's logits are not finite; check its weights, or use a wider type")
    return logits


def _streams(texts: Sequence[list[int]]) -> list[int]:
    """Each prompt's part of a sampling address. Neighbours do not matter, and repeats differ."""
    seen: Counter[int] = Counter()
    streams = []
    for text in texts:
        seen[content := addressed.key(*text)] += 1
        streams.append(addressed.key(content, seen[content]))
    return streams
