"""`python -m trainer.worker FD`: set the process up, then do as the supervisor says."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress

from trainer.host.cpu import offered_cores, thread_count
from trainer.protocol import Channel
from trainer.worker.faults import classify
from trainer.worker.imports import import_quickly
from trainer.worker.link import Link, Stopped

PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # works even while the GIL is held; elsewhere the closed socket ends us
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    link = Link(Channel(connection))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):  # Slurm and systemd signal every process
        signal.signal(number, lambda *_: link.stop.set())
    link.listen(on_gone=lambda: os.killpg(0, signal.SIGKILL))

    cores = offered_cores()
    _configure(thread_count(cores))
    try:
        import_quickly("trainer.worker.commands").serve(link, cores)
    except Stopped:
        link.send("stopped")
    except BaseException as error:
        with suppress(Exception):  # the log may be on the disk that is full
            traceback.print_exc()
        fault = classify(error)
        link.send("error", code=fault.code, message=fault.message)


def _configure(threads: int) -> None:
    """Settings that libraries read once, as they are imported."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    for name, value in {
        "MKL_NUM_THREADS": str(threads),
        "RAYON_NUM_THREADS": str(threads),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace
        "PYTORCH_ENABLE_MPS_FALLBACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }.items():
        os.environ.setdefault(name, value)


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(1)  # no thread or exit handler may keep a finished worker alive
