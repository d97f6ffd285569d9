"""Real models' folders at full size, whose weight files are a true header and a hole, and so take no disk.

The configurations are the libraries' defaults or were typed in; the weights come out at the published sizes. Tokenizers
and schedulers are those of the tiny models, so a token is a character.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import torch
import transformers

from tests.support import models as tiny
from tests.support.gathering import gathered
from tests.support.vision_models import vision_model

SHARD_BYTES = 5 * 10**9


class Model(NamedTuple):
    """One entry is all that `scripts.fit` and `scripts.step_costs` need to know of a model."""

    hub_name: str  # by which a packaged recipe asks for it
    write_tiny: Callable  # writes a folder of the same kind
    components: dict[str, Callable]  # by subfolder, what builds the network; a language model has only ""
    dtype: torch.dtype = torch.bfloat16  # in the files
    # Given a folder and the recipe, which has photos of 1024 pixels already, it writes any other data that is needed,
    # and returns the changes to the recipe by dotted name.
    settings: Callable = lambda folder, recipe: {}

    @property
    def is_language_model(self):
        return "" in self.components


def clip(width=768, layers=12, kind="CLIPTextModel"):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    config = transformers.CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=width // 64)
    config.eos_token_id = 2
    return getattr(transformers, kind)(config)


def autoencoder(channels):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 1024}
    return diffusers.AutoencoderKL(**blocks, **sizes, latent_channels=channels)


def sdxl_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def t5_xxl():
    sizes = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj="gated-gelu"))


def decoder_sizes(width, inner, layers, heads, key_heads, vocabulary):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
    }


def qwen_vl_7b():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    text = decoder_sizes(3584, 18944, 28, 28, 4, 152064) | {"rope_parameters": rope}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_4b():
    sizes = decoder_sizes(2560, 9728, 36, 32, 8, 151936)
    return transformers.Qwen3Model(transformers.Qwen3Config(**sizes, head_dim=128))


def language_model(hub_name, kind, **settings):
    def build():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))

    return Model(hub_name, tiny.language_model, {"": build})


def multimodal_model(hub_name, kind, text, vision, **settings):
    def build():
        config = transformers.AutoConfig.for_model(kind, text_config=dict(text), vision_config=dict(vision), **settings)
        return transformers.AutoModelForImageTextToText.from_config(config)

    return Model(hub_name, partial(vision_model, kind=kind), {"": build})


def siglip(width, inner, layers, heads, side, patch):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "image_size": side, "patch_size": patch}


MODELS = {
    "smollm2-135m": language_model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "llama",
        **decoder_sizes(576, 1536, 30, 9, 3, 49152),
        tie_word_embeddings=True,
    ),
    "llama-8b": language_model(
        "meta-llama/Llama-3.1-8B-Instruct", "llama", **decoder_sizes(4096, 14336, 32, 32, 8, 128256)
    ),
    "gemma-3-4b": multimodal_model(
        "google/gemma-3-4b-it",
        "gemma3",
        decoder_sizes(2560, 10240, 34, 8, 4, 262208) | {"sliding_window": 1024},
        siglip(1152, 4304, 27, 16, 896, 14) | {"vision_use_head": False},
    ),
    "qwen3.5-2b": multimodal_model(
        "Qwen/Qwen3.5-2B",
        "qwen3_5",
        decoder_sizes(2048, 6144, 24, 8, 2, 248320) | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048},
        tie_word_embeddings=True,
    ),
    "smolvlm-256m": multimodal_model(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "idefics3",
        decoder_sizes(576, 1536, 30, 9, 3, 49280) | {"model_type": "llama"},
        siglip(768, 3072, 12, 12, 512, 16),
        scale_factor=4,
        image_token_id=49190,
        pad_token_id=2,
    ),
    "qwen3-30b-a3b": language_model(
        "Qwen/Qwen3-30B-A3B-Instruct-2507",
        "qwen3_moe",
        **decoder_sizes(2048, 6144, 48, 32, 4, 151936),
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "stable-diffusion": Model(
        "stable-diffusion-v1-5/stable-diffusion-v1-5",
        tiny.stable_diffusion,
        {
            "unet": lambda: diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
            "vae": partial(autoencoder, 4),
            "text_encoder": clip,
        },
        torch.float32,
    ),
    "sdxl": Model(
        "stabilityai/stable-diffusion-xl-base-1.0",
        tiny.sdxl,
        {
            "unet": sdxl_unet,
            "vae": partial(autoencoder, 4),
            "text_encoder": clip,
            "text_encoder_2": partial(clip, 1280, 32, "CLIPTextModelWithProjection"),
        },
        torch.float32,
    ),
    "flux": Model(
        "black-forest-labs/FLUX.1-dev",
        tiny.flux,
        {
            "transformer": lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True),
            "vae": partial(autoencoder, 16),
            "text_encoder": clip,
            "text_encoder_2": t5_xxl,
        },
    ),
    "qwen-image": Model(
        "Qwen/Qwen-Image",
        tiny.qwen_image,
        {
            "transformer": lambda: diffusers.QwenImageTransformer2DModel(),
            "vae": lambda: diffusers.AutoencoderKLQwenImage(),
            "text_encoder": qwen_vl_7b,
        },
    ),
    "z-image": Model(
        "Tongyi-MAI/Z-Image",
        tiny.z_image,
        {
            "transformer": lambda: diffusers.ZImageTransformer2DModel(),
            "vae": partial(autoencoder, 16),
            "text_encoder": qwen3_4b,
        },
    ),
}


def all_models():
    return MODELS | gathered("tests.support.card.families", "MODELS")


def write_hollow(model, folder):
    """It needs no card. Returns the folder."""
    model.write_tiny(folder)
    for name, build in model.components.items():
        place = folder / name
        (small,) = place.glob("*.safetensors")
        small.unlink()
        with torch.device("meta"):
            network = build()
        if isinstance(network, diffusers.ModelMixin):
            network.save_config(place)
        else:
            network.config.architectures = [type(network).__name__]
            network.config.save_pretrained(place)
        _write_shards(network, small, model.dtype)
    return folder


def _write_shards(network, path, dtype):
    """In the place of the file `path`."""
    names = {}  # tied weights are stored once
    for name, tensor in network.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    headers, ends = [{}], [0]
    for tensor, name in names.items():
        if ends[-1] > SHARD_BYTES:
            headers.append({})
            ends.append(0)
        start, end = ends[-1], ends[-1] + tensor.numel() * dtype.itemsize
        kind = {torch.bfloat16: "BF16", torch.float32: "F32"}[dtype]
        headers[-1][name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
        ends[-1] = end
    if len(headers) == 1:
        _write_file(path, headers[0], ends[0])
        return
    index = {"metadata": {"total_size": sum(ends)}, "weight_map": {}}
    for number, (header, size) in enumerate(zip(headers, ends, strict=True), start=1):
        shard = path.with_stem(f"{path.stem}-{number:05d}-of-{len(headers):05d}")
        _write_file(shard, header, size)
        index["weight_map"] |= dict.fromkeys(header, shard.name)
    path.with_suffix(".safetensors.index.json").write_text(json.dumps(index))


def _write_file(path, header, size):
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
