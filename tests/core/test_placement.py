import itertools

import pytest
from hypothesis import strategies as st

from polyshard import LlamaSpec
from polyshard.core.pipeline.placement import Block, Placement
from polyshard_conformance.seeded import given


def layers_of(placement):
    return [[b.path for b in blocks if b.is_layer] for blocks in placement.stages]


def llama(layers=5, vocab_size=32, **fields):
    spec = LlamaSpec(
        vocab_size=vocab_size,
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=4,
        num_hidden_layers=layers,
        **fields,
    )
    return spec.blocks()


def block(name, reads=(), writes="x", cost=1, is_layer=True):
    return Block(name, None, reads, writes, lambda batch: (), cost, is_layer)


def test_five_layers_on_two_stages_each_exist_once():
    first, second = layers_of(Placement(llama(), 2))
    assert first + second == [f"model.layers.{i}" for i in range(5)]
    assert (len(first), len(second)) == (3, 2)


def test_a_heavy_head_gets_a_stage_to_itself():
    assert [len(held) for held in layers_of(Placement(llama(vocab_size=5000), 2))] == [5, 0]


def test_the_users_list_is_followed():
    assert [len(held) for held in layers_of(Placement(llama(), 3, [1, 3, 1]))] == [1, 3, 1]


@pytest.mark.parametrize("layers", [[5], [2, 2], [0, 5], [6, -1], []])
def test_a_wrong_list_is_refused_with_one_that_works(layers):
    with pytest.raises(ValueError, match=r"5 in all.*such as \[3, 2\]"):
        Placement(llama(), 2, layers)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=8), st.data())
def test_no_other_cut_has_a_cheaper_dearest_stage(costs, data):
    stages = data.draw(st.integers(1, len(costs) - 1))
    blocks = [block(str(i), cost=c, is_layer=i < len(costs) - 1) for i, c in enumerate(costs)]
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *cuts, len(costs))))
        for cuts in itertools.combinations(range(1, len(costs)), stages - 1)
    )
    assert max(sum(b.cost for b in held) for held in Placement(blocks, stages).stages) == best


def test_a_tensor_travels_as_far_as_its_last_reader():
    blocks = [block("a", writes="side"), block("b"), block("c", ("x", "side")), block("d", ("x",))]
    placement = Placement(blocks, 4, [1, 1, 1, 1])
    entering = [[x.block.path for x in route.entering] for route in placement.routes("x")]
    assert entering == [[], ["a"], ["a", "b"], ["c"]]


@pytest.mark.parametrize(
    ("wanted", "given", "run", "leaving"),
    [("x", ["side"], ["", "b", "c"], ["", "b", "c"]), ("side", [], ["a", "", ""], ["a"] * 3)],
)
def test_only_the_blocks_that_the_result_needs_run(wanted, given, run, leaving):
    blocks = [block("a", writes="side"), block("b"), block("c", ("x", "side"))]
    routes = Placement(blocks, 3, [1, 1, 1]).routes(wanted, given)
    assert ["".join(b.path for b in route.blocks) for route in routes] == run
    assert ["".join(x.block.path for x in route.leaving) for route in routes] == leaving


def test_tied_weights_sit_on_the_first_and_last_stage():
    blocks = llama(tie_word_embeddings=True)
    placement = Placement(blocks, 3)
    assert placement.holders[blocks[0].name] == placement.holders[blocks[-1].name] == (0, 2)
