"""A client for RunPod's job API, which `train-lora serve` speaks too."""

import os
import time
from typing import Any, Self
from urllib.parse import quote, urlsplit

import httpx

from trainer.errors import JobError, describe
from trainer.redact import is_http, unsigned

RUNPOD = "https://api.runpod.ai/v2"
TRIES = 4


class Endpoint:
    def __init__(self, url: str, token: str | None) -> None:
        if not is_http(url):
            raise JobError("setup_invalid", f"An endpoint is an http:// or https:// URL, not {url!r}")
        self._url = url.rstrip("/")
        self._headers = {"authorization": f"Bearer {token.strip()}"} if token else {}

    @classmethod
    def at(cls, url: str) -> Self:
        """RunPod's key goes to RunPod alone."""
        is_runpod = urlsplit(url)[:2] == urlsplit(_runpod_base())[:2]
        return cls(url, os.environ.get("RUNPOD_API_KEY" if is_runpod else "TRAIN_LORA_API_TOKEN"))

    @classmethod
    def of_this_worker(cls) -> Self | None:
        key, name = os.environ.get("RUNPOD_API_KEY"), os.environ.get("RUNPOD_ENDPOINT_ID")
        return cls(f"{_runpod_base()}/{name}", key) if key and name else None

    def run(self, body: dict[str, Any]) -> dict[str, Any]:
        """Repeating it is safe: a job that arrives twice is still one job."""
        if (answer := self._call("POST", "run", body)) is None:
            raise JobError("setup_invalid", f"{unsigned(self._url)} has no /run, or does not know the job")
        return answer

    def status(self, request_id: str) -> dict[str, Any] | None:
        """None once the platform has forgotten the request."""
        return self._call("GET", f"status/{quote(request_id, safe='')}")

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        for tries in range(TRIES):
            time.sleep(tries / 2)
            try:
                response = httpx.request(method, f"{self._url}/{path}", json=body, headers=self._headers, timeout=15)
                if response.status_code == 404:
                    return None
                if response.is_success:
                    return response.json()
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                problem = describe(error)
                continue
            problem = f"it answered {response.status_code}: {response.text[:4000]}"
            if response.status_code < 500 and response.status_code not in (408, 429):
                raise _refusal(response, f"{unsigned(self._url)}: {problem}")
        raise JobError("endpoint_unavailable", f"{unsigned(self._url)}: {problem}")


def _refusal(response: httpx.Response, otherwise: str) -> JobError:
    try:
        error = response.json()["error"]
        return JobError(error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        return JobError("setup_invalid", otherwise)


def _runpod_base() -> str:
    return os.environ.get("RUNPOD_ENDPOINT_BASE_URL", RUNPOD).rstrip("/")
