"""FLUX.2 dev and klein. Their text encoders are narrow, but deeper than the last layer that is read."""

from functools import partial

from tests.support import models
from tests.support.tiny import Tiny

# Of the system's message only the end is kept, since a token is a character here.
MISTRAL_TEMPLATE = "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content[0].text[-24:] }}{% endfor %}"
QWEN_TEMPLATE = models.CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


def _around_the_text(guidance):
    """The scheduler, the VAE and the transformer."""
    import torch
    from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae = AutoencoderKLFlux2(**blocks, block_out_channels=[8, 8, 8], norm_num_groups=4, latent_channels=4)
    vae.bn.running_mean.normal_(std=0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    sizes = {"num_layers": 1, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    inputs = {"in_channels": 16, "joint_attention_dim": 48, "axes_dims_rope": (4, 4, 4, 4)}
    transformer = Flux2Transformer2DModel(**sizes | inputs, timestep_guidance_channels=16, guidance_embeds=guidance)
    return {"scheduler": models.flow_schedule(), "vae": vae, "transformer": transformer}


def dev(folder):
    from diffusers import Flux2Pipeline
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    parts, tokenizer = _around_the_text(guidance=True), models.text_tokenizer(MISTRAL_TEMPLATE)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    text = models.QWEN_SIZES | {"model_type": "mistral", "num_hidden_layers": 32, "initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = Mistral3ForConditionalGeneration(Mistral3Config(text_config=text, vision_config=vision))
    Flux2Pipeline(text_encoder=encoder, tokenizer=tokenizer, **parts).save_pretrained(folder)
    return folder


def klein(folder, is_distilled=False):
    from diffusers import Flux2KleinPipeline
    from transformers import Qwen3Config, Qwen3ForCausalLM

    parts, tokenizer = _around_the_text(guidance=False), models.text_tokenizer(QWEN_TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = None  # Qwen's adds no start token
    sizes = models.QWEN_SIZES | {"num_hidden_layers": 29, "head_dim": 8, "initializer_range": 0.1}
    encoder = Qwen3ForCausalLM(Qwen3Config(**sizes))
    pipeline = Flux2KleinPipeline(text_encoder=encoder, tokenizer=tokenizer, is_distilled=is_distilled, **parts)
    pipeline.save_pretrained(folder)
    return folder


def short_captions(folder):
    return {"data.caption_tokens": 64}


def with_references(folder):
    references = models.write_photos(folder / "references", [(32, 48)] * 5)
    for caption in references.glob("*.txt"):
        caption.unlink()
    return short_captions(folder) | {"data.control": str(references), "samples.control": str(references / "0.png")}


TINY = {
    "flux2": Tiny(dev, short_captions),
    "flux2_klein": Tiny(klein, with_references),
    "flux2_klein_distilled": Tiny(partial(klein, is_distilled=True), short_captions, is_variant=True),
}
