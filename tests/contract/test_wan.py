"""Wan's variants against the stock pipelines, and what two experts ask of resuming and of the files."""

import re
import sys
import types
from functools import reduce
from itertools import pairwise

import av
import numpy
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.contract.test_merge import merged
from tests.support import stock
from tests.support.clips import write_clip
from tests.support.local import identical
from tests.support.tiny.wan import TINY
from trainer.datasets.clips.frames import load_frames
from trainer.errors import JobError
from trainer.models.base import Shape
from trainer.models.image import clips
from trainer.models.registry import usual_config
from trainer.models.wan.names import original_name
from trainer.objectives.base import Slot
from trainer.recipe.documents import apply_overrides
from trainer.recipe.schema import Samples
from trainer.supervisor.monitor.watchdog import Watchdog

PROMPT = "blocks  &amp; more\nblocks"
WIDTH, HEIGHT, FRAMES = 64, 32, 9
VARIANTS = [*TINY, "wan_5b+first_frame"]
# The layers of a block in ComfyUI's model of Wan, where each is found under `diffusion_model.`.
COMFY_NAME = r"diffusion_model\.blocks\.\d+\.(self_attn\.[qkvo]|cross_attn\.([qkvo]|[kv]_img)|ffn\.[02])"
close = torch.testing.assert_close


@pytest.fixture
def one_clip(job_on, tmp_path):
    write_clip(tmp_path / "one/0.mp4", FRAMES, (WIDTH, HEIGHT), fps=24)
    (tmp_path / "one/0.txt").write_text(PROMPT)

    def job(variant, changes=()):
        name, _, given = variant.partition("+")
        own = {"data.source": str(tmp_path / "one"), "data.resolution": 64, "data.upscale": False, "lora.dropout": 0}
        return apply_overrides(job_on(name), own | ({"data.first_frame": True} if given else {}) | dict(changes))

    return job


@pytest.fixture(autouse=True)
def without_ftfy(monkeypatch):
    """The pipeline from text does without it, and the one from an image fails."""
    module = "diffusers.pipelines.wan.pipeline_wan_i2v"
    monkeypatch.setattr(f"{module}.ftfy", types.SimpleNamespace(fix_text=str), raising=False)


def frames_of(family):
    [(_, content)] = family.dataset.read("train")
    return load_frames(content, family.dataset, family.data)


def stock_pipeline(family):
    from diffusers import WanImageToVideoPipeline

    pipeline = stock.pipeline_of(family.folder)
    if family.data.first_frame:
        pipeline = WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
    return pipeline


def run(pipeline, family, latent, mirrored=False, **options):
    if "Image" in type(pipeline).__name__:
        options["image"] = Image.fromarray(frames_of(family)[0, :, :: -1 if mirrored else 1])
    options = {"guidance_scale": 1, "num_inference_steps": 4, "output_type": "np"} | options
    return pipeline(prompt=PROMPT, width=WIDTH, height=HEIGHT, num_frames=FRAMES, latents=latent, **options).frames[0]


