"""Chroma."""

from tests.support import models
from tests.support.tiny import Tiny


def chroma(folder, **settings):
    import torch
    from diffusers import ChromaPipeline, ChromaTransformer2DModel
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    sizes = {"num_layers": 1, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    inputs = {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)}
    denoiser = ChromaTransformer2DModel(**sizes | inputs | settings, approximator_hidden_dim=16, approximator_layers=1)
    t5 = T5EncoderModel(T5Config(vocab_size=110, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))
    schedule, vae = models.flow_schedule(use_dynamic_shifting=False, shift=3.0), models.autoencoder(shift_factor=0.1)
    ChromaPipeline(schedule, vae, t5, models.text_tokenizer(), denoiser).save_pretrained(folder)
    return folder


TINY = {"chroma": Tiny(chroma)}
