import pytest

from polyshard.training.config import TrainConfig
from polyshard.training.config_file import read_config

MINIMAL = '[model]\ntype = "llama"\n[data]\npath = "é.txt"\n'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "first.toml").write_text(MINIMAL)
    return tmp_path / "first.toml"


def test_overrides_are_toml_or_bare_strings(file):
    overrides = ["train.lr=1e-2", "train.betas=[0.5, 0.6]", "backend=paddle", "data.path=a=b.txt"]
    config = read_config(file, [*overrides, "out=2026", "model.rope_scaling.factor=2", "seed=3"])
    assert (config.train.lr, config.train.betas, config.backend) == (0.01, [0.5, 0.6], "paddle")
    assert (config.data.path, config.out, config.seed) == (["a=b.txt"], "2026", 3)
    assert config.model == {"type": "llama", "rope_scaling": {"factor": 2}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(file, encoding):
    expected = read_config(file)
    file.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert read_config(file) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=1", "^train: unknown key 'stepz'; did you mean 'steps'"),
        ("steps=1", "^unknown key 'steps'; it belongs in \\[train\\]"),
        ("train.steps=many", "^train.steps is 'many'; it should be a valid integer"),
        ("train.steps=true", "valid integer"),
        ("train.lr=nan", "finite"),
        ("train.betas=[0.9]", "at least 2"),
        ("parallel.tp=0", "greater than 0"),
        ("parallel.schedule=zigzag", "'gpipe', 'interleaved' or 'zero-bubble'"),
        ("parallel.chunks=2", "no effect"),
        ("parallel.zero=4", "less than or equal to 3"),
        ("train.eval_every=5", "no effect"),
        ("train.recompute=some", "give true, or a number"),
        ("data.columns.txt=body", "did you mean 'text'"),
        ("parallel.dp=64", "use 64 or more"),
        ("train.precision=fp8", "should be 'auto', 'fp32', 'bf16' or 'fp16'"),
        ("train={steps=5, epochs=1}", "steps and epochs are both set"),
        ("train={warmup_steps=5, warmup_ratio=0.1}", "warmup_steps and warmup_ratio are both set"),
        ("train.min_lr=1", "above lr; use 0.0003 or less"),
        ('train={min_lr=1e-5, lr_schedule="constant"}', "min_lr has no effect"),
        ("train.eps=1e-50", "eps is 1e-50, which is 0 in fp32"),
        ("train.profile=[3, 2]", "the first step, then the last"),
        ("train.report_to=comet", "should be 'wandb' or 'mlflow'"),
        ("data.weights=[1, 2]", r"has 2 number\(s\) for 1 path"),
        ("data.weights=[0]", "greater than 0"),
        ('data={path="a", validation="b", validation_split=0.1}', "both set"),
        ("train=5", "a table of keys"),
        ("out.x=1", "out is a value"),
        ("train.steps", "write it like train.steps=10"),
    ],
)
def test_mistakes_are_named(file, override, message):
    with pytest.raises(ValueError, match=message):
        read_config(file, [override])


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.5, 0.2, 0.1]),
        ("cosine", [0.5, 1, 1, 0.5, 0.0954915, 0.0244717]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.5]),
    ],
)
def test_rates(schedule, shares):
    config = TrainConfig(steps=12, warmup_steps=2, lr=2.0, lr_schedule=schedule)
    rates = [config.learning_rate(step) / 2 for step in (1, 2, 3, 8, 11, 12)]
    assert rates == pytest.approx(shares, abs=1e-6)


def test_epochs_a_warmup_ratio_and_a_least_rate():
    given = {"epochs": 2.5, "batch_size": 4, "warmup_ratio": 0.07, "lr": 3.0, "min_lr": 1.0}
    config = TrainConfig(**given, lr_schedule="linear").for_samples(159)
    assert (config.steps, config.warmup_steps) == (100, 7)
    rates = [config.learning_rate(step) for step in (1, 7, 8, 39, 101)]
    assert rates == pytest.approx([3 / 7, 3, 3, 1 + 2 * 2 / 3, 1])
