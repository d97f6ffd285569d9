"""Carries out the uploads that `decide` chooses, each on a thread of its own."""

import threading
from collections.abc import Collection
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple, assert_never

from trainer.contracts.messages import CheckpointWritten, Exported, Sampled, ShardWritten, SnapshotWritten
from trainer.errors import JobError, as_job_error
from trainer.files import OnBytes
from trainer.job import blobs, checkpoints
from trainer.job.checkpoints import Pruner, Ref
from trainer.job.claim import check_superseded, is_still_highest
from trainer.job.published import record_snapshot, snapshot_folder
from trainer.job.records import Claim, Manifest
from trainer.supervisor.lifecycle.inbox import Inbox
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.lifecycle.observations import Item, StoredFiles, Uploaded, UploadFailed, UploadMoved
from trainer.threads import Abandoned


class _Running(NamedTuple):
    """An upload's thread, which may outlast the upload's being dropped."""

    item: Item
    dropped: threading.Event
    thread: Future[None]


class Uploads:
    """The uploads of one attempt, and the pruning behind its checkpoints."""

    def __init__(self, run: Invocation, claim: Claim, inbox: Inbox, damaged: Collection[Ref]) -> None:
        self._run, self._job, self._claim, self._inbox, self._damaged = run, run.job, claim, inbox, damaged
        self._pruner = Pruner(run.quick_job, run.recipe.checkpoint.keep, damaged)
        self._running: list[_Running] = []
        self._warned: set[str] = set()
        self._has_swept = False

    def start(self, number: int, item: Item) -> None:
        self.drop()
        self._running = [running for running in self._running if not running.thread.done()]
        earlier_tries = [running.thread for running in self._running if running.item == item]
        dropped = threading.Event()

        def on_bytes(count: int) -> None:
            if dropped.is_set():
                raise Abandoned
            self._inbox.post(UploadMoved(number, count))

        def on_error(cause: Exception) -> None:
            if (error := as_job_error(cause)).outcome == "busy":
                self._inbox.abort(error)
            else:
                self._inbox.post(UploadFailed(number, error))

        def work() -> None:
            wait(earlier_tries)  # they write the same keys
            self._inbox.post(Uploaded(number, self._store(item, on_bytes)))
            if isinstance(item, CheckpointWritten):
                self._prune(Ref(item.step, self._claim.attempt))

        self._running.append(_Running(item, dropped, self._inbox.background("An upload", work, on_error)))

    def drop(self) -> None:
        for running in self._running:
            running.dropped.set()

    def close(self, seconds: float) -> None:
        """Waits this long for the last pruning, and for dropped uploads to take their parts out of the store."""
        self.drop()
        wait([running.thread for running in self._running], seconds)

    def sweep_last_attempt(self) -> None:
        """One that was killed has left the parts of its upload in the store."""
        self._sweep(self._job.key("checkpoints", f"{self._claim.number - 1:06d}-"))

    def tidy_finished_job(self) -> None:
        """Leaves the newest checkpoint, from which the job can be extended, and nothing that is billed unseen."""
        wait([running.thread for running in self._running])
        job = self._run.quick_job
        if sound := [ref for ref in checkpoints.committed(job) if ref not in self._damaged]:
            checkpoints.remove(job, [ref for ref in checkpoints.survey(job) if ref != sound[0]])
        self._sweep(job.key(""))

    def _store(self, item: Item, on_bytes: OnBytes) -> StoredFiles:
        match item:
            case CheckpointWritten():
                self._commit(item, on_bytes)
                return []
            case ShardWritten():
                blobs.save_shard(
                    self._job, self._claim.attempt, self._run.frozen.fingerprint, Path(item.path), on_bytes
                )
                return []
            case Sampled():
                assert item.path
                return self._publish("samples", [item.path], on_bytes)
            case SnapshotWritten():
                stored = self._publish(snapshot_folder(item.step), item.files, on_bytes, is_kept=True)
                record_snapshot(self._job, item.step, self._claim.attempt, stored)
                for name in item.files:
                    Path(name).unlink()
                return stored
            case Exported():
                return self._publish("artifacts", item.files, on_bytes, is_kept=True)
            case _:
                assert_never(item)

    def _publish(self, folder: str, names: list[str], on_bytes: OnBytes, is_kept: bool = False) -> StoredFiles:
        job, paths = self._job, [Path(name) for name in names]
        stored = [blobs.publish(job, job.key(folder, self._claim.attempt, path.name), path, on_bytes) for path in paths]
        if not is_kept:
            for path in paths:
                path.unlink()
        return stored

    def _commit(self, checkpoint: CheckpointWritten, on_bytes: OnBytes) -> None:
        job, ref = self._job, Ref(checkpoint.step, self._claim.attempt)
        manifest = Manifest(checkpoint.step, self._run.frozen.fingerprint, checkpoint.sha256, checkpoint.bytes)
        self._pruner.expect(ref)
        checkpoints.commit(job, self._claim.attempt, manifest, Path(checkpoint.path), on_bytes)
        if is_still_highest(job, self._claim):
            return
        control = job.control()
        if control.number < self._claim.number:  # the job was deleted during the upload
            checkpoints.remove(job, [ref])
        check_superseded(control, self._claim)  # an attempt that has been replaced announces and prunes nothing

    def _prune(self, newest: Ref) -> None:
        job = self._run.quick_job
        try:
            removed = self._pruner.prune(newest)
            if removed and not self._has_swept:  # once, to learn early whether the bucket keeps what is deleted
                self._has_swept = True
                self._sweep(removed[0].key(job, ""))
        except JobError as error:
            if error.code == "store_invalid":  # after any other fault, the next pruning catches up
                self._warn_once("prune_failed", f"Old checkpoints cannot be deleted: {error.message}")

    def _sweep(self, prefix: str) -> None:
        for message in self._run.quick_job.store.sweep(prefix):
            self._warn_once("leftovers_billed", message)

    def _warn_once(self, code: str, message: str) -> None:
        if (key := code if code == "prune_failed" else message) not in self._warned:
            self._warned.add(key)
            self._run.event_log.warn(code, message)
