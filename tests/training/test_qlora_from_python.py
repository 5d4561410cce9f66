"""QLoRA in a user's own program: `add_lora`, `load`, the `Trainer`, saving and state dicts."""

import gc
import weakref

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard_conformance.checks import assert_close
from tests import four_bits, loops, runs, tuning
from tests.helpers import long, merge, run_on, shards
from tests.loops import KEYS, batch, own_rows

QLORA = {"r": 3, "quantize": "nf4"}
IDS = np.array([[5, 9, 4, 17, 8, 30]])


def cpu(**options):
    return polyshard.init("torch", device="cpu", **options)


def values(model):
    return merge([shards(model.weights())])


def logits(model):
    with model.ops.no_grad():
        return model.ops.numpy(model(IDS).logits)


def by_bitsandbytes(tensors, model):
    """Return `tensors`, with those rounded that `model` holds in 4 bits."""
    packed = {name for p in model.declared() if p.sharding.in_nf4 for name in p.logical_names}
    assert packed
    return {k: four_bits.quantised(x)[2] if k in packed else x for k, x in tensors.items()}


def trained(model, steps=2, **keys):
    trainer = polyshard.Trainer(model, **KEYS | keys)
    lines = [trainer.step(**own_rows(model.mesh, batch(n))) for n in range(1, steps + 1)]
    return trainer, [[line["loss"], line["grad_norm"]] for line in lines]


def _whole_job(mesh, base, folder):
    """Quantise a loaded model and train it. Then pass it through a state dict and a folder."""
    model = polyshard.add_lora(polyshard.load(base, mesh), **QLORA)
    found = {"added": shards(model.weights())}
    found["loaded"] = shards(polyshard.load(base, mesh, lora=QLORA).weights())
    trainer, figures = trained(model)
    found["trained"] = loops.weights(trainer)

    state = polyshard.gather_state_dict(model)
    other = polyshard.add_lora(polyshard.build(model.spec, mesh, seed=1), **QLORA)
    polyshard.load_state_dict(other, state)
    found["copied"] = shards(other.weights())

    polyshard.save(other, folder / "whole")
    polyshard.save(model, folder / "adapter")
    for name in ("whole", "adapter"):
        found[name] = shards(polyshard.load(folder / name, mesh).weights())
    return found, figures, {name: mesh.backend.numpy(x) for name, x in state.items()}


@pytest.mark.layouts(
    *("tp=2,sequence", "pp=2", "dp=2,ep=2,zero=3"),
    *map(long, ("tp=1", "dp=2,ep=2,zero=1", "tp=2,dp=2,zero=3")),
)
@pytest.mark.parametrize("name", [long("llama-odd"), "gpt2-odd", "mixtral", long("gpt_oss")])
@pytest.mark.sampled
def test_a_whole_job_has_the_commands_values(ranks, layout, saved, name, tmp_path):
    results = run_on(ranks, layout, _whole_job, saved(name), tmp_path)
    found = {key: merge(x[0][key] for x in results) for key in results[0][0]}

    run = tuning.Run.without_data(tuning.config_of(saved(name), lora=QLORA))
    start = values(model := run.trainer(cpu()).model)
    for key in ("added", "loaded"):
        assert_close(found[key], start, 0)
    for key in ("copied", "whole", "adapter"):
        assert_close(found[key], found["trained"], 0)
    assert all("lora_" in key for key in runs.stored(tmp_path / "adapter"))

    model = polyshard.load(saved(name), cpu(), lora=QLORA)
    _, figures = trained(model)
    state = {key: x.numpy() for key, x in polyshard.gather_state_dict(model).items()}
    for _, ours, gathered in results:
        assert_close(ours, figures)
        assert_close(gathered, state)


def _own_optimizer(mesh, base, lora):
    ops, model = mesh.backend, polyshard.load(base, mesh, lora=lora)
    if ops.name == "paddle":
        import paddle

        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        clear = optimizer.clear_grad
    else:
        optimizer = __import__(ops.name).optim.SGD(model.parameters(), 0.1)
        clear = optimizer.zero_grad
    figures = []
    for number in (1, 2, 3):
        loss = model(**own_rows(mesh, batch(number))).loss
        loss.backward()
        figures.append([ops.numpy(loss).item(), polyshard.clip_grad_norm(model, 0.1)])
        optimizer.step()
        clear()
    return figures, repr(model)


