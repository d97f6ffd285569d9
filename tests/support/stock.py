"""The stock diffusers pipelines, as the judge of what training feeds a model and of the files that it exports."""

import inspect

import torch
from diffusers import DiffusionPipeline


def pipeline_of(folder, **components):
    pipeline = DiffusionPipeline.from_pretrained(folder, **components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def record_calls(module):
    """Each call's arguments by name, with the output under `output`."""
    calls, names = [], list(inspect.signature(module.forward).parameters)

    def record(_, arguments, options, output):
        calls.append(dict(zip(names, arguments, strict=False)) | options | {"output": output[0]})

    module.register_forward_hook(record, with_kwargs=True)
    return calls


def run(pipeline, prompt, latent=None, steps=1, size=(32, 32), **options):
    """Without guidance, from `latent` in its unpacked form."""
    if latent is not None and hasattr(pipeline, "_pack_latents"):
        latent = pipeline._pack_latents(latent, 1, *latent.shape[1:])
    name = type(pipeline).__name__
    unguided = {} if "Qwen" in name else {"guidance_scale": 0 if "ZImage" in name else 1}
    options = {"output_type": "pt", "generator": torch.Generator().manual_seed(0), **unguided, **options}
    return pipeline(
        prompt=prompt, width=size[0], height=size[1], num_inference_steps=steps, latents=latent, **options
    ).images
