"""Chroma."""

from functools import partial

import diffusers

from tests.support.card.models import Model, autoencoder, t5_xxl
from tests.support.tiny.chroma import chroma

COMPONENTS = {
    "transformer": diffusers.ChromaTransformer2DModel,
    "vae": partial(autoencoder, 16),
    "text_encoder": t5_xxl,
}
MODELS = {"chroma": Model("lodestones/Chroma1-HD", chroma, COMPONENTS)}
