"""What is known of a model family without torch, and so to the supervisor and to `check`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from trainer.datasets.findings import Findings
from trainer.datasets.frozen import Dataset
from trainer.datasets.kind import DataKind
from trainer.recipe.schema import Data, Recipe

Shapes = Mapping[str, Sequence[int]]


class ModelFiles(Protocol):
    """The small files of a base model, and the headers of its large ones."""

    @property
    def name(self) -> str: ...

    def read_json(self, name: str) -> dict[str, Any] | None: ...

    def shapes(self, stem: str) -> Shapes: ...


class Workload(NamedTuple):
    """The size of the largest sample, and what the model does with it that the shapes of its weights do not show."""

    tokens: int  # of its text
    pixels: int = 0
    experts: int = 0  # that each token goes through, in a mixture of them
    levels: int = 1  # of resolution, in a UNet
    unfused_heads: int = 0  # of attention that holds its whole matrix of scores
    has_unfused_activation: bool = False
    features: int = 0  # the values that a vision tower makes of its images, which are cached
    frames: int = 1  # of a clip, each of `pixels`
    control_pixels: int = 0  # of the images that the model is given beside it
    # In bytes for each value of the main model's stream: what a block keeps beyond what its layers show, and the least
    # that it takes while its gradients are computed.
    also_kept: int = 0
    least_backward: int = 0


class Part(NamedTuple):
    """One of the networks that a job loads."""

    name: str
    stem: str  # of its weight files
    role: Literal["main", "encoder", "autoencoder"] = "main"
    is_live: bool = True  # it runs at every step, and not only while the data is encoded
    is_fp32: bool = False  # whatever `train.precision` says


class FamilySpec(ABC):
    """A family's detection, settings, defaults and sizes."""

    name: ClassVar[str]  # stored with every job, so it never changes
    implementation: ClassVar[str]  # its subclass of `Family`, as `module:Class`; only the worker imports that
    data_kind: ClassVar[DataKind]
    predicts: ClassVar[str]  # "tokens", "noise" or "flow", by which its objective is chosen
    settings: ClassVar[frozenset[str]]  # by exact name; a setting that no family names applies to them all
    config_file: ClassVar[str]  # the file that `recognises` reads
    # A part of a tensor name that marks a single-file checkpoint, and the hub repository with its configurations.
    single_file_signs: ClassVar[Mapping[str, str]] = {}
    needs_controls: ClassVar[bool] = False  # it only edits, so a single file is taken for it only with `data.control`
    tokenizer_folder: ClassVar[str] = ""  # of the tokenizer that `count_tokens` takes
    reads_text: ClassVar[bool] = True  # an unconditional model has no tokenizer, and no use for captions
    joined_text_layers: ClassVar[int] = 1  # the text encoder's hidden states that make up a caption's embedding
    # What an RMS norm keeps of each value for the backward pass: transformers' keeps a copy in fp32.
    bytes_kept_by_norms: ClassVar[int] = 4

    @abstractmethod
    def recognises(self, config: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def defaults(self, model: ModelFiles, samples: int, tensor_names: Collection[str]) -> dict[str, Any]:
        """Values for the settings that a recipe may leave open. `tensor_names` are those of a single-file model."""

    @abstractmethod
    def hub_files(self, supplied: Collection[str] = ()) -> list[str]:
        """Patterns of the files to download, when the weights of some components are `supplied` from elsewhere."""

    @abstractmethod
    def adapted_models(self, recipe: Recipe) -> dict[str, str]:
        """The name of each model that gets the adapter, the main one first, and the stem of its weight files."""

    @abstractmethod
    def is_default_target(self, path: str, convolutions: bool) -> bool:
        """Whether `lora.targets: auto` takes a layer. Its path is its model's name, a dot, and its path within."""

    def usual_config(self, tensor_names: Collection[str]) -> str | None:
        """The hub repository with the configurations of a single-file checkpoint, if that is of this family."""
        signs = self.single_file_signs.items()
        return next((repository for sign, repository in signs if any(sign in name for name in tensor_names)), None)

    def is_distilled(self, model: ModelFiles, name: str) -> bool:
        """Whether it was distilled to a few steps, which training undoes. `name` is that of its weights."""
        return False

    def check_data(self, recipe: Recipe, dataset: Dataset) -> None:  # noqa: B027
        """Refuse data that is of its kind and that it cannot train on."""

    def data_warnings(self, findings: Findings) -> list[str]:
        """What is worth saying of this data, for this family."""
        return findings.warnings

    def is_loaded(self, tensor: str) -> bool:
        """Whether a tensor in the files of any part is held while that part is in use."""
        return True

    def count_tokens(self, tokenizer: Any, samples: Sequence[Mapping[str, Any]], data: Data) -> list[int]:
        """The length of each caption, before it is cut. Rows of text are surveyed instead."""
        raise NotImplementedError

    @abstractmethod
    def workload(self, model: ModelFiles, data: Data, dataset: Dataset, longest_text: int) -> Workload:
        """`longest_text` is in tokens, before it is cut."""

    def text_bytes(self, sample: Mapping[str, Any], data: Data) -> int:
        """The length of a sample's text, for a plan that is made without the tokenizer."""
        return len(json.dumps(sample, ensure_ascii=False).encode(errors="replace"))

    def parts(self, recipe: Recipe) -> list[Part]:
        """The main ones first: several may have that role, as Wan 2.2's experts do."""
        return [Part(name, stem) for name, stem in self.adapted_models(recipe).items()]

    def positions(self, layer: str, workload: Workload) -> float:
        """How many tokens, patches or latent pixels of one sample go through this layer of the main model."""
        return workload.tokens
