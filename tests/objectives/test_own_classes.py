"""A user's objective or optimizer: in a file or given as a class, with settings of its own."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import pytest
from pydantic import Field

import polyshard
from polyshard.core.errors import InputError
from polyshard.plugins import DPO, NextToken, Objective, Optimizer
from polyshard.training.config import TrainConfig
from polyshard.training.config_file import read_config, read_values
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.helpers import QUICK, cli_here, column, refusal
from tests.test_docs import ROOT, samples

pytestmark = pytest.mark.usefixtures("project")

OWN = """
from __future__ import annotations
from pathlib import Path
from polyshard.plugins import DPO, Objective, Optimizer

Path("imported").touch()

class Scaled(Objective):
    reports = ("plain",)
    factor: float = 1.0

    def loss(self, head, hidden, batch):
        total = head.cross_entropy(hidden, batch)
        batch.report("plain", total)
        return total * self.factor

class Margin(DPO):
    beta_of_margin: float = 1.0

    def pair_losses(self, ops, chosen, rejected):
        return ops.relu(self.beta_of_margin - (chosen - rejected))

class Momentum(Optimizer):
    momentum: float = 0.9

    def state_names(self, parameter):
        return ("velocity",)

    def update(self, slots, update):
        for parameter, weight, grad, state in slots:
            ops, velocity = parameter.mesh.backend, state["velocity"]
            ops.overwrite(velocity, velocity * self.momentum + grad * update.grad_scale)
            ops.overwrite(weight, weight - velocity * update.lr)
"""
CHOSEN = "train.objective=own.py:Scaled", "train.optimizer=own.py:Momentum"
GIVEN = *CHOSEN, "train.factor=2", "train.momentum=0.5", "train.clip_norm=0"


@pytest.fixture(autouse=True)
def own_file(project):
    Path("own.py").write_text(OWN)


def forget_the_import():
    """A file with new content is imported anew, if anything asks for it."""
    Path("imported").unlink()
    Path("own.py").write_text(Path("own.py").read_text() + "\n")


def test_their_settings_act():
    """With plain momentum, twice the loss at a rate is the loss itself at twice that rate."""
    doubled = runs.train(*GIVEN)
    plain = runs.train(CHOSEN[1], *GIVEN[3:], "train.lr=2e-2", "out=plain")
    assert_close([doubled, column("run", "plain")], [[2 * x for x in plain], plain])
    assert runs.train(*GIVEN, "train.momentum=0", "out=other")[-1] != pytest.approx(doubled[-1])
    assert json.loads(Path("run/run.json").read_text())["train"]["factor"] == 2


def test_the_manuals_focal_loss_equals_fp64(backend, tuning_project):
    import torch

    Path("loss.py").write_text(samples(ROOT / "docs/adding-an-objective.md", "python")[0])
    rows = [[1, 5, 9, 2, 7], [3, 3, 8]]
    data = chats.write_rows("ids.jsonl", [{"input_ids": ids} for ids in rows])
    given = "train.objective=loss.py:Focal", "train.gamma=1.5", f"backend={backend}"
    runs.train(*given, f"data.path={data}", "train.steps=1")
    model = oracle.load("base")
    logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in rows])
    targets = torch.tensor([target for ids in rows for target in ids[1:]])
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    (loss := ((1 - (-losses).exp()) ** 1.5 * losses).mean()).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert_close(
        [column("run", "loss"), column("run", "grad_norm")], [[loss.item()], [norm.item()]]
    )


def test_a_run_folder_imports_only_what_the_command_names_again(capsys):
    expected = runs.train(*GIVEN, "out=unbroken")
    runs.train(*GIVEN, "train.stop_after=3")
    forget_the_import()
    for command in (["train"], ["plan", "--devices=2"], ["parity", "--on=torch", "--on=paddle"]):
        assert "train.objective=own.py:Scaled" in refusal(capsys, command[0], "run", *command[1:])
    loss = polyshard.evaluate("run", "text.txt", device="cpu")["loss"]
    assert "add --objective own.py:Scaled" in capsys.readouterr().err
    polyshard.export("run", "exported")
    polyshard.load("run", polyshard.init(device="cpu"))
    cli_here("generate", "run", "--prompt=the", "--max-new-tokens=2", "--device=cpu")
    assert not Path("imported").exists()

    own = polyshard.evaluate("run", "text.txt", device="cpu", objective="own.py:Scaled")
    assert_close([own["loss"], own["plain"]], [2 * loss, loss])
    Path("own.py").rename("moved.py")
    cli_here("train", "run", "--device=cpu", *(x.replace("own", "moved") for x in CHOSEN))
    assert_close(column("run", "loss"), expected, 0)


def test_a_stored_run_of_a_users_dpo_is_scored_against_its_reference(tuning_project):
    runs.train(runs.DPO[1], "train.objective=own.py:Margin", "train.dpo_beta=0.4")
    own = polyshard.evaluate("run", "pairs.jsonl", device="cpu", objective="own.py:Margin")
    forget_the_import()
    stand_in = polyshard.evaluate("run", "pairs.jsonl", device="cpu")
    assert stand_in["reward_margin"] == own["reward_margin"] > 0
    assert stand_in["loss"] != own["loss"]
    assert polyshard.evaluate("run", "pairs.jsonl", device="cpu", objective="dpo") == stand_in
    assert not Path("imported").exists()


def test_a_new_run_like_a_stored_one_drops_the_settings_of_what_it_replaces():
    runs.train(*GIVEN, "train.steps=1")
    cli_here("train", "run", "out=new", "--device=cpu", "train.objective=next-token", CHOSEN[1])
    train = json.loads(Path("new/run.json").read_text())["train"]
    assert (train["momentum"], "factor" in train) == (0.5, False)


@pytest.mark.slow
def test_the_classes_of_a_script_reach_the_ranks_that_it_starts():
    script = f"""{OWN}
