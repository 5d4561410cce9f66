"""A model's generation_config.json: what changes greedy text is obeyed or refused."""

import functools
import json
import shutil
from pathlib import Path

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.generation.settings import Generation
from polyshard.weights.sources.generation_config import LACKING, Stored
from tests import chats, oracle, runs, tuning
from tests.helpers import cli_here, read_spec, refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPTS = [[5, 9, 2, 9, 2, 4, 11], [8], [21, 6, 6]]
COUNT = 9


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def with_settings(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    update(folder / "generation_config.json", **settings)
    return folder


def generate(mesh, source, **options):
    return polyshard.generate(
        polyshard.load(source, mesh), PROMPTS, max_new_tokens=COUNT, **options
    )


def transformers_tokens(source):
    return oracle.greedy(oracle.load(source), PROMPTS, COUNT)


@functools.cache
def cases(source, root):
    """Return folders with settings that change the text of `source`, and transformers' tokens."""
    plain = transformers_tokens(source)
    a, b, c = (plain[0] * 3)[:3]
    each = [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 9.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1, "sequence_bias": [[[9], 5.0], [[3], 4.0]]},
        {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[9], 9.0], [[9, 2], 30.0]]},
        {"sequence_bias": [[[a, b], -9.0], [[7], 0.5], [[7], 0.25]], "repetition_penalty": 2.0},
        {"bad_words_ids": [[a, b, c], [plain[1][0]]]},
        {"bad_words_ids": [[a], [7, 7]], "eos_token_id": a},
        {"suppress_tokens": [a, b, 999]},
        {"begin_suppress_tokens": [a]},
        {"min_length": 5, "eos_token_id": [4, 3], "sequence_bias": [[[3], 50.0]]},
        {"min_new_tokens": 2, "min_length": 9, "sequence_bias": [[[1], 50.0]]},
        {"exponential_decay_length_penalty": [2, 3.0], "min_new_tokens": 5},
        {"forced_bos_token_id": 7, "begin_suppress_tokens": [3], "sequence_bias": [[[3], 50.0]]},
        {"forced_eos_token_id": [13, 12]},
        {"forced_eos_token_id": 12, "decoder_start_token_id": 6},
    ]
    folders = [with_settings(source, root / f"{source.name}{i}", **x) for i, x in enumerate(each)]
    expected = [transformers_tokens(folder) for folder in folders]
    assert plain not in expected
    return list(zip(each, folders, expected, strict=True))


@pytest.mark.parametrize("name", ["llama", "t5-odd"])
@pytest.mark.sampled
def test_each_setting_gives_transformers_tokens(mesh, saved, name, tmp_path_factory):
    for settings, folder, expected in cases(saved(name), tmp_path_factory.getbasetemp()):
        assert generate(mesh, folder) == expected, settings


@pytest.mark.layouts("tp=2,pp=2", "dp=2")
@pytest.mark.one_backend
def test_ranks_agree(ranks, layout, saved, tmp_path):
    folder = with_settings(saved("llama"), tmp_path, repetition_penalty=1.7, forced_eos_token_id=3)
    expected = transformers_tokens(folder)
    assert all(result == expected for result in ranks.run(layout, generate, folder))


def test_sampling_obeys_bans_and_forced_tokens(mesh, saved, tmp_path):
    settings = {"suppress_tokens": list(range(29)), "forced_eos_token_id": 2}
    folder = with_settings(saved("llama"), tmp_path, **settings)
    for options in ({}, {"top_k": 9}, {"top_k": 9, "top_p": 0.99}, {"top_p": 0.99, "min_p": 0.01}):
        results = generate(mesh, folder, temperature=50.0, seed=0, **options)
        assert {token for ids in results for token in ids[:-1]} == {29, 30, 31}
        assert {ids[-1] for ids in results} == {2}


@pytest.fixture
def cpu():
    return polyshard.init("torch", device="cpu")


def test_settings_for_sampling_and_length_stay_unapplied(cpu, saved, tmp_path):
    settings = {"do_sample": True, "temperature": 9.0, "top_k": 20, "min_p": 0.1, "max_length": 3}
    folder = with_settings(saved("llama"), tmp_path, **settings, num_beams=1, penalty_alpha=0.5)
    for options in ({}, {"temperature": 1.0, "seed": 3}):
        assert generate(cpu, folder, **options) == generate(cpu, saved("llama"), **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        {"dola_layers": "high"},
        {"guidance_scale": 1.5},
        {"watermarking_config": {}},
        {"repetition_penalty": "high"},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[[32], 1.0]]},
        {"forced_eos_token_id": 32},
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(saved, settings):
    spec, (key,) = read_spec(saved("llama")), settings
    with pytest.raises(InputError, match=f"{key}.*generation_config=False"):
        Generation().with_stored(settings, spec)
    assert Generation(generation_config=False).with_stored(settings, spec).stored == Stored()


def test_an_empty_list_of_constraints_asks_for_nothing(saved):
    stored = {"force_words_ids": [], "constraints": []}
    assert Generation().with_stored(stored, read_spec(saved("llama"))).stored == Stored()


def test_a_stored_stop_string_that_cannot_be_found_names_its_source(saved, cpu, tmp_path):
    source = with_settings(saved("llama"), tmp_path, stop_strings="x")
    with pytest.raises(InputError, match=r"stored .* needs a tokenizer.*generation_config=False"):
        generate(cpu, source)