def predictions(pipeline, training, slot_seed=None):
    """The pipeline's at each of its steps, and training's from the same latents and times."""
    family, theirs, ours, step = training.session.family, [], [], pipeline.scheduler.step
    slot = Slot(training.session._items[0].read(), slot_seed or 0, training=slot_seed is not None)

    def spy(output, time, sample, **options):
        theirs.append(output)
        ours.append(family.denoise([slot], sample, time[None] / 1000))
        return step(output, time, sample, **options)

    pipeline.scheduler.step = spy
    noise = torch.randn(slot.tensors["mean"][:1].shape, generator=torch.Generator().manual_seed(0))
    run(pipeline, family, noise, mirrored=slot_seed is not None)
    pipeline.scheduler.step = step
    return torch.cat(ours), torch.cat(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_training_predicts_as_the_pipeline_does_before_and_after_it_loads_the_files(variant, bench, one_clip):
    training = bench.load(one_clip(variant, {"train.steps": 4}))
    family = training.session.family
    close(*predictions(stock_pipeline(family), training), atol=2e-5, rtol=1e-4)

    whole, *for_comfy, _ = training.run().files
    for way in ("diffusers", "comfy"):
        pipeline = stock_pipeline(family)
        ours, theirs = predictions(pipeline, training)
        assert ((ours - theirs).flatten(1).abs().amax(1) > 1e-3).all()  # at every step, and so with either expert
        first = whole if way == "diffusers" else for_comfy[0]
        pipeline.load_lora_weights(first.parent, weight_name=first.name)
        if pipeline.transformer_2 and way == "diffusers":
            options = {"weight_name": whole.name, "prefix": "transformer_2", "use_safetensors": True}
            pipeline.transformer_2.load_lora_adapter(whole.parent, **options)
        elif pipeline.transformer_2:
            assert [path.name for path in for_comfy] == [f"job.{it}_noise.kohya.safetensors" for it in ("high", "low")]
            pipeline.load_lora_weights(first.parent, weight_name=for_comfy[1].name, load_into_transformer_2=True)
        close(*predictions(pipeline, training), atol=2e-5, rtol=1e-4)
    for path in for_comfy:
        names = list(load_file(path))
        assert len(names) == 3 * 2 * (12 if variant == "wan_i2v" else 10)
        assert all(re.fullmatch(rf"{COMFY_NAME}\.(alpha|lora_(down|up)\.weight)", name) for name in names)


@pytest.mark.parametrize("variant", ["wan", "wan_i2v", "wan_experts_i2v", "wan_5b+first_frame"])
def test_a_sample_is_the_video_that_the_pipeline_makes_in_the_same_steps(variant, bench, one_clip):
    from diffusers import FlowMatchEulerDiscreteScheduler

    samples = {"prompts": [PROMPT], "inference_steps": 4, "guidance": 2.0, "size": [WIDTH, HEIGHT]}
    family = bench.load(one_clip(variant) | {"samples": samples}).session.family
    with torch.no_grad():
        video = family.generate(PROMPT, 7, Samples(**samples), lambda: None)

    pipeline, scheduler = stock_pipeline(family), FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipeline.scheduler, set_timesteps = scheduler, scheduler.set_timesteps
    scheduler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    shape = family.latent_shape((WIDTH, HEIGHT), Samples(**samples))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(7))[None]
    expected = run(pipeline, family, noise, guidance_scale=2.0, negative_prompt="")
    assert video.fps == 24
    assert numpy.abs(video.frames - expected * 255).max() < 0.6 < expected.std() * 255


@pytest.mark.parametrize("variant", ["wan", "wan_5b"])
def test_the_cached_latent_is_the_vaes_and_tiles_keep_its_shape(variant, bench, one_clip, monkeypatch):
    training = bench.load(one_clip(variant))
    family, mean = training.session.family, training.session._items[0].read()["mean"]
    pipeline = stock_pipeline(family)
    pipeline.scheduler.step = lambda output, time, sample, **_: (sample,)
    pixels = pipeline.video_processor.preprocess_video([Image.fromarray(frame) for frame in frames_of(family)])
    rebuilt = pipeline.vae.decode(pipeline.vae.encode(pixels).latent_dist.mean).sample.detach()
    expected = pipeline.video_processor.postprocess_video(rebuilt)[0]
    close(run(pipeline, family, mean, num_inference_steps=1), expected, atol=1e-4, rtol=0)

    for name, value in {"MOST_PIXELS_ENCODED": 0, "ENCODING_TILE": 64, "DECODING_TILE": 64}.items():
        monkeypatch.setattr(clips, name, value)
    monkeypatch.setattr(family.placement, "free_bytes", lambda: 0)
    wide = pixels.repeat(1, 1, 1, 1, 2)
    with torch.no_grad():
        tiled, whole = family.encode_pixels(wide)[0], family.to_latent(wide)[0]
        assert tiled.shape == whole.shape
        assert not torch.equal(tiled, whole)
        assert family.decode(whole[0], (2 * WIDTH, HEIGHT)).shape == wide.shape[1:]


def test_a_flipped_clip_is_given_its_flipped_first_frame(bench, one_clip):
    from trainer.models.image.family import side_of

    training = bench.load(one_clip("wan_i2v", {"data.flip": True}))
    tensors = training.session._items[0].read()
    seed = next(seed for seed in range(1, 50) if side_of(Slot(tensors, seed, training=True)))
    close(*predictions(stock_pipeline(training.session.family), training, seed), atol=2e-5, rtol=1e-4)


