"""The cache is readable by its owner alone, and its facts hold none of the user's text."""

import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import polyshard
from polyshard.data import cache as token_cache
from polyshard.storage import memo
from tests import chats
from tests.data.test_data import learned, read
from tests.helpers import cli_here

pytestmark = pytest.mark.usefixtures("project")

HEX = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYSHARD_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(folder):
    return {path for path in (folder, *folder.rglob("*")) if mode(path) & 0o077}


def fill():
    assert learned(read("text.txt"))
    assert memo.remembered("key", lambda: ["value"]) == ["value"]


def copy_as_an_earlier_release_left_it(cache, folder):
    shutil.copytree(cache, folder, dirs_exist_ok=True)
    values = [["a private sample"], {"templates": {"default": "a private prompt"}}]
    for i, value in enumerate(values):
        (folder / "facts" / f"{i:032}.json").write_text(memo.sealed({"value": value}))
    (folder / "facts" / f"{HEX}.json").write_text('{"value": ["a private sample, cut sh')
    name = memo.digest({"key": "weights"})[:32]
    (folder / "facts" / f"{name}.json").write_text(memo.sealed({"value": "their hash"}))
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_a_run_shows_a_sample_and_leaves_no_text_in_the_cache(cache, capsys):
    chats.write_tokenizer(chats.write_model())
    Path("own.jinja").write_text(
        "Quetzal rules. {% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    turns = [{"role": "user", "content": "Zanzibar?"}, {"role": "assistant", "content": "Xylem."}]
    chats.write_rows("a.jsonl", [{"messages": turns}])
    for out in ("first", "second"):
        words = ["model.from=base", "data.path=a.jsonl", "data.chat_template=own.jinja"]
        cli_here("train", *words, "train.steps=1", "train.batch_size=1", f"out={out}")
        assert "Quetzal rules. Zanzibar?" in capsys.readouterr().err
    kept = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert not [word for word in (b"Quetzal", b"Zanzibar", b"Xylem") if word in kept]
    assert not open_to_others(cache)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "distilbert/distilgpt2"]
)
def test_a_sample_is_spelled_as_transformers_spells_it(name):
    first = polyshard.load_tokenizer(name)
    ids = [*first.encode("Où est-il ?  It 's\n\there 🙂 ."), first.end_token, 5]
    expected = first.auto.decode(ids, clean_up_tokenization_spaces=False)
    later = polyshard.load_tokenizer(name)
    assert first.spell(ids, []) == later.spell(ids, []) == [expected]
    assert "auto" not in vars(later)


def test_an_earlier_releases_cache_becomes_private_and_loses_its_text(cache, monkeypatch):
    monkeypatch.setattr(token_cache, "_ALWAYS_VERIFIED", 0)
    fill()
    copy_as_an_earlier_release_left_it(cache, old := cache.with_name("old"))
    (old / f"{HEX}.lock").touch()  # of data that was refused
    monkeypatch.setenv("POLYSHARD_CACHE", str(old))
    expected = learned(read("text.txt"))
    assert not open_to_others(old)
    assert not [path for path in old.glob("facts/*") if "private" in path.read_text()]
    assert memo.remembered("weights", pytest.fail) == "their hash"
    assert memo.remembered("key", pytest.fail) == ["value"]

    def describe(path, original=token_cache.describe):
        assert not path.stat().st_size, "a change of mode has tokens hashed at every start"
        return original(path)

    monkeypatch.setattr(token_cache, "describe", describe)
    assert learned(read("text.txt")) == expected


@pytest.mark.parametrize("own", ["notes.txt", "facts/notes.json", f"{HEX}/notes.txt"])
def test_in_a_folder_with_other_things_only_our_entries_change(cache, monkeypatch, own):
    fill()
    copy_as_an_earlier_release_left_it(cache, folder := cache.with_name("mixed"))
    (folder / own).parent.mkdir(exist_ok=True)
    (folder / own).write_text('{"value": ["mine"]}')
    (folder / f"{HEX}.lock").touch()  # another program's
    monkeypatch.setenv("POLYSHARD_CACHE", str(folder))
    read("new.txt", "more text")
    memo.remembered("new", lambda: 1)
    theirs = {folder, folder / own, (folder / own).parent, folder / f"{HEX}.lock"}
    assert open_to_others(folder) == theirs
    assert not [path for path in folder.glob("facts/*") if "private" in path.read_text()]


@pytest.mark.parametrize(("kind", "after"), [("plain", 0o700), ("home", 0o755), ("tmp", 0o1777)])
def test_an_empty_folder_becomes_private_unless_it_has_other_uses(cache, monkeypatch, kind, after):
    cache.mkdir()
    cache.chmod(0o1777 if kind == "tmp" else 0o755)
    if kind == "home":
        monkeypatch.setenv("HOME", str(cache))
    fill()
    assert mode(cache) == after
    assert open_to_others(cache) <= {cache}


def test_eight_that_ask_at_once_compute_once():
    calls, together = [], threading.Barrier(8)

    def compute():
        calls.append(time.sleep(0.1))
        return "hash"

    def ask(_):
        together.wait()
        return memo.remembered("weights", compute)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == ["hash"] * 8
    assert len(calls) == 1


def test_a_result_needs_neither_the_lock_nor_the_cache(cache, monkeypatch):
    with pytest.raises(FileNotFoundError):
        memo.remembered("key", Path("missing").read_text)
    (lock,) = cache.glob("facts/*.lock")
    monkeypatch.setattr(memo, "_LOCK_SECONDS", 0.05)
    with memo.FileLock(lock), ThreadPoolExecutor() as pool:
        assert pool.submit(memo.remembered, "key", lambda: 1).result(10) == 1
    monkeypatch.setenv("POLYSHARD_CACHE", "text.txt/cache")
    assert memo.remembered("key", lambda: 2) == 2
