"""Planning what comes before a step: sampling, a reference, a teacher and reward models."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from polyshard.core.batch.cache import Cache
from polyshard.core.kernels.paged import PAGE
from polyshard.core.pipeline.placement import Frozen
from polyshard.data.prompt_sets import PromptRow, prompt_sample
from polyshard.lora.config import LoraConfig
from polyshard.models.freezing import find_frozen
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.estimate import Plan, place
from polyshard.tools.planner.hardware import CPU, PRESETS
from polyshard.tools.planner.search import Planner
from polyshard.training.capacity import check_memory
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from tests import chats
from tests.helpers import cli_here, long, read_spec
from tests.tools.test_planner import planned
from tests.training.test_scaling import layout_of

GRPO = "train.objective=grpo", 'train.rewards=["absent.py:f"]', "train.batch_size=2"
GRPO += "data.seq_len=1024", "train.max_completion_length=256"


def first_id(completion_ids, **rest):
    return [ids[0] for ids in completion_ids]


def _prepared(folder, objective, parallel):
    train = {"objective": objective, "batch_size": 4, "micro_batch_size": 1, "precision": "bf16"}
    train["max_completion_length"] = PAGE + 4
    if objective == "grpo":
        train |= {"rewards": [f"{__file__}:first_id"], "num_generations": 3, "kl_coef": 0.1}
    else:
        train |= {"teacher": f"{folder}/teacher", "on_policy": 1.0}
    sections = {"out": "-", "device": "cpu", "model": {"from": f"{folder}/student"}}
    sections |= {"data": {"path": "-", "seq_len": 3 * PAGE}, "parallel": parallel, "train": train}
    config = RunConfig.parse(sections)
    return config, Planner(config, CPU).plan(config.parallel, 1, False)


def _count(mesh, *case):
    """Return the bytes of a real step's weights, of its cache, and of what it attaches."""
    config, plan = _prepared(*case)
    work, trainer = plan.work, Run.without_data(config).trainer(mesh)
    preparation, caches, clear = trainer.preparation, [], Cache.clear
    samples = []
    for i in range(config.train.batch_size):
        ids = np.full(work.prompt_length, i)
        row = PromptRow("row", ids.tolist(), work.answers.length)
        samples.append(prompt_sample(work.spec, i, ids, row))
    Cache.clear = lambda cache: (caches.extend(x.nbytes for x in cache.tensors), clear(cache))
    try:
        local = preparation.before_step(preparation.runner.read(samples), 1)
    finally:
        Cache.clear = clear
    assert local.samples[0].row_count == work.sample.row_count

    weights = [*trainer.model.parameters(), *(p.tensor for p in trainer.masters.weights)]
    if work.others:
        teacher = preparation.teacher.runner.model
        weights += [*teacher.parameters(), *(p.tensor for p in teacher.weights())]
    else:
        weights += [p.tensor for p in preparation.runner.start.hold()]
    held = sum(x.nbytes for x in {id(x): x for x in weights}.values())
    attached = sum(logits.hidden.nbytes for logits in local.attached or ())
    return mesh.pp.rank, held, sum(caches), attached


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["grpo", "distill"])
@pytest.mark.parametrize("parallel", [{"tp": 2, "pp": 2}, {"dp": 2, "zero": 3}], ids=str)
def test_the_memory_is_what_a_real_preparation_holds(torch_ranks, tmp_path, objective, parallel):
    chats.write_model(tmp_path / "student", eos_token_id=None)
    chats.write_model(tmp_path / "teacher", hidden_size=48, num_hidden_layers=3)
    case = tmp_path, objective, parallel
    plan = _prepared(*case)[1]
    for stage, held, cache, attached in torch_ranks.run(layout_of(parallel), _count, *case):
        memory = plan.memory_of(stage)
        assert memory.weights == held
        assert memory.cache == pytest.approx(cache, rel=0.15)  # the pool has a spare page
        assert attached == (plan._attached if stage == plan.parallel.pp - 1 else 0)


def test_sampling_reads_the_weights_for_each_token_and_holds_one_batch_at_a_time():
    plan = planned(*GRPO)
    spec = plan.work.spec
    read = plan.memory.weights / 3 - 2 * spec.vocab_size * spec.hidden_size  # but the embedding
    a_token = 2 * 2 * spec.num_hidden_layers * spec.num_key_value_heads * 128
    reading = 256 * (read + 16 * (768 + 128) * a_token) / PRESETS["h100"].bandwidth
    computing = (2 * 768 + 16 * 256) * read / PRESETS["h100"].flops(2)  # 2 FLOPs for 2 bytes
    assert plan.preparing_seconds == pytest.approx(reading + computing, rel=0.01)
    assert plan.memory.cache == a_token * 2 * (768 + 8 * 256)
    full, larger = (planned(*GRPO, f"train.batch_size={n}") for n in (32, 128))
    assert full.memory.cache == larger.memory.cache == 16 * plan.memory.cache
    assert larger.preparing_seconds == pytest.approx(4 * full.preparing_seconds)


