"""Distillation's loss and gradients, against its definition in fp64 and against TRL."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.attention.choice import Attend
from polyshard.core.kernels.divergence import DivergenceOptions
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, tuning
from tests.helpers import long, merge
from tests.objectives import distilling

# A student, a teacher, and the settings. Vocabularies have 32 ids, or in most families 37.
CASES = {
    "forward": ("llama", "gpt2", {}),
    "reverse, wider teacher": ("gpt2", "qwen2", {"distill_beta": 1.0, "temperature": 0.7}),
    "between, wider student": ("llama-odd", "llama", {"distill_beta": 0.3, "temperature": 2.0}),
    "capped student": ("gemma2", "granite", {"distill_beta": 0.9, "temperature": 0.5}),
    "capped teacher": ("granite", "gemma2", {"temperature": 1.5}),
    "encoder-decoders": ("t5", "t5-odd", {"distill_beta": 0.5}),
}


def assert_exact(results, student, teacher, train):
    loss, gradients = distilling.exact_gradients(student, teacher, train)
    losses, pieces = zip(*results, strict=True)
    assert len(set(losses)) == 1
    assert_close(losses[0], loss, 1e-5)
    assert_close(merge(pieces), gradients, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "tp=2"])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_every_gradient_equal_fp64_in_several_chunks(ranks, saved, case, layout):
    student, teacher, train = CASES[case]
    student, teacher = saved(student), saved(teacher)
    results = ranks.run(layout, distilling.our_gradients, student, teacher, {}, train, 2)
    assert_exact(results, student, teacher, train)


@pytest.mark.one_backend
@pytest.mark.parametrize("layout", ["tp=2", "dp=2"])
def test_a_student_and_a_teacher_may_be_adapters_of_their_heads(ranks, saved, tmp_path, layout):
    """The student's head is frozen, apart from its factors."""
    student, teacher, train = tmp_path / "student", tmp_path / "teacher", {"distill_beta": 0.5}
    for folder, base in ((student, "llama"), (teacher, "mistral")):
        tuning.save_adapter(saved(base), folder, target_modules=["lm_head", "v_proj"])
    options = {"zero": 3} if layout == "dp=2" else {}
    results = ranks.run(layout, distilling.our_gradients, student, teacher, options, train, 3)
    assert_exact(results, student, teacher, train)


def test_the_gradient_equals_that_of_trls_gkd(saved, tmp_path):
    import datasets
    import torch
    import transformers
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    student, teacher, rows = saved("llama"), saved("gpt2"), distilling.steps_of(1)[0]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    peer = GKDTrainer(
        model=oracle.load(student, "float32"),
        teacher_model=oracle.load(teacher, "float32"),
        args=GKDConfig(str(tmp_path), lmbda=0.0, beta=0.3, **plain),
        train_dataset=datasets.Dataset.from_list([{"input_ids": [1]}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            chats.write_tokenizer(tmp_path / "tokenizer", pad_token="</s>")
        ),
    )
    ids, labels = np.zeros([2, len(rows), 12], np.int64)
    for i, (_, ((tokens, targets),)) in enumerate(rows):
        ids[i, : len(tokens)], labels[i] = tokens, -100
        labels[i, 1 : len(tokens)] = targets[:-1]
    inputs = {"input_ids": ids, "attention_mask": ids > 0, "labels": labels, "prompts": ids[:, :1]}
    loss = peer.compute_loss(peer.model, {name: torch.tensor(x) for name, x in inputs.items()})
    loss.backward()

    mesh = polyshard.init("torch", device="cpu")
    ours, pieces = distilling.our_gradients(mesh, student, teacher, {}, {"distill_beta": 0.3})
    assert_close(ours, loss.item(), 1e-5)
    assert_close(merge([pieces]), oracle.gradients(peer.model), 1e-5)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_tokens_too_unlikely_for_fp32_have_their_exact_losses(backend, kernels):
    """Each model is sure of a token that the other finds e^300 times less likely."""
    ops = polyshard.init(backend, device="cpu", kernels=kernels).backend
    logits = np.array([[[0, -300, -900]], [[-300, 0, -500]]], np.float32)
    expected = {0: [300, 1, -1, 0], 1: [300, 0, 0, 0], 0.5: [np.log(2), 0, 0, 0]}
    for beta, values in expected.items():
        found = ops.divergence(*map(ops.tensor, logits), DivergenceOptions(beta), True)
        assert_close(ops.numpy(ops.concat(found, 1))[0], values, 1e-6)


# For each layout: the student, the teacher, and the variants of [parallel] and [train].
DENSE = "llama-odd", "gpt2"
LAYOUTS = {
    "tp=1": [(DENSE, {}, {"micro_batch_size": 1})],
    "tp=2": [(DENSE, {"sequence": True}, {}), (("t5-odd", "t5"), {"sequence": True}, {})],
    "pp=2": [
        (DENSE, {"schedule": "zero-bubble"}, {"recompute": True}),
        (DENSE, {"schedule": "interleaved"}, {"micro_batch_size": 5}),
    ],
    "dp=2": [(DENSE, {"zero": 3}, {})],
    "cp=2": [(DENSE, {}, {"micro_batch_size": 1})],  # so that one rank often has no target
    "dp=2,ep=2": [(("mixtral", "gpt2"), {}, {}), (("llama", "mixtral"), {"zero": 3}, {})],
    "tp=2,pp=2": [(("llama", "qwen2"), {"sequence": True}, {})],
    "tp=2,cp=2": [(DENSE, {"sequence": True, "zero": 3}, {})],
}
MIXED = {"on_policy": 0.5, "distill_beta": 0.5, "temperature": 0.8, "max_completion_length": 12}


@functools.cache
def on_one_rank(student, teacher):
    return distilling.our_curve(polyshard.init("torch", device="cpu"), student, teacher, {}, MIXED)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "layout", [long(x) if x.count("=2") > 1 and "ep" not in x else x for x in LAYOUTS]
)
def test_every_layout_samples_the_same_tokens_and_follows_one_curve(ranks, saved, layout):
    for models, options, train in LAYOUTS[layout]:
        models = list(map(saved, models))
        curve, samples = on_one_rank(*models)
        results = ranks.run(layout, distilling.our_curve, *models, options, MIXED | train)
        assert {key: x for _, own in results for key, x in own.items()} == samples
        for found, _ in results:
            assert_close(found, curve)


