"""Sends a job to RunPod or to `train-lora serve`, and sends it again until it has a final outcome."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import JobError, as_job_error
from trainer.events import EXIT_CODES, Event, Result, error_event, make_event
from trainer.files import ignore
from trainer.job.blobs import fetch_artifacts
from trainer.job.budgets import last_advance
from trainer.job.layout import Job
from trainer.recipe.paths import with_values
from trainer.recipe.schema import Recipe
from trainer.recipe.variables import escape_variables
from trainer.serving.endpoint import Endpoint
from trainer.serving.uploads import upload_inputs
from trainer.supervisor.api import AnyRecipe, as_recipe, check_job, open_job

POLL_SECONDS = 1.0
OUTAGE_SECONDS = 300.0
BUSY_SECONDS = 15.0
LONGEST_EXECUTION_SECONDS = 7 * 86400  # RunPod's maximum; its default is ten minutes
_FINAL = ("succeeded", "invalid", "failed", "cancelled")


def submit_job(
    recipe: AnyRecipe,
    to: str,
    *,
    overrides: Iterable[str] = (),
    wait: bool = True,
    stop: threading.Event | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Result | str:
    """Returns the outcome, or without `wait` the job's id. Setting `stop` leaves the job running where it is."""
    emit, job_id = on_event or ignore, None
    try:
        endpoint, local = Endpoint.at(to), as_recipe(recipe, overrides)
        job_id = check_job(local)["job_id"]  # bad input is found here, before a GPU is rented
        job = open_job(job_id, local.store)
        sender = _Sender(endpoint, job, local, stop or threading.Event(), emit)
        if not wait:
            sender.send()
            return job_id
        event = sender.see_through()
        if local.output and event["type"] == "job.succeeded":
            fetch_artifacts(job.store, event["data"]["artifacts"], Path(local.output))
    except Exception as cause:
        event = error_event(as_job_error(cause), job_id)
    emit(event)
    return Result(event)


class _Sender:
    def __init__(
        self, endpoint: Endpoint, job: Job, recipe: Recipe, stop: threading.Event, emit: Callable[[Event], None]
    ) -> None:
        self._endpoint, self._job, self._stop, self._emit = endpoint, job, stop, emit
        self._patience = recipe.limits.max_attempts + recipe.host.max_refusals
        remote = with_values(upload_inputs(recipe, job.store), {"job_id": job.id, "output": None, "store": None})
        seconds = max(recipe.limits.attempt_seconds or LONGEST_EXECUTION_SECONDS, 5)
        self._body = {
            "input": escape_variables(remote.model_dump(mode="json", exclude_defaults=True)),
            "policy": {"executionTimeout": round(seconds * 1000), "ttl": LONGEST_EXECUTION_SECONDS * 1000},
        }

    def send(self) -> str:
        return self._endpoint.run(self._body)["id"]

    def see_through(self) -> Event:
        request_id, advanced, fruitless = self.send(), -1, 0
        while True:
            answer = self._follow(request_id)
            event = self._outcome(answer)
            outcome = Result(event).outcome
            if outcome in _FINAL:
                return event
            if outcome == "busy":  # another worker has it, so the job is getting on, or will be found lost
                self._pause(BUSY_SECONDS)
            else:
                with suppress(JobError):
                    advanced, before = last_advance(self._job), advanced
                    fruitless *= advanced == before
                if (fruitless := fruitless + 1) > self._patience:
                    return event
            message = f"The attempt ended as {outcome} ({event['data']['error']['message']}). The job is sent again."
            self._emit(make_event("warning", **event["data"] | {"code": "resent", "message": message}))
            request_id = _output(answer).get("continued_as") or self.send()

    def _follow(self, request_id: str) -> dict[str, Any]:
        """Until the request has ended, or been forgotten."""
        shown, answered = dict[str, Any](), time.monotonic()
        while True:
            self._pause(POLL_SECONDS)
            try:
                answer, answered = self._endpoint.status(request_id) or {}, time.monotonic()
            except JobError as error:
                if error.code != "endpoint_unavailable" or time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
                continue
            if answer.get("status") not in ("IN_QUEUE", "IN_PROGRESS", "RUNNING"):
                return answer
            output = _output(answer)
            if output != shown and output.get("seq"):
                stepped = output.get("step") != shown.get("step") and "eta_seconds" in output
                self._emit(make_event("progress" if stepped else "heartbeat", **output))
                shown = output

    def _outcome(self, answer: dict[str, Any]) -> Event:
        """The store is asked first: a result can be lost on its way through the platform."""
        with suppress(JobError):
            if (result := self._job.control().result()) and result.event and answer.get("status") != "FAILED":
                return result.event
        data: dict[str, Any] = {"job_id": self._job.id, "attempt": 0, "seq": 1} | _output(answer)
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            error = json.loads(answer["error"])
            data |= {"state": error.pop("state"), "error": error}
        state = data.pop("state", None)
        data["artifacts"] = [{k: v for k, v in item.items() if k != "url"} for item in data.get("artifacts", [])]
        if state == "succeeded" or (state in EXIT_CODES and "error" in data):
            return make_event(state, **data)
        if answer.get("status") == "CANCELLED":
            return error_event(JobError("cancelled", f"Job {self._job.id} was cancelled"), self._job.id)
        why = answer.get("error") or state or answer.get("status") or "the platform has forgotten the request"
        return error_event(JobError("interrupted", str(why)[:500]), self._job.id)

    def _pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise JobError("interrupted", "The job goes on where it is; this command no longer follows it")


def _output(answer: dict[str, Any]) -> dict[str, Any]:
    return answer["output"] if isinstance(answer.get("output"), dict) else {}
