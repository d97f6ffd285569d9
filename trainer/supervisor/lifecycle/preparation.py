"""Leads a worker from its start to its first step. This runs beside the attempt's loop, and may block."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from trainer.contracts.host_report import Report
from trainer.contracts.messages import Benchmarked, Load, RunBenchmark, Train
from trainer.host.quantised_cache import GB, give_way
from trainer.job import blobs
from trainer.job.preview import save_preview
from trainer.models.coverage import PREVIEW_FILE
from trainer.recipe.paths import inputs_of, is_remote
from trainer.recipe.rules import MODEL_KEYS
from trainer.recipe.schema import Recipe
from trainer.supervisor.lifecycle.captioning import with_captions
from trainer.supervisor.lifecycle.inbox import Inbox
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.monitor.gate import Gate
from trainer.supervisor.monitor.room import RoomCheck
from trainer.supervisor.nodes.leader import Gang
from trainer.supervisor.processes.ranks import Ranks, Workers
from trainer.supervisor.transfer.restore import Restorer
from trainer.threads import spawn


def benchmark_command(recipe: Recipe, folder: Path, is_glance: bool = False) -> RunBenchmark:
    return RunBenchmark(recipe.host.device, recipe.train.precision, str(folder), is_glance)


def measure(run: Invocation, inbox: Inbox, worker: Workers, folder: Path, is_glance: bool = False) -> Report:
    inbox.enter("start")
    worker.send(benchmark_command(run.recipe, folder, is_glance))
    answer = inbox.wait_for_answer()
    assert isinstance(answer, Benchmarked)
    inbox.enter("bench", on_store=True)  # the ledger is read next
    return answer.report


def has_remote_model(recipe: Recipe) -> bool:
    """One in a bucket or at a URL, with which a job can be frozen only once it has been downloaded."""
    return any(is_remote(inputs_of(recipe).get(key, "")) for key in MODEL_KEYS)


def examine_room(inbox: Inbox, gate: Gate, judge: Callable[[Report], None]) -> None:
    assert gate.report
    inbox.enter("bench", on_store=True)  # the wait for the hub has a limit of its own
    judge(gate.report)


class Preparation:
    """The owner's way to the first step. On a resume, all of it may come before the claim."""

    def __init__(self, run: Invocation, inbox: Inbox, folder: Path, gate: Gate, room: RoomCheck, gang: Gang) -> None:
        self._run, self._inbox, self._folder, self._gate, self._gang = run, inbox, folder, gate, gang
        self._room = room
        self._job, self._job_identity = run.job, run.job_identity
        self.restorer = Restorer(run.job, inbox, folder)
        self._restoring: Future[None] | None = None
        self._has_measured = False

    def begin_restoring(self) -> None:
        """Call it as early as possible. It does nothing until the job is frozen."""
        if self._restoring or not self._job_identity.frozen:
            return
        fingerprint = self._job_identity.frozen.fingerprint
        self._restoring = self._inbox.background("Restoring", lambda: self.restorer.restore(fingerprint))

    def lead(self, worker: Workers) -> None:
        inbox, job_identity = self._inbox, self._job_identity
        was_frozen, registering = job_identity.frozen is not None, spawn(self._register)
        if not was_frozen:
            inbox.enter("upload", on_store=True)
            registering.result()
            # Before the gate, so that a refused job resumes by id; but no weights are downloaded ahead of it.
            if not has_remote_model(self._run.recipe):
                self._freeze()
        self._examine_host(worker)
        if has_remote_model(self._run.recipe):
            if not job_identity.frozen:
                inbox.enter("download")
                job_identity.inputs.read_data(inbox.fetched)
            examine_room(inbox, self._gate, self._room.judge_from_afar)
        self._freeze()
        self.begin_restoring()

        inbox.enter("download")
        spec = job_identity.worker_spec(self._job.id, self._run.cache, self._folder, inbox.fetched)
        examine_room(inbox, self._gate, self._room.judge)
        spec = with_captions(self._run, inbox, spec)
        inbox.enter("load")
        worker.send(Load(spec, keep=not isinstance(worker, Ranks) and self._run.launcher.would_keep(self._run.recipe)))
        for warning in job_identity.warnings(self._run.frozen.total_steps):
            inbox.warn("input", warning)
        inbox.wait_for_answer()

        inbox.enter("download", on_store=True)
        assert self._restoring
        self.restorer.is_awaited = True
        self._restoring.result()
        if (step := self.restorer.step) is None:  # it has failed, and the attempt is ending
            return
        has_died_here = False  # a sample may be what killed that attempt
        if inbox.is_admitted:
            registering.result()
            claim = inbox.wait_for_claim()
            has_died_here = claim.strikes + claim.unexplained > 0
            if not step and (preview := self._run.cache / PREVIEW_FILE).exists():
                save_preview(self._job, claim.attempt, preview.read_bytes())
        inbox.enter("load")
        worker.send(Train(str(self.restorer.path) if step else None, skip_first_sample=has_died_here))
        registering.result()

    def _register(self) -> None:
        self._job_identity.register(self._job, self._inbox.wait_for_claim().attempt, self._inbox.check)

    def _examine_host(self, worker: Workers) -> None:
        """The stored inputs are fetched here too, while the worker is still importing its libraries."""
        run, inbox = self._run, self._inbox
        inbox.enter("start", on_store=True)
        self._gate.check_blocks()
        if isinstance(worker, Ranks):
            inbox.enter("gang", on_store=True)
            worker.start(self._gang.gather(), 0, run.recipe.limits.gang_seconds)
        if frozen := self._job_identity.frozen:
            inbox.enter("download", on_store=True)
            self._job_identity.inputs.restore(frozen, inbox.fetched)
            for name in blobs.fetch_shards(self._job, frozen.fingerprint, run.cache, inbox.fetched):
                inbox.warn("cache_damaged", f"The stored cache file {name} is damaged and will be encoded again")
            if not has_remote_model(self._run.recipe):
                self._room.begin()
        give_way(run.folder, (run.recipe.host.min_disk_gb or 0) * GB)
        self._gate.examine(partial(self._measure, worker))

    def _measure(self, worker: Workers) -> Report:
        """Only the first look may be a glance: the gate asks again if it does not like the result."""
        run, is_first = self._run, not self._has_measured
        self._has_measured = True
        benchmark = partial(measure, run, self._inbox, worker, self._folder)
        asked = (run.recipe.host.device, run.recipe.train.precision, run.processes)
        return run.launcher.recent_benchmark.measure(asked, benchmark, may_glance=is_first)

    def _freeze(self) -> None:
        inbox = self._inbox
        if not self._job_identity.frozen:
            inbox.enter("download")
            frozen = self._job_identity.inputs.describe(inbox.fetched)
            inbox.enter("upload", on_store=True)
            self._job_identity.freeze(self._job, inbox.wait_for_claim().attempt, frozen, inbox.uploaded)
