"""A job as RunPod's API describes one."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from trainer.events import Event
from trainer.store.base import Store

LINK_SECONDS = 24 * 3600
MAX_MESSAGE = 4000
STATUSES = {
    "queued": "IN_QUEUE",
    "running": "IN_PROGRESS",
    "succeeded": "COMPLETED",
    "invalid": "FAILED",
    "failed": "FAILED",
    "refused": "FAILED",
    "busy": "FAILED",
    "cancelled": "CANCELLED",
    "suspended": "TIMED_OUT",
}


class Reply(BaseModel):
    id: str
    status: Literal["IN_QUEUE", "IN_PROGRESS", "COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"]
    output: dict[str, Any] | None = None
    error: str | None = None


def outcome_output(event: Event) -> dict[str, Any]:
    return {"state": event["type"].removeprefix("job."), **event["data"]}


def follow_output(output: dict[str, Any], event: Event) -> dict[str, Any]:
    """The status of a running job, brought up to date by one of its events."""
    if event["type"] in ("job.heartbeat", "job.stalled", "job.progress"):
        return output | event["data"] | {"state": "running"}
    return output


def with_links(output: dict[str, Any], store: Store) -> dict[str, Any]:
    """Presigned links are made for each answer, and never stored."""
    links = [(artifact, store.link(artifact["key"], LINK_SECONDS)) for artifact in output.get("artifacts", [])]
    return output | {"artifacts": [item | {"url": url} if url else item for item, url in links]} if links else output


def error_text(output: dict[str, Any]) -> str | None:
    """RunPod's `error` is a string. Like its SDK's own, ours holds JSON."""
    if not (error := output.get("error")):
        return None
    return json.dumps({"state": output["state"], **error, "message": error["message"][:MAX_MESSAGE]})


def reply(output: dict[str, Any]) -> dict[str, Any]:
    error = {"error": text} if (text := error_text(output)) else {}
    return {"id": output["job_id"], "status": STATUSES[output["state"]], "output": output, **error}