def test_iterations_share_their_sampling_and_their_passes_without_gradients():
    once, with_kl = planned(*GRPO), planned(*GRPO, "train.kl_coef=0.1")
    four = planned(*GRPO, "train.kl_coef=0.1", "train.num_iterations=4")
    assert four.preparing_seconds == pytest.approx(once.preparing_seconds / 4)
    first, second, third = (plan.passes[0].forward for plan in (once, with_kl, four))
    assert (second, third) == pytest.approx((2 * first, 1.5 * first), rel=1e-3)
    assert with_kl.memory.weights == once.memory.weights * 4 // 3  # 2 bytes more than 2 + 4


@pytest.mark.parametrize("student", ["t5", *map(long, ["gpt2", "gemma2", "deepseek-lite"])])
def test_a_reward_model_is_planned_from_its_config_and_no_code_is_run(
    project, saved, capsys, student
):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    names = ["LlamaForSequenceClassification"]
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_labels=1, architectures=names, **sizes
    )
    config.save_pretrained("judge")
    shutil.copytree(saved(student), "student")
    Path("code.py").write_text("raise SystemExit('imported')")

    def layouts(*rewards):
        settings = "model.from=student", "train.objective=grpo", "data.seq_len=16"
        settings += f"train.rewards={json.dumps(rewards)}", 'train.tools=["code.py:g"]'
        cli_here("plan", *settings, "--devices=2", "--memory=1GB", "--json", "device=cpu")
        found = json.loads(capsys.readouterr().out)["layouts"]
        return {(x["tp"], x["pp"], x["dp"]): x for x in found}

    alone, judged = layouts("code.py:f"), layouts("code.py:f", "judge")
    assert alone.keys() - judged.keys() == {(2, 1, 1)}  # the reward model has one head
    added = judged[1, 1, 2]["memory"]["weights"] - alone[1, 1, 2]["memory"]["weights"]
    assert added > 4 * 64 * config.vocab_size
    assert judged[1, 2, 1]["seconds"] > alone[1, 2, 1]["seconds"]
    assert alone[1, 2, 1]["memory"]["cache"] > 0
    with pytest.raises(ValueError, match="name a classifier with one for a document"):
        layouts("student")


def test_a_run_that_its_teacher_or_its_reference_makes_too_large_is_refused(project):
    config = _config_of("distill", teacher="teacher")
    small = read_spec(chats.write_model())
    huge = small.model_copy(update={"vocab_size": 1 << 36})
    check_memory(config, small, Frozen(), [(small, None)])
    with pytest.raises(ValueError, match=r"with 4,398,046,5\d\d,\d+ more that the objective holds"):
        check_memory(config, small, Frozen(), [(huge, None)])
    config = _config_of("grpo", rewards=["absent.py:f"], kl_coef=0.1)
    with pytest.raises(ValueError, match=r"training (\S+) parameters, with \1 more"):
        check_memory(config, huge, Frozen(), [])


def test_a_run_or_a_teacher_that_fits_only_in_four_bits_is_not_refused(project):
    config = _config_of("distill", teacher="teacher")
    small = read_spec(chats.write_model())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    wider = memory // (2 * 3 * 1024 * small.num_hidden_layers)  # twice the memory, in fp32
    large = small.model_copy(update={"hidden_size": 1024, "intermediate_size": wider})
    lora, qlora = (LoraConfig(r=1, quantize=x).resolve(large) for x in ("none", "nf4"))
    check_memory(config, large, find_frozen(large, [], qlora), [])
    check_memory(config, small, Frozen(), [(large, qlora)])
    with pytest.raises(ValueError, match="needs over"):
        check_memory(config, large, find_frozen(large, [], lora), [])
    with pytest.raises(ValueError, match="needs over"):
        check_memory(config, small, Frozen(), [(large, lora)])


def test_a_teacher_and_sampling_are_planned_in_four_bits():
    lora, qlora = (planned(*GRPO, x) for x in ("lora={}", "lora.quantize=nf4"))
    assert 1.2 < qlora.preparing_seconds / lora.preparing_seconds < 36.5 / 16
    work = qlora.work
    others = {"teacher": (work.spec, work.frozen.conversion)}
    taught = Workload(work.spec, work.train, 8, on_gpu=True, others=others)
    plan = Plan(taught, qlora.hardware, qlora.parallel, place(taught, 1, 1), 1, False)
    assert plan.others[0].memory.weights == pytest.approx(qlora.memory.weights, rel=0.02)


def _config_of(objective, **train):
    sections = {"out": "-", "device": "cpu", "model": {}, "data": {"path": "-"}}
    return RunConfig.parse(sections | {"train": {"objective": objective, **train}})
