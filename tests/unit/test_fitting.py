"""What saves memory on any device: the layers that are quantised, and the VAE's tiles."""

import gc
import weakref

import pytest
import torch
from torch import nn

from trainer.adapters.lora.method import LoraMethod
from trainer.adapters.quantise import QuantisedLinear
from trainer.compat import blocks_of
from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.models.image import tiling
from trainer.recipe.schema import Lora, Samples
from trainer.worker.training.fitting import drop_failed_backward


@pytest.mark.parametrize(("name", "once_skipped"), [("qwen_image", "_mod."), ("z_image", "adaLN")])
def test_only_the_first_edition_leaves_linear_layers_of_the_blocks_whole(bench, job_on, name, once_skipped):
    family = bench.load(job_on(name)).session.family

    def left_whole(edition):
        family.edition = edition
        LoraMethod(Lora(), 0).attach(family, lambda _: None, lambda layer: QuantisedLinear(layer, "fp8", family.device))
        layers = [item for block in blocks_of(family.denoiser) for item in block.named_modules()]
        return [path for path, layer in layers if isinstance(layer, nn.Linear)]

    assert left_whole(EDITION) == []
    assert any(once_skipped in path for path in left_whole(FIRST_EDITION))


@pytest.mark.parametrize("name", ["sd", "qwen_image"])
def test_large_images_are_tiled_by_their_size_alone(bench, job_on, monkeypatch, name):
    training = bench.load(job_on(name), {"data.flip": True, "samples.prompts": ["a"], "samples.size": [64, 48]})
    family, dataset = training.session.family, training.session._dataset
    sample, widths = next(iter(dataset.read("train"))), []

    def encoded():
        vae = family.component("vae")
        widths.clear()
        with vae.encoder.register_forward_pre_hook(lambda _, given: widths.append(given[0].size(-1))):
            return family.encode(sample, dataset).tensors["mean"]

    whole = encoded()
    monkeypatch.setattr(family.placement, "free_bytes", lambda: 0)
    assert torch.equal(encoded(), whole)

    monkeypatch.setattr(tiling, "MOST_PIXELS_ENCODED", 16 * 16)
    monkeypatch.setattr(tiling, "ENCODING_TILE", 16)
    assert encoded().shape == whole.shape and max(widths) == 16
    family.edition = FIRST_EDITION
    assert torch.equal(encoded(), whole)

    monkeypatch.setattr(tiling, "DECODING_TILE", 32)
    widths.clear()
    family.component("vae").decoder.register_forward_hook(lambda *call: widths.append(call[-1].size(-1)))
    with torch.no_grad():
        image = family.generate("a", 0, Samples(prompts=["a"], size=(64, 48), inference_steps=1), lambda: None)
    assert image.size == (64, 48) and max(widths) == 32


def test_the_activations_of_a_backward_pass_that_failed_are_freed():
    def run_out(_):
        raise torch.OutOfMemoryError

    def fail():
        early = torch.ones(4, requires_grad=True).exp()
        kept.append(weakref.ref(early.untyped_storage()))
        waiting, failing = early.sum(), early.sin()
        failing.register_hook(run_out)
        with pytest.raises(torch.OutOfMemoryError):
            (waiting + failing.sum()).backward()

    kept = []
    fail()
    gc.collect()
    assert kept[0]() is not None, "torch no longer keeps them, so drop_failed_backward can go"
    drop_failed_backward()
    assert kept[0]() is None
