"""Checkpoints in the store: committed by their manifest, verified on the way back, pruned behind a newer one."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from trainer.errors import JobError, listing
from trainer.files import OnBytes, ignore, sha256_file
from trainer.job.layout import Job
from trainer.job.records import AttemptId, Manifest
from trainer.store.base import NotFound

STATE, MANIFEST = "state.safetensors", "manifest.json"
PRUNINGS_PER_LISTING = 20


class Ref(NamedTuple):
    """Sorts by step, never by time."""

    step: int
    attempt: AttemptId

    def key(self, job: Job, name: str) -> str:
        return job.key("checkpoints", self.attempt, f"{self.step:09d}", name)


def survey(job: Job) -> dict[Ref, bool]:
    """Every checkpoint that has any object, and whether it is committed."""
    found: dict[Ref, bool] = {}
    prefix = job.key("checkpoints/")
    for entry in job.store.list(prefix):
        try:
            attempt, step, name = entry.key.removeprefix(prefix).split("/")
            ref = Ref(int(step), AttemptId.parse(attempt))
        except ValueError:  # not ours, such as a file manager's .DS_Store
            continue
        found[ref] = found.get(ref, False) or name == MANIFEST
    return found


def committed(job: Job) -> list[Ref]:
    """Newest first."""
    return sorted((ref for ref, done in survey(job).items() if done), reverse=True)


def wrote_checkpoint(job: Job, attempt: AttemptId) -> bool:
    return any(entry.key.endswith(MANIFEST) for entry in job.store.list(job.key("checkpoints", attempt, "")))


def commit(job: Job, attempt: AttemptId, manifest: Manifest, state: Path, on_bytes: OnBytes = ignore) -> None:
    ref = Ref(manifest.step, attempt)
    job.store.upload(ref.key(job, STATE), state, on_bytes)
    on_bytes(0)  # the last chance to drop it
    job.store.put(ref.key(job, MANIFEST), manifest.encode())


def restore(
    job: Job, fingerprint: str, target: Path, on_damage: Callable[[Ref, str], None], on_bytes: OnBytes = ignore
) -> Manifest | None:
    """Downloads the newest checkpoint that verifies. None if the job has none at all."""
    damaged: dict[Ref, str] = {}
    # Listed afresh each time: a dying predecessor may prune one checkpoint behind a newer one as we read.
    while untried := [ref for ref in committed(job) if ref not in damaged]:
        ref = untried[0]
        found = _fetch(job, ref, fingerprint, target, on_bytes)
        if isinstance(found, Manifest):
            return found
        if survey(job).get(ref):
            damaged[ref] = found
            on_damage(ref, found)
    if damaged:
        lines = [f"step {ref.step}: {problem}" for ref, problem in damaged.items()]
        raise JobError("store_damaged", listing("The job has checkpoints and none of them verifies", lines))
    return None


def _fetch(job: Job, ref: Ref, fingerprint: str, target: Path, on_bytes: OnBytes) -> Manifest | str:
    """Returns its manifest, or what is wrong with it."""
    try:
        manifest = Manifest.decode(job.store.get(ref.key(job, MANIFEST)))
        if (manifest.step, manifest.fingerprint) != (ref.step, fingerprint):
            return "its manifest belongs to another step or job"
        job.store.download(ref.key(job, STATE), target, on_bytes)
    except NotFound:
        return "a file is missing"
    except JobError as error:
        if error.code not in ("store_damaged", "format_too_new"):  # the claim has vouched for the format
            raise
        return "its manifest is unreadable"
    return manifest if sha256_file(target) == manifest.sha256 else "its content does not match its hash"


def expendable(found: dict[Ref, bool], newest: Ref, keep: int, damaged: Collection[Ref]) -> list[Ref]:
    """What may go now that `newest` is committed. Never a successor's, a sound one further on, or its own next."""
    ours = {ref: done for ref, done in found.items() if (ref.attempt, ref.step) < (newest.attempt, newest.step)}
    sound = sorted((ref for ref, done in ours.items() if done and ref not in damaged), reverse=True)
    ahead = [ref for ref in sound if ref.step > newest.step]
    kept = {*ahead, *sound[len(ahead) :][: keep - 1]}
    return sorted(ref for ref in ours if ref not in kept)


class Pruner:
    """Prunes behind one attempt's checkpoints. It knows what that has stored, so it lists only now and then."""

    def __init__(self, job: Job, keep: int, damaged: Collection[Ref] = ()) -> None:
        self._job, self._keep, self._damaged = job, keep, damaged
        self._found: dict[Ref, bool] = {}
        self._until_listing = 0

    def expect(self, ref: Ref) -> None:
        """Its upload begins. If that is dropped, a file without a manifest may stay."""
        self._found.setdefault(ref, False)

    def prune(self, newest: Ref) -> list[Ref]:
        """`newest` has just been committed. Returns those that it removed."""
        if self._until_listing <= 0:  # for earlier attempts' checkpoints, which may also arrive late
            self._found.update(survey(self._job))
            self._until_listing = PRUNINGS_PER_LISTING
        self._until_listing -= 1
        self._found[newest] = True
        refs = expendable(self._found.copy(), newest, self._keep, self._damaged)
        remove(self._job, refs)
        for ref in refs:
            self._found.pop(ref, None)
        return refs


def remove(job: Job, refs: Iterable[Ref]) -> None:
    for ref in refs:
        # The manifest goes first, so that a half-deleted checkpoint is absent and not damaged.
        job.store.delete(ref.key(job, MANIFEST))
        job.store.delete(ref.key(job, STATE))
