"""Each `loss_type` against TRL's own trainers, which get the whole step as one micro-batch."""

import functools
import json
import warnings
from pathlib import Path

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.testing import assert_parity
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.helpers import QUICK, cli_here, column, long, refusal

LOSSES = "ipo", "hinge", "simpo", "orpo"
ROWS = [
    {"prompt": "say one:", "chosen": " one", "rejected": " seventeen"},
    {"prompt": "a longer prompt than that:", "chosen": " a long answer too", "rejected": " no"},
    {"prompt": "q:", "chosen": " yes", "rejected": " yep"},
    {"prompt": "count:", "chosen": " 1 2 3 4 5 6", "rejected": " 1 2"},
    {"prompt": "last:", "chosen": " x", "rejected": " the wrong one"},
]
BETA, GAMMA, STEPS = 0.7, 0.3, 3
SETTINGS = [
    *("train.objective=dpo", "data.path=five.jsonl", f"train.dpo_beta={BETA}", "data.seq_len=64"),
    *(f"train.steps={STEPS}", "train.batch_size=5", "train.lr=1e-3", "train.eps=1e-4"),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    chats.write_model(folder, hidden_size=16, intermediate_size=24, initializer_range=0.2)
    return chats.write_tokenizer(folder, pad_token="</s>")


@pytest.fixture(autouse=True)
def tuning(project, base):
    chats.write_rows("five.jsonl", ROWS)
    sections = f'[model]\nfrom = "{base}"\n[train]\nlr_schedule = "constant"\n'
    Path("run.toml").write_text(f'device = "cpu"\nout = "run"\n{sections}')


def settings(loss, *more):
    own = [f"train.simpo_gamma={GAMMA}"] if loss == "simpo" else []
    return *SETTINGS, f"train.loss_type={loss}", *own, *more


@functools.cache
def by_trl(base, loss):
    """Each step's loss, gradient norm and rewards, and the last weights."""
    import datasets
    import torch
    import transformers
    import trl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from trl.experimental import cpo, orpo

    trainer, config, own = {
        "simpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": GAMMA},
        ),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
    }.get(loss, (trl.DPOTrainer, trl.DPOConfig, {"loss_type": [loss]}))
    same = {"beta": BETA, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "adam_beta2": 0.95}
    same |= {"per_device_train_batch_size": 5, "max_steps": STEPS, "lr_scheduler_type": "constant"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    plain |= {"logging_steps": 1, "report_to": [], "disable_tqdm": True}
    peer = trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        args=config("trl", **same, **plain, **own),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    peer.train()
    lines = [line for line in peer.state.log_history if "loss" in line]
    names = {"loss": "loss", "grad_norm": "grad_norm", "reward_chosen": "rewards/chosen"}
    names |= {"reward_rejected": "rewards/rejected"}
    if loss == "orpo":
        names["nll_loss"] = "nll_loss"
    figures = {ours: [line[theirs] for line in lines] for ours, theirs in names.items()}
    return figures, {f"weight:{k}": x.numpy() for k, x in peer.model.state_dict().items()}


@pytest.mark.parametrize("loss", LOSSES)
def test_it_trains_as_in_trl(backend, base, loss):
    runs.train(*settings(loss, f"backend={backend}", "train.micro_batch_size=2"))
    figures, weights = by_trl(base, loss)
    assert_close({name: column("run", name) for name in figures}, figures)
    assert_close(runs.stored("run", ["weight"]), weights)


@pytest.mark.parametrize("loss", LOSSES)
def test_validation_and_eval_are_the_same_at_any_micro_batch_size(base, loss):
    """At a size of 1, validation takes the five pairs in three parts."""
    runs.train(*settings(loss, "data.validation=five.jsonl", "train.micro_batch_size=1"))
    first = json.loads(Path("run/run.json").read_text())
    assert first["identity"]["train.loss_type"] == loss
    last = {"loss": column("run", "val_loss")[-1]}
    for size in (2, 5):
        result = polyshard.evaluate("run", "five.jsonl", device="cpu", micro_batch_size=size)
        assert_close({"loss": result["loss"]}, last)
        assert result["pairs"] == 5
    runs.train(*settings(loss, "out=on", f"train.steps={STEPS + 1}", "train.micro_batch_size=5"))
    assert_close({"loss": column("on", "loss")[-1]}, last)


@pytest.mark.parametrize("loss", ["ipo", "orpo"])
def test_a_run_resumes_with_its_loss_and_no_other(capsys, loss):
    expected = runs.train(*settings(loss, "out=unbroken"))
    runs.train(*settings(loss, "train.stop_after=1"))
    assert f"train.loss_type was '{loss}'" in refusal(
        capsys, "train", "run", "train.loss_type=hinge"
    )
    cli_here("train", "run", "--device=cpu")
    assert_close(column("run", "loss"), expected, 0)


def test_a_loss_without_a_reference_keeps_none():
    runs.train(*settings("simpo"))
    assert not [*Path("run").glob("bases/*"), *Path("run").rglob("reference.npy")]
    runs.train(*settings("hinge", "out=hinge"))
    assert all(any(Path("hinge").rglob(name)) for name in ("bases/*", "reference.npy"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["train.loss_type=kto"], r"train\.loss_type is 'kto'; it should be 'sigmoid', 'ipo'"),
        (["train.simpo_gamma=1"], "simpo_gamma has no effect on loss_type 'sigmoid'"),
        (["train.loss_type=ipo", "train.objective=next-token"], "dpo_beta has no effect on"),
        (["train.label_smoothing=0.1"], "label_smoothing has no effect on objective 'dpo'"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        runs.train(*SETTINGS, *given)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "more"),
    [
        ("orpo", []),
        *(long(loss, ["lora.r=2"]) for loss in LOSSES),
        long(
            "orpo",
            ['model={type="t5", d_model=16, d_kv=4, d_ff=9, num_layers=2}', "data.tokenizer=bytes"],
        ),
    ],
)
def test_parity_compares_it_with_transformers(loss, more):
    assert_parity("run.toml", "transformers", QUICK, overrides=settings(loss, *more))


@pytest.mark.parametrize("loss", LOSSES)
def test_the_oracles_definition_equals_trl(base, loss):
    from polyshard.tools.parity.oracle.training import train

    run = Run.read(read_config(Path("run.toml"), settings(loss)))
    steps, config = [run.dataset.in_order(0, len(ROWS))] * STEPS, run.config.train
    results = list(train(oracle.load(base), config, steps, learning_rate=config.learning_rate))
    ours = {name: [getattr(x, name) for x in results] for name in ("loss", "grad_norm")}
    assert_close(ours, {name: by_trl(base, loss)[0][name] for name in ours})


def test_the_planner_counts_a_reference_pass_only_where_there_is_one(capsys):
    def seconds(loss):
        cli_here(
            "plan", "run.toml", *settings(loss, "lora.r=2"), "--devices=1", "--memory=1GB", "--json"
        )
        return json.loads(capsys.readouterr().out)["layouts"][0]["seconds"]

    assert max(map(seconds, ["simpo", "orpo"])) < 0.9 * min(map(seconds, ["ipo", "hinge"]))
