"""Block swap on the CPU's own tensors, whose storage is emptied and filled as a card's is."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.planning.layout import Layout, ladder
from trainer.worker.memory.swap import BLOCKS_IN_FLIGHT, BlockSwap

CPU = torch.device("cpu")
COUNT = 6


class Block(nn.Module):
    """It hands its second input on untouched, as many real blocks do."""

    def __init__(self, width):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)).requires_grad_(False)
        self.learned = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, other):
        return x + self.frozen(x @ self.learned) * other, other


class Model(nn.Module):
    def __init__(self, order, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(3 + place) for place in range(COUNT))
        self.order, self.recomputes = order, recomputes

    def forward(self, x):
        other = None
        for place in self.order:
            block, other = self.blocks[place], x if other is None or not other.requires_grad else other
            x, other = checkpoint(block, x, other, use_reentrant=False) if self.recomputes else block(x, other)
        return x.sum()


def gradients(model):
    """Of two forward passes that share one backward pass."""
    model.zero_grad()
    (model(torch.ones(2, 4)) * model(torch.ones(3, 4) / 2)).backward()
    return [block.learned.grad for block in model.blocks]


def bytes_held(model):
    frozen = [weight for weight in model.parameters() if weight.dim() > 1 and not weight.requires_grad]
    return sum(weight.untyped_storage().nbytes() for weight in frozen)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, COUNT - 1), min_size=1, max_size=8),
    st.booleans(),
    st.lists(st.floats(0, 1), min_size=1, max_size=3),
)
def test_blocks_run_in_any_order_give_the_same_bits_within_the_limit(order, recomputes, shares):
    model = Model(order, recomputes)
    expected = gradients(copy.deepcopy(model))
    swap, held = BlockSwap(model, model.blocks, CPU), []
    for block in model.blocks:
        block.frozen.register_forward_pre_hook(lambda *_: held.append(bytes_held(model)))
        block.learned.register_hook(lambda _: held.append(bytes_held(model)))
    for share in shares:
        swap.keep_within(limit := share * swap.all_bytes)
        held.clear()
        torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0, equal_nan=True)
        assert max(held) <= swap.bytes_on_card <= max(limit, swap.least_bytes)
        assert swap.swapped == 0 or swap.swapped > BLOCKS_IN_FLIGHT


def test_a_weight_that_two_blocks_share_stays():
    model = Model(range(COUNT))
    model.blocks[4].frozen[0] = model.blocks[1].frozen[0]
    model.blocks[4].frozen[2] = nn.Linear(4, 4).requires_grad_(False)
    BlockSwap(model, model.blocks, CPU).keep_within(0)
    assert bytes_held(model) == model.blocks[1].frozen[0].weight.nbytes


@pytest.mark.slow
def test_compiled_blocks_are_swapped_too():
    model = Model(range(COUNT), recomputes=True)
    swap = BlockSwap(model, model.blocks, CPU)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="aot_eager", dynamic=True)
    expected = gradients(model)
    swap.keep_within(0)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
    assert bytes_held(model) <= swap.least_bytes


def test_the_ladder_halves_the_micro_batch_without_checkpointing_and_then_with_it():
    assert ladder(Layout(6, False)) == [Layout(size, recomputes) for recomputes in (False, True) for size in (6, 3, 1)]
    assert ladder(Layout(1, True)) == [Layout(1, True)]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1), min_size=1, max_size=4), st.booleans(), st.floats(0, 1))
def test_two_models_share_the_limit_whichever_computes(turns, recomputes, share):
    models = nn.ModuleList(Model(range(COUNT), recomputes) for _ in range(2))
    expected = gradients(copy.deepcopy(models[0]))
    swap, held = BlockSwap(models[0], models[0].blocks, CPU), []
    swap.add(models[1], models[1].blocks)
    for block in (*models[0].blocks, *models[1].blocks):
        block.frozen.register_forward_pre_hook(lambda *_: held.append(bytes_held(models)))
    swap.keep_within(limit := share * swap.all_bytes)
    for turn in turns:
        torch.testing.assert_close(gradients(models[turn]), expected, rtol=0, atol=0, equal_nan=True)
    assert max(held) <= max(limit, swap.least_bytes)
