"""A run keeps to its teacher, and GRPO to its reference. What they train needs neither."""

import json
import re
import shutil
from pathlib import Path

import pytest

import polyshard
from polyshard.training import loop
from polyshard.training.config_file import read_values
from polyshard.training.start import prepare
from polyshard_conformance.checks import assert_close
from tests import chats, runs, tuning
from tests.helpers import QUICK, cli, cli_here, column, names_in, refusal
from tests.hub import Hub, serving
from tests.training.test_folder import contents
from tests.training.test_origin import change_head, go_on, loss_of, train_parent

DISTILL = "train.objective=distill", "train.teacher=teacher"
REWARD = 'train.rewards=["score.py:mean_id"]'
GRPO = "train.objective=grpo", REWARD, "data.path=prompts.jsonl", "train.kl_coef=0.5"
GRPO += "train.num_generations=2", "train.max_completion_length=3", "train.steps=3"
OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture(autouse=True)
def models(tuning_project):
    chats.write_model("teacher", hidden_size=16, num_hidden_layers=1, initializer_range=0.3)
    chats.write_tokenizer("teacher")
    chats.write_rows("prompts.jsonl", [{"prompt": f"say {i}"} for i in range(4)])
    Path("score.py").write_text(
        "def mean_id(completion_ids, **rest):\n"
        "    return [sum(ids) / len(ids) for ids in completion_ids]\n"
    )


@pytest.fixture
def hub(monkeypatch):
    """Return a function that serves a folder as `main`, and a changed copy as the commit `NEW`."""
    root = Path("hub").absolute()

    def publish(folder):
        for commit in (OLD, NEW):
            shutil.copytree(folder, root / commit)
        change_head(root / NEW)
        return served

    with serving(Hub(root, {"main": OLD}), monkeypatch) as served:
        yield publish


def recorded(out="run"):
    return json.loads(Path(out, "run.json").read_text())["other_models"]


def test_a_run_outlives_its_teacher_from_any_directory(capsys, monkeypatch):
    distill = *DISTILL, "data.validation=text.txt"
    expected = runs.train(*distill, "out=unbroken")
    assert f"teacher is llama with 10,928 parameters, from {Path.cwd()}" in capsys.readouterr().err
    runs.train(*distill, "train.stop_after=1")
    record = recorded()

    change_head("teacher")
    before, kept = contents("run"), Path("run/bases", record["teacher"]["digest"]).resolve()
    line = refusal(capsys, "train", "run.toml", *distill)
    assert f"go on by giving {kept} in its place, or start anew with out=run-2" in line
    assert "other is now" in refusal(capsys, "train", "run", f"train.teacher={_copy('teacher')}")
    assert contents("run") == before
    go_on("run", "train.stop_after=2")

    shutil.rmtree("teacher")
    runs.train(*distill, "train.stop_after=3")
    assert recorded() == record
    cli_here("train", "run", "out=again", "--device=cpu")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert go_on("../run", f"train.teacher={kept}") == column("../again", "loss") == expected
    assert loss_of("../run", "../text.txt") == pytest.approx(column("../run", "val_loss")[-1])