def test_the_callers_settings_win(saved):
    spec, stored = read_spec(saved("llama")), {"repetition_penalty": 1.2, "stop_strings": "\n"}
    settings = Generation().with_stored(stored, spec).with_stored(stored, spec)
    assert (settings.penalties.repetition_penalty, settings.stop) == (1.2, ["\n"])
    settings = Generation(repetition_penalty=1, stop=[]).with_stored(stored, spec)
    assert (settings.penalties.repetition_penalty, settings.stop) == (1, [])


def test_every_setting_of_transformers_is_accounted_for():
    import transformers

    elsewhere = "eos_token_id pad_token_id bos_token_id"
    sampling = "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"
    amounts = "max_length max_new_tokens num_return_sequences"
    beams = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"
    same_text = """
        renormalize_logits remove_invalid_values use_cache cache_implementation cache_config
        max_cache_len compile_config disable_compile continuous_batching_config prefill_chunk_size
        return_dict_in_generate use_mtp prompt_lookup_num_tokens max_matching_ngram_size
        target_lookbehind speculation_type transformers_version
    """
    known = {*f"{elsewhere} {sampling} {amounts} {beams} {same_text}".split()}
    obeyed_or_refused = {*Stored.model_fields, *LACKING}
    others = vars(transformers.GenerationConfig()).keys() - known - obeyed_or_refused
    assert [x for x in others if not x.startswith(("_", "output_")) and "assistant" not in x] == []


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_settings_travel_with_the_model(project, cpu, file, capsys):
    """A forced last token shows that they have arrived, however tuning has changed the model."""
    runs.write_tuning_project()
    Path("base/generation_config.json").unlink()
    update(Path("base", file), forced_eos_token_id=77)
    runs.train("train.steps=1")
    runs.train("train.steps=1", "lora.r=2", "out=lora", "model.eos_token_id=[257, 258]")
    tuning.save_adapter("base", "peft")
    polyshard.save(polyshard.load("base", cpu), "saved")
    polyshard.export("run", "export")
    polyshard.export("lora", "merged")
    polyshard.export("lora", "adapter", adapter=True)
    for source in ("base", "export", "merged"):
        assert generate(cpu, source) == transformers_tokens(source)
    for source in ("base", "run", "lora", "peft", "saved", "export", "merged", "adapter"):
        assert [ids[-1] for ids in generate(cpu, source, end_tokens=[])] == [77] * 3, source
    capsys.readouterr()
    cli_here("generate", "lora", "--prompt=a", "--max-new-tokens=1", "--json", "--device=cpu")
    assert json.loads(capsys.readouterr().out)["ids"] == [77]


def test_generation_config_json_overrules_config_json(cpu, saved, tmp_path):
    folder = with_settings(saved("llama"), tmp_path)
    update(folder / "config.json", num_beams=4, repetition_penalty=1.7)
    assert generate(cpu, folder) == transformers_tokens(folder) == generate(cpu, saved("llama"))


def test_a_runs_own_start_token_overrules_the_stored_one(project, cpu, saved):
    shutil.copytree(saved("t5"), "base")
    chats.write_rows("rows.jsonl", [{"input_ids": [3, 4], "labels": [5, 1]}] * 2)
    model = {"from": "./base", "decoder_start_token_id": 6}
    sections = {
        "model": model,
        "data": {"path": "rows.jsonl"},
        "train": {"steps": 1, "batch_size": 2},
    }
    polyshard.train(sections | {"out": "run", "device": "cpu"})
    polyshard.export("run", "export")
    assert polyshard.load("run", cpu).generation_defaults["decoder_start_token_id"] == 6
    assert generate(cpu, "run") == transformers_tokens("export")


def test_the_command_refuses_before_any_rank_starts(project, capsys):
    runs.write_tuning_project()
    update(Path("base/generation_config.json"), num_beams=4)
    message = refusal(capsys, "generate", "base", "--prompt=a", "--tp=2", "--device=cpu")
    assert "num_beams is 4" in message
    assert "--no-generation-config" in message


def test_stored_settings_can_be_overridden(project, cpu, capsys):
    def both(*flags, **keywords):
        capsys.readouterr()
        usual = "--prompt=ab", "--max-new-tokens=30", "--json", "--device=cpu"
        cli_here("generate", "base", *usual, *flags)
        prompt = polyshard.load_tokenizer("base").encode("ab")
        model = polyshard.load("base", cpu)
        (ids,) = polyshard.generate(model, [prompt], max_new_tokens=30, **keywords)
        assert json.loads(capsys.readouterr().out)["ids"] == ids
        return ids

    chats.write_model()
    chats.write_tokenizer("base")
    plain, path = both(), Path("base/generation_config.json")
    update(path, repetition_penalty=2.0)
    assert both() != plain == both("--repetition-penalty=1", repetition_penalty=1)
    update(path, sequence_bias=[[[ord("x")], 90.0]], stop_strings=["xxx"])
    assert both() == [*b"xxx"]
    assert both("--stop=xx", stop=["xx"]) == [*b"xx"]
    update(path, num_beams=2)
    assert both("--no-generation-config", generation_config=False) == plain
