"""What a worker that outlasts its job needs of the libraries' private names."""

import torch
from torch import Tensor

MAY_SWAP_DATA = "_has_compatible_shallow_copy_type"  # the function with which `Module.to` compares two tensors' kinds


def writes_to(tensor: Tensor) -> int:
    """A count that rises with each change in place, through this tensor or a view of it."""
    return tensor._version


def return_pinned_memory() -> None:
    """torch keeps the pinned memory that is freed, where the system cannot have it."""
    if torch.version.cuda:
        torch._C._host_emptyCache()


def prepare_loading() -> None:
    """The first `from_pretrained` of a process would compile a thousand patterns, for every architecture's names."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
