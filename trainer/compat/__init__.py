"""Every use of what a library does not promise to keep: private names, and the text of errors.

tests/contract/test_compat.py holds each to the installed release, and tests/serving/test_outcomes.py RunPod's.
Libraries are imported only where they are used.
"""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from trainer.errors import describe

if TYPE_CHECKING:
    from torch import Tensor, nn

TORCH_COMPILER = "torch._dynamo"  # slow to import, and the first optimiser that is made imports it

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")
_DEVICE_FAULT = ("cuda error", "cuda driver error", "cublas_status", "cudnn_status", "cudnn error", "acceleratorerror")
_BAD_WEIGHTS = ("Safetensor", "SingleFile", "mismatch")


def is_out_of_memory(error: BaseException) -> bool:
    text = describe(error).lower()
    return text.startswith(("outofmemoryerror", "memoryerror")) or any(sign in text for sign in _OUT_OF_MEMORY)


def is_device_fault(error: BaseException) -> bool:
    """A device-side assert is not one: it is the program's own fault, such as a token outside the vocabulary."""
    text = describe(error).lower()
    return any(sign in text for sign in _DEVICE_FAULT) and "device-side assert" not in text


def is_about_bad_weights(error: BaseException) -> bool:
    return any(sign in describe(error) for sign in _BAD_WEIGHTS)


def has_onednn_linear() -> bool:
    import torch

    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: "Tensor", weight: "Tensor", bias: "Tensor | None") -> "Tensor":
    import torch

    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def compile_for_any_shape(most_variants: int) -> None:
    """Raises the limit on recompiling, and keeps torch from assuming that two sizes which were equal stay so."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.recompile_limit = config.accumulated_recompile_limit = most_variants
    shapes.use_duck_shape = False


def before_each_compilation(action: Callable[[], None]) -> None:
    """Of a new shape or a backward pass, too. It takes the place of an earlier action."""
    from torch._dynamo import callback_handler

    callback_handler.start_callbacks[:] = [lambda _: action()]


def block_class_names(model: Any) -> Collection[str]:
    """Of the blocks that a diffusers or transformers model repeats."""
    return getattr(model, "_repeated_blocks", None) or model._no_split_modules or ()


def blocks_of(model: Any) -> "list[nn.Module]":
    """The outermost of those blocks, also once FSDP has given each a subclass."""
    names, blocks = set(block_class_names(model)), list[Any]()

    def search(module: "nn.Module") -> None:
        for child in module.children():
            if not names.intersection(kind.__name__ for kind in type(child).__mro__):
                search(child)
            elif child not in blocks:
                blocks.append(child)

    search(model)
    return blocks


def enable_activation_checkpointing(model: Any) -> None:
    """Of a transformers model. Release 5.17 has only the name that later ones deprecate."""
    import torch

    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
        return
    model.gradient_checkpointing_enable()
    recomputing = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]

    def train_only_with_gradients(*_: Any) -> None:
        """In training mode its blocks drop the cache, and generate each token without those before it."""
        for module in recomputing:
            module.training = torch.is_grad_enabled()

    model.register_forward_pre_hook(train_only_with_gradients)


def attention_implementation(model: Any) -> str:
    """The name of the attention function that a transformers model calls."""
    return model.config._attn_implementation


def clip_from_original(kind: Any, tensors: dict[str, "Tensor"], **options: Any) -> Any | None:
    """A CLIP encoder of this class, if the tensors hold one under a single-file checkpoint's names."""
    from diffusers.loaders import single_file_utils

    if not single_file_utils.is_clip_model_in_single_file(kind, tensors):
        return None
    return single_file_utils.create_diffusers_clip_model_from_ldm(kind, tensors, **options)


def t5_from_original(tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """T5's tensors under transformers' names, whether or not they lie within a single-file checkpoint."""
    from diffusers.loaders import single_file_utils

    if not single_file_utils.is_t5_in_single_file(tensors):
        return tensors
    return single_file_utils.convert_sd3_t5_checkpoint_to_diffusers(tensors)


def vae_from_original(tensors: dict[str, "Tensor"], config: dict[str, Any]) -> dict[str, "Tensor"]:
    """The encoder and decoder of an image VAE, from the names of its own code to diffusers'."""
    from diffusers.loaders import single_file_utils

    return single_file_utils.convert_ldm_vae_checkpoint(tensors, config)
