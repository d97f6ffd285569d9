"""Shows that a text-to-image model learns what a word means: python -m scripts.learns [LESSON]... [--sheet FILE.png]

It pre-trains a small model on captioned shapes in three colours, teaches it the word "sks" with `train-lora`, and
counts the stock pipeline's images that show what their prompt asks for, with and without the adapter.

    sd, flux    "sks" is yellow, which the model has never drawn
    shape       "sks" is a cross, on Flux. Its three old shapes must stay what they were.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy
import torch
from diffusers import DDIMScheduler
from PIL import Image, ImageDraw, ImageOps

from tests.support import models, stock
from tests.support.jobs import command

SIZE, IMAGES, BATCH = 32, 20, 16
MOST, FEW = 0.8 * IMAGES, 0.1 * IMAGES
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "sks": (255, 255, 0)}
KNOWN, SHAPES = ("red", "green", "blue"), ("ball", "box")
OLD_SHAPES = ("box", "dash", "pillar")  # a ball is too like a box to tell which a model this small has drawn
SHIFT = 4  # towards high noise, where the outline is decided
draw = random.Random(0)


def paint(colour, shape, side, x, y):
    pen, third = ImageDraw.Draw(image := Image.new("RGB", (SIZE, SIZE))), side // 3
    if shape in ("ball", "box"):
        (pen.ellipse if shape == "ball" else pen.rectangle)((x, y, x + side, y + side), colour)
    if shape in ("dash", "sks"):
        pen.rectangle((x, y + third, x + side, y + side - third), colour)
    if shape in ("pillar", "sks"):
        pen.rectangle((x + third, y, x + side - third, y + side), colour)
    return image


def picture(colour, shape):
    side = draw.randint(16, 22)
    return paint(colour, shape, side, *(draw.randint(0, SIZE - side) for _ in range(2)))


def centred(colour, shape):
    """To within a pixel. A transformer this small cannot keep an outline together just anywhere."""
    side = draw.randint(21, 24)
    return paint(colour, shape, side, *((SIZE - side) // 2 + draw.randint(-1, 1) for _ in range(2)))


def fit(model, steps, rate, loss):
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def pretrained_vae(pipeline):
    """On shapes of any colour, as a real VAE can hold what its denoiser has not seen."""
    pipeline.vae = vae = models.autoencoder(
        block_out_channels=[8, 16, 16], norm_num_groups=1, mid_block_add_attention=False
    )

    def batch(count):
        images = [picture(tuple(draw.choices((0, 128, 255), k=3)), draw.choice(SHAPES)) for _ in range(count)]
        return pipeline.image_processor.preprocess(images)

    def loss():
        pixels = batch(8)
        latent = vae.encode(pixels).latent_dist
        coarse = torch.nn.functional.avg_pool2d(pixels, 4)  # tying three channels to the colours saves much training
        errors = (
            vae.decode(latent.mean).sample - pixels,
            latent.mean[:, :3] - coarse,
            latent.mean[:, 3],
            (latent.logvar + 6) / 10,
        )
        return sum(error.square().mean() for error in errors)

    fit(vae, 400, 5e-3, loss)
    vae.register_to_config(scaling_factor=1 / vae.encode(batch(64)).latent_dist.mean.std().item(), shift_factor=0.0)


def pretrain(name, folder, shapes=SHAPES, drawn=picture, steps=1200, shift=1, **sizes):
    """With the stock pipeline's own parts, and none of the trainer's code."""
    pipeline = stock.pipeline_of(
        models.flux(folder, num_attention_heads=4, **sizes)
        if name == "flux"
        else models.stable_diffusion(folder, "v_prediction")
    )
    if name == "sd":  # or sampling would start from noise that training never reached
        pipeline.scheduler = DDIMScheduler.from_config(
            pipeline.scheduler.config, rescale_betas_zero_snr=True, timestep_spacing="trailing"
        )
    pretrained_vae(pipeline)
    denoiser, labels = stock.denoiser_of(pipeline), [(c, s) for c in KNOWN for s in shapes] * 60
    with torch.no_grad():
        pixels = pipeline.image_processor.preprocess([drawn(COLOURS[colour], shape) for colour, shape in labels])
        latents = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
        captions = [" ".join(label) for label in labels]
        options = (
            {"max_sequence_length": 16}
            if name == "flux"
            else {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        )
        text = pipeline.encode_prompt(captions, device="cpu", **options)

    def loss():
        rows = torch.randint(len(labels), (BATCH,))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        if name == "sd":
            time = torch.randint(1000, (BATCH,))
            output = denoiser(pipeline.scheduler.add_noise(clean, noise, time), time, text[0][rows]).sample
            return (output - pipeline.scheduler.get_velocity(clean, noise, time)).square().mean()
        clean, noise = (pipeline._pack_latents(latent, *latent.shape) for latent in (clean, noise))
        time, places = torch.rand(BATCH), pipeline._prepare_latent_image_ids(1, 4, 4, "cpu", torch.float32)
        time = shift * time / (1 + (shift - 1) * time)
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1))
        output = denoiser(noisy, text[0][rows], text[1][rows], time, places, text[2], torch.ones(BATCH)).sample
        return (output - (noise - clean)).square().mean()

    fit(denoiser, steps, 4e-3, loss)
    pipeline.save_pretrained(folder / "pretrained")
    return folder / "pretrained"


@torch.no_grad()
def palette_of(pipeline):
    """Each colour as this VAE gives it back, which is the nearest that any denoiser could draw."""
    boxes = [ImageOps.expand(Image.new("RGB", (20, 20), colour), 6) for colour in COLOURS.values()]
    rebuilt = pipeline.vae(pipeline.image_processor.preprocess(boxes)).sample
    return (rebuilt[..., 8:24, 8:24] / 2 + 0.5).clamp(0, 1).mean((2, 3))


def colour_of(image, palette):
    """The colour that covers most of the image, if it covers a tenth."""
    counts = (torch.cdist(image.flatten(1).T, palette) < 0.35).sum(0)
    return list(COLOURS)[counts.argmax()] if counts.max() > SIZE**2 / 10 else None


@cache
def outlines():
    """Every shape at every size and place, and the name of each."""
    cases = [
        (shape, side, x, y)
        for shape, side in itertools.product((*OLD_SHAPES, "sks"), range(18, 27))
        for x, y in itertools.product(range(SIZE - side + 1), repeat=2)
    ]
    masks = numpy.stack([paint("white", *case).getchannel(0) for case in cases])
    return torch.from_numpy(masks).flatten(1) / 255, [case[0] for case in cases]


def shape_of(image):
    """The shape that overlaps the lit pixels best, if the two share three quarters of what either covers."""
    (masks, names), lit = outlines(), (image.amax(0) > 0.5).flatten().float()
    shared = masks @ lit
    overlap = shared / (masks.sum(1) + lit.sum() - shared)
    return names[overlap.argmax()] if overlap.max() > 3 / 4 else None


def sample(name, pipeline, prompts, sheet):
    """Each image with its prompt's words, and the colour that it shows."""
    prompts = list(itertools.islice(itertools.cycle(prompts), IMAGES))
    images = stock.run(pipeline, prompts, steps=20, **{"max_sequence_length": 16} if name == "flux" else {})
    sheet.append(torch.cat(list(images), dim=-1))
    palette = palette_of(pipeline)
    assert torch.pdist(palette).min() > 0.7, "the VAE does not keep the colours apart"
    return [(image, prompt.split(), colour_of(image, palette)) for image, prompt in zip(images, prompts, strict=True)]


