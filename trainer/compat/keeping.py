"""What a worker that outlasts its job needs of torch's private names."""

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
