"""The gate's sum: whether the job's plan fits the card, the memory and the disks that this host has free."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from trainer.contracts.host_report import Report
from trainer.errors import JobError, describe
from trainer.files import ignore
from trainer.host.memory import memory_kills, usable_memory
from trainer.host.quantised_cache import give_way
from trainer.planning.adapter import checkpoint_bytes
from trainer.planning.disk import least_encoded_bytes
from trainer.planning.fit import GB
from trainer.planning.footprint import Footprint
from trainer.planning.shortage import TOLERANCE, Room, advice, memory_shortage
from trainer.planning.subject import Subject
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.monitor import demand
from trainer.supervisor.monitor.demand import Demand
from trainer.threads import finishes_within, spawn

PLAN_SECONDS = 20.0  # that a start waits for the plan, after the benchmark
# No tokenizer runs here. A refusal assumes that a text has few tokens, and advice that it has the usual number.
MOST_BYTES_IN_A_TOKEN, USUAL_BYTES_IN_A_TOKEN = 8, 3

log = logging.getLogger(__name__)


class RoomCheck:
    """One attempt's. The plan is advice: if it cannot be made, the job goes on with a warning."""

    def __init__(self, run: Invocation, refuse: Callable[[JobError], None], warn: Callable[[str, str], None]) -> None:
        self._run, self._refuse, self._warn = run, refuse, warn
        self._reading: Future[Demand] | None = None
        self._known: tuple[Subject, Room] | None = None
        self._has_objected = False  # under `host.check: false` the job goes on, and one warning is enough
        self._earlier_kills = memory_kills()

    def begin(self) -> None:
        """Reads the headers in the background. The job must be frozen, and its dataset here."""
        if self._reading is None:
            inputs, frozen = self._run.job_identity.inputs, self._run.frozen
            models = {key: inputs.read_model(ignore, frozen, key) for key in frozen.models}
            self._reading = spawn(lambda: demand.of_frozen_job(self._run, models))

    def judge(self, report: Report) -> None:
        """Refuses a host that is clearly too small. Any model that is not on the hub must be here."""
        self.begin()
        assert self._reading
        self._judge(self._reading, report, lambda problem: self._warn("plan_unavailable", problem))

    def judge_from_afar(self, report: Report) -> None:
        """Before a model is fetched from a bucket or a URL. What cannot be seen now is left to `judge`."""
        self._judge(spawn(lambda: demand.from_afar(self._run)), report, log.debug)

    def explain(self, error: JobError, has_trained: bool) -> JobError:
        """Says what would fit, when the worker has found the host too small."""
        if error.code == "worker_killed" and not has_trained and memory_kills() > self._earlier_kills:
            return JobError("out_of_memory", f"{error.message}, because the host's memory ran out before any step")
        if error.code != "out_of_memory" or not self._known:
            return error
        subject, room = self._known
        try:
            words = advice(_footprint(subject, USUAL_BYTES_IN_A_TOKEN), room, has_run_out=True)
        except Exception as cause:
            log.warning("No smaller setting could be worked out: %s", describe(cause))
            return error
        return JobError(error.code, f"{error.message.rstrip('.')}. {words}") if words else error

    def _judge(self, reading: Future[Demand], report: Report, on_failure: Callable[[str], None]) -> None:
        try:
            if not finishes_within(reading, PLAN_SECONDS):
                raise TimeoutError(f"the model's headers did not come within {PLAN_SECONDS:g} s")
            problems = self._problems(reading.result(), report)
        except Exception as error:
            on_failure(f"The host's size was not checked against the job: {describe(error)[:300]}")
            return
        if problems and not self._has_objected:
            self._has_objected = True
            self._refuse(JobError("host_too_small", " ".join(problems)))

    def _problems(self, wanted: Demand, report: Report) -> list[str]:
        run, subject, problems = self._run, wanted.subject, []
        if subject is None:
            return disk_shortages(wanted.downloads)
        if subject.recipe.train.precision == "auto" and report.kind != "cuda":
            subject = replace(subject.with_settings({"train.precision": report.precision}), edition=subject.edition)
        card = report.free_memory_gb * GB if report.kind == "cuda" and report.free_memory_gb is not None else None
        host = usable_memory(reclaimable=int(report.kept_host_gb * GB))
        room, footprint = Room(card, host, run.processes), _footprint(subject, MOST_BYTES_IN_A_TOKEN)
        self._known = subject, room

        cached = sum(path.stat().st_size for path in run.cache.glob("*.safetensors"))
        if shortage := memory_shortage(footprint, room, has_encoded=cached > 0):
            problems.append(f"{shortage}. {advice(_footprint(subject, USUAL_BYTES_IN_A_TOKEN), room)}".strip())
        scratch = max(least_encoded_bytes(footprint) - cached, 0)
        if not subject.doubt:
            scratch += checkpoint_bytes(footprint.trained_shapes, run.recipe.train)
        scratch = scratch / TOLERANCE + wanted.downloads.get(run.folder, 0)
        return problems + disk_shortages({**wanted.downloads, run.folder: scratch})


def disk_shortages(needs: Mapping[Path, float]) -> list[str]:
    """The needs of folders on one disk add up. A folder need not exist yet.

    Cached quantised weights are removed where they are in the way.
    """
    totals, folders = Counter[int](), dict[int, Path]()
    for wanted, size in sorted(needs.items(), key=lambda need: need[1]):
        folder = next(path for path in (wanted, *wanted.parents) if path.exists())
        disk = folder.stat().st_dev
        totals[disk] += int(size)
        folders[disk] = folder
    for disk, folder in folders.items():
        give_way(folder, totals[disk])
    return [
        f"The job has {totals[disk] / GB:.3g} GB more to write on the disk of {folder}, and {free / GB:.3g} GB is free."
        " HF_HOME says where models go, and TRAIN_LORA_WORKDIR where all else does."
        for disk, folder in folders.items()
        if totals[disk] > (free := shutil.disk_usage(folder).free)
    ]


def _footprint(subject: Subject, bytes_in_a_token: int) -> Footprint:
    return Footprint(replace(subject, longest_text=subject.longest_text // bytes_in_a_token + 1))
