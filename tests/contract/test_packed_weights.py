"""Packed convolution weights are quicker on a CPU, and must change no bit."""

import copy

import pytest
import torch
from torch import nn

from trainer.models.stable_diffusion import packed_weights
from trainer.models.stable_diffusion.packed_weights import keep_weights_packed


@pytest.fixture
def layers():
    torch.manual_seed(0)
    stock = nn.Conv2d(96, 128, 3, padding=1).requires_grad_(False).to(memory_format=torch.channels_last)
    return stock, copy.deepcopy(stock)


def passes(layer, batch, height, width):
    draw = torch.Generator().manual_seed(1)
    x = torch.randn(batch, 96, height, width, generator=draw).to(memory_format=torch.channels_last).requires_grad_()
    result = layer(x)
    return result, *torch.autograd.grad(result, x, torch.randn(result.shape, generator=draw))


def is_packed(layer, *shape):
    return passes(layer, *shape)[0].grad_fn.name() == "_ConvolutionBackward"


def test_every_shape_gives_the_stock_layers_bits(layers):
    keep_weights_packed(layers[1])
    for shape in [(2, 4, 4), (1, 4, 4), (2, 1, 1), (3, 5, 7), (1, 16, 16), (2, 16, 16), (2, 4, 4)]:
        for stock, ours in zip(*(passes(layer, *shape) for layer in layers), strict=True):
            assert torch.equal(stock, ours) and stock.stride() == ours.stride(), shape


def test_only_few_positions_and_the_loaded_weight_are_packed(layers, monkeypatch):
    monkeypatch.setattr(packed_weights, "_keeps_bits", lambda *_: True)  # whichever CPU this is
    stock, layer = layers
    keep_weights_packed(layer)
    assert is_packed(layer, 2, 4, 4) and not is_packed(layer, 2, 32, 32)
    torch.testing.assert_close(passes(layer, 2, 4, 4), passes(stock, 2, 4, 4))
    layer.weight = stock.weight
    assert not is_packed(layer, 2, 4, 4)


@pytest.mark.parametrize(("name", "answer"), [("usable_memory", 1e6), ("_keeps_bits", False)])
def test_nothing_is_packed_without_room_or_where_it_would_round_otherwise(layers, monkeypatch, name, answer):
    monkeypatch.setattr(packed_weights, name, lambda *_: answer)
    keep_weights_packed(layers[1])
    assert not is_packed(layers[1], 2, 4, 4)
