"""Whole runs with LoRA, DPO and Muon: against TRL, and stopped and resumed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs, tuning
from tests.chats import turns
from tests.helpers import ONEFLOW_OR_TORCH, cli, cli_here, column, long, read_spec, refusal

pytestmark = [pytest.mark.usefixtures("base"), pytest.mark.filterwarnings("ignore::UserWarning")]

FIGURES = {"loss": "loss", "grad_norm": "grad_norm", "reward_chosen": "rewards/chosen"}
FIGURES |= {"reward_rejected": "rewards/rejected", "reward_margin": "rewards/margins"}
WORDS = ["one", "three", "seventeen", "a", "no", "twelve"]
PAIRS = [
    {
        "prompt": turns(f"say {x}"),
        "chosen": turns("", x)[1:],
        "rejected": turns("", x[::-1] + "?")[1:],
    }
    for x in WORDS
]
DPO = "train.objective=dpo", "data.path=pairs.jsonl"


@pytest.fixture
def base(project):
    chats.write_model(attention_dropout=0.2, initializer_range=0.1)
    chats.write_tokenizer("base", pad_token="</s>")
    chats.write_rows("pairs.jsonl", PAIRS)
    Path("run.toml").write_text(
        'device = "cpu"\nout = "run"\n[model]\nfrom = "./base"\n[data]\npath = "text.txt"\n'
        "seq_len = 64\n[train]\nsteps = 6\nbatch_size = 4\nmicro_batch_size = 2\nlr = 3e-3\n"
        'eps = 1e-5\nlr_schedule = "constant"\nweight_decay = 0.1\n'
    )


@pytest.mark.parametrize("source", ["base", "adapter"])
@pytest.mark.sampled
def test_dpo_equals_trl(backend, source):
    import datasets
    import transformers
    import trl

    chats.write_model(initializer_range=0.1)  # TRL overlooks LLaMA's attention_dropout
    tuning.save_adapter("base", "adapter", target_modules="all-linear", lora_dropout=0.1)
    settings = f"model.from={source}", f"backend={backend}", "data.validation=pairs.jsonl"
    runs.train(*DPO, *settings, "train.steps=3", "train.batch_size=6", "train.dpo_beta=0.4")
    same = {"adam_beta2": 0.95, "adam_epsilon": 1e-5, "weight_decay": 0.1, "learning_rate": 3e-3}
    same |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 6, "max_steps": 3}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    rows = datasets.Dataset.from_list(PAIRS)
    peer = trl.DPOTrainer(
        oracle.load(source, "float32"),
        args=trl.DPOConfig("trl", beta=0.4, logging_steps=1, **same, **plain),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained("base"),
    )
    peer.train()
    for ours, theirs in FIGURES.items():
        assert_close(
            {ours: column("run", ours)}, {ours: [x[theirs] for x in peer.state.log_history[:3]]}
        )
    validated = peer.evaluate()
    for ours, theirs in {"loss": "loss", "reward_accuracy": "rewards/accuracies"}.items():
        assert_close(column("run", f"val_{ours}")[-1], validated[f"eval_{theirs}"])
    trained = {tuning.our_name(k): p for k, p in peer.model.named_parameters() if p.requires_grad}
    expected = {f"weight:{name}": p.detach().numpy() for name, p in trained.items()}
    assert_close(runs.stored("run", ["weight"]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        long(("lora.r=3", "lora.dropout=0.3")),
        ("lora.r=3", "lora.also_train=norm", "train.optimizer=muon", *DPO),
    ],
    ids=["lora-with-dropout", "all-three"],
)
def test_a_run_stays_on_one_curve_across_frameworks_and_layouts(settings, every_case):
    expected = runs.train(*settings, "out=unbroken")
    legs = [
        ("backend=paddle", "parallel.tp=2", "parallel.sequence=true", "train.stop_after=2"),
        (f"backend={ONEFLOW_OR_TORCH}", "parallel.dp=2", "parallel.zero=3", "train.stop_after=4"),
        ("backend=torch", "parallel.pp=2", "train.recompute=true"),
    ]
    for more in legs if every_case else legs[:1]:
        done = cli("train", "run.toml", *settings, *more)
        assert done.returncode == 0, done.stderr
    if not every_case:  # on torch, in this process
        runs.train(*settings)
    assert_close(column("run", "loss"), expected)
    assert_close(runs.stored("run"), runs.stored("unbroken"))
    assert all("lora_" in key or "norm" in key for key in runs.stored("run"))
    if "lora.dropout=0.3" in settings:
        assert abs(runs.train("lora.r=3", "out=without")[-1] - expected[-1]) > 1e-3


def test_a_lora_run_knows_its_base_and_its_settings(capsys):
    expected = runs.train("lora.r=2", "out=unbroken")
    assert "LoRA of rank 2 on 14 matrices" in capsys.readouterr().err
    runs.train("lora.r=2", "train.stop_after=2")
    for changes, message in {
        ("lora.r=3",): "lora.r was 2 and is now 3",
        ("lora.r=2", "lora.targets=q_proj"): "lora.targets was",
        ("lora.r=2", "train.optimizer=muon"): "train.optimizer was None and is now 'muon'",
    }.items():
        assert message in refusal(capsys, "train", "run.toml", *changes)
    Path("base").rename("moved")
    model = oracle.load("moved", "float32")
    model.lm_head.weight.data[-1, -1] += 1
    model.save_pretrained("base")
    assert "model.from is now" in refusal(capsys, "train", "run.toml", "lora.r=2")
    assert runs.train("model.from=moved") == expected


@pytest.mark.parametrize("source", ["first", "adapter"])
def test_a_stored_adapter_trains_on_and_is_the_reference(source, capsys):
    runs.train("lora.r=2", "lora.targets=v_proj", "out=first")
    cli_here("export", "first", "adapter", "--adapter")
    settings = *DPO, f"model.from=./{source}"
    assert "the adapter of" in refusal(capsys, "train", "run.toml", *settings, "lora.r=4")
    expected = runs.train(*settings, "lora.r=2", "out=unbroken")
    assert expected[0] == pytest.approx(np.log(2))
    assert expected[-1] < 0.69
    runs.train(*settings, "train.stop_after=3")
    assert runs.stored("run").keys() == runs.stored("first").keys()
    shutil.rmtree(source)
    assert runs.train(*settings) == expected


def test_the_reference_is_kept_and_new_pairs_get_the_starting_models(capsys):
    settings = *DPO, "train.batch_size=1", "train.keep_base=false"
    expected = runs.train(*settings, "out=unbroken")
    runs.train(*settings, "train.steps=2")
    assert len(np.load("run/checkpoints/step-00000002/reference.npy")) == 2
    Path("base").rename("moved")
    assert "needs the model that it began from" in refusal(capsys, "train", "run.toml", *settings)
    Path("moved").rename("base")
    runs.train(*settings, "train.stop_after=4")
    shutil.rmtree("base")
    assert_close(runs.train(*settings), expected)


def test_an_adapter_keeps_its_end_tokens():
    chats.write_rows("chats.jsonl", [{"messages": turns("a", "b")}] * 4)
    runs.train("train.steps=1", "lora.r=2", "data.path=chats.jsonl")
    cli_here("export", "run", "adapter", "--adapter")
    assert (
        read_spec("adapter").end_tokens == read_spec("run").end_tokens == [chats.END, chats.CLOSE]
    )


def test_a_vocabulary_grows_under_an_adapter(capsys):
    import peft

    chats.write_model(vocab_size=258, tie_word_embeddings=True)
    runs.train("lora.also_train=lm_head", *DPO)
    assert "the new tokens stay alike in model.embed_tokens" in capsys.readouterr().err
    cli_here("export", "run", "merged")
    cli_here("export", "run", "adapter", "--adapter")
    assert "resize_token_embeddings(260)" in capsys.readouterr().err
    (base := oracle.load("base")).resize_token_embeddings(260)
    models = peft.PeftModel.from_pretrained(base, "adapter"), oracle.load("merged")
    ids = np.array([[5, 258, 259, 7]])
    assert_close(*(oracle.call(x, input_ids=ids).logits.detach().numpy() for x in models))


@pytest.mark.parametrize(("precision", "lora"), [("bf16", ["lora.r=4"]), ("fp16", [])])
def test_they_follow_fp32_in_mixed_precision(precision, lora):
    """fp16 skips its first steps, while its loss scale settles. Each step has all the pairs."""
    settings = *DPO, *lora, "train.optimizer=muon", "train.batch_size=6"
    losses = runs.train(*settings, f"train.precision={precision}", "train.steps=8")
    updated = [x for x, norm in zip(losses, column("run", "grad_norm"), strict=True) if norm]
    exact = runs.train(*settings, "out=exact", f"train.steps={len(updated)}")
    assert exact[-1] < 0.66
    assert_close(updated, exact, 0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.objective=dop"], "unknown objective 'dop'; choose from classify, distill"),
        (["train.optimizer=moun"], "unknown optimizer 'moun'; did you mean 'muon'"),
        (["train.dpo_beta=0.2"], "dpo_beta has no effect"),
        ([*DPO, "train.label_smoothing=0.1"], "label_smoothing has no effect"),
        (["targets=q_proj"], "it belongs in [lora]"),
        (["lora.r=2", "train.freeze=*"], "nothing would train"),
    ],
)
def test_settings_that_cannot_act_are_refused(capsys, settings, message):
    assert message in refusal(capsys, "train", "run.toml", *settings)
