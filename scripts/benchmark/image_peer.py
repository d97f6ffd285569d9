"""A recipe as a plain diffusers and peft loop, which encodes every batch as it comes: RECIPE"""

import json
import sys
from pathlib import Path

import numpy
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from peft import LoraConfig
from PIL import Image

recipe = json.loads(Path(sys.argv[1]).read_text())
train, lora, side = recipe["train"], recipe["lora"], recipe["data"]["resolution"]
device, half = "cuda" if torch.cuda.is_available() else "cpu", train["precision"] == "bf16"
pipeline = DiffusionPipeline.from_pretrained(recipe["model"]["name"], dtype=torch.bfloat16 if half else torch.float32)
unet, vae = pipeline.to(device).unet.requires_grad_(False), pipeline.vae.float()
schedule = DDPMScheduler.from_config(pipeline.scheduler.config)
unet.add_adapter(LoraConfig(r=lora["rank"], lora_alpha=lora["rank"], target_modules=lora["targets"]))
parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
for parameter in parameters:
    parameter.data = parameter.data.float()
optimizer = torch.optim.AdamW(parameters, train["learning_rate"])
photos = [Image.open(path).convert("RGB") for path in sorted(Path(recipe["data"]["source"]).glob("*.png"))]
photos = torch.stack([torch.tensor(numpy.array(photo)).permute(2, 0, 1) / 127.5 - 1 for photo in photos])

for _ in range(train["steps"]):
    pixels = photos[torch.randperm(len(photos))[: train["batch_size"]]].to(device)
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.sample() * vae.config.scaling_factor
        text, *more = pipeline.encode_prompt(
            [recipe["data"]["caption"]] * len(pixels),
            device=device,
            num_images_per_prompt=1,
            do_classifier_free_guidance=False,
        )
    framing = torch.tensor([[side, side, 0, 0, side, side]] * len(pixels), device=device)
    added = {"text_embeds": more[1], "time_ids": framing} if unet.config.addition_embed_type else None
    noise, times = torch.randn_like(latents), torch.randint(1000, (len(pixels),), device=device)
    with torch.autocast(device, torch.bfloat16, enabled=half):
        predicted = unet(schedule.add_noise(latents, noise, times), times, text, added_cond_kwargs=added).sample
    torch.nn.functional.mse_loss(predicted.float(), noise).backward()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
