"""What the specs of the image families share."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from trainer.datasets.findings import Findings
from trainer.datasets.frozen import SPLITS, Dataset
from trainer.datasets.images.buckets import Buckets
from trainer.datasets.images.controls import controls_in, pixels_with_controls
from trainer.datasets.images.kind import Images
from trainer.datasets.images.samples import bucket_of
from trainer.datasets.images.wording import varies, word_caption
from trainer.errors import JobError
from trainer.models.spec import FamilySpec, ModelFiles, Part, Workload
from trainer.recipe.schema import Data, Recipe

IMAGE_SETTINGS = frozenset(
    {
        *("model.config", "model.vae", "model.text_encoder", "model.assistant_adapter"),
        *("data.autocaption", "data.autocaption_prompt"),
        *("data.resolution", "data.buckets", "data.bucket_step", "data.bucket_sides", "data.upscale", "data.flip"),
        *("data.caption", "data.caption_prefix", "data.caption_suffix", "data.caption_dropout", "data.caption_tokens"),
        *("data.trigger_word", "data.shuffle_tags", "data.keep_tags", "data.tag_dropout"),
        *("data.masks", "data.regularisation", "data.regularisation_caption", "data.captions", "data.subfolders"),
        *("train.noise_offset", "train.prior_loss_weight", "train.timestep_range"),
        *("samples.inference_steps", "samples.negative_prompt", "samples.guidance", "samples.size"),
    }
)
FLOW_SETTINGS = IMAGE_SETTINGS | {"train.timestep_sampling", "train.flow_shift"}
CONTROL_SETTINGS = frozenset({"data.control", "data.validation_control", "samples.control"})
# Such images have no controls, so a model that only edits takes them as a subset with its own.
REGULARISATION_SETTINGS = frozenset({"data.regularisation", "data.regularisation_caption"})
TEXT_TOKENS = 512  # the most beside the patches of an image, in a transformer
PIXELS_IN_A_PATCH = 16 * 16


class ImageSpec(FamilySpec):
    """A diffusers pipeline of a denoiser, a VAE and text encoders. Unless overridden, sizes are a transformer's."""

    data_kind = Images()
    config_file = "model_index.json"
    tokenizer_folder = "tokenizer"
    bytes_kept_by_norms = 6  # diffusers' keeps its input too

    pipeline: ClassVar[str]  # diffusers' name for it
    components: ClassVar[Mapping[str, str]]  # the class of each, as `module:Class`; the denoiser comes first
    tunable: ClassVar[Mapping[str, str]] = {}  # the text encoders that may get the adapter, and kohya's prefix for each
    control_counts: ClassVar[range] = range(1)  # how many control images a sample may have
    # For the memory plan: parts of the names of the denoiser's layers that see only the caption, and the beginnings
    # of those that see it with the image. All others see the image alone.
    caption_layers: ClassVar[tuple[str, ...]] = ("add_", "context", "txt_")
    joint_layers: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def is_denoiser_target(self, path: str, convolutions: bool) -> bool: ...

    def native_resolution(self, model: ModelFiles) -> int:
        return 1024

    @property
    def denoiser(self) -> str:
        return next(iter(self.components))

    @property
    def text_encoders(self) -> list[str]:
        return [name for name in self.components if name.startswith("text_encoder")]

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return config.get("_class_name") == self.pipeline

    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        steps = min(max(25 * samples, 400), 3000)
        return {"train.learning_rate": 1e-4, "train.steps": steps, "data.resolution": self.native_resolution(model)}

    def hub_files(self, supplied: Collection[str] = ()) -> list[str]:
        stems = ("model", "diffusion_pytorch_model")
        weights = [f"{stem}{shard}.safetensors" for stem in stems for shard in ("", "-?????-of-?????")]
        return [
            *("model_index.json", "scheduler/*.json", "tokenizer*/*"),
            *(f"{name}/*.json" for name in self.components),
            *(f"{name}/{file}" for name in self.components if name not in supplied for file in weights),
        ]

    def adapted_models(self, recipe: Recipe) -> dict[str, str]:
        models = {self.denoiser: f"{self.denoiser}/diffusion_pytorch_model"}
        if recipe.lora.text_encoder:
            models |= {name: f"{name}/model" for name in self.tunable}
        return models

    def is_default_target(self, path: str, convolutions: bool) -> bool:
        if path.startswith("text_encoder"):
            return ".layers." in path
        return self.is_denoiser_target(path, convolutions)

    def check_data(self, recipe: Recipe, dataset: Dataset) -> None:
        """Every sample must have as many control images as the model takes."""
        counts = self.control_counts
        if not any(subset.control for subset in recipe.data.all_subsets):
            if 0 not in counts:
                advice = "Set data.control to the images as they were before the edit"
                raise JobError("recipe_invalid", f"A {self.name} model edits images. {advice}.")
        elif counts == range(1):
            raise JobError("recipe_invalid", f"A subset has `control`, which does not apply to a {self.name} model")
        if counts == range(1):
            return
        takes = f"a {self.name} model takes {' to '.join(map(str, dict.fromkeys([counts[0], counts[-1]])))}"
        found = {name: len(controls_in(content)) for split in SPLITS for name, content in dataset.read(split)}
        found |= {"samples.control": len(dataset.sample_controls)} if dataset.sample_controls else {}
        problems = [f"{name}: has {n} control images, and {takes}" for name, n in found.items() if n not in counts]
        Findings(problems).raise_problems()

    def count_tokens(self, tokenizer: Any, samples: Sequence[Mapping[str, Any]], data: Data) -> list[int]:
        captions = [word_caption(sample, data) for sample in samples]
        return [len(ids) for ids in tokenizer(captions, add_special_tokens=False, verbose=False).input_ids]

    def text_bytes(self, sample: Mapping[str, Any], data: Data) -> int:
        return len(word_caption(sample, data).encode(errors="replace"))

    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        if any(subset.control for subset in data.all_subsets):
            areas = (pixels_with_controls(content, dataset, data) for _, content in dataset.read("train"))
            pixels, control_pixels = max(areas, key=sum)
            return Workload(self.caption_length(data, longest_text), pixels, control_pixels=control_pixels)
        sizes = [Buckets.of(data).nearest((1, 1))]
        if data.buckets and not data.upscale:
            sizes = [bucket_of(content, dataset, data) for _, content in dataset.read("train")]
        return Workload(self.caption_length(data, longest_text), max(map(math.prod, sizes)))

    def caption_length(self, data: Data, longest_text: int) -> int:
        """As the denoiser sees it, with any padding."""
        return min(longest_text, data.caption_tokens or TEXT_TOKENS)

    def live_encoders(self, data: Data, tune_text: bool) -> list[str]:
        """Those that run at every step, because they learn or because the captions vary."""
        if varies(data):
            return self.text_encoders
        return list(self.tunable) if tune_text else []

    def parts(self, recipe: Recipe) -> list[Part]:
        live = self.live_encoders(recipe.data, recipe.lora.text_encoder)
        return [
            Part(self.denoiser, f"{self.denoiser}/diffusion_pytorch_model"),
            Part("vae", "vae/diffusion_pytorch_model", "autoencoder", is_live=False, is_fp32=True),
            *(
                Part(name, f"{name}/model", "encoder", name in live, name in self.tunable)
                for name in self.text_encoders
            ),
        ]

    def positions(self, layer: str, workload: Workload) -> float:
        patches = (workload.pixels + workload.control_pixels) / PIXELS_IN_A_PATCH
        if any(sign in layer for sign in self.caption_layers):
            return workload.tokens
        return patches + workload.tokens if layer.startswith(self.joint_layers) else patches