@pytest.mark.layouts("tp=1", "tp=2", long("pp=2"), long("dp=2,ep=2"))
@pytest.mark.one_backend
def test_a_native_optimizer_takes_all_parameters(ranks, layout, saved, tmp_path):
    """The reference has a base that holds the dequantised values."""
    wide = polyshard.load(saved("mixtral"), cpu())
    state = polyshard.gather_state_dict(polyshard.load(saved("mixtral"), cpu(), lora=QLORA))
    polyshard.load_state_dict(wide, {k: x for k, x in state.items() if "lora_" not in k})
    polyshard.save(wide, tmp_path / "rounded")
    expected, _ = _own_optimizer(cpu(), tmp_path / "rounded", {"r": 3})
    for figures, shown in ranks.run(layout, _own_optimizer, saved("mixtral"), QLORA):
        assert_close(figures, expected)
        assert "lora_A" in shown


@pytest.mark.parametrize("zero", [0, 3])
def test_add_lora_frees_the_wide_weights(saved, zero):
    model = polyshard.load(saved("llama"), cpu(zero=zero))
    trained(model, 1, precision="bf16")
    polyshard.generate(model, IDS, max_new_tokens=3)
    held = [*model.declared(), *model.weights(), *model.masters.values()]
    wide = [weakref.ref(p.tensor) for p in held if p.in_layer and len(p.shape) == 2]
    del held
    polyshard.add_lora(model, **QLORA)
    gc.collect()
    assert wide
    assert not [x for x in wide if x() is not None]


@pytest.mark.parametrize("zero", [0, 3])
def test_a_model_in_16_bits_is_quantised_and_saved_as_it_is(saved, tmp_path, zero):
    """Its file is in fp32, and gives other values. So the checkpoint has to hold these."""
    base = saved("llama-odd")
    rounded = values(polyshard.load(base, cpu(), precision="bf16"))
    model = polyshard.add_lora(polyshard.load(base, cpu(zero=zero), precision="bf16"), **QLORA)
    expected = {k: x for k, x in by_bitsandbytes(rounded, model).items() if "proj.weight" in k}
    trainer, _ = trained(model)
    trainer.save(tmp_path / "loop")
    polyshard.save(model, tmp_path / "saved")
    for folder in ("loop", "saved"):
        loaded = polyshard.load(tmp_path / folder, cpu(), precision="bf16")
        assert_close({k: x for k, x in values(loaded).items() if k in expected}, expected, 0)
        assert_close(logits(loaded), logits(model), 0.05)
    with pytest.raises(InputError, match="PEFT cannot load such a matrix"):
        polyshard.export(tmp_path / "saved", tmp_path / "adapter", adapter=True)


@pytest.mark.parametrize(("precision", "zero"), [long("fp32", 0), long("bf16", 1), ("bf16", 3)])
def test_a_trainer_saves_the_adapter_alone_and_goes_on(saved, tmp_path, precision, zero):
    def new(**keys):
        model = polyshard.load(saved("llama-odd"), cpu(zero=zero), lora=QLORA | keys)
        return polyshard.Trainer(model, **KEYS, precision=precision, freeze=["model.layers.0"])

    first, second = new(), new()
    first.step(**batch(1))
    first.save(tmp_path)
    assert all("lora_" in key for key in runs.stored(tmp_path))
    assert second.restore(tmp_path) == 1
    loss = first.step(**batch(2))["loss"]
    assert second.step(**batch(2))["loss"] == loss
    exact = polyshard.load(saved("llama-odd"), cpu(), lora=QLORA)
    _, figures = trained(exact, freeze=["model.layers.0"])
    assert_close(loss, figures[1][0], 1e-5 if precision == "fp32" else 0.01)
    ours, theirs = values(second.model), values(exact)
    assert all((x == theirs[name]).all() for name, x in ours.items() if "proj.weight" in name)
    with pytest.raises(InputError, match=r"differ in lora\.quantize; give the Trainer the model"):
        new(quantize="none").restore(tmp_path)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_an_earlier_trainers_freeze_decides_nothing_after_add_lora(saved, quantize):
    model = polyshard.load(saved("llama"), cpu())
    trained(model, 1, freeze=["model.layers.0", "model.norm"])
    polyshard.add_lora(model, quantize=quantize, also_train="model.norm")
    before = values(model)
    trained(model)
    changed = {name for name, x in values(model).items() if (x != before[name]).any()}
    assert {name for name in changed if "lora_" not in name} == {"model.norm.weight"}


