"""`polyshard eval`: a stored model's loss over a data set, as every rank runs it."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from polyshard.console import Progress, log, show_logs
from polyshard.data.config import DataConfig
from polyshard.data.samples import Dataset, read_data
from polyshard.training.config import ModelRequest
from polyshard.training.run import check_model
from polyshard.training.trainer import evaluate
from polyshard.weights.checkpoint import Checkpoint
from polyshard.weights.stored import load, tokenizer_for

_INHERITED = ("seq_len", "pack", "overlong")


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
            unset = {key: trained[key] for key in _INHERITED if getattr(data, key) is None}
            data = data.model_copy(update=unset)
        tokenizer = tokenizer_for(store.source, data.tokenizer)
        return cls(request, read_data(data.path, data, store.spec(), tokenizer))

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
    Evaluation.prepare(Request.model_validate_json(Path(sys.argv[1]).read_bytes())).run()
