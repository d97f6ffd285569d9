"""Runs one trainer as a process, and times it from outside by the events that it prints."""

import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from itertools import pairwise
from statistics import mean

import psutil
import torch


class Run:
    def __init__(self, command, environment=(), kill_after=None):
        self.events, self._peaks, self.cpu_seconds = [], {}, []
        self.card_gigabytes, self._card_before = 0.0, _card_gigabytes()
        began = time.monotonic()
        with tempfile.TemporaryFile() as log:
            self._process = psutil.Popen(
                list(map(str, command)), env=os.environ | dict(environment), stdout=subprocess.PIPE, stderr=log
            )
            killer = threading.Timer(kill_after or 86400, self._kill)
            killer.start()
            for line in self._process.stdout:
                if line.startswith(b'{"type"') and line.endswith(b"\n"):
                    self.events.append((time.monotonic() - began, event := json.loads(line)))
                    if event["type"] == "job.progress":
                        self._look()
            self.finished, self.seconds = self._process.wait() == 0, time.monotonic() - began
            killer.cancel()
            if not self.finished and self.seconds < (kill_after or 86400):
                log.seek(0)
                raise RuntimeError(
                    f"{command} failed: {self.events[-1:]}\n{log.read()[-3000:].decode(errors='replace')}"
                )

    def times(self, name):
        return [at for at, event in self.events if event["type"] == f"job.{name}"]

    def values(self, name, field):
        return [
            event["data"][field]
            for _, event in self.events
            if event["type"] == f"job.{name}" and field in event["data"]
        ]

    @property
    def first_step(self):
        return self.times("progress")[0]

    @property
    def ready(self):
        return self.times("started")[0]

    @property
    def training(self):
        return self.times("progress")[-1] - self.times("started")[0]

    @property
    def per_step(self):
        """Without the first three, which warm up."""
        times = self.times("progress")[2:]
        return (times[-1] - times[0]) / (len(times) - 1)

    @property
    def lost_to_checkpoints(self):
        """The share of the time by which equal steps ran longer in the two seconds before a checkpoint was stored.
        Unlike a comparison of two runs, this holds while the machine's speed drifts."""
        steps, stored = list(pairwise(self.times("progress"))), self.times("checkpoint")
        calm = [end - start for start, end in steps if not any(start < at < end + 2 for at in stored)]
        return 1 - mean(calm) / mean(end - start for start, end in steps)

    @property
    def gigabytes(self):
        """Each process's own peak of resident memory, summed."""
        return sum(self._peaks.values()) / 1e6

    def _look(self):
        self.card_gigabytes = max(self.card_gigabytes, _card_gigabytes() - self._card_before)
        with suppress(psutil.Error, OSError, StopIteration):
            self.cpu_seconds.append(sum(self._process.cpu_times()[:2]))
            for process in (self._process, *self._process.children()):
                with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
                    self._peaks[process.pid] = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    def _kill(self):
        for process in (*self._process.children(recursive=True), self._process):
            with suppress(psutil.Error):
                process.kill()


def _card_gigabytes():
    """What the driver has handed out, so with the context and whatever torch holds in reserve."""
    return torch.cuda.device_memory_used() / 1e9 if torch.cuda.is_available() else 0.0
