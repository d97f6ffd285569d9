"""The worker as its supervisor holds it: started, watched from outside, and ended with all its descendants."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress

import psutil

from trainer.errors import JobError
from trainer.host.scratch import workdir
from trainer.protocol import Channel
from trainer.redact import redact

LOG_TAIL_BYTES = 1 << 16
_NOT_FOR_WORKER = ("TRAIN_LORA_WEBHOOK_SECRET", "TRAIN_LORA_API_TOKEN", "RUNPOD_API_KEY", "RUNPOD_AI_API_KEY")


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """Call it from a thread that outlives the worker: Linux kills the worker when that thread ends."""
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_WORKER}
        workdir().mkdir(parents=True, exist_ok=True)
        with theirs, tempfile.TemporaryFile(dir=workdir()) as output:
            self._log = os.dup(output.fileno())
            weakref.finalize(self, os.close, self._log)
            self._process = subprocess.Popen(
                # -P: a `trainer.py` or `torch/` in the user's folder must not be imported.
                [sys.executable, "-P", "-u", "-m", "trainer.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**inherited, **environment},
                start_new_session=True,
            )
        self.pid, self.channel = self._process.pid, Channel(ours)
        self._usage = (0.0, 0)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def was_busy(self) -> bool:
        """Whether it has computed, read or written since this last said so."""
        try:
            process = psutil.Process(self.pid)
            traffic = sum(process.io_counters()) if hasattr(process, "io_counters") else 0
            usage = (sum(process.cpu_times()[:4]), traffic)
        except psutil.Error:
            return False
        busy = usage[0] - self._usage[0] >= 0.05 or usage[1] - self._usage[1] >= 1 << 16
        if busy:
            self._usage = usage
        return busy

    def dump_stacks(self) -> None:
        """Into its log. This works while the GIL is held, and wakes a stopped process for long enough."""
        size = os.fstat(self._log).st_size
        # In this order the main thread takes the signal, and so stands still while its stack is read.
        self._process.send_signal(signal.SIGCONT)
        self._process.send_signal(signal.SIGUSR2)
        for _ in range(10):
            time.sleep(0.05)
            if os.fstat(self._log).st_size > size:
                time.sleep(0.05)
                break

    def kill(self) -> None:
        with suppress(psutil.Error):
            for child in [] if self.has_exited() else psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver: it cannot run again, so go on without it
            self._process.wait(5)
        self.channel.close()

    def death(self) -> JobError:
        """Why it is gone without having said so."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode or 0
        if code < 0:
            return JobError("worker_killed", f"The worker was killed by signal {-code} ({signal.strsignal(-code)})")
        last_words = self.log_tail().strip().rpartition("\n")[2]
        return JobError("worker_error", f"The worker exited with code {code}. {last_words[:500]}".strip())

    def log_tail(self) -> str:
        start = max(os.fstat(self._log).st_size - LOG_TAIL_BYTES, 0)
        return redact(os.pread(self._log, LOG_TAIL_BYTES, start).decode(errors="replace"))