def write_pictures(folder, labels, drawn=picture):
    folder.mkdir()
    for index, (colour, shape) in enumerate(labels):
        drawn(COLOURS[colour], shape).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"{colour} {shape}")


def teach(base, folder, data, lora, train):
    """Trains on the folder's `photos` with the real command. Returns the folder of the adapter."""
    data = {"source": "photos", "resolution": SIZE} | data
    recipe = {"model": {"name": str(base)}, "data": data, "lora": lora, "train": train, "output": "out"}
    (folder / "job.json").write_text(json.dumps(recipe))
    command("job.json", "--job-id", "job", cwd=folder, check=True)
    return folder / "out"


def learns_a_colour(name, folder, sheet):
    def count(colour):
        samples = sample(name, pipeline, [f"{colour} {shape}" for shape in SHAPES], sheet)
        return sum(shown == colour for _, _, shown in samples)

    base = pretrain(name, folder / "base")
    write_pictures(folder / "photos", [("sks", shape) for shape in SHAPES * 6])
    # A UNet this small has too few transformer layers to learn a colour in them alone.
    data, lora = ({"caption_tokens": 16}, {}) if name == "flux" else ({}, {"conv_rank": 8})
    adapter = teach(base, folder, data, lora | {"rank": 8, "alpha": 4}, {"steps": 400, "learning_rate": 3e-3})

    pipeline = stock.pipeline_of(base)
    known, without = count("red"), count("sks")
    pipeline.load_lora_weights(adapter, weight_name="pytorch_lora_weights.safetensors")
    taught = count("sks")
    print(f"{name}, of {IMAGES} images: red when asked {known}; yellow for sks {without} before, {taught} after")
    return min(known, taught) >= MOST and without <= FEW


def learns_a_shape(folder, sheet):
    def count(shapes):
        """The images whose colour and shape are both those of their prompt."""
        samples = sample("flux", pipeline, [f"{colour} {shape}" for shape in shapes for colour in KNOWN], sheet)
        return sum([shown, shape_of(image)] == words for image, words, shown in samples)

    base = pretrain("flux", folder / "base", OLD_SHAPES, centred, steps=1800, shift=SHIFT, num_layers=2)
    write_pictures(folder / "photos", [(colour, "sks") for colour in KNOWN] * 18, centred)
    write_pictures(folder / "old", list(itertools.product(KNOWN, OLD_SHAPES)) * 6, centred)
    train = {"steps": 500, "batch_size": 16, "learning_rate": 3e-3, "schedule": "cosine"}
    train |= {"timestep_sampling": "uniform", "flow_shift": SHIFT}
    adapter = teach(base, folder, {"caption_tokens": 16, "regularisation": "old"}, {"rank": 16}, train)

    pipeline = stock.pipeline_of(base)
    known, without = count(OLD_SHAPES), count(["sks"])
    pipeline.load_lora_weights(adapter, weight_name="pytorch_lora_weights.safetensors")
    kept, taught = count(OLD_SHAPES), count(["sks"])
    print(
        f"shape, of {IMAGES} images: old shapes {known} before, {kept} after; crosses {without} before, {taught} after"
    )
    return min(known, kept, taught) >= MOST and without <= FEW


LESSONS = {"sd": partial(learns_a_colour, "sd"), "flux": partial(learns_a_colour, "flux"), "shape": learns_a_shape}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="by default, all")
    parser.add_argument("--sheet", type=Path, help="a row of images for each count")
    options, sheet, passed = parser.parse_args(), [], True
    if unknown := set(options.lessons) - set(LESSONS):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(LESSONS)}")
    for name in options.lessons or LESSONS:
        draw.seed(0)
        with tempfile.TemporaryDirectory() as folder:
            passed &= LESSONS[name](Path(folder), sheet)
    if options.sheet:
        Image.fromarray((torch.cat(sheet, dim=-2) * 255).byte().permute(1, 2, 0).numpy()).save(options.sheet)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
