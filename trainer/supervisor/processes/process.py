"""The worker as its supervisor holds it: started, watched from outside, and ended with all its descendants."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from trainer.contracts.channel import Channel
from trainer.contracts.messages import Command, Reply
from trainer.errors import JobError
from trainer.host.scratch import workdir
from trainer.redact import redact

LOG_TAIL_BYTES = 1 << 16
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # for the heap; it is read only as a process starts
_NOT_FOR_WORKER = ("TRAIN_LORA_WEBHOOK_SECRET", "TRAIN_LORA_API_TOKEN", "RUNPOD_API_KEY", "RUNPOD_AI_API_KEY")
_OF_AN_OUTER_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Process:
    """A Python module run as a child, with its output kept."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], pass_fds: Sequence[int] = ()) -> None:
        """Call it from a thread that outlives the child: Linux kills the child when that thread ends."""
        withheld = (*_NOT_FOR_WORKER, *_OF_AN_OUTER_TORCHRUN)
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        workdir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=workdir()) as output:
            self._log = os.dup(output.fileno())
            weakref.finalize(self, os.close, self._log)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                # A `trainer.py` or `torch/` in the user's folder must not be imported.
                env={**HUGE_PAGES, **inherited, **environment, "PYTHONSAFEPATH": "1"},
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._usage: dict[int, tuple[float, int]] = {}

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def was_busy(self, pid: int | None = None) -> bool:
        """Whether it, or its descendant `pid`, has computed, read or written since this last said so."""
        try:
            process = psutil.Process(pid or self.pid)
            traffic = sum(process.io_counters()) if hasattr(process, "io_counters") else 0
            usage, before = (sum(process.cpu_times()[:4]), traffic), self._usage.get(process.pid, (0, 0))
        except psutil.Error:
            return False
        busy = usage[0] - before[0] >= 0.05 or usage[1] - before[1] >= 1 << 16
        if busy:
            self._usage[process.pid] = usage
        return busy

    def dump_stacks(self, pid: int | None = None) -> None:
        """Into its log. This works while the GIL is held, and wakes a stopped process for long enough."""
        size = os.fstat(self._log).st_size
        # In this order the main thread takes the signal, and so stands still while its stack is read.
        for number in (signal.SIGCONT, signal.SIGUSR2):
            with suppress(ProcessLookupError):  # it has died meanwhile
                if pid:
                    os.kill(pid, number)
                else:
                    self._process.send_signal(number)
        for _ in range(10):
            time.sleep(0.05)
            if os.fstat(self._log).st_size > size:
                time.sleep(0.05)
                break

    def kill(self) -> None:
        """Any of the processes may end by itself on the way, which is no error."""
        with suppress(psutil.Error):
            for child in [] if self.has_exited() else psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver: it cannot run again, so go on without it
            self._process.wait(5)

    def death(self, name: str = "The worker") -> JobError:
        """Why it is gone without having said so."""
        with suppress(subprocess.TimeoutExpired):  # it has closed its socket and lives on
            self._process.wait(2)
        code = self._process.returncode or 0
        if code < 0:
            return JobError("worker_killed", f"{name} was killed by signal {-code} ({signal.strsignal(-code)})")
        last_words = self.log_tail().strip().rpartition("\n")[2]
        return JobError("worker_error", f"{name} exited with code {code}. {last_words[:500]}".strip())

    def clear_log(self) -> None:
        os.ftruncate(self._log, 0)
        os.lseek(self._log, 0, os.SEEK_SET)  # the child writes at this very position

    def log_tail(self) -> str:
        start = max(os.fstat(self._log).st_size - LOG_TAIL_BYTES, 0)
        return redact(os.pread(self._log, LOG_TAIL_BYTES, start).decode(errors="replace"))


class WorkerProcess(Process):
    """A worker on its own. `Ranks` stands in for it when there are several."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            super().__init__(["trainer.worker", str(theirs.fileno())], environment, [theirs.fileno()])
        self._channel = Channel[Command, Reply](ours, Reply)

    def send(self, command: Command) -> None:
        self._channel.send(command)

    def __iter__(self) -> Iterator[Reply]:
        return iter(self._channel)

    def kill(self) -> None:
        super().kill()
        self._channel.close()
