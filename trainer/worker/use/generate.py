"""Loads a job's model as its training did, and makes one sample with it."""

import pkgutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

from trainer.adapters.method import AdapterMethod
from trainer.adapters.registry import choose_method
from trainer.contracts.messages import Sampled
from trainer.contracts.use import Generate
from trainer.datasets.clips.video import save_sample
from trainer.datasets.frozen import Dataset
from trainer.recipe.paths import with_values
from trainer.recipe.schema import Recipe
from trainer.worker.assembly import make_family, quantise_layer
from trainer.worker.memory.card import CardMemory
from trainer.worker.runtime.device import choose_device
from trainer.worker.runtime.link import Link


def generate(request: Generate, link: Link) -> Sampled:
    spec, recipe = request.spec, Recipe.model_validate(request.spec.recipe)
    if request.adapter is None:
        recipe = with_values(recipe, {"lora.new_tokens": []})
    [prompt], train = recipe.samples.prompts, recipe.train
    device = choose_device(spec.device, spec.precision)
    if device.fault:
        link.warn("no_gpu", f"The CPU was used, since {device.fault}")
    family = make_family(spec, recipe, Dataset(Path(spec.dataset)), device, link)
    family.placement = memory = CardMemory(device.place, train, link)

    link.phase("load")
    family.prepare(recipe.samples, lambda _, make: make())
    method: AdapterMethod = pkgutil.resolve_name(choose_method(recipe.lora).implementation)(recipe.lora, train.seed)

    def move(model: nn.Module) -> None:
        model.to(device.place)

    def place(model: nn.Module) -> None:
        if model in method.main_models:
            memory.place_main(model, move)
        else:
            move(model)

    def quantise(layer: nn.Module) -> nn.Module:
        assert train.quantize
        return quantise_layer(layer, train.quantize, device, memory, link)

    method.attach(family, place, quantise if train.quantize else None)
    if request.adapter:
        method.start_from(Path(request.adapter))
    memory.pin_offloaded()

    link.phase("sample")
    with torch.no_grad(), device.autocast(), nullcontext() if request.adapter else method.disabled():
        made = memory.with_room(partial(family.generate, prompt, request.seed, recipe.samples, link.tick))
    if isinstance(made, str):
        return Sampled(spec.total_steps, prompt, text=made)
    path = save_sample(made, Path(spec.out) / "picture")
    return Sampled(spec.total_steps, prompt, path=str(path))
