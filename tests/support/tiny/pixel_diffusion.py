"""Unconditional pixel diffusion, as `save_pretrained` writes it and as Google's checkpoints lie on the hub."""

import shutil

from tests.support.tiny import Tiny

OLD_NAMES = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}


def ddpm(folder, **settings):
    import torch
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"), "layers_per_block": 1}
    blocks |= {"up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"), "block_out_channels": (8, 8, 16)}
    unet = UNet2DModel(**{"sample_size": 32, "norm_num_groups": 4} | blocks | settings)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder)
    return folder


def flat_ddpm(folder):
    """With no folders, and the first names of the attention layers."""
    from safetensors.torch import load_file, save_file

    for path in list(ddpm(folder).glob("*/*")):
        path.rename(folder / path.name)
    for name in ("unet", "scheduler"):
        shutil.rmtree(folder / name)
    tensors = load_file(path := folder / "diffusion_pytorch_model.safetensors")
    for new, old in OLD_NAMES.items():
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
    return folder


TINY = {"ddpm": Tiny(flat_ddpm), "ddpm_in_folders": Tiny(ddpm, is_variant=True)}
