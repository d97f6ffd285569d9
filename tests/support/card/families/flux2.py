"""FLUX.2 dev and klein."""

import shutil
from functools import partial

import diffusers
import transformers

from tests.support.card.models import Model, decoder_sizes, qwen3_4b
from tests.support.tiny import flux2 as tiny


def mistral_small():
    text = decoder_sizes(5120, 32768, 40, 32, 8, 131072) | {"model_type": "mistral", "head_dim": 128}
    config = transformers.Mistral3Config(text_config=text | {"sliding_window": None}, tie_word_embeddings=False)
    return transformers.Mistral3ForConditionalGeneration(config)


def qwen3_8b():
    sizes = decoder_sizes(4096, 12288, 36, 32, 8, 151936)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, head_dim=128))


def references(folder, recipe):
    """In a recipe that has any, each is a copy of its photo."""
    photos, control = recipe["data"]["source"], recipe["data"].get("control")
    if not control:
        return {}
    copies = shutil.copytree(photos, folder / "references", ignore=shutil.ignore_patterns("*.txt"), dirs_exist_ok=True)
    return {"data.control": [str(copies)] * (len(control) if isinstance(control, list) else 1), "samples.control": None}


def flux2(name, write_tiny, encoder, **sizes):
    transformer = partial(diffusers.Flux2Transformer2DModel, **sizes)
    components = {"transformer": transformer, "vae": diffusers.AutoencoderKLFlux2, "text_encoder": encoder}
    return Model(f"black-forest-labs/FLUX.2-{name}", write_tiny, components, settings=references)


def klein(size, encoder, double_blocks, single_blocks, heads, text_width):
    sizes = {"num_layers": double_blocks, "num_single_layers": single_blocks, "num_attention_heads": heads}
    return flux2(
        f"klein-base-{size}", tiny.klein, encoder, **sizes, joint_attention_dim=text_width, guidance_embeds=False
    )


MODELS = {
    "flux2-dev": flux2("dev", tiny.dev, mistral_small),
    "flux2-klein-4b": klein("4B", qwen3_4b, 5, 20, 24, 7680),
    "flux2-klein-9b": klein("9B", qwen3_8b, 8, 24, 32, 12288),
}
