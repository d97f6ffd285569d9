"""Carries out the supervisor's commands: any number of `RunBenchmark`, then `Load`, then `Train`.

After `Keep`, it begins again with the next job.
"""

import pkgutil
import queue
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import torch

from trainer.compat import TORCH_COMPILER
from trainer.compat.keeping import prepare_loading
from trainer.contracts.messages import Benchmarked, Exported, Keep, Kept, Load, Loaded, RunBenchmark, Train
from trainer.worker.keeping.kept import KeptBase
from trainer.worker.keeping.tidying import NotAsBefore, free_the_job, settings_restored
from trainer.worker.runtime.bench import GB, benchmark
from trainer.worker.runtime.device import choose_device
from trainer.worker.runtime.imports import import_quickly
from trainer.worker.runtime.link import Link, Order

IDLE_SECONDS = 1.0
BENCHMARK_ROOM = 2 * GB  # on the card
_SESSION = "trainer.worker.training.session"
_COMMON_FAMILIES = ("trainer.models.causal_lm.model:CausalLM", "trainer.models.image.family:ImageFamily")


def serve(link: Link, cores: int) -> None:
    kept = KeptBase()
    while _Job(link, cores, kept).run():
        while not isinstance(link.commands.get(), Keep):  # what was asked of the job as it ended
            pass
        if link.stop.is_set():
            raise NotAsBefore("It was asked to stop")
        link.save_wanted.clear()
        link.send(Kept())


class _Job:
    """One job's commands."""

    def __init__(self, link: Link, cores: int, kept: KeptBase) -> None:
        self._link, self._cores, self._kept = link, cores, kept
        self._find_device = cache(choose_device)  # so that the job runs on the very device that was measured

    def run(self) -> bool:
        """Returns whether the process is ready for another job."""
        while isinstance(load := _next_command(self._link), RunBenchmark):
            self._link.phase("bench")
            self._measure(load)
        assert isinstance(load, Load)
        if not load.keep:
            self._train(load)
            return False
        with settings_restored(self._find_device(load.spec.device, load.spec.precision)):
            its_objects = self._train(load)
        self._link.forget_job()
        free_the_job(its_objects)
        self._kept.unpin()
        return True

    def _train(self, load: Load) -> Collection[object]:
        link, device = self._link, self._find_device(load.spec.device, load.spec.precision)
        session = import_quickly(_SESSION).Session(load.spec, device, link, self._kept, load.keep)
        link.send(Loaded())

        train = link.commands.get()
        assert isinstance(train, Train)
        session.train(train.checkpoint, self._between_steps, train.skip_first_sample)
        if link.rank == 0:
            link.send(Exported([str(path) for path in session.export()], session.best_step, session.exported_step))
        return session.hand_back() if load.keep else ()

    def _between_steps(self) -> None:
        while not self._link.commands.empty():
            command = self._link.commands.get()
            assert isinstance(command, RunBenchmark)
            self._link.tick(warming=True)
            self._measure(command)

    def _measure(self, command: RunBenchmark) -> None:
        """The memory of a kept base counts as free, since the job either uses the base or gets that memory."""
        device, kept = self._find_device(command.device, command.precision), self._kept
        if kept.card_bytes and device.place.type == "cuda" and torch.cuda.mem_get_info()[0] < BENCHMARK_ROOM:
            self._link.tick(warming=True)
            kept.make_way()
        report = benchmark(device, self._cores, command.scratch, command.is_glance)
        if kept.card_bytes and report.kind == "cuda" and report.free_memory_gb is not None:
            report = replace(report, free_memory_gb=report.free_memory_gb + torch.cuda.memory_reserved() / GB)
        self._link.send(Benchmarked(replace(report, kept_host_gb=kept.host_bytes / GB)))


def _next_command(link: Link) -> Order:
    """Waits for it. A worker that is left idle uses the time to import the model libraries."""
    try:
        return link.commands.get(timeout=IDLE_SECONDS)
    except queue.Empty:
        pass
    import_quickly(_SESSION)
    for name in _COMMON_FAMILIES:
        if link.commands.empty():
            import_quickly(*pkgutil.resolve_name(name).libraries, TORCH_COMPILER)
    if link.commands.empty():
        prepare_loading()
    return link.commands.get()
