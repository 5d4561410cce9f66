"""Whole QLoRA runs: every objective, resuming, and what a stored run is good for.

The reference is plain LoRA on a copy of the base that bitsandbytes has rounded.
"""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import chats, four_bits, oracle, runs
from tests.helpers import (
    ONEFLOW_OR_TORCH,
    cli,
    cli_here,
    column,
    long,
    merge,
    refusal,
    shards,
)
from tests.hub import Hub, serving
from tests.objectives import judging, reinforcing

NF4 = "lora.quantize=nf4"
CHATS = [{"messages": chats.turns("hi", "yes", f"say {i}", str(i))} for i in range(6)]
SAMPLING = {"max_completion_length": 5}
GRPO = SAMPLING | {"objective": "grpo", "num_generations": 3, "kl_coef": 0.3}
DISTILL = {"objective": "distill", "teacher": "{models}/teacher"}
JOBS = {  # the base, the data, and the keys of [train] and of [lora]
    "chats": ("base", "chats", {"optimizer": "muon"}, {"dropout": 0.2}),
    "dpo": ("base", "pairs", {"objective": "dpo"}, {}),
    "ipo": ("base", "pairs", {"objective": "dpo", "loss_type": "ipo"}, {"also_train": "norm"}),
    "orpo": ("base", "pairs", {"objective": "dpo", "loss_type": "orpo"}, {}),
    "reward": ("base", "pairs", {"objective": "reward"}, {}),
    "classify": ("base", "labels", {"objective": "classify"}, {}),
    "distill": ("base", "chats", DISTILL | SAMPLING | {"on_policy": 0.5}, {}),
    "grpo": ("base", "prompts", GRPO | {"rewards": ["{models}/judge"]}, {}),
    "balance": ("experts", "chats", {"balance_loss": 0.1}, {}),
    "growing": ("short", "chats", {}, {"also_train": ["embed_tokens", "lm_head"]}),
}
LAYOUTS = {"tp=1": {}, "tp=2": {"sequence": True}, "pp=2": {}, "dp=2": {"zero": 3}}


def jobs(*quick):
    """Return the jobs as cases, all but the `quick` ones marked as long."""
    return [name if name in quick else long(name) for name in JOBS]


def write_rounded(base, folder):
    """Copy a model, with the values that bitsandbytes gives the matrices of its layers."""
    from safetensors.numpy import load_file, save_file

    path = Path(shutil.copytree(base, folder), "model.safetensors")
    tensors = load_file(path)
    for name, x in tensors.items():
        if ".layers." in name and x.ndim == 2 and not name.endswith(".gate.weight"):
            tensors[name] = four_bits.quantised(x)[2]
    save_file(tensors, path, {"format": "pt"})


