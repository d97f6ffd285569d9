"""Wan at full size. Its repositories hold fp32."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import torch
import transformers

from tests.support.card.models import Model
from tests.support.clips import encode_clip, moving_pictures
from tests.support.tiny.wan import wan


def umt5_xxl():
    sizes = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes))


def clip_huge():
    sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
    return transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**sizes, patch_size=14))


def folding_vae():
    folded = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return diffusers.AutoencoderKLWan(160, 256, 48, latents_mean=[0.0] * 48, latents_std=[1.0] * 48, **folded)


def with_full_size_processor(folder):
    wan(folder, from_image=True)
    transformers.CLIPImageProcessorPil().save_pretrained(folder / "image_processor")


def long_clips(folder, recipe, fps=16):
    """Wide clips that fill the longest length. Those of a recipe for stills stay photos."""
    if recipe["data"].get("frames") == 1:
        return {}
    # The VAE must also run beside the text encoder, which is loaded after it. A 14B model's first frame has it do so.
    count = 1 if "-I2V-" in recipe["model"]["name"] else 2
    with ThreadPoolExecutor(1) as pool:  # PyAV keeps a pool for each thread that converts, which would hang a fork
        for seed in range(count):
            pictures = moving_pictures(5 * fps + 1, (128, 72), seed)
            pool.submit(encode_clip, folder / f"clips/{seed}.mp4", pictures, fps).result()
    return {"data.source": str(folder / "clips"), "data.caption": "a dog runs over the wet grass of a small garden"}


def model(name, write_tiny, fps=16, **components):
    usual = {"vae": diffusers.AutoencoderKLWan, "text_encoder": umt5_xxl}
    return Model(
        f"Wan-AI/{name}-Diffusers", write_tiny, usual | components, torch.float32, partial(long_clips, fps=fps)
    )


large = diffusers.WanTransformer3DModel
large_from_image = partial(large, in_channels=36)
MODELS = {
    "wan-1.3b": model(
        "Wan2.1-T2V-1.3B", wan, transformer=partial(large, num_attention_heads=12, ffn_dim=8960, num_layers=30)
    ),
    "wan-14b": model("Wan2.1-T2V-14B", wan, transformer=large),
    "wan-14b-i2v": model(
        "Wan2.1-I2V-14B-480P",
        with_full_size_processor,
        transformer=partial(large_from_image, image_dim=1280, added_kv_proj_dim=5120),
        image_encoder=clip_huge,
    ),
    "wan-a14b": model("Wan2.2-T2V-A14B", partial(wan, boundary=0.875), transformer=large, transformer_2=large),
    "wan-a14b-i2v": model(
        "Wan2.2-I2V-A14B",
        partial(wan, from_image=True, boundary=0.9),
        transformer=large_from_image,
        transformer_2=large_from_image,
    ),
    "wan-5b": model(
        "Wan2.2-TI2V-5B",
        partial(wan, is_5b=True),
        fps=24,
        transformer=partial(large, (1, 2, 2), 24, in_channels=48, out_channels=48, ffn_dim=14336, num_layers=30),
        vae=folding_vae,
    ),
}
