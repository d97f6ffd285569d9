"""What an adapter method has to provide, and the part of attaching one that all methods share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from trainer.adapters.adapter import Adapter, KohyaNames
from trainer.adapters.assistant import AssistedLayer, read_assistant
from trainer.adapters.experts import ExpertStack, QuantisedStack
from trainer.adapters.lora.fused_linear import speed_up_frozen_layers
from trainer.adapters.lora.pairs import Pair
from trainer.adapters.targets import halves_of, select_targets, shortest_endings
from trainer.adapters.wrapper import Draws, is_transposed, switched_off
from trainer.compat.experts import stack_names
from trainer.errors import JobError
from trainer.files import ASSISTANT
from trainer.recipe.schema import Lora


class Adaptable(Protocol):
    """What a method needs of a model family."""

    weights: dict[str, Path]
    dtype: torch.dtype

    def load(self) -> dict[str, nn.Module]: ...

    def load_further(self) -> Iterator[tuple[str, nn.Module]]: ...

    def is_default_target(self, path: str, convolutions: bool) -> bool: ...

    def also_quantised(self, model: nn.Module) -> list[str]: ...

    def kohya_names(self, paths: Sequence[str]) -> KohyaNames: ...

    def token_spellings(self) -> Mapping[int, Sequence[int]]: ...


class AdapterMethod(ABC):
    """A job's trainable weights, on its models. Every random draw derives from `seed` and the layer's path."""

    def __init__(self, settings: Lora, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self.models: dict[str, nn.Module] = {}  # a main one first
        self.main_models: list[nn.Module] = []
        self.assistant: list[AssistedLayer] = []
        self.paths: list[str] = []  # of the adapted layers; each starts with its model's name
        self.kohya_names: KohyaNames = {}
        self.draws: Draws = []  # the step loop fills it before each forward pass in training

    def attach(
        self, base: Adaptable, place: Callable[[nn.Module], None], quantise: Callable[[nn.Module], nn.Module] | None
    ) -> None:
        """Loads the models, adapts and quantises their layers, and has `place` put each on its device."""
        self.models = base.load()
        first, *encoders = self.models
        assisted = self._read_assistant(base, first)
        for name, model in chain(list(self.models.items()), base.load_further()):
            self.models[name] = model
            if is_main := name not in encoders:
                self.main_models.append(model)
            model.requires_grad_(False).eval()  # the base model's own dropout stays off
            paths = [path for path, layer in model.named_modules() if _is_adaptable(layer)]
            stacks = [path for path in paths if isinstance(model.get_submodule(path), ExpertStack)]
            usual = [path for path in paths if base.is_default_target(f"{name}.{path}", bool(self.settings.conv_rank))]
            usual = [path for path in usual if path not in stacks]
            chosen = usual  # lora.targets is about the main model, so a text encoder always gets these
            if is_main and self.settings.targets != "auto":
                chosen = select_targets(paths, self.settings.targets, stacks)
            quantised = [*usual, *base.also_quantised(model), *stacks] if is_main and quantise else []
            if self.settings.new_tokens:
                self.add_tokens(name, model, base.token_spellings())
            self.adapt(name, model, chosen)
            self.paths += [f"{name}.{path}" for path in chosen]
            if quantise:
                _quantise_layers(model, list(dict.fromkeys(quantised)), quantise)
            for path in paths:
                if pair := assisted.get(f"{name}.{path}"):
                    self.assistant.append(layer := AssistedLayer(model.get_submodule(path), pair))
                    model.set_submodule(path, layer)
            place(model)
        for model in self.models.values():
            speed_up_frozen_layers(model)
        self.kohya_names = base.kohya_names(self.paths)

    def unassisted(self) -> AbstractContextManager[None]:
        """Within it, the models compute what the delivered adapter will, without `model.assistant_adapter`."""
        return switched_off(self.assistant)

    @abstractmethod
    def adapt(self, name: str, model: nn.Module, paths: Sequence[str]) -> None:
        """Wrap these layers of one model. As in PEFT, a wrapper keeps the frozen layer as its `base_layer`."""

    def add_tokens(self, name: str, model: nn.Module, spellings: Mapping[int, Sequence[int]]) -> None:
        """Give the model trained rows for the tokens with these ids. It is called before `adapt`."""
        raise JobError("recipe_invalid", "lora.new_tokens does not work with this kind of adapter")

    @abstractmethod
    def parameters(self) -> dict[str, nn.Parameter]:
        """In fp32, by the names that checkpoints store. Each name starts with its layer's path."""

    @abstractmethod
    def disabled(self) -> AbstractContextManager[None]:
        """Within it, the models compute what the base does."""

    @abstractmethod
    def adapter(self) -> Adapter:
        """A copy of the current weights, for export."""

    @abstractmethod
    def start_from(self, path: Path) -> None:
        """Take the weights of the file that `lora.init_from` names."""

    def _read_assistant(self, base: Adaptable, main: str) -> dict[str, Pair]:
        if ASSISTANT not in base.weights:
            return {}
        modules = self.models[main].named_modules(prefix=main)
        layers = {path: layer for path, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}
        names = base.kohya_names([path for path in layers if base.is_default_target(path, True)])
        return read_assistant(base.weights[ASSISTANT], layers, names, base.dtype)


def peft_targets(model: nn.Module, paths: Sequence[str]) -> list[str]:
    """PEFT's `target_modules` for these layers, which are not yet wrapped. Stacks of experts are left out."""
    modules = dict(model.named_modules())
    stacks = [path for path, layer in modules.items() if isinstance(layer, ExpertStack)]
    fused = [*stacks, *(f"{path}.{name}" for path, layer in modules.items() for name in stack_names(layer))]
    # Among `target_modules`, PEFT takes a name such as `up_proj` to mean the experts too.
    misread = [half for path in fused for half in halves_of(path)]
    return shortest_endings([path for path in paths if path not in stacks], [*modules, *misread])


def refuse_unused(keys: Sequence[str]) -> None:
    """Those of `lora.init_from` that no layer has taken."""
    if keys:
        problem = f"{len(keys)} tensors for layers that this recipe does not train, such as {keys[0]}"
        advice = "Check model.name, lora.targets, lora.new_tokens, lora.text_encoder and lora.conv_rank."
        raise JobError("recipe_invalid", f"lora.init_from has {problem}. {advice}")


def _is_adaptable(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | nn.Conv2d | ExpertStack) or is_transposed(layer)


def _quantise_layers(model: nn.Module, paths: Sequence[str], quantise: Callable[[nn.Module], nn.Module]) -> None:
    for path in paths:
        frozen = f"{path}.base_layer" if hasattr(model.get_submodule(path), "base_layer") else path
        layer = model.get_submodule(frozen)
        if isinstance(layer, ExpertStack):
            model.set_submodule(frozen, QuantisedStack(layer, quantise))
        elif not isinstance(layer, nn.Conv2d):
            model.set_submodule(frozen, quantise(layer))