def test_a_matrix_in_four_bits_cannot_be_thawed(mesh, saved):
    model = polyshard.load(saved("llama"), mesh, lora=QLORA)
    weight = model.model.layers[0].mlp.down_proj.weight
    if mesh.backend.name != "paddle":
        with pytest.raises(RuntimeError, match="floating point"):
            weight.requires_grad_(True)
        return
    weight.stop_gradient = False
    with pytest.raises(InputError, match="is held in 4 bits and cannot train; freeze it again"):
        polyshard.Trainer(model)


@pytest.mark.parametrize(
    ("name", "options", "lora"),
    [
        ("llama", {"num_labels": 3, "seed": 2}, {}),
        ("llama-odd", {}, {"targets": ["lm_head", "v_proj"], "also_train": "o_proj"}),
        ("t5-odd", {"half": "encoder"}, {}),
        ("t5-odd", {"half": "decoder"}, {}),
    ],
    ids=["classifier", "untied", "encoder", "decoder"],
)
def test_load_gives_a_new_adapter_as_add_lora_does(saved, name, options, lora):
    added = polyshard.load(saved(name), cpu(), **options)
    wide = values(added)
    polyshard.add_lora(added, **QLORA | lora)
    loaded = polyshard.load(saved(name), cpu(), **options, lora=QLORA | lora)
    assert loaded.spec == added.spec
    assert_close(values(loaded), values(added), 0)
    of_base = {name: x for name, x in values(loaded).items() if name in wide}
    assert_close(of_base, by_bitsandbytes(wide, loaded), 0)
    trains = [{p.name for p in x.declared() if p.trainable} for x in (loaded, added)]
    assert trains[0] == trains[1]


def test_load_changes_the_form_of_a_stored_adapters_base(saved, tmp_path):
    tuning.save_adapter(saved("llama"), tmp_path / "peft", target_modules=["q_proj"])
    wide = values(polyshard.load(tmp_path / "peft", cpu()))
    model = polyshard.load(tmp_path / "peft", cpu(), lora={"quantize": "nf4"})
    polyshard.save(model, tmp_path / "saved")
    for lora in (None, {}, {"dropout": 0.1}):
        loaded = polyshard.load(tmp_path / "saved", cpu(), lora=lora)
        assert_close(values(loaded), by_bitsandbytes(wide, model), 0)
    assert_close(values(polyshard.load(tmp_path / "saved", cpu(), lora={"quantize": None})), wide)
    with pytest.raises(InputError, match=r"lora\.r is 5, and the adapter of"):
        polyshard.load(tmp_path / "saved", cpu(), lora={"r": 5})


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ("nf4", "lora is 'nf4'; it should be a table of keys"),
        ({"quantize": True}, "it should be 'none' or 'nf4'"),
        ({"load_in_4bit": True}, 'called quantize, and is set to "nf4"'),
        ({"quantize": "nf4", "targets": "lm_head", "also_train": "layers"}, "no frozen matrix"),
    ],
)
def test_load_refuses_bad_keys(saved, lora, message):
    with pytest.raises(InputError, match=message):
        polyshard.load(saved("llama"), cpu(), lora=lora)


def _disagree(mesh, base):
    lora = {"quantize": "nf4" if mesh.rank else "none"}
    with pytest.raises(InputError, match=r"disagree: lora is .* give load the same on every rank"):
        polyshard.load(base, mesh, lora=lora)
    with pytest.raises(InputError, match=r"disagree: quantize is .* give add_lora the same"):
        polyshard.add_lora(polyshard.load(base, mesh), **lora)


@pytest.mark.slow
@pytest.mark.one_backend
def test_ranks_with_other_keys_are_refused(ranks, saved):
    ranks.run("tp=2", _disagree, saved("llama"))
