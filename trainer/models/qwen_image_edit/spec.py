"""Qwen-Image-Edit and Plus, as the supervisor knows them."""

from collections.abc import Collection
from typing import Any, ClassVar

from trainer.datasets.frozen import Dataset
from trainer.datasets.images.controls import controls_in
from trainer.errors import JobError
from trainer.models.image.spec import CONTROL_SETTINGS, REGULARISATION_SETTINGS
from trainer.models.qwen_image.spec import QwenImageSpec
from trainer.models.spec import ModelFiles, Workload
from trainer.recipe.schema import Data

PIXELS_IN_A_TOKEN = 28 * 28  # of the text encoder
PLUS_PIXELS_SHOWN = 384 * 384  # of each control, to the text encoder
# These would have the text encoder read the control images again at every step.
_VARYING_CAPTIONS = {"data.shuffle_tags", "data.keep_tags", "data.tag_dropout"}
_SIGN_OF_2511 = "__index_timestep_zero__"  # an empty tensor in ComfyUI's files
_FIRST, _2509, _2511 = (f"Qwen/Qwen-Image-Edit{release}" for release in ("", "-2509", "-2511"))


class QwenImageEditSpec(QwenImageSpec):
    """Qwen-Image's networks. The text encoder reads the control image with the caption."""

    name = "qwen_image_edit"
    implementation = "trainer.models.qwen_image_edit.model:QwenImageEdit"
    pipeline = "QwenImageEditPipeline"
    settings = (QwenImageSpec.settings | CONTROL_SETTINGS) - REGULARISATION_SETTINGS - _VARYING_CAPTIONS
    needs_controls = True
    control_counts: ClassVar[range] = range(1, 2)

    def usual_config(self, tensor_names: Collection[str]) -> str | None:
        """The releases have the same weights' names and shapes, and each is called in its own way."""
        if not super().usual_config(tensor_names):
            return None
        if _is_marked_2511(tensor_names):
            return _2511
        advice = f"Set model.config to {_FIRST}, {_2509} or {_2511}"
        raise JobError("model_invalid", f"A single file does not say which Qwen-Image-Edit it is. {advice}.")

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        if _is_marked_2511(tensor_names) and not (model.read_json("transformer/config.json") or {}).get("zero_cond_t"):
            problem = f"The file is of Qwen-Image-Edit-2511, and {model.name} is the configuration of another release"
            raise JobError("model_invalid", f"{problem}. Set model.config to {_2511}.")
        return super().defaults(model, samples, tensor_names)

    def hub_files(self, supplied: Collection[str] = ()) -> list[str]:
        return [*super().hub_files(supplied), "processor/*"]

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        workload = super().workload(model, data, dataset, longest_text)
        return workload._replace(tokens=workload.tokens + self.pixels_shown(workload, dataset) // PIXELS_IN_A_TOKEN)

    def pixels_shown(self, workload: Workload, dataset: Dataset) -> int:
        """The most that the text encoder sees of a sample's controls."""
        return workload.control_pixels


class QwenImageEditPlusSpec(QwenImageEditSpec):
    """Releases 2509 and 2511, which take several images."""

    name = "qwen_image_edit_plus"
    implementation = "trainer.models.qwen_image_edit.model:QwenImageEditPlus"
    pipeline = "QwenImageEditPlusPipeline"
    control_counts = range(1, 9)

    def pixels_shown(self, workload: Workload, dataset: Dataset) -> int:
        return PLUS_PIXELS_SHOWN * max(len(controls_in(content)) for _, content in dataset.read("train"))


def _is_marked_2511(tensor_names: Collection[str]) -> bool:
    return any(name.endswith(_SIGN_OF_2511) for name in tensor_names)
