"""What a supervisor and its worker say to each other. A `Command` goes to the worker, and a `Reply` comes from it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from trainer.contracts.host_report import Report

PULSE_SECONDS = 0.5  # how often each rank of several says whether it is waiting for the others

Place = dict[str, str]  # of a model's files: a local `path`, or a hub `name` and `commit`


@dataclass(frozen=True)
class Message:
    """One line on a socket. `kind` is its name there."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs to train, as local paths and settled values."""

    job_id: str
    recipe: dict[str, Any]
    family: str  # `module:Class`
    model: Place
    weights: dict[str, Place]  # the components that come from elsewhere than `model`
    dataset: str
    init: str | None  # the adapter to start from
    cache: str
    out: str
    total_steps: int
    device: str
    precision: str
    edition: int


@dataclass(frozen=True)
class RunBenchmark(Message):
    """Measure the host. During training, this is done between two steps."""

    kind = "run_benchmark"
    device: str
    precision: str
    scratch: str
    is_glance: bool = False  # only the products are tried, and briefly


@dataclass(frozen=True)
class Load(Message):
    """Download the model, encode the data and load the weights."""

    kind = "load"
    spec: WorkerSpec
    keep: bool = False  # after the export, the worker frees all but the base, and waits for `Keep`


@dataclass(frozen=True)
class Train(Message):
    """Train to the end, from a checkpoint if there is one, and export the adapter."""

    kind = "train"
    checkpoint: str | None
    skip_first_sample: bool = False  # the last attempt died at this step, and a sample may be what killed it


@dataclass(frozen=True)
class Save(Message):
    """Write a checkpoint after the current step."""

    kind = "save"


@dataclass(frozen=True)
class Stop(Message):
    """Save and halt after the current step. If that takes over `wait_seconds`, save the step before it."""

    kind = "stop"
    wait_seconds: float


@dataclass(frozen=True)
class Keep(Message):
    """The job has succeeded. Whatever follows is about the next one."""

    kind = "keep"


Command = RunBenchmark | Load | Train | Save | Stop | Keep


@dataclass(frozen=True)
class Hello(Message):
    """The first message of each rank under torchrun."""

    kind = "hello"
    rank: int
    pid: int


@dataclass(frozen=True)
class Pulse(Message):
    """A rank is alive, and is or is not waiting for the others."""

    kind = "pulse"
    waiting: bool


@dataclass(frozen=True)
class Phase(Message):
    """The worker has begun another kind of work."""

    kind = "phase"
    name: str


@dataclass(frozen=True)
class Tick(Message):
    """A sign of progress. `warming` announces that the next piece of work may take unusually long."""

    kind = "tick"
    warming: bool = False


@dataclass(frozen=True)
class Downloaded(Message):
    """More of the model has arrived."""

    kind = "downloaded"
    bytes: int


@dataclass(frozen=True)
class Benchmarked(Message):
    """The answer to `RunBenchmark`."""

    kind = "bench"
    report: Report


@dataclass(frozen=True)
class ShardWritten(Message):
    """A file of the cache is ready to be stored."""

    kind = "shard"
    path: str


@dataclass(frozen=True)
class Loaded(Message):
    """The answer to `Load`."""

    kind = "loaded"


@dataclass(frozen=True)
class Started(Message):
    """The state of this step is restored, and the step loop begins."""

    kind = "started"
    step: int
    ranks: int
    layout: dict[str, Any] = field(default_factory=dict)  # as in `job.started`


@dataclass(frozen=True)
class Stepped(Message):
    """One optimiser step is done."""

    kind = "step"
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    seconds: float
    rank_seconds: list[float]  # each rank's own work
    work: int  # tokens or latent pixels, padding included
    warming: bool  # it met a new shape, so its time says little
    metrics: dict[str, float] = field(default_factory=dict)  # whatever else the objective reports


@dataclass(frozen=True)
class CheckpointWritten(Message):
    """A whole checkpoint is on the local disk."""

    kind = "checkpoint"
    step: int
    path: str
    sha256: str
    bytes: int
    pause_seconds: float  # for which it held up the training
    scheduled: bool  # by an interval that the recipe sets, to which the traffic ceiling does not apply


@dataclass(frozen=True)
class Validated(Message):
    """The loss on the held-out data."""

    kind = "validation"
    step: int
    loss: float
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampled(Message):
    """The answer to one of the recipe's prompts: its `text`, or the `path` of a file."""

    kind = "sample"
    step: int
    prompt: str
    text: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class SnapshotWritten(Message):
    """The adapter was exported on the way."""

    kind = "snapshot"
    step: int
    files: list[str]


@dataclass(frozen=True)
class Exported(Message):
    """The finished adapter is written and verified. The worker has no more to do."""

    kind = "done"
    files: list[str]
    best_step: int | None = None  # of the lowest validation loss
    step: int | None = None  # whose weights the files hold, if not the last one's


@dataclass(frozen=True)
class Kept(Message):
    """The answer to `Keep`: nothing but the base is left of the job."""

    kind = "kept"


@dataclass(frozen=True)
class Halted(Message):
    """The worker has saved what it had, and trains no further."""

    kind = "stopped"


@dataclass(frozen=True)
class Warned(Message):
    """Something that the user should know."""

    kind = "warning"
    code: str
    message: str


@dataclass(frozen=True)
class Failed(Message):
    """The worker's last message, with one of the codes of errors.py."""

    kind = "error"
    code: str
    message: str


Reply = (
    Phase
    | Tick
    | Downloaded
    | Benchmarked
    | ShardWritten
    | Loaded
    | Started
    | Stepped
    | CheckpointWritten
    | Validated
    | Sampled
    | SnapshotWritten
    | Exported
    | Kept
    | Halted
    | Warned
    | Failed
)
RankReply = Reply | Hello | Pulse  # the last two go no further than the code that holds the ranks together
