"""The JSON records of store format 1. Plain dataclasses: the liveness probe cannot afford to import pydantic."""

import json
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from trainer.contracts.editions import FIRST_EDITION
from trainer.errors import JobError
from trainer.events import Event

FORMAT = 1


class AttemptId(NamedTuple):
    """Names an attempt's keys. The token keeps two that took the same number apart."""

    number: int
    token: str

    def __str__(self) -> str:
        return f"{self.number:06d}-{self.token}"

    @classmethod
    def parse(cls, name: str) -> "AttemptId":
        number, _, token = name.partition("-")
        return cls(int(number), token)


@dataclass(frozen=True)
class Record:
    """An object of the store that holds one JSON object."""

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, allow_nan=False).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Unknown fields are ignored, so that a later release may add some within one format."""
        try:
            values = json.loads(data)
            if values["format"] > FORMAT:
                raise JobError("format_too_new", f"The job has store format {values['format']}; this reads {FORMAT}")
            return cls(**{item.name: values[item.name] for item in fields(cls) if item.name in values})
        except (ValueError, KeyError, TypeError) as error:
            raise JobError("store_damaged", f"A stored {cls.__name__.lower()} record is unreadable: {error}") from None


@dataclass(frozen=True)
class Claim(Record):
    """An attempt's right to the job, with the budget that was spent before it."""

    number: int
    token: str
    worker: str
    process: dict[str, Any]
    started_at: float
    heartbeat_seconds: float
    strikes: int = 0
    refusals: int = 0
    seconds: float = 0.0
    account: dict[str, float] = field(default_factory=dict)
    unexplained: int = 0  # attempts that left no ending, for which an outage may be the reason
    outage_seconds: float | None = None  # after which this attempt gives up on the store
    folder: str | None = None  # on its machine, where it notes an ending that it could not store
    watchdog: dict[str, Any] = field(default_factory=dict)  # the deadlines that earlier attempts have learned

    @property
    def attempt(self) -> AttemptId:
        return AttemptId(self.number, self.token)


@dataclass(frozen=True)
class Beat(Record):
    """The heartbeat of an attempt's owner."""

    status: dict[str, Any]
    written_at: float
    seconds: float  # since the attempt began
    seq: int
    logbook: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)  # with which the attempt's next chunk of events will begin
    stored_event_bytes: int = 0  # in its chunks before that one


@dataclass(frozen=True)
class Ending(Record):
    """How an attempt or a job ended. A crash has an error and no event, since it is no outcome."""

    outcome: str
    event: Event | None = None
    error: dict[str, str] | None = None
    seconds: float = 0.0
    seq: int = 0
    status: dict[str, Any] = field(default_factory=dict)
    logbook: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest(Record):
    """A checkpoint counts once this is stored beside it."""

    step: int
    fingerprint: str
    sha256: str
    bytes: int


@dataclass(frozen=True)
class Inputs(Record):
    """The recipe without its secrets and, once frozen, the content that it stood for."""

    recipe: dict[str, Any]
    frozen: dict[str, Any] | None = None
    edition: int = FIRST_EDITION  # belongs to `frozen`, where the first release cannot read one more field
