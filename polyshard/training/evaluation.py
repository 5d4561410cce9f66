"""`polyshard eval`: a stored model's loss over a data set, as every rank runs it."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from polyshard.console import Progress, log, show_logs
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from polyshard.data.samples import Dataset
from polyshard.training.config import ModelRequest
from polyshard.training.run import check_model
from polyshard.training.trainer import evaluate
from polyshard.weights import auto_tokenizer
from polyshard.weights.checkpoint import Checkpoint
from polyshard.weights.stored import load, tokenizer_for, with_chat_template, with_end_tokens

_INHERITED = ("seq_len", "pack", "overlong", "split_special_tokens")


class Request(ModelRequest):
    data: DataConfig
    micro_batch_size: PositiveInt


@dataclass(frozen=True)
class Evaluation:
    """A request, checked against its model and data. Needs no framework and no ranks."""

    request: Request
    dataset: Dataset

    @classmethod
    def prepare(cls, request: Request) -> Evaluation:
        store, data = check_model(request), request.data
        if isinstance(store, Checkpoint) and store.training:  # read as the run read its own data
            trained = store.training["config"]["data"]
            unset = {
                key: trained[key] for key in trained.keys() & _INHERITED if not getattr(data, key)
            }
            data = data.model_copy(update=unset)
        spec, tokenizer = store.spec(), tokenizer_for(store.source, data.tokenizer)
        if tokenizer and (data.tokenizer or not isinstance(store, Checkpoint)):
            spec = with_end_tokens(spec, tokenizer.end_token)  # as a run from this model would
        reader = DataReader(data, spec, with_chat_template(tokenizer, data.chat_template))
        return cls(request, reader.read(data.path))

    def run(self) -> None:
        request, dataset = self.request, self.dataset
        mesh = request.join(request.layout)
        if mesh.rank == 0:
            show_logs()
        model = load(request.model, mesh, precision=request.precision, revision=request.revision)
        total = len(dataset)
        if mesh.rank > 0:
            evaluate(model, dataset, request.micro_batch_size)
            return
        log(f"data: {dataset}")
        with Progress(total, quiet_at_first=True) as progress:
            result = evaluate(
                model,
                dataset,
                request.micro_batch_size,
                on_progress=lambda done: progress.show(done, f"sample {done:,}/{total:,}"),
            )
        text = "loss {loss:.4f}, perplexity {perplexity:,.2f}, over {tokens:,} tokens"
        print(json.dumps(result) if request.as_json else text.format(**result), flush=True)


if __name__ == "__main__":  # a rank that `polyshard eval` started
    auto_tokenizer.imports_torch = False
    Evaluation.prepare(Request.model_validate_json(Path(sys.argv[1]).read_bytes())).run()