import polyshard
from polyshard.training.config_file import read_values
values = read_values(Path("run.toml"), {[*GIVEN[2:], "parallel.dp=2", f"backend={QUICK}"]})
values["train"] |= {{"objective": Scaled, "optimizer": Momentum}}
polyshard.train(values)
"""
    Path("script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], check=True, timeout=120)
    assert_close(column("run", "loss"), runs.train(*GIVEN, "out=alone"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["train.objective=own.py"], 'name a file and its class, as in "my.py:MyClass"'),
        (["train.objective=gone.py:Scaled"], r"gone\.py cannot be read"),
        (["train.objective=own.py:Scale"], "has no class Scale; did you mean 'Scaled'"),
        (["train.objective=own.py:Momentum"], r"derive it from polyshard\.plugins\.Objective"),
        (["train.optimizer=own.py:Optimizer"], "has no method state_names"),
        (["train.objective=bad.py:Loss"], r"bad\.py fails when it is imported \(ZeroDivisionError"),
        (["train.objective=3"], "objective is 3; give a name"),
        ([CHOSEN[0], "train.factor=high"], r"train\.factor is 'high'; it should be a valid number"),
        ([CHOSEN[0], "train.factor=inf"], r"train\.factor is inf; it should be a finite number"),
        ([CHOSEN[0], "train.factr=2"], "unknown key 'factr'; did you mean 'factor'"),
        (["train.momentum=0.5"], "unknown key 'momentum'"),
        ([CHOSEN[0], "train.dpo_beta=0.2"], "dpo_beta has no effect on objective 'own.py:Scaled'"),
        (["train.objective=own.py:Margin", "train.loss_type=ipo"], "defines its own loss"),
    ],
)
def test_a_mistake_is_refused_before_any_work(given, message):
    Path("bad.py").write_text("1 / 0")
    with pytest.raises(InputError, match=message):
        runs.train(*given)
    assert not Path("run").exists()


class Idle(Optimizer):
    def state_names(self, parameter):
        return ()

    def update(self, slots, update):
        pass


def test_settings_are_declared_as_a_specs_fields_are():
    class Loss(NextToken):
        name: str = "loss"  # a member of every objective, and so no setting
        constant: ClassVar[int] = 3
        beta: float = Field(0.5, gt=0)  # a key of TRL's, which is this objective's own here
        span: tuple[int, int] = (1, 2)
        eps: float = 0.25  # a key of [train] itself, and so only an attribute

        def __init__(self, **settings):
            super().__init__(**settings)
            self.twice = 2 * self.beta

    given = {"objective": Loss, "beta": 2, "span": [3, 4], "label_smoothing": 0.1}
    train = TrainConfig.parse(given)
    made = train.make_objective()
    assert (made.twice, made.span, made.label_smoothing, made.eps) == (4, (3, 4), 0.1, 0.25)
    assert train.eps == TrainConfig().eps
    assert TrainConfig(objective=Loss).make_objective().twice == 1
    for key, message in {
        "beta": "greater than 0",
        "constant": "unknown",
        "name": "unknown",
    }.items():
        with pytest.raises(InputError, match=message):
            TrainConfig.parse({"objective": Loss, key: 0})


def test_an_optimizer_may_declare_the_keys_that_adamw_has():
    class Lion(Idle):
        betas: tuple[float, float] = (0.9, 0.99)
        weight_decay: float = 0.5

    train = TrainConfig(optimizer=Lion).with_defaults({"weight_decay": 0.0})
    assert (train.make_optimizer().betas, train.weight_decay) == ((0.9, 0.99), 0.5)
    assert TrainConfig(optimizer=Lion, betas=[0.1, 0.2]).make_optimizer().betas == (0.1, 0.2)


def test_a_class_with_its_own_from_config_reads_the_keys_of_train():
    @dataclass(frozen=True)
    class Decayed(Idle):
        weight_decay: float = 0.5

        @classmethod
        def from_config(cls, train):
            return cls(train.weight_decay)

    @dataclass(frozen=True)
    class Robust(DPO):
        rate: float = 0.0

        @classmethod
        def from_config(cls, train):
            return cls(train.dpo_beta, train.lr)

    train = TrainConfig(objective=Robust, optimizer=Decayed, dpo_beta=0.3)
    assert train.make_optimizer().weight_decay == TrainConfig().weight_decay
    assert (train.make_objective().beta, train.make_objective().rate) == (0.3, train.lr)


def test_subclasses_may_have_their_own_constructors_and_reports():
    @dataclass(frozen=True)
    class Fields(DPO):
        reports = (*DPO.reports, "more")
        beta: float = 0.1
        weights: list[float] = field(default_factory=lambda: [1.0])

    class Constant(DPO):
        beta = 0.3

    class Doubled(DPO):
        @classmethod
        def from_config(cls, train):
            return cls(beta=train.dpo_beta * 2)

    class Renamed(DPO):
        def __init__(self, strength):
            super().__init__(strength)
            self.reports = ("own",)

    class ByKey(DPO):
        dpo_beta: float = 0.7

    def made(kind, **keys):
        return TrainConfig.parse({"objective": kind, **keys}).make_objective()

    kinds = Fields, Constant, Doubled, Renamed, ByKey
    assert [made(kind, dpo_beta=0.5).beta for kind in kinds] == [0.5, 0.5, 1.0, 0.5, 0.5]
    assert [made(kind).dpo_beta for kind in kinds] == [0.1, 0.1, 0.2, 0.1, 0.7]
    assert (made(ByKey).beta, made(Fields, weights=[2]).weights) == (0.7, [2.0])
    with pytest.raises(InputError, match=r"since Doubled\.from_config does not read it"):
        made(Doubled, loss_type="ipo")
    with pytest.raises(InputError, match="whose rows hides a member of every Objective"):
        made(type("Hiding", (NextToken,), {"rows": 3}))


def train_with(out="run", **keys):
    values = read_values(Path("run.toml"), [f"out={out}"])
    polyshard.train(values | {"train": values["train"] | keys})
    return json.loads(Path(out, "run.json").read_text())["train"]


def test_a_resumed_run_keeps_a_setting_of_none_and_survives_a_renamed_one(capsys):
    class Loss(NextToken):
        cap: float | None = 2.0

    train_with(objective=Loss, cap=None, stop_after=1)
    assert train_with(objective=Loss, stop_after=2)["cap"] is None
    renamed = type("Loss", (NextToken,), {"__annotations__": {"limit": float}, "limit": 1.0})
    assert "cap" not in train_with(objective=renamed, stop_after=3)
    assert "has train.cap, which" in capsys.readouterr().err


def test_an_optimizers_defaults_do_not_pass_to_another_and_hold_in_an_older_run():
    Path("own.py").write_text(OWN + "class Lion(Momentum):\n    weight_decay: float = 0.7\n")

    def decay(source, *overrides):
        return read_config(Path(source), ["out=new", *overrides]).train.weight_decay

    lion, usual = "train.optimizer=own.py:Lion", TrainConfig().weight_decay
    runs.train("train.steps=1", "out=adamw")
    runs.train("train.steps=1", "out=lion", lion)
    assert (decay("adamw", lion), decay("lion", "train.optimizer=adamw")) == (0.7, usual)

    # Before classes had settings, a run recorded the default of [train] that its class did not use.
    record = json.loads(Path("lion/run.json").read_text())
    del record["stand_in"]
    record["history"][0]["settings"]["train"]["weight_decay"] = usual
    Path("lion/run.json").write_text(json.dumps(record))
    assert decay("lion", lion) == 0.7


def test_a_built_in_class_is_recorded_by_its_name():
    assert TrainConfig(objective=DPO).model_dump() == TrainConfig(objective="dpo").model_dump()
    with pytest.raises(InputError, match="has no method loss"):
        TrainConfig.parse({"objective": Objective})
