"""Flux Kontext, Qwen-Image-Edit and Plus against their stock pipelines."""

import re

import diffusers
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, BatchFeature, Qwen2VLImageProcessorPil

from tests.contract.test_image_families import assert_same
from tests.support import stock
from tests.support.tiny.editing import TINY, kontext
from trainer import check_job
from trainer.errors import JobError
from trainer.models.image.family import side_of
from trainer.models.registry import usual_config
from trainer.objectives.base import Slot
from trainer.recipe.documents import apply_overrides
from trainer.recipe.schema import Samples

PROMPT, SIZE = "make it bright", (128, 32)
# The linear layers of the blocks in ComfyUI's models. Its key map has each as `lora_unet_` and its name in underscores.
FLUX_IN_COMFYUI = (
    r"double_blocks_\d+_(img|txt)_(attn_qkv|attn_proj|mlp_[02]|mod_lin)|single_blocks_\d+_(linear[12]|modulation_lin)"
)
QWEN_IN_COMFYUI = (
    r"transformer_blocks_\d+_(attn_(to_[qkv]|add_[qkv]_proj|to_out_0|to_add_out)|(img|txt)_mlp_net_(0_proj|2))"
)


class Processor:
    """What the pipelines use of Qwen2VLProcessor, which cannot be made without torchvision."""

    def __init__(self, folder):
        self.images = Qwen2VLImageProcessorPil.from_pretrained(f"{folder}/processor")
        self.tokenizer = AutoTokenizer.from_pretrained(f"{folder}/tokenizer")

    def __call__(self, text, images, **options):
        pixels, [text] = self.images(images=images, return_tensors="pt"), text
        for grid in pixels["image_grid_thw"]:
            text = text.replace("<|image_pad|>", "<|held|>" * (int(grid.prod()) // 4), 1)
        return BatchFeature({**pixels, **self.tokenizer([text.replace("<|held|>", "<|image_pad|>")], **options)})


def with_token_types(encoder, arguments, options):
    """diffusers leaves them out, and transformers then gives an image's tokens the positions of text."""
    return arguments, options | {"mm_token_type_ids": (options["input_ids"] == encoder.config.image_token_id).int()}


@pytest.fixture
def pipeline_of(monkeypatch):
    """Each pipeline takes its controls at the job's area, and not at a megapixel."""
    dimensions = pipeline_qwenimage_edit.calculate_dimensions
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", lambda _, ratio: dimensions(64 * 64, ratio))
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 64 * 64)

    def load(job, is_corrected=True):
        folder = job["model"]["name"]
        if "kontext" in folder:
            return stock.pipeline_of(folder)
        pipeline = stock.pipeline_of(folder, processor=None)
        pipeline.processor = Processor(folder)
        if is_corrected:
            pipeline.text_encoder.register_forward_pre_hook(with_token_types, with_kwargs=True)
        return pipeline

    return load


@pytest.fixture
def one_pair(job_on, tmp_path):
    """A job of one sample whose pictures need no scaling, and its controls. Plus has an upright reference too."""

    def make(name):
        job, sizes = job_on(name), {"target": SIZE, "first": SIZE, "second": SIZE[::-1]}
        pictures = {}
        for index, (folder, size) in enumerate(sizes.items()):
            (tmp_path / folder).mkdir()
            pictures[folder] = Image.open(tmp_path / f"photos/{index}.png").resize(size)
            pictures[folder].save(tmp_path / folder / "a.png")
        (tmp_path / "target/a.txt").write_text(PROMPT)
        used = ["first", "second"] if "control" in job.get("samples", {}) else ["first"]
        data = {"source": str(tmp_path / "target"), "control": [str(tmp_path / folder) for folder in used]}
        changes = {f"data.{key}": value for key, value in data.items()} | {"data.resolution": 64}
        changes |= {"data.caption_tokens": 32, "samples.control": None, "samples.prompts": [PROMPT]}
        return apply_overrides(job, changes | {"samples.inference_steps": 1}), [pictures[folder] for folder in used]

    return make


def run_stock(pipeline, prompt, controls, latent, **options):
    if isinstance(pipeline, diffusers.FluxKontextPipeline):
        options |= {"max_area": 64 * 64, "_auto_resize": False, "max_sequence_length": 32}
    image = controls if len(controls) > 1 else controls[0]
    return stock.run(pipeline, prompt, latent[None], size=SIZE, image=image, **options)


def predictions(pipeline, training, prompt, controls, slot=None):
    """What the pipeline hands to its scheduler, and what the loss compares with its target, from the same noise."""
    family, handed, step = training.session.family, [], pipeline.scheduler.step
    slot = slot or Slot(training.session._items[0].read(), 0)
    noisy = torch.randn(slot.tensors["mean"].shape[1:], generator=torch.Generator().manual_seed(0))
    pipeline.scheduler.step = lambda output, *rest, **options: handed.append(output) or step(output, *rest, **options)
    run_stock(pipeline, prompt, controls, noisy, steps=2, sigmas=[0.7, 0.2])
    pipeline.scheduler.step = step
    with torch.no_grad():
        ours = family.denoise([slot], noisy[None], pipeline.scheduler.timesteps[:1] / 1000)
    return pipeline._pack_latents(ours, 1, *noisy.shape), handed[0]


@pytest.mark.parametrize("name", TINY)
def test_training_predicts_as_the_pipeline_does_flipped_and_without_its_caption_too(name, bench, one_pair, pipeline_of):
    job, controls = one_pair(name)
    training, pipeline = bench.load(job, {"data.caption_dropout": 0.5}), pipeline_of(job)
    family, captions, given_at_step = training.session.family, [], training.session.family.given_at_step
    family.given_at_step = lambda slot, caption: captions.append(caption) or given_at_step(slot, caption)
    cases = {}
    for seed in range(24):
        slot = Slot(training.session._items[0].read(), seed, training=True)
        with torch.no_grad():
            family.loss([slot])
        cases[side_of(slot), captions[-1]] = slot
    assert len(cases) == 4
    for (is_flipped, caption), slot in cases.items():
        shown = [ImageOps.mirror(control) for control in controls] if is_flipped else controls
        assert_same(*predictions(pipeline, training, caption, shown, slot))
    with pytest.raises(AssertionError):
        assert_same(*predictions(pipeline, training, PROMPT, [ImageOps.invert(control) for control in controls]))
    if "qwen" in name:
        with pytest.raises(AssertionError):
            assert_same(*predictions(pipeline_of(job, is_corrected=False), training, PROMPT, controls))


@pytest.mark.parametrize("name", ["flux_kontext", "qwen_image_edit", "qwen_image_edit_2511"])
def test_each_exported_file_and_a_sample_are_as_stock_diffusers_has_them(name, bench, one_pair, pipeline_of, tmp_path):
    job, controls = one_pair(name)
    changes, is_flux = {"train.steps": 3, "lora.dropout": 0}, name == "flux_kontext"
    trained = bench.train(job, changes)
    layers = FLUX_IN_COMFYUI if is_flux else QWEN_IN_COMFYUI
    names = load_file(trained.files[1])
    assert len(names) >= 3 * 12
    assert all(re.fullmatch(rf"lora_unet_({layers})\.(alpha|lora_(down|up)\.weight)", key) for key in names)

    for index in range(2):
        if is_flux and index:  # diffusers reads the single blocks of a kohya file only at the real width
            job["model"] = {"name": str(kontext(tmp_path / "kontext", num_single_layers=0))}
            trained = bench.train(job, changes)
        pipeline, path = pipeline_of(job), trained.files[index]
        with pytest.raises(AssertionError):
            assert_same(*predictions(pipeline, trained, PROMPT, controls))
        pipeline.load_lora_weights(path.parent, weight_name=path.name)
        assert_same(*predictions(pipeline, trained, PROMPT, controls))

    family = trained.session.family
    with torch.no_grad():
        ours = family.generate(PROMPT, 5, Samples(prompts=[PROMPT], inference_steps=2), lambda: None)
    noise = torch.randn(4, SIZE[1] // 4, SIZE[0] // 4, generator=torch.Generator().manual_seed(5))
    guidance = {"guidance_scale": 3.5} if is_flux else {"negative_prompt": ""}
    [theirs] = run_stock(pipeline, PROMPT, controls, noise, steps=2, output_type="pil", **guidance)
    assert ours.size == SIZE
    assert max(abs(one - other) for one, other in zip(ours.tobytes(), theirs.tobytes(), strict=True)) <= 1


def test_only_samples_with_like_controls_share_a_pass(bench, job_on, tmp_path):
    job = job_on("qwen_image_edit_2511")
    Image.open(tmp_path / "references/3.png").resize((96, 24)).save(tmp_path / "references/3.png")
    trained = bench.train(job, {"train.steps": 3, "train.batch_size": 4, "data.validation": 0.2})
    squares = {item.shape.group for item in (*trained.session._items, *trained.session._held_out)}
    assert {group for group in squares if group.startswith("32x32")} == {"32x32 8x8 4x16", "32x32 8x8 16x4"}


def refusal(job, changes):
    with pytest.raises(JobError) as caught:
        check_job(apply_overrides(job, {"store": "store", **changes}))
    return caught.value.message


def test_check_refuses_controls_that_the_model_does_not_take(job_on, tmp_path):
    job, plain, before = job_on("flux_kontext"), job_on("flux"), str(tmp_path / "before")
    assert "Set data.control" in refusal(job, {"data.control": None})
    assert "0.png: has 2 control images, and a flux_kontext model takes 1" in refusal(
        job, {"data.control": [before] * 2}
    )
    assert "samples.control: has 2" in refusal(job, {"samples.control": [f"{before}/0.png"] * 2})
    assert "data.control" in refusal(plain, {"data.control": before})
    assert "does not apply" in refusal(
        plain, {"data.subsets": [{"source": str(tmp_path / "photos"), "control": before}]}
    )
    assert "data.shuffle_tags" in refusal(job_on("qwen_image_edit"), {"data.shuffle_tags": True})
    (tmp_path / "before/3.png").unlink()
    assert "3.png: has no control image" in refusal(job, {})


def test_a_single_file_is_taken_for_the_release_that_it_is(bench, job_on, tmp_path):
    flux, qwen = ["double_blocks.0.img_attn.qkv.weight", "guidance_in.in_layer.weight"], ["blocks.0.img_mod.1.weight"]
    assert usual_config(flux, "file").endswith("FLUX.1-dev")
    assert usual_config(flux, "file", edits=True).endswith("FLUX.1-Kontext-dev")
    assert usual_config([*qwen, "__index_timestep_zero__"], "file", edits=True).endswith("Edit-2511")
    with pytest.raises(JobError, match=r"Set model\.config"):
        usual_config(qwen, "file", edits=True)

    job = job_on("qwen_image_edit_2511")
    folder, file = job["model"]["name"], tmp_path / "edit.safetensors"
    tensors = load_file(f"{folder}/transformer/diffusion_pytorch_model.safetensors")
    save_file(tensors | {"__index_timestep_zero__": torch.zeros(0)}, file)
    changes = {"train.steps": 2, "model.name": str(file), "model.config": folder}
    whole, single = bench.train(job, {"train.steps": 2}), bench.train(job, changes)
    torch.testing.assert_close(load_file(single.files[0]), load_file(whole.files[0]), rtol=0, atol=0)
    earlier = job_on("qwen_image_edit_2509")["model"]["name"]
    assert "another release" in refusal(job, changes | {"model.config": earlier})
