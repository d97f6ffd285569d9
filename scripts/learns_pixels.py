"""Shows that a trained diffusion model learns here as it does in a plain loop of diffusers and peft.

    python -m scripts.learns_pixels [--store FOLDER] [--sheet FILE.png]

It runs recipes/ddpm.yaml, or takes its result from the store, and then trains the same layers with the same settings in
the plain loop. Stock diffusers judges both, on pictures that neither has seen and with the same noise.
"""

import argparse
import io
import random
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy
import peft
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, UNet2DModel
from diffusers.loaders import PeftAdapterMixin
from diffusers.optimization import get_scheduler
from PIL import Image
from torch.nn.functional import mse_loss

from scripts.drawing import SIDE, sun
from trainer import Recipe, run_job

RECIPE = Path(__file__).parents[1] / "recipes/ddpm.yaml"
HELD_OUT, SHOWN = 100, 6
LEAST_SHARE = 0.9  # of the plain loop's fall; the two draw different samples and noise


class UNet(UNet2DModel, PeftAdapterMixin):
    """With diffusers' own loader of adapters."""


def as_pixels(images):
    return torch.from_numpy(numpy.stack(images)).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def noise_loss(unet, scheduler, clean, noise, time):
    return mse_loss(unet(scheduler.add_noise(clean, noise, time), time).sample, noise)


def plain_loop(unet, scheduler, recipe):
    """On as many of the pictures as the recipe leaves for training."""
    with zipfile.ZipFile(recipe.data.source) as archive:
        pixels = as_pixels([Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist()])
    pixels, train = pixels[round(len(pixels) * recipe.data.validation) :], recipe.train
    torch.manual_seed(0)
    kinds = torch.nn.Linear | torch.nn.Conv2d
    layers = [name for name, layer in unet.named_modules() if isinstance(layer, kinds) and "_block" in name]
    unet.add_adapter(peft.LoraConfig(r=recipe.lora.rank, lora_alpha=recipe.lora.rank, target_modules=layers))
    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, train.learning_rate)
    schedule = get_scheduler(train.schedule, optimiser, None, train.warmup_steps, train.steps)
    batches = [rows for _ in range(train.steps) for rows in torch.randperm(len(pixels)).split(train.batch_size)]
    for rows in batches[: train.steps]:
        time = torch.randint(len(scheduler), (len(rows),))
        noise_loss(unet, scheduler, pixels[rows], torch.randn_like(pixels[rows]), time).backward()
        torch.nn.utils.clip_grad_norm_(trained, train.max_grad_norm)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


@torch.no_grad()
def held_out_loss(unet, scheduler, images):
    """The pictures' noise levels are spread evenly over all that there are."""
    clean = as_pixels(images)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    times = ((torch.arange(len(clean)) + 0.5) * len(scheduler) / len(clean)).long()
    batches = zip(clean.split(10), noise.split(10), times.split(10), strict=True)
    return torch.stack([noise_loss(unet, scheduler, *batch) for batch in batches]).mean().item()


def draw_with(unet, scheduler, steps):
    pipeline = DDIMPipeline(unet, DDIMScheduler.from_config(scheduler.config))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(SHOWN, torch.Generator().manual_seed(0), num_inference_steps=steps).images


def write_sheet(rows, path):
    sheet = Image.new("RGB", (SHOWN * (SIDE + 1) - 1, len(rows) * (SIDE + 1) - 1), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(image, (x * (SIDE + 1), y * (SIDE + 1)))
    sheet.resize((3 * sheet.width, 3 * sheet.height), Image.Resampling.NEAREST).save(path, optimize=True)


def compare(recipe, adapter, sheet):
    scheduler, draw = DDPMScheduler.from_pretrained(recipe.model.name), random.Random(1)
    images = [sun(draw) for _ in range(HELD_OUT)]
    losses, rows = {}, [images[:SHOWN]]
    for name in ("base model", "train-lora", "plain loop"):
        unet = UNet.from_pretrained(recipe.model.name).requires_grad_(False)
        if name == "train-lora":
            unet.load_lora_adapter(adapter, weight_name="pytorch_lora_weights.safetensors", prefix="unet")
        elif name == "plain loop":
            plain_loop(unet, scheduler, recipe)
        losses[name] = held_out_loss(unet, scheduler, images)
        size = sum(weight.numel() for key, weight in unet.named_parameters() if "lora_" in key)
        fall = losses[name] / losses["base model"] - 1
        print(f"{name}: {size} trained weights, held-out loss {losses[name]:.5f} ({fall:+.0%})", flush=True)
        if sheet:
            rows.append(draw_with(unet, scheduler, recipe.samples.inference_steps))
    if sheet:
        write_sheet(rows, sheet)
    before, ours, theirs = losses.values()
    return before - ours >= LEAST_SHARE * (before - theirs) > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", default="runs")
    parser.add_argument("--sheet", type=Path, help="rows: the data, the base model, train-lora, the plain loop")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        result = run_job(recipe := Recipe.load(RECIPE), overrides=[f"store={options.store}", f"output={out}"])
        if result.outcome != "succeeded":
            sys.exit(f"The job ended as {result.outcome}")
        sys.exit(not compare(recipe, out, options.sheet))


if __name__ == "__main__":
    main()
