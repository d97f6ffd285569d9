"""Unconditional pixel diffusion, as the supervisor knows it."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from trainer.datasets.findings import Findings
from trainer.datasets.frozen import Dataset
from trainer.errors import JobError
from trainer.models.image.spec import ImageSpec
from trainer.models.spec import ModelFiles, Part, Workload
from trainer.models.stable_diffusion.spec import StableDiffusionSpec
from trainer.recipe.schema import Data, Recipe

_LACKS_CAPTIONS = "Images with no caption"  # how that warning begins
_PIXELS_IN_A_LATENT = 8 * 8  # of Stable Diffusion, whose UNet is laid out as this one is


class PixelDiffusionSpec(ImageSpec):
    """A UNet alone: no VAE, and no text."""

    name = "pixel_diffusion"
    implementation = "trainer.models.pixel_diffusion.model:PixelDiffusion"
    pipeline = "DDPMPipeline"
    predicts = "noise"
    reads_text = False
    components: ClassVar = {"unet": "diffusers:UNet2DModel"}
    settings = frozenset(
        {
            *("data.resolution", "data.bucket_step", "data.flip", "data.masks", "data.subfolders"),
            *("data.regularisation", "train.prior_loss_weight", "lora.conv_rank", "lora.conv_alpha"),
            *("train.noise_offset", "train.timestep_range", "train.min_snr_gamma"),
            *("train.prediction", "train.zero_terminal_snr", "samples.inference_steps", "samples.size"),
        }
    )

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return config.get("_class_name") in (self.pipeline, "DDIMPipeline")

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return StableDiffusionSpec().is_denoiser_target(path, convolutions)

    def native_resolution(self, model: ModelFiles) -> int:
        return _unet_config(model)["sample_size"]

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        """The pipeline draws squares of one size, so by default every picture is cropped to that."""
        return super().defaults(model, samples, tensor_names) | {"data.bucket_step": self.native_resolution(model)}

    def hub_files(self, supplied: Collection[str] = ()) -> list[str]:
        """The files lie in folders or all at the top, and `*` matches either."""
        return ["*.json", "*diffusion_pytorch_model.safetensors"]

    def data_warnings(self, findings: Findings) -> list[str]:
        warnings = [warning for warning in findings.warnings if not warning.startswith(_LACKS_CAPTIONS)]
        # data.caption has its own warning, and a folder's name may be there only for its repeats.
        if count := sum(n for origin, n in findings.captions.items() if origin not in ("none", "recipe", "folder")):
            warnings.append(f"A {self.name} model reads no text, so the captions of {count} images are not used")
        return warnings

    def caption_length(self, data: Data, longest_text: int) -> int:
        return 0

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        workload, levels = super().workload(model, data, dataset, longest_text), _unet_config(model)["down_block_types"]
        cached = 2 * 3 * workload.pixels * (1 + data.flip)  # three channels, in fp32 whatever the precision
        return workload._replace(levels=len(levels), features=cached)

    def parts(self, recipe: Recipe) -> list[Part]:
        return [Part("unet", "unet/diffusion_pytorch_model")]

    def positions(self, layer: str, workload: Workload) -> float:
        return StableDiffusionSpec().positions(layer, workload) * _PIXELS_IN_A_LATENT


def _unet_config(model: ModelFiles) -> dict[str, Any]:
    """Refuses the UNets that do not turn a noisy RGB square, and nothing else, into one of the same shape."""
    config = model.read_json("unet/config.json") or model.read_json("config.json") or {}
    side = config.get("sample_size")
    if config.get("_class_name") != "UNet2DModel":
        problem = "has no UNet2DModel"
    elif (channels := (config.get("in_channels", 3), config.get("out_channels", 3))) != (3, 3):
        problem = "turns {} channels into {}, and only RGB models are trained".format(*channels)
    elif config.get("num_class_embeds") or config.get("class_embed_type"):
        problem = "takes class labels, and only unconditional models are trained"
    elif not isinstance(side, int) or side % 16:
        problem = f"has a sample_size of {side}, which must be one multiple of 16"
    else:
        return config
    raise JobError("model_invalid", f"{model.name} {problem}")
