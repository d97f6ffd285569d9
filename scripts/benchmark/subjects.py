"""The models that are benchmarked: real classes with random weights, which cost what trained ones do."""

import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline
from transformers import AutoModelForCausalLM, CLIPTextModel, LlamaConfig

from tests.support import full_size, models

# Channels of the UNet and of the VAE, the text encoder's width, and the image's side.
IMAGE_MODELS = {
    "small": ((32, 64, 128, 128), (16, 32, 32, 32), 64, 128),
    "wide": ((160, 320, 640, 640), (32, 64, 128, 128), 384, 128),
}


def _vae(channels):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return models.autoencoder(
        block_out_channels=channels, layers_per_block=2, norm_num_groups=min(channels[0], 32), **blocks
    )


def image_model(name, folder):
    """Stable Diffusion 1's layout at less width, or SDXL as it is. Returns the image's side."""
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    if name == "sdxl":
        with torch.device("cuda"):  # drawing the weights takes a minute on a CPU
            parts = full_size.models_of("sdxl")
        tokenizers = [models.clip_tokenizer()] * 2
        encoders = (parts["text_encoder"], parts["text_encoder_2"])
        pipeline = StableDiffusionXLPipeline(
            _vae((128, 256, 512, 512)),
            *encoders,
            *tokenizers,
            parts["unet"],
            models.noise_schedule(),
            add_watermarker=False,
        )
        pipeline.to(dtype=torch.bfloat16).save_pretrained(folder)
        pipeline.to("meta")
        torch.cuda.empty_cache()
        return 1024
    channels, vae_channels, width, side = IMAGE_MODELS[name]
    unet = UNet2DConditionModel(side // 8, block_out_channels=channels, cross_attention_dim=width)
    text = CLIPTextModel(models.clip_config(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=12))
    parts = (_vae(vae_channels), text, models.clip_tokenizer(), unet, models.noise_schedule())
    StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False).save_pretrained(folder)
    return side


def billion_parameter_model(folder):
    """Llama 3.2 1B's shape. Its tokenizer reads single characters, so that nothing is downloaded."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    config = LlamaConfig(vocab_size=128256, num_key_value_heads=8, tie_word_embeddings=True, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()
    models.text_tokenizer().save_pretrained(folder)
    return folder
