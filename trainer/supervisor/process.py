"""The worker as its supervisor holds it: started, watched from outside, and ended with all its descendants."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.errors import JobError
from trainer.protocol import Channel
from trainer.redact import redact

LOG_TAIL_BYTES = 1 << 16
_NOT_FOR_WORKER = ("TRAIN_LORA_WEBHOOK_SECRET", "TRAIN_LORA_API_TOKEN")


class WorkerProcess:
    def __init__(self, log: Path) -> None:
        """Call it from a thread that outlives the worker: Linux kills the worker when that thread ends."""
        ours, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_WORKER}
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                # -P: a `trainer.py` or `torch/` in the user's folder must not be imported.
                [sys.executable, "-P", "-u", "-m", "trainer.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.pid, self.channel, self._log = self._process.pid, Channel(ours), log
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
        size = self._log.stat().st_size if self._log.exists() else None
        # In this order the main thread takes the signal, and so stands still while its stack is read.
        self._process.send_signal(signal.SIGCONT)
        self._process.send_signal(signal.SIGUSR2)
        for _ in range(10):
            time.sleep(0.05)
            if size is None or self._log.stat().st_size > size:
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
        try:
            with self._log.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
                return redact(file.read().decode(errors="replace"))
        except OSError:
            return ""