def test_the_given_frame_of_the_5b_is_left_out_of_the_loss(bench, job_on):
    session = bench.load(job_on("wan_5b"), {"data.first_frame": True}).session
    masks = {item.shape.group: session.family.draw_latent(Slot(item.read(), 0)).mask for item in session._items}
    assert {group: mask[0, :, 0, 0].tolist() for group, mask in masks.items()} == {
        "32x32": [1],
        "32x32x5": [0, 2],
        "32x32x9": [0, 1.5, 1.5],
    }


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "prodigy"])
def test_an_expert_without_a_sample_stays_as_it_is_and_every_resume_gives_the_same_bits(optimizer, bench, one_clip):
    changes = {"train.steps": 6, "train.batch_size": 1, "train.optimizer": optimizer, "train.warmup_steps": 0}
    unbroken = bench.train(one_clip("wan_experts", changes | {"train.weight_decay": 0.1, "lora.dropout": 0.1}))
    states = [load_file(path) for _, path in sorted(unbroken.checkpoints.items())]
    changed = [
        {
            name.split("/")[1].split(".")[0]
            for name in after
            if not torch.equal(after[name], before.get(name, torch.tensor(0)))
        }
        for before, after in pairwise(states)
    ]
    assert {frozenset(experts) for experts in changed} == {frozenset({"transformer"}), frozenset({"transformer_2"})}
    for step in range(1, 6):
        assert identical(unbroken.again().run(unbroken.checkpoints[step]).tensors, unbroken.tensors)


def test_the_micro_batch_has_no_say_in_a_samples_expert_or_dropout(bench, one_clip):
    changes = {"train.steps": 3, "train.batch_size": 4, "data.repeats": 4, "lora.dropout": 0.2}
    together, apart = (bench.train(one_clip("wan_experts", changes), {"train.micro_batch_size": n}) for n in (4, 1))
    assert [it["loss"] for it in together.of("step")] == pytest.approx([it["loss"] for it in apart.of("step")], 1e-4)


def test_targets_and_quantisation_reach_both_experts_and_an_idle_one_is_named(bench, one_clip):
    changes = {"lora.targets": ["to_q"], "train.quantize": "fp8", "train.timestep_range": [0, 875], "train.steps": 2}
    trained = bench.train(one_clip("wan_experts", changes))
    assert "the high_noise adapter learns nothing" in trained.of("warning")[-1]["message"]
    learned = {name: bool(tensor.any()) for name, tensor in trained.tensors.items() if "0.attn1.to_q.lora_B" in name}
    assert list(learned.values()) == [False, True]
    assert len(trained.tensors) == 2 * 2 * 2 * 2
    for expert in trained.session.family.experts.values():
        assert type(expert.blocks[1].ffn.net[2]).__name__ == "QuantisedLinear"


@pytest.mark.parametrize("method", ["lora", "lokr"])
def test_a_job_starts_from_the_file_of_both_experts_and_not_from_that_of_one(method, bench, one_clip):
    job = one_clip("wan_experts", {"train.steps": 2, "lora.method": method})
    trained = bench.train(job)
    whole, high, *_ = trained.files
    session = bench.load(job, {"lora.init_from": str(whole)}).session
    session.method.start_from(whole)
    close(session.method.parameters(), trained.session.method.parameters())
    with pytest.raises(JobError, match="init_from"):
        bench.train(job, {"lora.init_from": str(high)})


def test_the_second_expert_is_read_when_the_first_has_been_quantised(bench, one_clip, monkeypatch):
    from trainer.models.wan.experts import WanExperts

    load, seen = WanExperts._load, []

    def spy(family, name):
        if name == "transformer_2":
            seen.append(type(family.denoiser.blocks[-1].ffn.net[2].base_layer).__name__)
        return load(family, name)

    monkeypatch.setattr(WanExperts, "_load", spy)
    bench.load(one_clip("wan_experts", {"train.quantize": "fp8"}))
    assert seen == ["QuantisedLinear"]


def test_a_long_clip_after_stills_is_not_taken_for_a_hang(bench, job_on):
    """Each step is replayed to a watchdog, at 1 s for a still and in proportion to its work for a clip."""
    training = bench.load(job_on("wan"), {"data.frames": [9], "data.skip_bad": True, "train.batch_size": 1})
    training.session.family.work = lambda shape: 90 if shape.group.endswith("x9") else 1
    training.run()
    clock = types.SimpleNamespace(time=0.0, now=lambda: clock.time)
    watchdog = Watchdog(None, clock)
    watchdog.enter("train")
    passes = [pair for pair in pairwise(training.messages) if [it["kind"] for it in pair] == ["tick", "step"]]
    assert [step["work"] for _, step in passes].count(90) > 1
    for tick, step in passes:
        watchdog.tick(tick["warming"])
        for _ in range(step["work"]):
            clock.time += 1
            watchdog.saw_activity()
            assert not watchdog.stalled
        watchdog.note_step(step["step"], step["warming"])
    assert not all(tick["warming"] for tick, _ in passes)


