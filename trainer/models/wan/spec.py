"""Wan's video models, as the supervisor knows them."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from trainer.datasets.clips.frames import extent_of
from trainer.datasets.clips.kind import Clips
from trainer.datasets.frozen import Dataset
from trainer.errors import JobError
from trainer.models.image.clips import FRAMES_IN_A_LATENT, latent_frames
from trainer.models.image.spec import FLOW_SETTINGS, TEXT_TOKENS, ImageSpec
from trainer.models.spec import ModelFiles, Part, Workload
from trainer.recipe.schema import Data, Recipe, Samples

FROM_TEXT, FROM_IMAGE = "WanPipeline", "WanImageToVideoPipeline"
EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}
_TRANSFORMER = "diffusers:WanTransformer3DModel"
_IMAGE_TOKENS = 257
# For each value of the stream, as counted on the stand-in card.
_BACKWARD_BYTES = 20  # a block's sums are made in fp32
_IMAGE_ATTENTION_BYTES = 4
_TIME_BYTES, _MODULATION_BYTES = 12, 32  # where each patch has a time of its own


class WanSpec(ImageSpec):
    """Wan 2.1 from text: a transformer over the patches of a clip, with a video VAE and UMT5."""

    name = "wan"
    implementation = "trainer.models.wan.model:Wan"
    pipeline = FROM_TEXT
    data_kind = Clips()
    predicts = "flow"
    settings = FLOW_SETTINGS - {"data.caption_tokens"} | {"data.fps", "data.frames", "samples.frames"}
    components: ClassVar[Mapping[str, str]] = {
        "transformer": _TRANSFORMER,
        "vae": "diffusers:AutoencoderKLWan",
        "text_encoder": "transformers:UMT5EncoderModel",
    }
    single_file_signs: ClassVar[Mapping[str, str]] = {
        "blocks.39.cross_attn.norm_q": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
        "head.modulation": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    }

    patch_side: ClassVar[int] = 16  # in pixels
    fps: ClassVar[int] = 16
    resolution: ClassVar[int] = 640  # which makes 832x480 of a wide clip

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return super().recognises(config) and not config.get("expand_timesteps")

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        lengths = [seconds * self.fps + 1 for seconds in range(1, 6)]
        video = {"data.fps": float(self.fps), "data.frames": lengths, "data.bucket_step": 32}
        return super().defaults(model, samples, tensor_names) | video

    def native_resolution(self, model: ModelFiles) -> int:
        return self.resolution

    def check_data(self, recipe: Recipe, dataset: Dataset) -> None:
        super().check_data(recipe, dataset)
        if len(dataset.sample_controls) > 1:
            raise JobError("recipe_invalid", "samples.control: a video starts from one image")
        self.check_sizes(recipe.data, recipe.samples)

    def check_sizes(self, data: Data, samples: Samples) -> None:
        """The VAE would drop other frames, and the transformer other rows, without a word."""
        for key, setting in (("data.frames", data.frames), ("samples.frames", samples.frames)):
            for frames in setting if isinstance(setting, list) else [setting or 1]:
                if extra := (frames - 1) % FRAMES_IN_A_LATENT:
                    near = f"{frames - extra} or {frames - extra + FRAMES_IN_A_LATENT}"
                    raise JobError("recipe_invalid", f"{key}: Wan takes 4n + 1 frames, so {near} but not {frames}")
        square = () if data.buckets else [side // 16 * 16 for side in data.resolutions]
        sides = {
            "data.bucket_step": [data.bucket_step or 0],
            "data.resolution": square,
            "samples.size": samples.size or (),
        }
        for key, values in sides.items():
            if any(side % self.patch_side for side in values):
                raise JobError("recipe_invalid", f"{key}: this model takes only multiples of {self.patch_side}")

    def is_denoiser_target(self, path: str, convolutions: bool) -> bool:
        return ".blocks." in path

    def is_given_first_frame(self, data: Data) -> bool:
        return self.pipeline == FROM_IMAGE

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        extents = {extent_of(content, dataset, data) for _, content in dataset.read("train")}
        frames, width, height = max(extents, key=lambda it: latent_frames(it.frames) * it.width * it.height)
        area = width * height
        given = latent_frames(frames) * area if self.is_given_first_frame(data) else 0
        tokens = self.caption_length(data, longest_text)
        return Workload(tokens, area, frames=frames, control_pixels=given, least_backward=_BACKWARD_BYTES)

    def positions(self, layer: str, workload: Workload) -> float:
        if "attn2.add_" in layer or "attn2.norm_added" in layer:
            return _IMAGE_TOKENS
        if layer.endswith(("attn2.to_k", "attn2.to_v", "attn2.norm_k")):
            return TEXT_TOKENS
        return latent_frames(workload.frames) * workload.pixels / self.patch_side**2


class WanFromImageSpec(WanSpec):
    """Wan 2.1 from an image, which it also sees through CLIP."""

    name = "wan_i2v"
    implementation = "trainer.models.wan.from_image:WanFromImage"
    pipeline = FROM_IMAGE
    settings = WanSpec.settings | {"samples.control"}
    components: ClassVar = {**WanSpec.components, "image_encoder": "transformers:CLIPVisionModel"}
    single_file_signs: ClassVar = {"cross_attn.k_img": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"}

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        if (model.read_json("transformer/config.json") or {}).get("pos_embed_seq_len"):
            raise JobError("model_invalid", f"{model.name} is given a first and a last frame, which is not supported")
        return super().defaults(model, samples, tensor_names)

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        return super().workload(model, data, dataset, longest_text)._replace(also_kept=_IMAGE_ATTENTION_BYTES)

    def hub_files(self, supplied: Collection[str] = ()) -> list[str]:
        return [*super().hub_files(supplied), "image_processor/*.json"]

    def parts(self, recipe: Recipe) -> list[Part]:
        return [*super().parts(recipe), Part("image_encoder", "image_encoder/model", "encoder", is_live=False)]


class WanExpertsSpec(WanSpec):
    """Wan 2.2 A14B from text: one transformer for high noise, and another for the rest."""

    name = "wan_experts"
    implementation = "trainer.models.wan.experts:WanExperts"
    settings = WanSpec.settings - {"model.assistant_adapter"}
    components: ClassVar = dict.fromkeys(EXPERTS, _TRANSFORMER) | dict(WanSpec.components)
    single_file_signs: ClassVar = {}

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return super().recognises(config) and config.get("boundary_ratio") is not None

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        """The shift is the one that sends half of the samples to each expert."""
        if tensor_names:
            problem = f"A single file holds only one of the two experts of {model.name}"
            raise JobError("model_invalid", f"{problem}. Give the whole model as model.name.")
        boundary = (model.read_json(self.config_file) or {})["boundary_ratio"]
        if not 0 < boundary < 1:
            raise JobError("model_invalid", f"The boundary_ratio of {model.name} leaves one of its experts unused")
        shift = round(boundary / (1 - boundary), 3)
        return super().defaults(model, samples, tensor_names) | {"train.flow_shift": shift}

    def adapted_models(self, recipe: Recipe) -> dict[str, str]:
        return {name: f"{name}/diffusion_pytorch_model" for name in EXPERTS}

    def parts(self, recipe: Recipe) -> list[Part]:
        _, *others = super().parts(recipe)
        return [*(Part(name, stem) for name, stem in self.adapted_models(recipe).items()), *others]


class WanExpertsFromImageSpec(WanExpertsSpec):
    """Wan 2.2 A14B from an image."""

    name = "wan_experts_i2v"
    implementation = "trainer.models.wan.experts:WanExpertsFromImage"
    pipeline = FROM_IMAGE
    settings = WanExpertsSpec.settings | {"samples.control"}


class Wan5BSpec(WanSpec):
    """Wan 2.2 5B, from text or from an image. Its VAE shrinks each side twice as much."""

    name = "wan_5b"
    implementation = "trainer.models.wan.from_image:Wan5B"
    settings = WanFromImageSpec.settings | {"data.first_frame"}
    single_file_signs: ClassVar = {}

    patch_side = 32
    fps = 24
    resolution = 960  # which makes 1280x704 of a wide clip

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return config.get("_class_name") in (FROM_TEXT, FROM_IMAGE) and bool(config.get("expand_timesteps"))

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        is_from_image = (model.read_json(self.config_file) or {}).get("_class_name") == FROM_IMAGE
        return super().defaults(model, samples, tensor_names) | {"data.first_frame": is_from_image}

    def is_given_first_frame(self, data: Data) -> bool:
        return bool(data.first_frame)

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        workload = super().workload(model, data, dataset, longest_text)
        if not data.first_frame or workload.frames == 1:
            return workload
        backward = _BACKWARD_BYTES + _TIME_BYTES
        return workload._replace(control_pixels=workload.pixels, also_kept=_MODULATION_BYTES, least_backward=backward)


WAN_SPECS = [WanSpec(), WanFromImageSpec(), WanExpertsSpec(), WanExpertsFromImageSpec(), Wan5BSpec()]
