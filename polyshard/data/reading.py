"""Building the data sets of a run from the [data] section."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.random import addressed
from polyshard.data.cache import Tokens, tokenise
from polyshard.data.config import DataConfig
from polyshard.data.documents import Encoder
from polyshard.data.files import Files, find_files
from polyshard.data.mixture import DataMixture
from polyshard.data.preview import inventory, marked_pair, marked_sample
from polyshard.data.row_kinds import Rows
from polyshard.data.samples import DEFAULT_SEQ_LEN, Dataset, Examples, Pairs, Windows
from polyshard.data.spliced import Spliced
from polyshard.models import Spec
from polyshard.storage.hub import expand
from polyshard.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class DataReader:
    """A builder of the data sets that a [data] section describes, for one model and tokenizer."""

    config: DataConfig
    spec: Spec
    tokenizer: Tokenizer | None
    out: Path | None = None  # the run's folder, which is never data
    rows: Rows = Rows.EXAMPLES

    @property
    def pairs(self) -> bool:
        return self.rows is Rows.PAIRS

    def for_training(self) -> tuple[Dataset, Dataset | None]:
        """Return the training set, and the validation set if there is one."""
        config = self.config
        share = config.validation_split
        groups = [[path] for path in config.path] if config.weights else [config.path]
        found = [find_files(paths, "train", self.out) for paths in groups]
        if config.validation:
            held_out = find_files(config.validation, "validation", self.out).used
            _check_apart(config.path, [file for files in found for file in files.used], held_out)
        train, held = [], []  # one data set for each group; `held` stays empty without a share
        for paths, files in zip(groups, found, strict=True):
            parts = self._parts(paths, files, share)
            train.append(parts[0])
            held += parts[1:]
        dataset = train[0]
        validation = held[0] if held else None
        if config.weights:
            dataset = DataMixture(train, config.weights)
            dataset.sources = [tokens for part in train for tokens in part.sources]
            for path, part, weight in zip(config.path, train, config.weights, strict=True):
                title = f"{weight / sum(config.weights):.1%} of the draws from {path}"
                dataset.notes.append(f"{title}: {part}".replace("\n", "\n  "))
            if held:
                validation = DataMixture(held, config.weights)
                validation.sources = dataset.sources
                validation.notes = [note for part in held for note in part.notes]
        if share:
            dataset.settings["validation_split"] = share
        if config.validation:
            validation = self.read(config.validation, like=found[0].used if len(found) == 1 else ())
        return dataset, validation

    def read(self, paths: Sequence[str], like: Sequence[Path] = ()) -> Dataset:
        """Read data to measure a loss on. Its rows of text are chats if those of `like` are."""
        files = find_files(paths, "validation", self.out)
        return self._parts(paths, files, share=None, like=like)[0]

    def _parts(
        self, paths: Sequence[str], files: Files, share: float | None, like: Sequence[Path] = ()
    ) -> list[Dataset]:
        """Return the data set, followed by its held-out part if a `share` is given."""
        if self.pairs and self.config.pack:
            raise InputError(
                "data.pack is true, and each sample of this objective is one pair; pairs "
                "are never padded, so leave it out"
            )
        if self.config.seq_len:
            self.spec.check_length(self.config.seq_len, "data.seq_len")
        name = ", ".join(paths)
        lone_file = len(files.used) == 1 and not self.config.weights
        shards = [*sorted(set(like) - set(files.used)), *files.used]
        encoder = Encoder(
            self.spec,
            self.tokenizer,
            self.config,
            lone_file=lone_file,
            pairs=self.pairs,
            shards=shards,
        )
        tokens = tokenise(files.used, encoder)
        # Every document is a single token, and there is no source from which to predict it.
        is_too_short = len(tokens.ids) == len(tokens.ends) > len(tokens.source)
        if len(tokens.targets):
            parts = self._examples(tokens, share)
        else:
            parts = self._windows(tokens, share)
        parts[0].notes[:0] = tokens.notes
        for part, which in zip(parts, (name, f"the validation_split of {name}"), strict=False):
            part.sources = [tokens]
            if is_too_short or not len(part):
                notes = "".join(f" ({note})" for note in part.notes)
                more = ", or change data.validation_split" if share else ""
                fix = "give text of 2 tokens or more, or rows with a label after the first token"
                if self.pairs:
                    fix = "give pairs that fit in data.seq_len, or raise that"
                raise InputError(f"{which} has nothing to predict{notes}; {fix}{more}")
        parts[0].notes[:0] = inventory(files, tokens)
        marked = marked_pair if self.pairs else marked_sample
        parts[0].notes.append(marked(parts[0].sample(0, 0), self.tokenizer))
        return parts

    @property
    def _packed_length(self) -> int:
        return self.config.seq_len or min(DEFAULT_SEQ_LEN, self.spec.positions)

    def _windows(self, tokens: Tokens, share: float | None) -> list[Dataset]:
        """Cut plain text into windows. A `share` of it is held out as a second data set."""
        ids, ends = tokens.ids, tokens.ends
        length = self._packed_length
        pack = self.config.pack is not False
        if not share or not len(ends):
            return [Windows(tokens.digest, ids, ends, length, pack)]
        is_one = len(ends) == 1
        if is_one:  # cut the only document in two, and hold out its end
            ends = np.array([max(1, len(ids) - max(2, round(share * len(ids)))), len(ids)])
            held = np.array([False, True])
        else:
            held = _held_out(len(ends), share)
        edges = np.append(0, ends)
        parts: list[Dataset] = []
        for chosen in (~held, held):
            bounds = edges[np.flatnonzero(np.diff(chosen, prepend=False, append=False))]
            starts, lengths = bounds[::2], bounds[1::2] - bounds[::2]  # of runs of documents
            view = Spliced([ids], np.stack([np.zeros_like(starts), starts, lengths], 1))
            view_ends = np.diff(edges)[chosen].cumsum()
            parts.append(Windows(tokens.digest, view, view_ends, length, pack))
        what = "the end of the one document" if is_one else f"{held.sum():,} document(s)"
        parts[1].notes.append(f"held out from {tokens.files[0]}: {what}")
        return parts

    def _examples(self, tokens: Tokens, share: float | None) -> list[Dataset]:
        """Make samples of rows with targets. A `share` of them is held out as a second data set."""
        config, spec = self.config, self.spec
        if config.pack and len(tokens.source):
            raise InputError("data.pack is for decoders; pairs are never padded, so leave it out")
        length = self._packed_length if config.pack else config.seq_len or spec.positions
        limit = f"the model's {length} positions; shorten the row"
        if length < spec.longest:
            limit = f"data.seq_len ({length}); raise that up to {spec.longest}"
        overlong = config.overlong or ("error" if tokens.given_as_ids else "truncate")
        kind = Pairs if self.pairs else Examples
        held = _held_out(len(tokens.ends) // kind.per_row, share)
        selections = [~held, held] if share else [~held]
        parts: list[Dataset] = [
            kind(tokens, chosen, length, bool(config.pack), overlong, limit, spec.end_tokens)
            for chosen in selections
        ]
        if share:
            parts[1].notes.insert(0, f"held out from {tokens.files[0]}: {held.sum():,} row(s)")
        return parts


def _check_apart(paths: Sequence[str], train: Sequence[Path], validation: Sequence[Path]) -> None:
    """Refuse a file that is both trained and validated on, unless it is named alone as both."""
    is_alone = len(paths) == len(train) == len(validation) == 1 and not expand(paths[0]).is_dir()
    if is_alone and _absolute(train[0]) == _absolute(validation[0]):
        return
    trained_on = {_inode(file): file for file in train}
    for file in validation:
        if same := trained_on.get(_inode(file)):
            alias = "" if same == file else f", as {same}"
            raise InputError(
                f"{file} is in data.validation, and data.path takes it in too{alias}; list other "
                "files on each side, or turn validation off with 'data.validation=[]'"
            )


def _absolute(path: Path) -> str:
    """Make a path absolute, without following links."""
    return os.path.normpath(path.absolute())


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _held_out(count: int, share: float | None) -> Array:
    """Return a mask of the validation rows. It ignores the seed, so that runs can be compared."""
    size = min(max(1, round(share * count)), count - 1) if share else 0
    streams = np.full(size, addressed.key("validation"), np.uint64)
    held = np.zeros(count, bool)
    held[addressed.permuted(streams, np.arange(size), count)] = True
    return held
