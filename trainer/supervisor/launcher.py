"""Starts workers. A long-lived service keeps a spare that has done its imports, and the last job's with its base."""

import socket
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainer.host.cpu import threads_for_each
from trainer.host.recent import RecentBenchmark
from trainer.host.settings import number_from_environment
from trainer.recipe.schema import Recipe
from trainer.supervisor.processes.keeper import Keeper
from trainer.supervisor.processes.process import Process, WorkerProcess

DEFAULT_KEEP_SECONDS = 900


class Launcher:
    """Starts workers with one environment, and may keep some."""

    def __init__(self, environment: Mapping[str, str] | None = None, keep_spare: bool = False) -> None:
        self.environment, self._keep_spare = environment or {}, keep_spare
        self.recent_benchmark = RecentBenchmark()
        self._idle_limit = number_from_environment("TRAIN_LORA_KEEP_SECONDS", DEFAULT_KEEP_SECONDS) if keep_spare else 0
        self._parent = ThreadPoolExecutor(1)  # Linux kills a worker when the thread that started it ends
        self._lock = threading.Lock()
        self._spare: WorkerProcess | None = None
        self._keeper: Keeper | None = None

    def take(self, recipe: Recipe | None = None) -> WorkerProcess:
        """The last job's worker, if it has this recipe's base. Otherwise that one ends, and its memory is free."""
        if worker := self._take_keeper(recipe):
            return worker
        with self._lock:
            spare, self._spare = self._spare, None
        return spare if spare and not spare.has_exited() else self._start()

    def start_torchrun(self, options: Sequence[str], ranks: int, loopback: bool) -> Process:
        self._take_keeper(None)
        environment = {**self.environment, "OMP_NUM_THREADS": threads_for_each(ranks)}
        if loopback:  # else gloo would listen on whatever the machine's name resolves to
            environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        return self._parent.submit(Process, ["trainer.worker.programs.torchrun", *options], environment).result()

    def warm(self, idle: WorkerProcess | None = None) -> None:
        """Have a spare ready. Call it when no benchmark is running. `idle` is a worker that has loaded nothing."""
        with self._lock:
            if self._keep_spare and not self._spare:
                self._spare, idle = idle or self._start(), None
        if idle:
            idle.kill()

    def would_keep(self, recipe: Recipe) -> bool:
        """Not after compiling: the shapes that a process has seen decide the kernels that it compiles later."""
        return self._keep_spare and self._idle_limit > 0 and not recipe.train.compile

    def keep(self, worker: WorkerProcess, recipe: Recipe) -> None:
        """Takes over a worker whose job has succeeded."""
        with self._lock:
            if self.would_keep(recipe) and not self._keeper:
                self._keeper = Keeper(worker, recipe, self._idle_limit)
                return
        worker.kill()

    def await_keeper(self, recipe: Recipe, stop: threading.Event) -> None:
        """Gives the last job's worker the time to get ready, if it is of use to this recipe."""
        if keeper := self._keeper:
            keeper.wait(recipe, stop)

    def close(self) -> None:
        with self._lock:
            self._keep_spare = False
            if self._spare:
                self._spare.kill()
        self._take_keeper(None)
        self._parent.shutdown()

    def _take_keeper(self, recipe: Recipe | None) -> WorkerProcess | None:
        with self._lock:
            keeper, self._keeper = self._keeper, None
        return keeper.take(recipe) if keeper else None

    def _start(self) -> WorkerProcess:
        return self._parent.submit(WorkerProcess, self.environment).result()
