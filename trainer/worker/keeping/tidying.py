"""Returns a worker's process to the state in which a job found it."""

import gc
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch

from trainer.worker.runtime.device import Device
from trainer.worker.runtime.environment import return_freed_memory

_CACHED_FUNCTION = type(lru_cache(len))
# Whose caches may hold a job's tensors or modules. Others, such as torch's, also serve to do something only once.
_CACHING_JOBS = ("trainer.", "diffusers.models.", "transformers.models.")


class NotAsBefore(Exception):
    """The job has left something behind, so the process must end."""


@contextmanager
def settings_restored(device: Device) -> Iterator[None]:
    """Those that we change are set back. A change in any other raises."""
    environment, before = dict(os.environ), _settings()
    with torch.random.fork_rng([device.place] if device.place.type == "cuda" else []):
        yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    if torch.are_deterministic_algorithms_enabled() != before["deterministic"]:
        torch.use_deterministic_algorithms(bool(before["deterministic"]))
    torch.utils.deterministic.fill_uninitialized_memory = before["fills memory"]  # type: ignore[attr-defined]
    if changed := [name for name, value in _settings().items() if value != before[name]]:
        raise NotAsBefore(f"The job has changed torch's settings: {', '.join(changed)}")


def free_the_job(its_objects: Collection[object]) -> None:
    """`its_objects` holds them weakly. Any that lives on may hold memory, files or the job's data."""
    gc.unfreeze()  # `import_quickly` has hidden some of the job's objects from the collector
    _empty_caches()
    gc.collect()
    gc.freeze()
    if its_objects:
        raise NotAsBefore(f"A {type(next(iter(its_objects))).__name__} has outlived its job")
    torch.cuda.empty_cache()
    return_freed_memory()


def _empty_caches() -> None:
    """Those of methods too: Qwen-Image's position tables are cached under the module that made them."""
    for cached in [value for value in gc.get_objects() if type(value) is _CACHED_FUNCTION]:
        if str(cached.__module__).startswith(_CACHING_JOBS):
            cached.cache_clear()


def _settings() -> dict[str, object]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fills memory": torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        "default type": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "gradients": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "precision of products": torch.get_float32_matmul_precision(),
        "cuDNN": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        "oneDNN": torch.backends.mkldnn.enabled,
        "attention": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    }
