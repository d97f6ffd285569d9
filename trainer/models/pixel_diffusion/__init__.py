"""Unconditional diffusion on pixels, such as the DDPM checkpoints."""