def test_the_work_of_a_clip_follows_its_flops(bench, one_clip):
    family = bench.load(one_clip("wan")).session.family
    base = stock_pipeline(family).transformer  # on so narrow a model, the adapter's own FLOPs would count

    def flops(frames):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
            base(torch.zeros(1, 4, frames, 16, 16), torch.zeros(1), torch.zeros(1, 1, 16))
        return counter.get_total_flops()

    still, clip = (family.work(Shape("", frames * 16 * 16, 1)) for frames in (1, 8))
    assert clip / still == pytest.approx(flops(8) / flops(1), rel=0.1)
    assert clip / still > 3 * 8


@pytest.mark.parametrize("variant", ["wan", "wan_i2v"])
def test_a_single_file_under_the_original_names_is_the_same_model(variant, bench, one_clip, tmp_path):
    job = one_clip(variant)
    folder = job["model"]["name"]
    weights = load_file(f"{folder}/transformer/diffusion_pytorch_model.safetensors")
    renamed = {"norm2": "norm3", "attn2.norm_added_k": "cross_attn.norm_k_img", "attn1.norm": "self_attn.norm"}
    renamed |= {"attn2.norm": "cross_attn.norm", ".scale_shift_table": ".modulation"}
    renamed |= {"scale_shift_table": "head.modulation"}
    norms = {f"condition_embedder.image_embedder.norm{n}": f"img_emb.proj.{at}" for n, at in ((1, 0), (2, 4))}
    original = {
        reduce(lambda key, pair: key.replace(*pair), (norms | renamed).items(), original_name(name)): tensor
        for name, tensor in weights.items()
    }
    save_file(original, tmp_path / "wan.safetensors")
    single = bench.load(job, {"model.name": str(tmp_path / "wan.safetensors"), "model.config": folder})
    assert identical(*(it.session.family.denoiser.state_dict() for it in (single, bench.load(job))))
    assert ("I2V" in usual_config(original, "wan.safetensors")) == (variant == "wan_i2v")


def test_samples_start_from_the_given_image_in_its_shape(bench, one_clip, tmp_path):
    Image.effect_mandelbrot((40, 80), (-2, -1, 1, 1), 20).save(tmp_path / "start.png")
    samples = {"prompts": ["a"], "inference_steps": 1, "frames": 5, "control": str(tmp_path / "start.png")}
    trained = bench.train(one_clip("wan_5b", {"train.steps": 2}) | {"samples": samples})
    with av.open(trained.of("sample")[-1]["path"]) as file:
        assert [(frame.width, frame.height) for frame in file.decode(video=0)] == [(32, 64)] * 5


def test_a_merged_pipeline_from_an_image_predicts_as_training_does(bench, one_clip):
    training = bench.train(one_clip("wan_i2v", {"train.steps": 2}))
    close(*predictions(stock.pipeline_of(merged(training)), training), atol=2e-5, rtol=1e-4)


def test_a_job_on_stills_needs_no_pyav_and_draws_pictures(bench, job_on, tmp_path, monkeypatch):
    job = job_on("wan") | {"samples": {"prompts": ["a"], "inference_steps": 1}}
    for clip in tmp_path.glob("photos/clip-*"):
        clip.unlink()
    monkeypatch.setitem(sys.modules, "av", None)
    assert Image.open(bench.train(job, {"train.steps": 2}).of("sample")[-1]["path"]).size == (32, 32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wan", {"data.frames": [5, 8]}, "data.frames: Wan takes 4n + 1 frames, so 5 or 9 but not 8"),
        ("wan", {"samples.frames": 16}, "13 or 17"),
        ("wan", {"data.first_frame": True}, "data.first_frame"),
        ("wan_5b", {"data.bucket_step": 16}, "data.bucket_step: this model takes only multiples of 32"),
        ("wan_5b", {"samples.size": [48, 32]}, "samples.size"),
    ],
)
def test_what_the_model_would_drop_in_silence_is_refused(name, changes, message, bench, one_clip):
    with pytest.raises(JobError, match=re.escape(message)):
        bench.load(one_clip(name, changes))
