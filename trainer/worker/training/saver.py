"""Decides when to checkpoint, and writes the file behind the training."""

import threading
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from trainer.clock import SYSTEM, Clock
from trainer.contracts.messages import CheckpointWritten
from trainer.errors import JobError
from trainer.files import replacing, sha256_file
from trainer.recipe.schema import Checkpoint
from trainer.worker.runtime.link import Link
from trainer.worker.training.snapshot import Snapshot
from trainer.worker.training.state import State


class Saver:
    """Writes checkpoints on a thread, one at a time. A newer snapshot replaces any that is still waiting."""

    def __init__(self, settings: Checkpoint, step: int, folder: Path, link: Link, clock: Clock = SYSTEM) -> None:
        self._settings, self._folder, self._link, self._clock = settings, folder, link, clock
        self._step, self._time = step, clock.now()
        self._lock = threading.Lock()
        self._waiting: Snapshot | None = None
        self._scheduled = False  # the waiting snapshot, or one that it replaced, was due by the recipe's intervals
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

    def save_if_due(self, state: State) -> None:
        """By the recipe's intervals, or because the supervisor has asked."""
        if self._error:
            raise self._error
        if state.counters.bad_steps:
            return
        steps, seconds = self._settings.every_steps, self._settings.every_seconds
        by_steps = steps is not None and state.step % steps == 0
        by_time = seconds is not None and seconds != "auto" and self._clock.now() - self._time >= seconds
        if by_steps or by_time:
            self._time = self._clock.now()
            self.save(state, scheduled=True)
        elif self._link.save_wanted.is_set():
            self.save(state)

    def save(self, state: State, scheduled: bool = False) -> None:
        if state.step == self._step or self._link.rank:  # all ranks hold the same
            return
        self._link.save_wanted.clear()
        snapshot, self._step = state.snapshot(), state.step
        with self._lock:
            self._waiting = snapshot
            self._scheduled |= scheduled
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_waiting, daemon=True)
                self._writer.start()

    def flush(self) -> None:
        if writer := self._writer:
            self._link.tick(warming=True)
            writer.join()
        if self._error:
            raise self._error

    def _write_waiting(self) -> None:
        while True:
            with self._lock:
                snapshot, self._waiting = self._waiting, None
                scheduled, self._scheduled = self._scheduled, False
                if snapshot is None:
                    self._writer = None
                    return
            try:
                self._write(snapshot, scheduled)
            except Exception as error:  # raised in the training thread, at its next step
                self._error = error

    def _write(self, snapshot: Snapshot, scheduled: bool) -> None:
        # As arrays: torch's writer first searches the tensors for shared memory, which takes a third of its time.
        arrays = {name: numpy.asarray(tensor.numpy(), order="C") for name, tensor in snapshot.tensors.result().items()}
        if not all(numpy.isfinite(array).all() for array in arrays.values()):
            raise JobError("non_finite", f"The adapter or optimiser holds NaN or infinity at step {snapshot.step}")
        path = self._folder / f"{snapshot.step:09d}.safetensors"
        with replacing(path) as partial:
            save_file(arrays, partial, snapshot.metadata)
        sha256, size = sha256_file(path), path.stat().st_size
        self._link.send(CheckpointWritten(snapshot.step, str(path), sha256, size, snapshot.pause_seconds, scheduled))