def config_of(root, job, form, **sections):
    """Return a job's config. Its `form` is "nf4", or "rounded" for the reference."""
    base, data, train, lora = JOBS[job]
    models = root / form

    def placed(x):
        if isinstance(x, list):
            return [*map(placed, x)]
        return x.format(models=models) if isinstance(x, str) else x

    train = {key: placed(x) for key, x in train.items()}
    return {
        "out": "-",
        "device": "cpu",
        "model": {"from": str(models / base)},
        "data": {"path": f"{root}/{data}.jsonl"},
        "lora": {"r": 2, "quantize": "nf4" if form == "nf4" else "none"} | lora,
        "train": {"steps": 3, "batch_size": 4, "lr": 1e-2, "eps": 1e-4} | train,
    } | sections


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A folder with the data, and with each model both in nf4/ and in rounded/.

    The teacher and the judge are stored runs, with QLoRA in the first folder and LoRA in the other.
    """
    root = tmp_path_factory.mktemp("qlora")
    chats.write_rows(root / "chats.jsonl", CHATS)
    chats.write_rows(root / "pairs.jsonl", judging.PAIRS)
    chats.write_rows(root / "labels.jsonl", judging.labelled([2, 0, 1, 0, 2]))
    chats.write_rows(root / "prompts.jsonl", reinforcing.ROWS)
    sizes = {"hidden_size": 24, "intermediate_size": 27, "initializer_range": 0.2}
    chats.write_model(root / "nf4/base", **sizes)
    chats.write_model(root / "nf4/short", **sizes, vocab_size=258, tie_word_embeddings=True)
    experts = oracle.make("mixtral")
    experts.resize_token_embeddings(260, mean_resizing=False)
    experts.save_pretrained(root / "nf4/experts")
    for name in ("base", "short", "experts"):
        chats.write_tokenizer(root / "nf4" / name, pad_token="</s>")
        write_rounded(root / "nf4" / name, root / "rounded" / name)
    for form in ("nf4", "rounded"):
        for name, job in {"teacher": "orpo", "judge": "reward"}.items():
            polyshard.train(config_of(root, job, form, out=str(root / form / name)))
    return root


def _train(mesh, config, options):
    run = Run.read(RunConfig.parse(config | {"parallel": mesh.layout.degrees | options}))
    trainer = run.trainer(mesh)
    steps = [trainer.take_step(number, run.samples_of(number)) for number in (1, 2, 3)]
    figures = [{"loss": x.loss, "grad_norm": x.grad_norm} | x.reported for x in steps]
    is_packed = any(p.sharding.in_nf4 for p in trainer.model.declared())
    return figures, shards(p for p in trainer.masters.weights if p.trainable), is_packed


@functools.cache
def reference(root, job):
    figures, weights, _ = _train(
        polyshard.init("torch", device="cpu"), config_of(root, job, "rounded"), {}
    )
    return figures, merge([weights])


@pytest.mark.layouts(long("tp=1"), "tp=2", "pp=2", "dp=2")
@pytest.mark.parametrize("job", jobs("dpo", "distill", "grpo", "balance"))
@pytest.mark.sampled
def test_each_objective_trains_as_lora_does_on_the_rounded_base(ranks, layout, root, job):
    results = ranks.run(layout, _train, config_of(root, job, "nf4"), LAYOUTS[layout])
    figures, weights, is_packed = zip(*results, strict=True)
    expected, trained = reference(root, job)
    assert any(is_packed)
    for ours, theirs in zip(figures[0], expected, strict=True):
        assert theirs["grad_norm"] > 0
        assert_close(ours, theirs)
    assert_close(merge(weights), trained)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("job", jobs("dpo"))
def test_a_resumed_run_keeps_its_reference_and_eval_gives_its_validation(root, job):
    data = config_of(root, job, "nf4")["data"]["path"]
    validated = {"data": {"path": data, "validation": data}}
    expected = polyshard.train(config_of(root, job, "rounded", out="rounded", **validated))
    config = config_of(root, job, "nf4", out="run", **validated)
    polyshard.train(config | {"train": config["train"] | {"stop_after": 1}})
    last = polyshard.train("run")
    assert_close(column("run", "loss"), column("rounded", "loss"))
    assert_close(last["val_loss"], expected["val_loss"])
    assert_close(polyshard.evaluate("run", data, device="cpu")["loss"], last["val_loss"])
    assert runs.stored("run").keys() == runs.stored("rounded").keys()


@pytest.fixture
def tuned(project, root):
    """The working directory, whose run.toml tunes ./base. ./rounded is bitsandbytes' copy."""
    shutil.copytree(root / "nf4/base", "base")
    shutil.copytree(root / "rounded/base", "rounded")
    Path("run.toml").write_text(
        'device = "cpu"\nout = "run"\nmodel.from = "./base"\n[data]\npath = "text.txt"\n'
        "seq_len = 16\n[train]\nsteps = 4\nbatch_size = 2\nlr = 1e-2\neps = 1e-4\n"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("tuned")
def test_a_run_stays_on_one_curve_across_frameworks_and_layouts(every_case):
    settings = "lora.r=3", "lora.dropout=0.3", "train.steps=5"
    expected = runs.train(*settings, "model.from=./rounded", "out=unbroken")
    runs.train(*settings, NF4, "train.stop_after=1")
    shutil.rmtree("base")  # which the run has kept
    legs = [
        "--backend=paddle --tp=2 parallel.sequence=true",
        f"--backend={ONEFLOW_OR_TORCH} --dp=2 parallel.zero=3",
        "--backend=torch --pp=2 train.recompute=true",
    ]
    for step, leg in enumerate(legs, 2):
        words = "train", "run", "device=cpu", f"train.stop_after={step}", *leg.split()
        if every_case:
            done = cli(*words)
            assert done.returncode == 0, done.stderr
        else:  # each framework alone, in this process
            cli_here(*words[:5])
    cli_here("train", "run", "device=cpu")
    assert_close(column("run", "loss"), expected)
    assert_close(runs.stored("run"), runs.stored("unbroken"))
    assert all("lora_" in key for key in runs.stored("run"))


@pytest.mark.parametrize("base", [long("checkpoint"), "random"])
def test_a_run_resumes_in_another_precision_on_the_same_four_bits(project, base):
    settings = [NF4, "train.steps=3"]
    if base == "checkpoint":
        runs.train("train.steps=1", "out=parent")
        settings.append("model.from=parent")
    runs.train(*settings, "out=unbroken")
    runs.train(*settings, "train.stop_after=1")
    shutil.rmtree("parent", ignore_errors=True)
    cli_here("train", "run", "device=cpu", "train.precision=bf16", "train.stop_after=2")
    cli_here("train", "run", "device=cpu", "train.precision=fp32")
    assert_close(column("run", "loss"), column("unbroken", "loss"), 0.01)
    assert all("lora_" in key for key in runs.stored("run")) == (base == "checkpoint")
    mesh = polyshard.init("torch", device="cpu")
    ours, theirs = (
        merge([shards(p for p in polyshard.load(x, mesh).declared() if not p.trainable)])
        for x in ("run", "unbroken")
    )
    assert_close(ours, theirs, 0)
    assert len(np.unique(ours["transformer.h.0.mlp.c_fc.weight"][:, :4])) <= 16  # one block


@pytest.mark.long
@pytest.mark.usefixtures("tuned")
def test_a_run_from_the_hub_resumes_and_is_evaluated(monkeypatch):
    expected = runs.train("lora.r=8", "model.from=./rounded", "out=unbroken")
    shutil.copytree("base", Path("hub", commit := "a" * 40))
    with serving(Hub(Path("hub").absolute(), {"main": commit}), monkeypatch):
        runs.train(NF4, "model.from=org/base", "train.stop_after=2", "data.validation=text.txt")
        last = polyshard.train("run")
        measured = polyshard.evaluate("run", "text.txt", seq_len=16, device="cpu")
    assert_close(column("run", "loss"), expected)
    assert_close(measured["loss"], last["val_loss"])
    assert not Path("run/bases").exists()


@pytest.mark.long
@pytest.mark.usefixtures("tuned")
def test_a_base_that_bitsandbytes_has_quantised_is_kept_for_resuming():
    four_bits.load("base", bnb_4bit_use_double_quant=True).save_pretrained("stored")
    chats.write_tokenizer("stored", pad_token="</s>")
    expected = runs.train("model.from=./stored", "lora.r=8", "out=dequantised")
    runs.train("model.from=./stored", NF4, "train.stop_after=2")
    shutil.rmtree("stored")
    polyshard.train("run")
    assert_close(column("run", "loss"), expected)


@pytest.mark.usefixtures("tuned")
def test_a_run_on_a_four_bit_base_does_not_resume_from_its_export(capsys):
    """The export has the same values, but no longer says which matrices are to stay whole."""
    four_bits.load("base", llm_int8_skip_modules=["lm_head", "o_proj"]).save_pretrained("stored")
    chats.write_tokenizer("stored", pad_token="</s>")
    cli_here("export", "stored", "wide", "--dtype=fp32")
    runs.train("model.from=./stored", NF4, "train.stop_after=1")
    assert "QLoRA: 12 frozen matrices are held in 4 bits" in capsys.readouterr().err
    assert "model.from is now" in refusal(capsys, "train", "run.toml", "model.from=./wide", NF4)
    runs.train("model.from=./stored", "lora.r=8", "train.steps=1", "out=dequantised")
    assert "stored in 4 bits and held dequantised" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(("job", "keys"), [("grpo", {}), ("distill", {"on_policy": 1})])
def test_a_trainer_samples_and_goes_on_as_on_the_rounded_base(root, tmp_path, job, keys):
    mesh, prompts, figures = polyshard.init("torch", device="cpu"), ["a b", "hello"], []
    for form in ("nf4", "rounded"):
        config = config_of(root, job, form)
        settings = {k: x for k, x in config["train"].items() if k != "batch_size"} | keys
        model = polyshard.load(config["model"]["from"], mesh, lora=config["lora"])
        trainer = polyshard.Trainer(model, **settings)
        trainer.step(prompt=prompts)
        trainer.save(tmp_path / form)
        trainer = polyshard.Trainer(polyshard.load(tmp_path / form, mesh), **settings)
        trainer.restore(tmp_path / form)
        line = trainer.step(prompt=prompts)
        figures.append([line["loss"], line["grad_norm"]])
    assert_close(*figures)


@pytest.mark.usefixtures("tuned")
def test_a_stored_run_generates_as_it_trained(capsys):
    runs.train(NF4)
    runs.train("lora.r=8", "model.from=./rounded", "out=expected")
    runs.train("lora.r=8", "out=wide")
    texts = []
    for out in ("run", "expected", "wide"):
        capsys.readouterr()
        cli_here("generate", out, "--prompt=the same", "--device=cpu", "--max-new-tokens=12")
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        (NF4, "lora.quantize=none", "lora.quantize was 'nf4' and is now None; undo that"),
        ("lora.r=8", NF4, "lora.quantize was None and is now 'nf4'; undo that"),
    ],
)
def test_resuming_may_not_change_quantize(capsys, first, then, message):
    runs.train(first, "train.stop_after=1")
    for source in ("run.toml", "run"):
        assert message in refusal(capsys, "train", source, then)


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(
    ("first", "then", "base"),
    [
        long(NF4, "seed=0", "rounded"),
        (NF4, "lora.quantize=none", "base"),
        long("lora.r=8", NF4, "rounded"),
        long("lora.r=8", "lora.r=8", "base"),
    ],
)
def test_a_new_run_keeps_a_stored_adapters_form_unless_it_is_told(capsys, first, then, base):
    """DPO's reference is that adapter on the base as the new run holds it."""
    chats.write_rows("pairs.jsonl", runs.PAIRS[:4])
    runs.train(first, "train.steps=1", "out=first")
    cli_here("export", "first", "adapter", "--adapter")
    config = Path("adapter/adapter_config.json")
    config.write_text(config.read_text().replace("./base", f"./{base}"))
    Path("adapter/base_model_place.json").unlink(missing_ok=True)
    settings = *runs.DPO, "data.validation=pairs.jsonl", "data.seq_len=32"
    expected = runs.train(*settings, "model.from=./adapter", "lora.quantize=none", "out=expected")

    capsys.readouterr()
    runs.train(*settings, "model.from=first", then, "train.stop_after=2")
    said = " ".join(capsys.readouterr().err.split())
    assert ("QLoRA: 14 frozen matrices" in said) == (base == "rounded")
    assert ("which this run does not quantise" in said) == (then == "lora.quantize=none")
    shutil.rmtree("first")
    last = polyshard.train("run")
    assert_close(column("run", "loss"), expected)
    assert_close(polyshard.evaluate("run", "pairs.jsonl", device="cpu")["loss"], last["val_loss"])


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *(
            (f"lora.quantize={x}", "it should be 'none' or 'nf4'")
            for x in ("NF4", "fp4", "true", 4)
        ),
        *((f"{x}.quantize=nf4", 'use lora.quantize="nf4"') for x in ("model", "train")),
        ("quantize=nf4", "it belongs in [lora]"),
    ],
)
def test_other_spellings_are_answered_with_ours(capsys, setting, message):
    assert message in refusal(capsys, "train", "run.toml", setting)
