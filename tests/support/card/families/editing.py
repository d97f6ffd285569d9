"""The editing families at full size."""

from functools import partial
from pathlib import Path

import diffusers

from tests.support.card.models import MODELS as PLAIN
from tests.support.card.models import Model, qwen_vl_7b
from tests.support.tiny import editing as tiny
from trainer.datasets.images.controls import listed


def text_encoder():
    model = qwen_vl_7b()
    model.config.image_token_id, model.config.vision_start_token_id = tiny.IMAGE_ID, tiny.START_ID
    return model


def controls(folder, recipe):
    """As many as the recipe lists."""
    data = recipe["data"]
    count = len(listed(data.get("control"))) or 1
    return {"data.control": [tiny.write_controls(Path(data["source"]), folder / f"before-{n}") for n in range(count)]}


def qwen(hub_name, write_tiny, **settings):
    transformer = partial(diffusers.QwenImageTransformer2DModel, **settings)
    components = PLAIN["qwen-image"].components | {"transformer": transformer, "text_encoder": text_encoder}
    return Model(hub_name, partial(write_tiny, most_pixels=12845056), components, settings=controls)


MODELS = {
    "flux-kontext": Model(
        "black-forest-labs/FLUX.1-Kontext-dev", tiny.kontext, PLAIN["flux"].components, settings=controls
    ),
    "qwen-image-edit": qwen("Qwen/Qwen-Image-Edit", tiny.qwen_edit),
    "qwen-image-edit-2511": qwen("Qwen/Qwen-Image-Edit-2511", tiny.qwen_edit_plus, zero_cond_t=True),
}
