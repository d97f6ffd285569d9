"""Names for this worker, its host and its process."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def worker_id() -> str:
    return os.environ.get("TRAIN_LORA_WORKER_ID") or os.environ.get("RUNPOD_POD_ID") or socket.gethostname()


def identity(gpu_uuid: str | None = None) -> dict[str, str]:
    """The names under which the ledger knows this machine, by kind."""
    if stand_in := os.environ.get("TRAIN_LORA_WORKER_ID"):
        names: dict[str, str | None] = {"worker": stand_in, "gpu": gpu_uuid and stand_in, "host": stand_in}
    else:
        # RunPod gives "<pod>-<host>": only the end is the same for the next pod on this machine.
        pod_host = os.environ.get("RUNPOD_POD_HOSTNAME", "").removeprefix(f"{worker_id()}-")
        host = os.environ.get("TRAIN_LORA_HOST_ID") or pod_host or socket.gethostname()
        names = {"worker": worker_id(), "gpu": gpu_uuid, "host": host}
    names["datacenter"] = os.environ.get("TRAIN_LORA_DATACENTER") or os.environ.get("RUNPOD_DC_ID")
    return {kind: name for kind, name in names.items() if name}


def this_process() -> dict[str, Any]:
    return {"space": _pid_space(), "pid": os.getpid(), "started": _started(psutil.Process())}


def is_dead(process: dict[str, Any]) -> bool:
    """True only with proof: the process was in our own process table, and is there no more."""
    if not process or process["space"] != _pid_space():
        return False
    try:
        found = psutil.Process(process["pid"])
        return found.status() == psutil.STATUS_ZOMBIE or abs(_started(found) - process["started"]) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _started(process: psutil.Process) -> float:
    """Seconds after boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _pid_space() -> str:
    parts = [worker_id(), socket.gethostname()]
    with suppress(OSError):  # Linux only; it tells containers with one host name apart
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            str(Path("/proc/self/ns/pid").readlink()),
        ]
    return " ".join(parts)
