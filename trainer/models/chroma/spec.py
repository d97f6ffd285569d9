"""Chroma, as the supervisor knows it."""

from pathlib import PurePath
from typing import ClassVar

from trainer.models.image.spec import FLOW_SETTINGS, ImageSpec
from trainer.models.spec import ModelFiles


class ChromaSpec(ImageSpec):
    """Flux.1's transformer with one small network in the place of its modulation layers, and T5 alone."""

    name = "chroma"
    implementation = "trainer.models.chroma.model:Chroma"
    pipeline = "ChromaPipeline"
    predicts = "flow"
    settings = FLOW_SETTINGS
    components: ClassVar = {
        "transformer": "diffusers:ChromaTransformer2DModel",
        "vae": "diffusers:AutoencoderKL",
        "text_encoder": "transformers:T5EncoderModel",
    }
    joint_layers = ("single_",)
    single_file_signs: ClassVar = {"distilled_guidance_layer.": "lodestones/Chroma1-HD"}

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return "transformer_blocks." in path

    def is_distilled(self, model: ModelFiles, name: str) -> bool:
        """Only its name marks Chroma1-Flash."""
        return "flash" in PurePath(name.lower()).name