def test_a_run_keeps_to_its_teachers_config(capsys):
    expected = runs.train(*DISTILL, "out=unbroken")
    runs.train(*DISTILL, "train.stop_after=1")
    runs.train(*DISTILL, "train.stop_after=1", "train.keep_base=false", "out=bare")
    config = Path("teacher/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    assert "those weights with another config" in refusal(capsys, "train", "run.toml", *DISTILL)
    assert "or another config now" in refusal(capsys, "train", "bare")
    assert go_on("run") == expected


def _copy(folder):
    return shutil.copytree(folder, "other")


def test_a_validation_is_measured_against_the_teachers_weights_and_not_its_name():
    def yardstick(teacher):
        overrides = *DISTILL, f"train.teacher={teacher}", "data.validation=text.txt"
        return prepare(read_values(Path("run.toml"), overrides)).yardstick

    first = yardstick("teacher")
    assert yardstick(_copy("teacher")) == first
    change_head("teacher")
    assert yardstick("teacher") != first


def test_a_teacher_that_trains_on_and_is_pruned_changes_nothing(capsys):
    train_parent(1)
    distill = *DISTILL, "train.teacher=sft", "train.keep_base=false", "seed=1"
    expected = runs.train(*distill, "out=unbroken")
    run = prepare(read_values(Path("run.toml"), [*distill, "train.stop_after=1"]))
    train_parent(2)
    loop.train(run)
    train_parent(3)
    assert names_in("sft/checkpoints") == ["step-00000003"]
    assert "sft is now" in refusal(capsys, "train", "run.toml", *distill)
    assert go_on("run") == expected


@pytest.mark.long
def test_ranks_resume_and_evaluate_with_a_kept_teacher():
    runs.train("lora.r=2", "out=sft", "model.from=teacher")
    distill = *DISTILL, "train.teacher=sft"
    expected = runs.train(*distill, "out=unbroken")
    flags = f"--backend={QUICK}", "--device=cpu"
    assert (
        cli("train", "run.toml", *distill, "train.stop_after=2", "--dp=2", *flags).returncode == 0
    )
    for folder in ("sft", "teacher"):
        shutil.rmtree(folder)
    assert cli("train", "run", "--tp=2", *flags).returncode == 0
    assert_close(column("run", "loss"), expected)
    assert_close(loss_of("run", tp=2, backend=QUICK), loss_of("unbroken"))


def test_a_teacher_on_the_hub_stays_at_its_commit(hub):
    served, distill = hub("teacher"), (*DISTILL, "train.teacher=someone/teacher")
    expected = runs.train(*distill, "out=unbroken")
    runs.train(*distill, "train.stop_after=1")
    served.refs["main"] = NEW
    assert runs.train(*distill) == expected
    assert recorded()["someone/teacher"]["commit"] == OLD
    assert not Path("run/bases").exists()
    cli_here("train", "run", "out=again", "--device=cpu")
    assert column("again", "loss") == expected != runs.train(*distill, "out=new")


def test_a_student_needs_its_teacher_only_for_the_divergence(capsys):
    runs.train(*DISTILL, "train.keep_base=false", "train.steps=1")
    divergence = loss_of("run")
    Path("teacher").rename("moved")
    assert "or evaluate with --objective next-token" in refusal(
        capsys, "eval", "run", "--data=text.txt"
    )
    assert "put that model back there" in refusal(capsys, "train", "run", "train.steps=2")
    polyshard.export("run", "exported")
    assert loss_of("run", objective="next-token") == pytest.approx(loss_of("exported"))
    assert loss_of("exported") != pytest.approx(divergence)
    assert len(go_on("run", "train.steps=2", "train.teacher=moved")) == 2


def test_a_teacher_that_would_change_or_cannot_be_run_is_refused(capsys, monkeypatch):
    train_parent(1)
    for teacher in ("sft", "sft/checkpoints/step-00000001"):
        line = refusal(capsys, "train", "run.toml", *DISTILL, f"train.teacher={teacher}", "out=sft")
        assert "which holds the objective's model" in line
    chats.write_model("narrow", num_attention_heads=1)
    line = refusal(capsys, "train", "run.toml", *DISTILL, "train.teacher=narrow", "--tp=2")
    assert "narrow runs in the same layout" in line
    run = prepare(read_values(Path("run.toml"), DISTILL))
    change_head("teacher")
    with pytest.raises(ValueError, match="teacher changed while it was being read"):
        loop.train(run)


def test_a_reward_model_that_has_trained_on_is_named_by_its_kept_copy(capsys):
    def grpo(judge):
        return *GRPO, f'train.rewards=["score.py:mean_id", "{judge}"]'

    runs.train("out=judge", "train.objective=reward", "data.path=pairs.jsonl", "train.steps=1")
    runs.train(*grpo("judge"), "out=unbroken")
    runs.train(*grpo("judge"), "train.stop_after=1")
    go_on("judge", "train.steps=2")
    kept = re.search(r"giving (\S+) in", refusal(capsys, "train", "run.toml", *grpo("judge")))[1]
    runs.train(*grpo(kept))
    assert column("run", "reward") == column("unbroken", "reward")
    shutil.rmtree("run/bases")
    polyshard.export("run", "exported")
    assert loss_of("run") == pytest.approx(loss_of("exported"))


def test_a_loop_is_restored_only_with_its_teacher():
    mesh = polyshard.init(QUICK, device="cpu")

    def trainer(teacher):
        model = polyshard.load("base", mesh)
        return polyshard.Trainer(model, objective="distill", teacher=teacher, lr=1e-2)

    inputs = {"input_ids": [[1, 2, 3, 4]], "labels": [[1, 2, 3, 4]]}
    train_parent(1)
    first = trainer("sft")
    first.step(**inputs)
    train_parent(2)
    first.save("loop")
    shutil.rmtree("sft/checkpoints/step-00000001")
    (kept,) = Path("loop/bases").resolve().iterdir()
    with pytest.raises(ValueError, match=f"sft is now .* go on by giving {kept} in its place"):
        trainer("sft").restore("loop")
    second = trainer(str(kept))
    second.restore("loop")
    assert second.step(**inputs)["loss"] == first.step(**inputs)["loss"]


@pytest.mark.parametrize("start", ["whole", "new adapter", "stored adapter", "random", "hub"])
def test_grpo_resumes_with_its_reference_when_the_origin_has_gone(start, request):
    grpo = [*GRPO]
    if start == "new adapter":
        grpo.append("lora.r=2")
    elif start == "stored adapter":
        tuning.save_adapter("base", "adapter", target_modules="all-linear")
        grpo.append("model.from=adapter")
    elif start == "random":
        grpo += ['model={type="gpt2", n_embd=8, n_layer=1, n_head=2}', "data.tokenizer=base"]
    elif start == "hub":
        served = request.getfixturevalue("hub")("base")
        grpo.append("model.from=someone/tiny")
    runs.train(*grpo, "out=unbroken")
    runs.train(*grpo, "train.stop_after=1")
    for folder in ("base", "adapter"):
        shutil.rmtree(folder, ignore_errors=True)
    if start == "hub":
        served.refs["main"] = NEW
    go_on("run", REWARD)
    assert min(column("run", "kl")[1:]) > 0
    for key in ("kl", "loss", "grad_norm"):
        assert column("run", key) == column("unbroken", key)


def test_what_grpo_has_trained_needs_neither_its_reference_nor_its_rewards(capsys):
    runs.train(*GRPO, "train.keep_base=false", "data.validation=prompts.jsonl", "seed=3")
    shutil.rmtree("base")
    rewards = ["score.py:mean_id"]
    found = polyshard.evaluate("run", "prompts.jsonl", device="cpu", seq_len=32, rewards=rewards)
    assert found["reward"] == column("run", "val_reward")[-1]

    Path("score.py").write_text("raise SystemExit('imported')")
    polyshard.export("run", "exported")
    assert not any("groups" in name for name in names_in("exported"))
    capsys.readouterr()
    for model in ("run", "exported"):
        cli_here("generate", model, "--prompt=a", "--json", "--max-new-tokens=3", "--device=cpu")
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    assert loss_of("run", objective="next-token") == pytest.approx(loss_of("exported"))
