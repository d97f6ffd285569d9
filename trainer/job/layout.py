"""One job's keys, and the single listing that tells who owns it and how it stands."""

from dataclasses import dataclass

from trainer.clock import SYSTEM, Clock
from trainer.errors import JobError
from trainer.job.records import AttemptId, Beat, Claim, Ending
from trainer.recipe.ids import check_job_id
from trainer.store.base import Store
from trainer.store.once import put_once, winners

RESULT = "result.json"
CANCEL = "cancel-request"  # earlier releases write `cancel-` and a random token


class Job:
    """A job id in a store. Making one reads nothing."""

    def __init__(self, store: Store, job_id: str, clock: Clock = SYSTEM) -> None:
        try:
            self.id = check_job_id(job_id)
        except ValueError as error:
            raise JobError("job_unknown", f"{job_id[:140]!r} is no job id: {error}") from None
        self.store, self.clock = store, clock

    def key(self, *parts: object) -> str:
        return "/".join(["jobs", self.id, *map(str, parts)])

    def control(self) -> "Control":
        prefix = self.key("control/")
        found = winners(self.store.list(prefix))
        return Control(self, {name.removeprefix(prefix): key for name, key in found.items()})

    def settle(self, name: str, data: bytes) -> bytes:
        """Write a control record unless another writer was first. Returns the one that stands."""
        return put_once(self.store, self.key("control", name), data, self.clock)

    def beat_key(self, attempt: AttemptId) -> str:
        return self.key("attempts", attempt, "heartbeat.json")

    def beat(self, attempt: AttemptId) -> Beat | None:
        data = self.store.find(self.beat_key(attempt))
        return Beat.decode(data) if data else None

    def end(self, attempt: AttemptId, ending: Ending) -> None:
        self.store.put(self.key("control", f"end-{attempt}.json"), ending.encode())

    def unknown(self) -> JobError:
        return JobError("job_unknown", f"There is no job {self.id} in {self.store.location}")


@dataclass(frozen=True)
class Control:
    """A snapshot of a job's `control/` keys."""

    job: Job
    keys: dict[str, str]

    @property
    def succeeded(self) -> bool:
        return RESULT in self.keys

    @property
    def cancels(self) -> list[str]:
        return [key for name, key in self.keys.items() if name.startswith("cancel-")]

    @property
    def number(self) -> int:
        """Of the highest attempt; 0 before the first."""
        return max((int(name[6:-5]) for name in self.keys if name.startswith("claim-")), default=0)

    def claim(self, number: int | None = None) -> Claim | None:
        """By default the highest."""
        key = self.keys.get(claim_name(number or self.number))
        return Claim.decode(self.job.store.get(key)) if key else None

    def result(self) -> Ending | None:
        return self._read(RESULT)

    def ending(self, claim: Claim) -> Ending | None:
        return self._read(f"end-{claim.attempt}.json")

    def verdict(self, outcome: str) -> Ending | None:
        """An outcome that was reached after the highest attempt, without a new one."""
        return self._read(verdict_name(self.number, outcome))

    def has_verdict(self, outcome: str) -> bool:
        return verdict_name(self.number, outcome) in self.keys

    def outcome(self, claim: Claim | None) -> Ending | None:
        """How the job stands, unless an attempt is or may be running. `claim` is the highest."""
        return (
            self.result()
            or (self.verdict("cancelled") if self.cancels else None)
            or self.verdict("failed")
            or (self.ending(claim) if claim else None)
        )

    def _read(self, name: str) -> Ending | None:
        return Ending.decode(self.job.store.get(self.keys[name])) if name in self.keys else None


def claim_name(number: int) -> str:
    return f"claim-{number:06d}.json"


def verdict_name(number: int, outcome: str) -> str:
    return f"verdict-{number:06d}-{outcome}.json"