def test_the_student_answers_a_share_of_the_prompts_within_the_teachers_limits(saved):
    """The teacher has 32 of the student's 37 ids, and 16 positions."""
    student, teacher = map(saved, DENSE)
    curve, samples = on_one_rank(student, teacher)
    given = {
        (number, place): (ids.tolist(), targets.tolist())
        for number, rows in enumerate(distilling.steps_of(3), 1)
        for place, (_, ((ids, targets),)) in enumerate(rows)
    }
    written = [key for key in given if samples[key] != given[key]]
    assert 2 <= len(written) <= len(given) - 2
    for key in written:
        (ids, targets), prompt = samples[key], np.argmax(np.array(given[key][1]) >= 0) + 1
        assert ids[:prompt] == given[key][0][:prompt]
        assert targets[:-1] == [-100] * (prompt - 1) + ids[prompt:]
        assert max(targets) < 32
        assert targets[-1] == 1 or len(ids) + 1 == min(prompt + 12, 16)

    rows = [(None, [x]) for (number, _), x in samples.items() if number == 1]
    exact = distilling.divergence(oracle.load(student), oracle.load(teacher), rows, 0.5, 0.8)
    assert_close(curve[0, 0], exact.item())


def test_a_teacher_holds_no_gradient_and_zero_3_keeps_its_slices_in_16_bits(saved):
    mesh = polyshard.init("torch", device="cpu")
    trainer = distilling.trainer_of(mesh, *map(saved, DENSE), {"zero": 3}, precision="bf16")
    trainer.take_step(1, tuning.as_samples(distilling.steps_of(1)[0]))
    teacher = trainer.preparation.teacher.runner.model
    assert {p.tensor.itemsize for p in teacher.weights()} == {2}
    assert not any(p.requires_grad or p.grad is not None for p in teacher.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_fp32(saved, precision):
    mesh, models = polyshard.init("torch", device="cpu"), list(map(saved, DENSE))
    exact, found = (
        distilling.our_curve(mesh, *models, {}, {"precision": each})[0]
        for each in ("fp32", precision)
    )
    assert_close(found, exact, 0.03)


def on_a_gpus_routes(mesh, *arguments):
    """Pad the heads' matmuls, and run the fused kernels' functions without compiling them."""
    import torch

    from polyshard.backends.torch import fused

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(fused, "FEW_ROWS", 0)
        for name, value in {"on_gpu": True, "is_fused": True, "peak_memory": int}.items():
            patch.setitem(vars(mesh.backend), name, value)
        mesh = replace(mesh, attend=Attend(mesh.backend, "blockwise"))
        return distilling.our_gradients(mesh, *arguments)


@pytest.mark.only("torch")
@pytest.mark.parametrize("layout", ["tp=1", "tp=2"])
def test_a_gpus_padded_matmuls_and_fused_kernels_give_the_same_gradient(ranks, saved, layout):
    for case in ("reverse, wider teacher", "between, wider student", "capped teacher"):
        student, teacher, train = CASES[case]
        student, teacher = saved(student), saved(teacher)
        results = ranks.run(layout, on_a_gpus_routes, student, teacher, {}, train)
        assert_exact(results, student, teacher, train)
