"""The adapter methods. Nothing here imports torch."""

from trainer.adapters.lora.spec import LoraSpec
from trainer.adapters.lycoris.spec import LohaSpec, LokrSpec
from trainer.adapters.spec import MethodSpec
from trainer.recipe.schema import Lora

# A job gets the first that is chosen, so plain LoRA stands last.
METHODS: list[MethodSpec] = [
    LokrSpec(),
    LohaSpec(),
    LoraSpec(),
]


def choose_method(settings: Lora) -> MethodSpec:
    return next(method for method in METHODS if method.is_chosen(settings))
