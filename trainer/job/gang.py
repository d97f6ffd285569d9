"""How the nodes of one attempt find and hear one another: through the store, each under a key of its own."""

from dataclasses import dataclass, field

from trainer.job.layout import Job
from trainer.job.records import AttemptId, Record


@dataclass(frozen=True)
class Node(Record):
    """The heartbeat of a node that does not own the job. Its first asks for a place."""

    token: str
    worker: str
    beat: int = 0
    waiting: bool = False  # all of its ranks wait for others
    error: dict[str, str] | None = None


@dataclass(frozen=True)
class Roster(Record):
    """Where torchrun meets, and the tokens of nodes 1 and up. The owner is node 0."""

    host: str
    port: int
    tokens: list[str] = field(default_factory=list)


def write_node(job: Job, attempt: AttemptId, node: Node) -> None:
    job.store.put(_node_key(job, attempt, node.token), node.encode())


def read_node(job: Job, attempt: AttemptId, token: str) -> Node:
    return Node.decode(job.store.get(_node_key(job, attempt, token)))


def node_tokens(job: Job, attempt: AttemptId) -> list[str]:
    entries = job.store.list(job.key("attempts", attempt, "nodes/"))
    return [entry.key.rpartition("/")[2].removesuffix(".json") for entry in entries if entry.key.endswith(".json")]


def write_roster(job: Job, attempt: AttemptId, roster: Roster) -> None:
    job.store.put(job.key("attempts", attempt, "roster.json"), roster.encode())


def read_roster(job: Job, attempt: AttemptId) -> Roster | None:
    data = job.store.find(job.key("attempts", attempt, "roster.json"))
    return Roster.decode(data) if data else None


def _node_key(job: Job, attempt: AttemptId, token: str) -> str:
    return job.key("attempts", attempt, "nodes", f"{token}.json")
