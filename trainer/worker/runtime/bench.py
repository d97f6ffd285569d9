"""Measures the host. Every part runs for a fixed time, so a slow host takes no longer to measure."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from trainer.contracts.host_report import Report
from trainer.host.cpu import cpu_name
from trainer.host.nvml import read_card
from trainer.worker.runtime.device import DTYPES, Device

GB = 1e9
MATMULS = {"cuda": (4096, 8, 1.0), "mps": (2048, 2, 0.8), "cpu": (512, 1, 0.7)}  # size, calls in a burst, seconds
GLANCE_SHARE = {"cuda": 0.12, "mps": 0.12, "cpu": 0.05}  # of those seconds; a GPU must first raise its clock
COPIED_FLOATS = {"cuda": 64 << 20, "mps": 8 << 20, "cpu": 8 << 20}


def benchmark(device: Device, cores: int, scratch: str, is_glance: bool = False) -> Report:
    """A glance has no speeds but that of products."""
    began, where = time.monotonic(), device.place
    figures = _describe(where)
    full = where.type == "cuda" and figures["free_memory_gb"] < 1  # measuring would only run out of memory
    if not full:
        figures |= _matmul(where, DTYPES[device.precision], figures.get("gpu_uuid"), is_glance)
    if not (full or is_glance):
        figures |= _transfers(where)
    if where.type == "cuda":
        torch.cuda.empty_cache()
    figures |= {"free_disk_gb": shutil.disk_usage(scratch).free / GB} if is_glance else _disk(scratch)
    return Report(
        kind=where.type,
        precision=device.precision,
        cores=cores,
        threads=torch.get_num_threads(),
        fault=device.fault or ("less than 1 GB of GPU memory is free" if full else None),
        **figures,
        seconds=round(time.monotonic() - began, 2),
    )


def _describe(where: torch.device) -> dict[str, Any]:
    if where.type == "cuda":
        torch.cuda.empty_cache()
        card = torch.cuda.get_device_properties(where)
        free, total = torch.cuda.mem_get_info(where)
        memory = {"free_memory_gb": free / GB, "total_memory_gb": total / GB}
        return {"device": card.name, "gpu_uuid": f"GPU-{card.uuid}", **memory}
    if where.type == "mps":
        limit = torch.mps.recommended_max_memory() / GB
        return {"device": f"Apple GPU ({cpu_name()})", "free_memory_gb": limit, "total_memory_gb": limit}
    return {"device": cpu_name()}


def _rate(work: Callable[[], object], where: torch.device, seconds: float, burst: int = 1) -> float:
    """Calls a second, as the mean over the whole time: a best-of would hide throttling and noisy neighbours."""
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in range(burst):
            work()
        if where.type != "cpu":
            torch.accelerator.synchronize()
        calls += burst
    return calls / elapsed


def _matmul(where: torch.device, dtype: torch.dtype, uuid: str | None, is_glance: bool) -> dict[str, Any]:
    size, burst, seconds = MATMULS[where.type]
    if is_glance:
        seconds *= GLANCE_SHARE[where.type]
    generator = torch.Generator(where).manual_seed(0)
    left, right = torch.randn(2, size, size, device=where, generator=generator).to(dtype)
    first = left @ right
    last = torch.empty_like(first)

    def multiply() -> None:
        torch.mm(left, right, out=last)

    _rate(multiply, where, seconds / 5, burst)
    tflops = _rate(multiply, where, seconds, burst) * 2 * size**3 / 1e12
    for _ in range(8 * burst if uuid else 0):  # still queued while the card is read
        multiply()
    card = read_card(uuid) if uuid else {}
    return {"tflops": tflops, "correct": is_product(left, right, last) and torch.equal(first, last), "nvml": card}


def is_product(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> bool:
    """Recomputes a grid of entries on the CPU in double precision."""
    stride = len(left) // 32
    expected = left[::stride].cpu().double() @ right[:, ::stride].cpu().double()
    error = (product[::stride, ::stride].cpu().double() - expected).abs().max()
    return bool(error < 0.02 * expected.abs().max())


def _transfers(where: torch.device) -> dict[str, float]:
    source, target = torch.ones(2, COPIED_FLOATS[where.type], device=where)
    figures = {"memory_gb_per_second": _rate(lambda: target.copy_(source), where, 0.1) * 2 * source.nbytes / GB}
    tiny = torch.zeros(1, device=where)
    figures["launches_per_second"] = _rate(lambda: tiny.add_(1), where, 0.1, burst=500)
    if where.type != "cpu":
        host = torch.ones(8 << 20, pin_memory=where.type == "cuda")
        figures["copy_gb_per_second"] = _rate(lambda: target[: len(host)].copy_(host), where, 0.1) * host.nbytes / GB
    return figures


def _disk(scratch: str) -> dict[str, float]:
    free, block = shutil.disk_usage(scratch).free, os.urandom(1 << 20)
    with tempfile.TemporaryFile(dir=scratch, buffering=0) as file:
        began = time.perf_counter()
        while file.tell() < min(free // 2, 32 << 20) and time.perf_counter() - began < 0.05:
            file.write(block * 2)
            os.fsync(file.fileno())
        return {"free_disk_gb": free / GB, "disk_mb_per_second": file.tell() / 1e6 / (time.perf_counter() - began)}
