"""Wan's variants, with VAEs that shrink as the real ones do."""

from functools import partial

from tests.support.clips import write_clip
from tests.support.models import text_tokenizer
from tests.support.tiny import Tiny

CHANNELS = 4


def wan(folder, from_image=False, boundary=None, is_5b=False):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    has_clip = from_image and not boundary and not is_5b
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 2, "freq_dim": 16}
    sizes |= {"image_dim": 16, "added_kv_proj_dim": 24} if has_clip else {}
    inputs = 2 * CHANNELS + 4 if from_image and not is_5b else CHANNELS
    denoiser = partial(diffusers.WanTransformer3DModel, in_channels=inputs, out_channels=CHANNELS, text_dim=16, **sizes)
    ranges = {"latents_mean": [0.1, 0.2, -0.1, 0.0], "latents_std": [1.5, 0.5, 1.0, 2.0]}
    folded = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    text = transformers.UMT5Config(vocab_size=110, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    parts = {
        "tokenizer": text_tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(4, None, CHANNELS, [1] * 4, 1, **ranges, **(folded if is_5b else {})),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "transformer": denoiser(),
        "transformer_2": denoiser() if boundary else None,
    }
    if has_clip:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.CLIPVisionConfig(**vision, image_size=28, patch_size=14)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(config)  # as published
        parts["image_processor"] = transformers.CLIPImageProcessorPil(
            size={"height": 28, "width": 28}, do_center_crop=False
        )
    pipeline = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    pipeline(**parts, boundary_ratio=boundary, expand_timesteps=is_5b).save_pretrained(folder)
    return folder


def with_clips(folder):
    """Two clips among the photos. Where PyAV is missing, the photos alone."""
    from importlib.util import find_spec

    if not find_spec("av"):
        return {}
    for number, frames in enumerate((9, 6)):
        write_clip(folder / f"photos/clip-{number}.mp4", frames, fps=24, seed=number)
        (folder / f"photos/clip-{number}.txt").write_text(f"blocks {number}, sliding")
    return {"data.frames": [5, 9], "data.fps": 24}


TINY = {
    "wan": Tiny(wan, with_clips, is_variant=True),
    "wan_i2v": Tiny(partial(wan, from_image=True), with_clips, is_variant=True),
    "wan_experts": Tiny(partial(wan, boundary=0.875), with_clips, is_variant=True),
    "wan_experts_i2v": Tiny(partial(wan, from_image=True, boundary=0.9), with_clips),
    "wan_5b": Tiny(partial(wan, is_5b=True), with_clips, is_variant=True),
}
