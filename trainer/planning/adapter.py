"""Which layers get the adapter, the shapes that it trains, and the size of its checkpoints."""

import math
from collections.abc import Sequence

from trainer.adapters.peft_rules import takes_adapter
from trainer.adapters.registry import choose_method
from trainer.adapters.targets import matching
from trainer.contracts.editions import FIRST_EDITION
from trainer.models.spec import Shapes
from trainer.planning.subject import Subject
from trainer.recipe.schema import Recipe, Train

Shape = tuple[int, ...]

HEADER_BYTES = 150  # for each tensor's name, shape and offsets
SMALLEST_IN_8_BITS = 4096  # bitsandbytes keeps the state of a smaller tensor in fp32
# Weights of two or more dimensions that are no linear or convolution layer once the model is loaded.
_NOT_LAYERS = ("embed_tokens", "embed_in", "embeddings", "embed_positions", "wte", "wpe", ".experts.")


def layers_in(shapes: Shapes) -> Shapes:
    """By their paths."""
    return {
        key.removesuffix(".weight"): shape
        for key, shape in shapes.items()
        if key.endswith(".weight") and len(shape) in (2, 4) and not any(part in key for part in _NOT_LAYERS)
    }


def adapted_layers(subject: Subject, name: str, shapes: Shapes) -> Shapes:
    """Of the model of this name, which is laid out as its library loads it."""
    family, lora, layers = subject.family, subject.recipe.lora, layers_in(shapes)
    models = list(family.adapted_models(subject.recipe))
    is_main = any(part.name == name and part.role == "main" for part in family.parts(subject.recipe))
    if is_main and lora.targets != "auto":
        stacks = subject.expert_stacks if subject.can_change_experts else {}
        layers = {**layers, **stacks}
        return {path: layers[path] for path in matching(list(layers), lora.targets, stacks)}

    def is_target(path: str) -> bool:
        is_loadable = subject.edition == FIRST_EDITION or takes_adapter(subject.model_type, path)
        return name in models and is_loadable and family.is_default_target(f"{name}.{path}", bool(lora.conv_rank))

    return {path: shape for path, shape in layers.items() if is_target(path)}


def token_shapes(subject: Subject) -> list[Shape]:
    """The rows of `lora.new_tokens` in the embedding, and in the head if it is not tied to that."""
    if not (count := len(set(subject.recipe.lora.new_tokens))):
        return []
    has_own_head = any(key.endswith(("lm_head.weight", "embed_out.weight")) for key in subject.main.tensors)
    return [(count, subject.main.vocabulary[1])] * (1 + has_own_head)


def parameter_shapes(layers: Shapes, recipe: Recipe) -> list[Shape]:
    method = choose_method(recipe.lora)
    return [shape for weight in layers.values() for shape in method.parameter_shapes(weight, recipe.lora)]


def checkpoint_bytes(shapes: Sequence[Shape], train: Train) -> int:
    return sum(size + HEADER_BYTES for shape in shapes for size in _saved_sizes(shape, train))


def _saved_sizes(shape: Shape, train: Train) -> list[int]:
    """In bytes, each tensor that a checkpoint holds for one parameter."""
    count = math.prod(shape)
    whole = 4 * count
    sizes = [whole]
    if train.ema_decay:
        sizes.append(whole)
    if train.patience or train.keep_best:  # the best weights so far
        sizes.append(whole)
    match train.optimizer:
        case "prodigy":
            return [*sizes, whole, whole, whole, whole]
        case "adafactor" if len(shape) > 1:  # the means over each of the last two dimensions, and one number
            return [*sizes, whole // shape[-1], whole // shape[-2], 4]
        case "adafactor":
            return [*sizes, whole, 4]
        case "adamw8bit" if count >= SMALLEST_IN_8_BITS:  # each moment has a scale for each block, and a code table
            return [*sizes, *[count, 4 * math.ceil(count / 256), 1024] * 2]
    return [*sizes, whole, whole, 4]
