"""What the supervisor's side asks of the program that uses an adapter or a captioner. It replies as a worker."""

from dataclasses import dataclass

from trainer.contracts.messages import Message, Place, WorkerSpec


@dataclass(frozen=True)
class Generate(Message):
    """Answer the recipe's one prompt, with `Sampled`. A picture is written to the spec's `out`."""

    kind = "generate"
    spec: WorkerSpec
    adapter: str | None  # the file of its weights; without one, the base model answers
    seed: int


@dataclass(frozen=True)
class Merge(Message):
    """Write the base model with the adapter in it to the spec's `out`, and answer with `Exported`."""

    kind = "merge"
    spec: WorkerSpec
    adapter: str  # the file of its weights, beside the job's other files


@dataclass(frozen=True)
class Caption(Message):
    """Describe each of the images, and answer with one `Sampled` for each, in their order."""

    kind = "caption"
    model: Place
    prompt: str
    dataset: str
    images: list[str]  # by their hashes
    device: str


Request = Generate | Merge | Caption
