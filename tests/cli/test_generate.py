import json

import pytest

import polyshard
from polyshard.tools.prompting import print_continuations
from tests import oracle
from tests.helpers import cli, cli_here, refusal

GPT2 = "distilbert/distilgpt2"


@pytest.mark.slow
def test_json_has_a_line_for_each_prompt_in_order():
    import transformers

    prompts, tokenizer = (
        ["The capital of France is", "Hi"],
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    expected = oracle.greedy(oracle.load(GPT2, "float32"), tokenizer(prompts).input_ids, 6)
    flags = ["--prompt", prompts[0], "--prompt", prompts[1], "--max-new-tokens=6", "--device=cpu"]
    done = cli("generate", GPT2, *flags, "--json", "--backend=paddle", "--pp=2")
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert lines == [{"ids": ids, "text": tokenizer.decode(ids)} for ids in expected]
    assert done.stderr.count("attention: blockwise") == 1


@pytest.mark.slow
def test_chat_answers_and_stops_at_its_end_token(capsys):
    prompt = "--prompt=What is the capital of France? Answer in one sentence."
    cli_here("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--chat", prompt, "--device=cpu")
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


def test_text_is_streamed_in_whole_characters_and_in_order(capsys):
    first, second, shown = "aé".encode(), b"b", []

    def tokens():
        for event in [
            (0, first[0], False),
            (1, second[0], True),
            (0, first[1], False),
            (0, first[2], True),
        ]:
            yield event
            shown.append(capsys.readouterr().out)

    print_continuations(tokens(), polyshard.load_tokenizer("bytes"), [[65], [66]], as_json=False)
    assert shown == ["a", "", "", "é\nb\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "prompt 1 is empty"),
        (["--prompt", "\1" * 17, "--tp=2"], "beyond the model's 16 positions"),
        (["--prompt", "z"], "token id 122 is outside"),
        (["--prompt", "\1", "--chat"], "no chat template"),
        (["--prompt", "\1", "--top-p=0"], "top_p is 0.0"),
        (["--prompt", "\1", "--pp=3"], "use pp <= 2"),
        (["--prompt", "\1", "--attention=varlen", "--device=cpu"], "which needs a GPU"),
    ],
)
def test_a_mistake_is_one_line(saved, capsys, arguments, message):
    assert message in refusal(capsys, "generate", saved("llama"), "--tokenizer=bytes", *arguments)
