"""FLUX.2 and Chroma against their stock pipelines, and from single files."""

import re
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import pixel_unshuffle
from transformers import AutoTokenizer

from tests.support import stock
from tests.support.local import identical
from tests.support.tiny.chroma import chroma
from trainer import JobError, check_job
from trainer.models.image.patches import from_patches, to_patches
from trainer.models.registry import usual_config
from trainer.objectives.base import Slot
from trainer.recipe.schema import Samples

pytestmark = pytest.mark.slow
PROMPT, SIZE, TOKENS = "shape 0, bright, flat", (64, 16), 64
# A model, and the sizes of the references that it is given. The second has a shape of its own.
CASES = {
    "dev": ("flux2", []),
    "dev-reference": ("flux2", [(96, 96)]),
    "klein-references": ("flux2_klein", [(96, 96), (144, 64)]),
    "distilled": ("flux2_klein_distilled", []),
    "chroma": ("chroma", []),
}
# What ComfyUI's key map makes of the linear layers within its blocks, which are the same for all three.
IN_COMFYUI = re.compile(
    r"lora_unet_(double_blocks_\d+_(img|txt)_(attn_qkv|attn_proj|mlp_0|mlp_2)|single_blocks_\d+_linear[12])\."
    r"(alpha|lora_(down|up)\.weight)"
)


