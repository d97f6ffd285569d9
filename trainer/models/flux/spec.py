"""Flux.1, as the supervisor knows it."""

from typing import ClassVar

from trainer.models.image.spec import FLOW_SETTINGS, TEXT_TOKENS, ImageSpec
from trainer.models.spec import ModelFiles
from trainer.recipe.schema import Data

_OWN_SETTINGS = {"model.text_encoder_2", "lora.text_encoder", "train.guidance"}


class FluxSpec(ImageSpec):
    """A transformer with CLIP and T5. Its guidance is distilled, so it takes no negative prompt."""

    name = "flux"
    implementation = "trainer.models.flux.model:Flux"
    pipeline = "FluxPipeline"
    predicts = "flow"
    settings = (FLOW_SETTINGS | _OWN_SETTINGS) - {"samples.negative_prompt"}
    components: ClassVar = {
        "transformer": "diffusers:FluxTransformer2DModel",
        "vae": "diffusers:AutoencoderKL",
        "text_encoder": "transformers:CLIPTextModel",
        "text_encoder_2": "transformers:T5EncoderModel",
    }
    tunable: ClassVar = {"text_encoder": "lora_te1"}
    tokenizer_folder = "tokenizer_2"
    joint_layers = ("single_",)
    single_file_signs: ClassVar = {
        "guidance_in.": "black-forest-labs/FLUX.1-dev",
        "double_blocks.": "black-forest-labs/FLUX.1-schnell",
    }

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return "transformer_blocks." in path

    def is_distilled(self, model: ModelFiles, name: str) -> bool:
        """schnell is the one that takes no guidance."""
        return not (model.read_json("transformer/config.json") or {}).get("guidance_embeds", False)

    def caption_length(self, data: Data, longest_text: int) -> int:
        return data.caption_tokens or TEXT_TOKENS
