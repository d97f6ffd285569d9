"""FLUX.2 dev and klein, as the supervisor knows them."""

import re
from collections.abc import Collection
from pathlib import PurePath
from typing import ClassVar

from trainer.datasets.images.controls import MOST_CONTROLS
from trainer.models.image.spec import CONTROL_SETTINGS, FLOW_SETTINGS, TEXT_TOKENS, ImageSpec
from trainer.models.spec import ModelFiles
from trainer.recipe.schema import Data

_TRANSFORMER_AND_VAE = {"transformer": "diffusers:Flux2Transformer2DModel", "vae": "diffusers:AutoencoderKLFlux2"}
_AROUND_THE_TEXT_LAYERS = re.compile(r"(^|\.)(vision_tower|multi_modal_projector|lm_head)\.")
_TEXT_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class Flux2Spec(ImageSpec):
    """A transformer that reads three hidden states of a language model, and may be given reference images."""

    predicts = "flow"
    control_counts = range(MOST_CONTROLS + 1)
    joint_layers = ("single_",)
    joined_text_layers = 3

    text_layers: ClassVar[tuple[int, int, int]]  # after how many of the language model's layers each is read

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return "transformer_blocks." in path

    def caption_length(self, data: Data, longest_text: int) -> int:
        return data.caption_tokens or TEXT_TOKENS

    def is_loaded(self, tensor: str) -> bool:
        if _AROUND_THE_TEXT_LAYERS.search(tensor):
            return False
        layer = _TEXT_LAYER.search(tensor)
        return not layer or int(layer[1]) < max(self.text_layers)


class Flux2DevSpec(Flux2Spec):
    """With Mistral Small. Its guidance is distilled, so it takes no negative prompt."""

    name = "flux2"
    implementation = "trainer.models.flux2.model:Flux2Dev"
    pipeline = "Flux2Pipeline"
    settings = (FLOW_SETTINGS | CONTROL_SETTINGS | {"train.guidance"}) - {"samples.negative_prompt"}
    components: ClassVar = _TRANSFORMER_AND_VAE | {"text_encoder": "transformers:Mistral3ForConditionalGeneration"}
    text_layers = (10, 20, 30)

    def usual_config(self, tensor_names: Collection[str]) -> str | None:
        return "black-forest-labs/FLUX.2-dev" if _is_flux2(tensor_names) and _takes_guidance(tensor_names) else None


class Flux2KleinSpec(Flux2Spec):
    """With Qwen3, in two sizes. Each comes as a base model, and distilled to four steps."""

    name = "flux2_klein"
    implementation = "trainer.models.flux2.model:Flux2Klein"
    pipeline = "Flux2KleinPipeline"
    settings = FLOW_SETTINGS | CONTROL_SETTINGS
    components: ClassVar = _TRANSFORMER_AND_VAE | {"text_encoder": "transformers:Qwen3Model"}
    text_layers = (9, 18, 27)

    def usual_config(self, tensor_names: Collection[str]) -> str | None:
        """4B has 20 single blocks, and 9B has 24. Nothing in a file shows whether it is distilled."""
        if not _is_flux2(tensor_names) or _takes_guidance(tensor_names):
            return None
        size = "9B" if any("blocks.23." in name for name in tensor_names) else "4B"
        return f"black-forest-labs/FLUX.2-klein-base-{size}"

    def is_distilled(self, model: ModelFiles, name: str) -> bool:
        """A single file is judged by its name too, which its makers give a `base` unless it is distilled."""
        file = PurePath(name.lower()).name
        is_named_so = file.endswith(".safetensors") and "klein" in file and "base" not in file
        return is_named_so or bool((model.read_json(self.config_file) or {}).get("is_distilled"))


def _is_flux2(tensor_names: Collection[str]) -> bool:
    return any("single_stream_modulation." in name for name in tensor_names)


def _takes_guidance(tensor_names: Collection[str]) -> bool:
    return any("guidance_in." in name or "guidance_embedder." in name for name in tensor_names)
