"""Puts a job's model and adapter together, the same for training and for generating afterwards."""

import pkgutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor, nn

from trainer.adapters.quantise import PARTS, QuantisedLinear
from trainer.contracts.messages import WorkerSpec
from trainer.datasets.frozen import Dataset
from trainer.models.base import Family, loading
from trainer.objectives.registry import choose_objective
from trainer.recipe.schema import Recipe
from trainer.worker.memory.card import CardMemory
from trainer.worker.runtime.device import DTYPES, Device
from trainer.worker.runtime.hub import gather_model
from trainer.worker.runtime.imports import import_quickly
from trainer.worker.runtime.link import Link


def make_family(spec: WorkerSpec, recipe: Recipe, dataset: Dataset, device: Device, link: Link) -> Family:
    """Downloads the model, and loads none of it."""
    kind: type[Family] = pkgutil.resolve_name(spec.family)
    with ThreadPoolExecutor(1) as pool:
        gathering = pool.submit(gather_model, spec.model, spec.weights, kind.spec.hub_files, link)
        import_quickly(*kind.libraries)
    folder, weights = gathering.result()
    with loading("the scheduler"):
        objective = choose_objective(kind.spec.predicts, recipe.train)(folder, recipe.train)
    return kind(
        folder,
        weights,
        objective,
        recipe.data,
        recipe.train,
        tune_text=recipe.lora.text_encoder,
        device=device.place,
        dtype=DTYPES[device.precision],
        has_dropout=recipe.lora.dropout > 0,
        new_tokens=recipe.lora.new_tokens,
        edition=spec.edition,
        dataset=dataset,
    )


def quantise_layer(
    layer: nn.Module,
    kind: str,
    device: Device,
    memory: CardMemory,
    link: Link,
    known: Mapping[str, Tensor] | None = None,
) -> nn.Module:
    link.tick(warming=True)
    quantised = QuantisedLinear(layer, kind, device.place, known)
    place = device.place if memory.has_room_for_weights() else "cpu"
    for name in PARTS:
        part = quantised.get_parameter(name)
        part.data = part.data.to(place)
    return quantised
