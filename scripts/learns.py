"""Shows that image training teaches a concept: python -m scripts.learns [sd|flux]... [--sheet FILE.png]

It pre-trains a small model on captioned shapes in three colours, teaches it with `train-lora` that "sks" is yellow,
which it has never drawn, and counts yellow shapes in the stock pipeline's images with and without the adapter.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from diffusers import DDIMScheduler
from PIL import Image, ImageDraw, ImageOps

from tests.support import models, stock
from tests.support.jobs import command

SIZE, IMAGES, BATCH = 32, 20, 16
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "sks": (255, 255, 0)}
KNOWN, SHAPES = ("red", "green", "blue"), ("ball", "box")
draw = random.Random(0)


def picture(colour, shape):
    image, side = Image.new("RGB", (SIZE, SIZE)), draw.randint(16, 22)
    x, y = (draw.randint(0, SIZE - side) for _ in range(2))
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "ball" else pen.rectangle)((x, y, x + side, y + side), colour)
    return image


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
        shapes = [picture(tuple(draw.choices((0, 128, 255), k=3)), draw.choice(SHAPES)) for _ in range(count)]
        return pipeline.image_processor.preprocess(shapes)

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


def pretrain(name, folder):
    """With the stock pipeline's own parts, and none of the trainer's code."""
    pipeline = stock.pipeline_of(
        models.flux(folder, num_attention_heads=4)
        if name == "flux"
        else models.stable_diffusion(folder, "v_prediction")
    )
    if name == "sd":  # or sampling would start from noise that training never reached
        pipeline.scheduler = DDIMScheduler.from_config(
            pipeline.scheduler.config, rescale_betas_zero_snr=True, timestep_spacing="trailing"
        )
    pretrained_vae(pipeline)
    denoiser, labels = stock.denoiser_of(pipeline), [(c, s) for c in KNOWN for s in SHAPES] * 60
    with torch.no_grad():
        pixels = pipeline.image_processor.preprocess([picture(COLOURS[colour], shape) for colour, shape in labels])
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
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1))
        output = denoiser(noisy, text[0][rows], text[1][rows], time, places, text[2], torch.ones(BATCH)).sample
        return (output - (noise - clean)).square().mean()

    fit(denoiser, 1200, 4e-3, loss)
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


def measure(name, pipeline, colour, sheet):
    options = {"max_sequence_length": 16} if name == "flux" else {}
    images = stock.run(pipeline, [f"{colour} {shape}" for shape in SHAPES] * (IMAGES // 2), steps=20, **options)
    sheet.append(torch.cat(list(images), dim=-1))
    palette = palette_of(pipeline)
    assert torch.pdist(palette).min() > 0.7, "the VAE does not keep the colours apart"
    return sum(colour_of(image, palette) == colour for image in images)


parser = argparse.ArgumentParser()
parser.add_argument("families", nargs="*", default=["sd", "flux"])
parser.add_argument("--sheet", type=Path)
arguments, sheet, passed = parser.parse_args(), [], True
for name in arguments.families:
    draw.seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        base = pretrain(name, folder / "base")
        (folder / "photos").mkdir()
        for index, shape in enumerate(SHAPES * 6):
            picture(COLOURS["sks"], shape).save(folder / f"photos/{index}.png")
            (folder / f"photos/{index}.txt").write_text(f"sks {shape}")
        data = {"source": "photos", "resolution": SIZE} | ({"caption_tokens": 16} if name == "flux" else {})
        # A UNet this small has too few transformer layers to learn a colour in them alone.
        lora = {"rank": 8, "alpha": 4} | ({"conv_rank": 8} if name == "sd" else {})
        recipe = {"model": {"name": str(base)}, "data": data, "lora": lora, "output": "out"}
        (folder / "job.json").write_text(json.dumps(recipe | {"train": {"steps": 400, "learning_rate": 3e-3}}))
        command("job.json", "--job-id", "job", cwd=folder, check=True)

        pipeline = stock.pipeline_of(base)
        known, without = (measure(name, pipeline, colour, sheet) for colour in ("red", "sks"))
        pipeline.load_lora_weights(folder / "out", weight_name="pytorch_lora_weights.safetensors")
        taught = measure(name, pipeline, "sks", sheet)
    print(f"{name}, of {IMAGES} images: red when asked {known}; yellow for sks {without} before, {taught} after")
    passed &= min(known, taught) >= 0.8 * IMAGES and without <= 0.1 * IMAGES
if arguments.sheet:
    Image.fromarray((torch.cat(sheet, dim=-2) * 255).byte().permute(1, 2, 0).numpy()).save(arguments.sheet)
sys.exit(not passed)
