"""Z-Image, as the supervisor knows it."""

import re
from typing import ClassVar

from trainer.models.image.spec import FLOW_SETTINGS, ImageSpec
from trainer.models.spec import ModelFiles


class ZImageSpec(ImageSpec):
    """A single-stream transformer with Qwen3 as its text encoder."""

    name = "z_image"
    implementation = "trainer.models.z_image.model:ZImage"
    pipeline = "ZImagePipeline"
    predicts = "flow"
    settings = FLOW_SETTINGS
    components: ClassVar = {
        "transformer": "diffusers:ZImageTransformer2DModel",
        "vae": "diffusers:AutoencoderKL",
        "text_encoder": "transformers:Qwen3Model",
    }
    joint_layers = ("layers.",)
    single_file_signs: ClassVar = {"noise_refiner.": "Tongyi-MAI/Z-Image"}

    def is_distilled(self, model: ModelFiles, name: str) -> bool:
        """Turbo has the base model's layout, so only its name tells. De-Turbo has had the distillation undone."""
        return bool(re.search(r"(?<!de[-_])(?<!de)turbo[^/]*(/snapshots/\w+)?$", name, re.IGNORECASE))

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return path.startswith("transformer.layers.") and "adaLN" not in path
