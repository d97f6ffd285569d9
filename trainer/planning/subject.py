"""What a plan is made of: a job's recipe, the headers of its weights and the size of its data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.datasets.frozen import Dataset
from trainer.files import ASSISTANT
from trainer.models.spec import FamilySpec, Shapes, Workload
from trainer.planning.experts import stacks_in, with_fused_experts
from trainer.planning.network import Network
from trainer.recipe.paths import with_values
from trainer.recipe.rules import TRAINING_KEYS
from trainer.recipe.schema import Recipe
from trainer.sources.adapter_headers import hub_contents, read_contents
from trainer.sources.base_models import BaseModel, Header
from trainer.sources.hub import split_file


@dataclass(frozen=True)
class Subject:
    """A job, as far as it decides how much memory is needed."""

    family: FamilySpec
    recipe: Recipe  # with the family's defaults filled in
    layout: BaseModel  # has the configurations
    networks: Mapping[str, Network]  # by the name of the part
    dataset: Dataset
    samples: int
    longest_text: int  # in tokens
    edition: int
    ranks: int
    has_own_names: bool  # the main model is a single file, which names and fuses its layers in its own way
    assistant_parameters: int = 0

    @property
    def workload(self) -> Workload:
        return self.family.workload(self.layout, self.recipe.data, self.dataset, self.longest_text)

    @property
    def main(self) -> Network:
        return next(iter(self.networks.values()))

    @cached_property
    def model_type(self) -> str | None:
        """transformers' name for a language model's architecture."""
        return (self.layout.read_json(self.family.config_file) or {}).get("model_type")

    @cached_property
    def expert_stacks(self) -> Shapes:
        return stacks_in({key: header.shape for key, header in self.main.tensors.items()})

    @property
    def can_change_experts(self) -> bool:
        """Whether the worker can adapt and quantise them. Llama 4's have an interface of their own."""
        return self.edition != FIRST_EDITION and self.model_type != "llama4_text"

    @property
    def doubt(self) -> str | None:
        """Why the plan may be far off, in which case no host is refused for its memory."""
        if self.has_own_names:
            return "model.config has no weights, and a single file names its layers in its own way"
        if self.main.is_packed:
            return "the model came quantised, so its files do not show its layers"
        return None if self.main.blocks else "no blocks were found among the model's weights"

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        """A job that takes a training setting is frozen anew, and so under today's rules."""
        edition = EDITION if changes.keys() & set(TRAINING_KEYS) else self.edition
        return replace(self, recipe=with_values(self.recipe, dict(changes)), edition=edition)


def read_subject(
    family: FamilySpec,
    recipe: Recipe,
    models: Mapping[str, BaseModel],
    dataset: Dataset,
    *,
    samples: int,
    longest_text: int,
    edition: int = EDITION,
    ranks: int = 1,
) -> Subject:
    """`models` are keyed by their settings. Of those on the hub, only configurations and headers are fetched."""
    networks, has_own_names = _read_networks(family, recipe, models)
    layout = models.get("model.config", models["model.name"])
    assistant = _count_parameters(models[key]) if (key := f"model.{ASSISTANT}") in models else 0
    return Subject(
        family, recipe, layout, networks, dataset, samples, longest_text, edition, ranks, has_own_names, assistant
    )


def longest_text_bytes(family: FamilySpec, recipe: Recipe, dataset: Dataset, most: int | None = None) -> int:
    """Among the first `most` samples. It stands in for a count of tokens, which takes the tokenizer."""
    return max(family.text_bytes(content, recipe.data) for _, content in islice(dataset.read("train"), most))


def _count_parameters(adapter: BaseModel) -> int:
    if adapter.file:
        contents = read_contents(adapter.file, {})
    else:
        on_the_hub = split_file(adapter.name)
        assert on_the_hub
        contents = hub_contents(*on_the_hub, adapter.identity)
    return sum(map(math.prod, contents.shapes.values()))


def _read_networks(
    family: FamilySpec, recipe: Recipe, models: Mapping[str, BaseModel]
) -> tuple[dict[str, Network], bool]:
    """Also returns whether the main one had to be read from a single file."""
    main = models["model.name"]
    layout, parts = models.get("model.config", main), family.parts(recipe)
    try:
        networks = {part.name: _loaded(family, layout.headers(part.stem)) for part in parts}
    except OSError:
        if layout is main and len(models) == 1:
            raise
        return _from_separate_files(family, recipe, models), main.file is not None
    tensors = dict(networks[parts[0].name].tensors)
    if (layout.read_json(family.config_file) or {}).get("tie_word_embeddings"):  # some store the head all the same
        tensors.pop("lm_head.weight", None)
    networks[parts[0].name] = Network(*with_fused_experts(tensors))
    return networks, False


def _loaded(family: FamilySpec, headers: Mapping[str, Header]) -> Network:
    return Network({key: header for key, header in headers.items() if family.is_loaded(key)})


def _from_separate_files(family: FamilySpec, recipe: Recipe, models: Mapping[str, BaseModel]) -> dict[str, Network]:
    """A part that lies within a single file is left out."""
    networks = {}
    for part in family.parts(recipe):
        if source := models.get(f"model.{part.name}"):
            has_folder = (source.local_folder / part.name).is_dir()
            stem = part.stem if has_folder else part.stem.partition("/")[2]
            networks[part.name] = _loaded(family, source.headers(stem))
        elif part.role == "main" or not models["model.name"].file:
            networks[part.name] = _loaded(family, models["model.name"].headers(part.stem))
        else:
            networks[part.name] = Network({})
    return networks
