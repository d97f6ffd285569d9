"""Puts the card behind `torch.cuda`."""

import ctypes
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch
import torch._dynamo  # it must have seen a machine without CUDA

from tests.support.card import CONTEXT_BYTES, hollow, kernels, streams
from tests.support.card.counts import counts
from tests.support.card.memory import card_memory, load_hooks

with suppress(ModuleNotFoundError):  # an extra, which must have seen the same
    import bitsandbytes  # noqa: F401

NAME = "Stand-in"


class Card:
    """There is one in a process. `memory` and `counts` say what it has been through."""

    def __init__(self, gib, is_hollow):
        self.memory, self.counts = card_memory(), counts
        self.resize(gib)
        self.memory.poisons = not is_hollow
        _libraries.append(kernels.register(hollow.HollowKernel if is_hollow else kernels.Kernel))
        if is_hollow:
            _libraries.append(hollow.leave_large_host_tensors_unwritten())
        vars(torch.cuda).update(_FIXED_ANSWERS | _STREAMS | self._memory_functions())
        torch.accelerator.synchronize = lambda *_: streams.synchronize()  # dynamo refuses one function under two names
        torch.Tensor.record_stream = streams.record_stream
        torch.UntypedStorage.resize_ = _resize_storage
        torch.autograd.set_multithreading_enabled(False)

    def resize(self, gib):
        self.total = int(gib * 2**30)
        self.memory.capacity = self.total - CONTEXT_BYTES

    def take_peak(self):
        """The most bytes that tensors took since the last call."""
        peak, self.memory.peak = self.memory.peak, self.memory.used
        return peak

    def _memory_functions(self):
        memory = self.memory

        def limit(fraction, device=None):
            memory.capacity = min(int(fraction * self.total), self.total - CONTEXT_BYTES)

        def reset_peak(device=None):
            memory.peak_since_reset = memory.used

        def properties(device=None):
            design = {"major": 8, "minor": 9, "multi_processor_count": 128}  # an RTX 4090's
            design |= {"memory_clock_rate": 10_501_000, "memory_bus_width": 384}
            return SimpleNamespace(name=NAME, uuid="stand-in", total_memory=self.total, **design)

        return {
            "mem_get_info": lambda device=None: (self.total - CONTEXT_BYTES - memory.used, self.total),
            "memory_allocated": lambda device=None: memory.used,
            "memory_reserved": lambda device=None: memory.used,
            "max_memory_allocated": lambda device=None: memory.peak_since_reset,
            "max_memory_reserved": lambda device=None: memory.peak_since_reset,
            "reset_peak_memory_stats": reset_peak,
            "set_per_process_memory_fraction": limit,
            "get_device_properties": properties,
        }


def _always(answer):
    return lambda *_, **__: answer


def _resize_storage(storage, size):
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    whole = kernels.allocate([0], [1], torch.uint8).set_(storage)
    torch.ops.card.resize_storage(whole, size)
    streams.note_resize(storage)
    return storage


def _pin(address, size, flags):
    load_hooks().card_pin(ctypes.c_void_p(address), ctypes.c_int64(size))
    return 0


def _unpin(address):
    load_hooks().card_unpin(ctypes.c_void_p(address))
    return 0


_libraries = []  # their kernels last as long as they do

# The card draws from the CPU's generator, which is seeded and restored wherever CUDA's is.
_IDLE = ("_lazy_init", "init", "set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state")
_FIXED_ANSWERS = dict.fromkeys(_IDLE, _always(None)) | {
    "is_available": _always(True),
    "is_initialized": _always(True),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "device_count": _always(1),
    "current_device": _always(0),
    "device": _always(nullcontext()),
    "get_device_name": _always(NAME),
    "get_device_capability": _always((8, 9)),
    "get_rng_state": _always(torch.zeros(1)),
    "cudart": _always(SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=_unpin)),
}
_STREAMS = {
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "current_stream": streams.current_stream,
    "default_stream": _always(streams.DEFAULT),
    "synchronize": streams.synchronize,
}