class Case:
    """A job on one photo, and the stock pipeline with the same inputs."""

    def __init__(self, model, reference_sizes, folder):
        self.model, self.is_chroma, photo = model, "chroma" in model.name, Image.open(folder / "photos/0.png")
        self.size = reference_sizes[0] if reference_sizes else SIZE
        self.photo = photo.resize(self.size)
        self.references = [photo.rotate(30 + n).resize(size) for n, size in enumerate(reference_sizes)]
        paths = [folder / f"part-{n}/0.png" for n in range(1 + len(reference_sizes))]
        for path, image in zip(paths, [self.photo, *self.references], strict=True):
            path.parent.mkdir()
            image.save(path)
        paths[0].with_suffix(".txt").write_text(PROMPT)
        data = {"source": str(paths[0].parent), "resolution": 96 if reference_sizes else 32, "caption_tokens": TOKENS}
        data |= {"control": [str(path.parent) for path in paths[1:]]} if reference_sizes else {}
        self.changes = {"model.name": str(model), "data": data, "lora.dropout": 0}
        self.sample_control = {"control": list(map(str, paths[1:]))} if reference_sizes else {}

    def pipeline(self):
        pipeline = stock.pipeline_of(self.model, tokenizer=None)  # dev's processor needs torchvision
        pipeline.tokenizer = AutoTokenizer.from_pretrained(self.model / "tokenizer")
        if self.is_chroma:  # the pipeline's mask is of floats, which masks nothing
            pipeline.transformer.register_forward_pre_hook(
                lambda _, given, options: (given, options | {"attention_mask": options["attention_mask"].bool()}),
                with_kwargs=True,
            )
        return pipeline

    def run(self, pipeline, latent, **options):
        latents = to_patches(latent[None]) if self.is_chroma else pixel_unshuffle(latent[None], 2)
        options |= {"width": self.size[0], "height": self.size[1], "max_sequence_length": TOKENS, "output_type": "np"}
        options |= {"image": self.references} if self.references else {}
        return pipeline(prompt=PROMPT, latents=latents, **options).images[0]

    def predictions(self, pipeline, training):
        """The pipeline's first one, and that of training from the same latent at the same time."""
        family, tensors = training.session.family, training.session._items[0].read()
        noisy, calls = tensors["mean"][0] + 0.5, stock.record_calls(pipeline.transformer)
        self.run(pipeline, noisy, sigmas=[0.7], num_inference_steps=1, guidance_scale=1)
        with torch.no_grad():
            ours = family.denoise([Slot(tensors, 0)], noisy[None], calls[0]["timestep"])
        return ours, from_patches(calls[0]["output"][:, : noisy[0].numel() // 4], noisy)


@pytest.fixture(params=CASES)
def case(request, image_model, image_job, tmp_path):
    name, references = CASES[request.param]
    return Case(image_model(name), references, tmp_path)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_training_and_its_samples_are_the_stock_pipelines(case, bench, image_job):
    samples = {"prompts": [PROMPT], "inference_steps": 3, "size": case.size, **case.sample_control}
    training, pipeline = bench.load(image_job, case.changes | {"samples": samples}), case.pipeline()
    assert_same(*case.predictions(pipeline, training))

    with torch.no_grad():
        ours = numpy.array(training.session.family.generate(PROMPT, 5, Samples(**samples), lambda: None))
    latent = training.session._items[0].read()["mean"][0]
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(5))
    assert numpy.abs(ours - 255 * case.run(pipeline, noise, num_inference_steps=3)).max() < 0.6

    pipeline.scheduler.step = lambda output, time, sample, **_: (sample,)
    pixels = pipeline.image_processor.preprocess(case.photo)
    with torch.no_grad():
        rebuilt = pipeline.vae.decode(pipeline.vae.encode(pixels).latent_dist.mean).sample
    decoded = torch.from_numpy(case.run(pipeline, latent, num_inference_steps=1)).permute(2, 0, 1)
    torch.testing.assert_close(decoded, (rebuilt[0] / 2 + 0.5).clamp(0, 1), atol=0.25 / 255, rtol=0)


@pytest.mark.parametrize(
    ("case", "sizes", "layers"),
    [
        ("dev", None, 12),
        ("klein-references", None, 12),
        # diffusers reads kohya's single blocks of Chroma only at the real width, where one block is all that is cheap.
        ("chroma", {"num_single_layers": 0}, 8),
        ("chroma", {"num_layers": 0, "num_single_layers": 1, "num_attention_heads": 192}, 2),
    ],
    ids=["dev", "klein-references", "chroma-double", "chroma-single"],
    indirect=["case"],
)
def test_stock_diffusers_gives_the_trainers_output_from_each_file(case, sizes, layers, bench, image_job, tmp_path):
    if sizes:
        case.model = chroma(tmp_path / "chroma", **sizes)
    trained = bench.train(image_job, case.changes | {"model.name": str(case.model), "train.steps": 3})
    for path in trained.files[:2]:
        pipeline = case.pipeline()
        with pytest.raises(AssertionError):
            assert_same(*case.predictions(pipeline, trained))
        pipeline.load_lora_weights(path.parent, weight_name=path.name)
        assert_same(*case.predictions(pipeline, trained))
    names = load_file(trained.files[1])
    assert len(names) == 3 * layers
    assert all(IN_COMFYUI.fullmatch(name) for name in names)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_chroma_learns_nothing_from_the_padding_of_a_batch(bench, job_on, tmp_path, checkpointing):
    job = job_on("chroma")
    for number in range(5):
        (tmp_path / f"photos/{number}.txt").write_text("a shape" + ", and more" * number)
    changes = {"train.steps": 3, "train.batch_size": 5, "train.gradient_checkpointing": checkpointing}
    changes |= {"data.buckets": False, "lora.dropout": 0}
    padded, apart = (bench.train(job, changes | {"train.micro_batch_size": size}) for size in (5, 1))
    assert [s["loss"] for s in padded.of("step")] == pytest.approx([s["loss"] for s in apart.of("step")], rel=1e-5)
    assert all(IN_COMFYUI.fullmatch(name) for name in load_file(padded.files[1]))


@pytest.mark.parametrize("name", ["flux2", "chroma"])
def test_the_plan_counts_the_blocks_that_can_be_offloaded(job_on, name):
    """Chroma's modulation network has numbered layers too."""
    assert check_job(job_on(name), gpu_memory=24)["fit"]["layout"]["blocks"] == 3


def renamed(name, replacements):
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def original_transformer(tensors):
    """FLUX.2's, as its makers name and fuse the weights."""
    for stream, parts in {"img": "attn.to_{}", "txt": "attn.add_{}_proj"}.items():
        fused = torch.cat([tensors.pop(f"transformer_blocks.0.{parts.format(part)}.weight") for part in "qkv"])
        tensors[f"double_blocks.0.{stream}_attn.qkv.weight"] = fused
    tensors["final_layer.adaLN_modulation.1.weight"] = torch.cat(tensors.pop("norm_out.linear.weight").chunk(2)[::-1])
    replacements = {
        r"norm_(added_)?q\.weight": r"\1norm.query_norm.scale",
        r"norm_(added_)?k\.weight": r"\1norm.key_norm.scale",
        r"^single_transformer_(blocks\.\d)\.attn": r"single_\1",
        r"^transformer_": "double_",
        r"attn\.added_": "txt_attn.",
        r"\.attn\.norm": ".img_attn.norm",
        r"attn\.to_out\.0": "img_attn.proj",
        r"attn\.to_add_out": "txt_attn.proj",
        r"\.ff\.": ".img_mlp.",
        "ff_context": "txt_mlp",
        "linear_in": "0",
        "linear_out": "2",
        "to_qkv_mlp_proj": "linear1",
        "to_out": "linear2",
        r"\.linear\.": ".lin.",
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        "time_guidance_embed.timestep_embedder": "time_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        "proj_out": "final_layer.linear",
    }
    return {renamed(name, replacements): tensor for name, tensor in tensors.items()}


def original_vae(tensors):
    replacements = {
        "^quant_conv": "encoder.quant_conv",
        "^post_quant_conv": "decoder.post_quant_conv",
        r"up_blocks\.(\d)": lambda found: f"up.{2 - int(found[1])}",
        "down_blocks": "down",
        r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        "resnets": "block",
        r"samplers\.0": "sample",
        "conv_norm_out": "norm_out",
        "group_norm": "norm",
        r"to_out\.0": "proj_out",
        "to_": "",
    }
    return {renamed(n, replacements): t[..., None, None] if t.dim() == 2 else t for n, t in tensors.items()}


def test_klein_loads_from_three_files_as_from_its_folder(bench, job_on, tmp_path):
    job = job_on("flux2_klein_distilled")
    folder = Path(job["model"]["name"])
    config = shutil.copytree(folder, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    own = {name: str(next((folder / name).glob("*.safetensors"))) for name in ("transformer", "vae", "text_encoder")}
    save_file(original_transformer(load_file(own["transformer"])), name := str(tmp_path / "klein.safetensors"))
    save_file(original_vae(load_file(own["vae"])), ae := str(tmp_path / "ae.safetensors"))
    expected = bench.load(job).session.family
    apart = job | {"model": {"name": name, "config": str(config), "text_encoder": own["text_encoder"]}}
    for vae in (ae, own["vae"]):
        family = bench.load(apart, {"model.vae": vae}).session.family
        assert identical(family.denoiser.state_dict(), expected.denoiser.state_dict())
        for part in ("vae", "text_encoder"):
            assert identical(family.component(part).state_dict(), expected.component(part).state_dict())

    save_file({key: value for key, value in load_file(ae).items() if not key.startswith("bn.")}, "older.safetensors")
    with pytest.raises(JobError, match=r"lack 2 weights, such as bn\.running_mean"):
        bench.load(apart, {"model.vae": str(tmp_path / "older.safetensors")})


@pytest.mark.parametrize(
    ("names", "repository"),
    [
        (["single_stream_modulation.lin", "guidance_in.in_layer", "single_blocks.47.linear1"], "FLUX.2-dev"),
        (["single_stream_modulation.lin", "single_blocks.23.linear1"], "FLUX.2-klein-base-9B"),
        (["single_stream_modulation.lin", "single_blocks.19.linear1"], "FLUX.2-klein-base-4B"),
        (["distilled_guidance_layer.in_proj", "single_blocks.37.linear1"], "Chroma1-HD"),
        (["guidance_in.in_layer", "single_blocks.37.linear1"], "FLUX.1-dev"),
    ],
)
def test_single_files_are_told_apart(names, repository):
    tensors = [f"model.diffusion_model.{name}.weight" for name in [*names, "double_blocks.0.img_attn.qkv"]]
    assert usual_config(tensors, "a file").partition("/")[2] == repository


@pytest.mark.parametrize(
    ("name", "file", "is_warned"),
    [
        ("flux2_klein_distilled", None, True),
        ("flux2_klein", None, False),
        ("flux2_klein", "flux-2-klein-4b.safetensors", True),
        ("flux2_klein", "flux-2-klein-base-4b.safetensors", False),
        ("chroma", "Chroma1-Flash.safetensors", True),
    ],
)
def test_a_distilled_model_is_warned_of(job_on, tmp_path, name, file, is_warned):
    job = job_on(name)
    if file:
        folder = job["model"]["name"]
        shutil.copy(Path(folder, "transformer/diffusion_pytorch_model.safetensors"), tmp_path / file)
        job["model"] = {"name": str(tmp_path / file), "config": folder}
    assert ("model.assistant_adapter" in str(check_job(job)["warnings"])) == is_warned


@pytest.mark.parametrize("extra", ["nerf_blocks.0.norm.scale", "text_encoders.t5xxl.transformer.shared.weight"])
def test_a_file_with_parts_that_would_be_ignored_is_refused(job_on, tmp_path, extra):
    job = job_on("chroma")
    tensors = load_file(Path(job["model"]["name"], "transformer/diffusion_pytorch_model.safetensors"))
    save_file(tensors | {extra: torch.ones(2)}, tmp_path / "base.safetensors")
    with pytest.raises(JobError, match=f"would be ignored, such as {extra}"):
        check_job(job | {"model": {"name": str(tmp_path / "base.safetensors"), "config": job["model"]["name"]}})
