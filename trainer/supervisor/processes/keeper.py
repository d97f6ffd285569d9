"""A worker between two jobs, with the base of the first still loaded."""

import logging
import threading

from trainer.clock import SYSTEM
from trainer.contracts.messages import Failed, Keep, Kept
from trainer.files import ASSISTANT
from trainer.recipe.paths import shown_inputs
from trainer.recipe.rules import MODEL_KEYS
from trainer.recipe.schema import Recipe
from trainer.supervisor.processes.process import WorkerProcess
from trainer.threads import finishes_within, in_background

TIDY_SECONDS = 30.0  # that the next job waits for a worker to check its base and free the last job's memory

log = logging.getLogger(__name__)


class Keeper:
    """It ends the worker if that does not get ready, or is idle for too long."""

    def __init__(self, worker: WorkerProcess, recipe: Recipe, idle_seconds: float) -> None:
        self._worker: WorkerProcess | None = worker
        self._base, self._is_ready, self._ready_by = _base_of(recipe), False, SYSTEM.now() + TIDY_SECONDS
        self._lock = threading.Lock()
        self._expiry = threading.Timer(min(idle_seconds, threading.TIMEOUT_MAX), self.take, [None])
        self._expiry.daemon = True
        self._expiry.start()
        self._asking = in_background("Keeping the worker", lambda: self._ask(worker))

    def wait(self, recipe: Recipe, stop: threading.Event) -> None:
        while self._suits(recipe) and SYSTEM.now() < self._ready_by and not stop.is_set():
            if finishes_within(self._asking, 0.1):
                return

    def take(self, recipe: Recipe | None) -> WorkerProcess | None:
        """The worker, if it is ready and has this recipe's base. Otherwise it has ended when this returns."""
        self._expiry.cancel()
        with self._lock:
            worker, self._worker = self._worker, None
            if worker and recipe and self._is_ready and self._suits(recipe) and not worker.has_exited():
                worker.clear_log()
                return worker
            if worker:
                worker.kill()
        return None

    def _suits(self, recipe: Recipe) -> bool:
        """A captioner runs in a process of its own, for which a kept base would not make way."""
        return _base_of(recipe) == self._base and not recipe.data.autocaption

    def _ask(self, worker: WorkerProcess) -> None:
        worker.send(Keep())
        reply = next(iter(worker), None)
        self._is_ready = isinstance(reply, Kept)
        if isinstance(reply, Failed):
            log.warning("The next job will load its base model anew. %s", reply.message)
        if not self._is_ready:
            self.take(None)


def _base_of(recipe: Recipe) -> list[object]:
    """What the recipe tells of it. The worker compares the files themselves."""
    inputs, train = shown_inputs(recipe), recipe.train
    places = [inputs.get(key) for key in MODEL_KEYS if key != f"model.{ASSISTANT}"]
    return [*places, recipe.model.revision, train.precision, train.quantize, recipe.host.device]
