"""Turning the columns that a step is given into this replica's prompts."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.batch.sample import Sample
from polyshard.core.errors import InputError
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.data.columns import LAYOUT, Row, brief
from polyshard.data.layouts import BESIDE_IDS, Kind
from polyshard.data.messages import is_turn
from polyshard.data.prompt_columns import PromptColumns, reward_columns
from polyshard.data.prompt_rows import PromptReader, lazy_survey, without_advice
from polyshard.data.prompt_sets import PromptRow, prompt_sample, room_after
from polyshard.data.tally import Tally, located, place
from polyshard.models.interface.model import Model
from polyshard.objectives.objective import Objective
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.own_loop.inputs import numbered
from polyshard.weights.loading import with_end_tokens


def local_prompts(
    model: Model, objective: Objective, tokenizer: Tokenizer | None, inputs: Mapping[str, Any]
) -> LocalBatch:
    """Return this replica's rows as prompts, numbered with the others'. Every rank calls this.

    As in a run of the command, the tokens that end an answer become end tokens of the model.
    """
    mesh, samples = model.mesh, list[Sample]()
    reader = PromptReader(
        model.spec,
        tokenizer,
        is_for_training=True,
        tools=objective.tool_schemas(),
        media=model.media,
    )
    source = Path(f"the inputs of rank {mesh.rank}" if mesh.size > 1 else "the inputs")
    with without_advice():
        mesh.world.together(lambda: samples.extend(_samples(reader, source, _rows(inputs))))
    if mesh.size > 1:  # the checks of a call with a loss, in which all replicas take part
        checksums = [zlib.crc32((x.source or x).input_ids.tobytes()) for x in samples]
        model.checks.before_call(model, {"prompt": np.array(checksums), "next_token_loss": True})
    if tokenizer:
        add_end_tokens(model, tokenizer, has_chats=any(sample.row.is_chat for sample in samples))
    return numbered(mesh, samples)


def add_end_tokens(model: Model, tokenizer: Tokenizer, *, has_chats: bool) -> None:
    """Have answers stop at the tokenizer's end token, and at a turn's if any replica has chats."""
    turn_end = tokenizer.turn_end if any(model.mesh.batch_group.exchange(has_chats)) else None
    model.spec = with_end_tokens(model.spec, tokenizer.end_token, turn_end)


def _rows(inputs: Mapping[str, Any]) -> list[Row]:
    """Return the rows that some columns make, without any padding."""
    columns = {name: _cells(name, x) for name, x in inputs.items() if x is not None}
    counts = {name: len(cells) for name, cells in columns.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InputError(
            f"the columns have {brief(counts)} rows; give each the same number, and 1 or more"
        )
    if any(map(is_turn, columns.get("prompt", ()))):
        raise InputError("prompt is one chat; give a list of prompts, as in prompt=[messages]")
    rows = zip(*columns.values(), strict=True)
    return [_unpadded(dict(zip(columns, cells, strict=True))) for cells in rows]


def _cells(name: str, column: Any) -> list[Any]:
    cells = _plain(column)
    is_listed = isinstance(cells, Iterable) and isinstance(cells, Sized)
    if not is_listed or isinstance(cells, str | bytes | Mapping):
        raise InputError(f"{name} is {brief(column)}; give a list with an entry for each prompt")
    return list(map(_plain, cells))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _unpadded(row: Row) -> Row:
    """Drop the tokens that a row's attention mask marks as padding."""
    mask = row.get("attention_mask")
    if not isinstance(mask, list) or not all(x in (0, 1) for x in mask):
        return row  # whose reader refuses a wrong mask
    for name in row.keys() & {"input_ids", *BESIDE_IDS}:
        if isinstance(row[name], list) and len(row[name]) == len(mask):
            row[name] = [x for x, is_real in zip(row[name], mask, strict=True) if is_real]
        elif name == "input_ids":
            raise InputError("attention_mask and input_ids differ in shape; give them the same")
    return row


def _samples(reader: PromptReader, source: Path, rows: list[Row]) -> Iterator[Sample]:
    def picked(path: Path, tally: Tally) -> Iterator[tuple[int, Row]]:
        columns = PromptColumns({}, tally, reader.media)
        for count, row in enumerate(rows, 1):
            with located(path, -count):
                row = columns.pick(row)
            yield -count, row

    spec, surveyed = reader.spec, lazy_survey([source], picked)
    for number, row in picked(source, reader.tally):
        name = place(source, number)
        if reader.tokenizer is None and row[LAYOUT].kind is not Kind.IDS:
            raise InputError(
                f"{name}: holds text, and the model has no tokenizer; give the Trainer one, as in "
                'tokenizer=polyshard.load_tokenizer("bytes"), or give the step input_ids'
            )
        prompt = reader.prompt(source, number, row, surveyed)
        room = int(room_after(spec, np.array(len(prompt.ids)), spec.longest))
        if not room:
            raise InputError(
                f"{name}: has a prompt of {len(prompt.ids)} tokens, and no room for an answer "
                f"within the model's {spec.longest} positions; shorten it"
            )
        with located(source, number):
            columns = reward_columns(row)
        about = PromptRow(name, prompt.given, room, columns, prompt.options)
        yield prompt_sample(spec, 0, prompt.ids, about)
