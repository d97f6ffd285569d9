"""The live pages of `serve`, and the routes that they read."""

import threading
from functools import cache
from typing import Any

from cachetools import LRUCache, cached
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from trainer.host.ledger import Ledger, summarise
from trainer.job.layout import Job
from trainer.report.page import render
from trainer.report.story import Story
from trainer.serving.server.access import Credentials, gatekeeper
from trainer.serving.server.downloads import download
from trainer.serving.server.service import Service

OPEN_STORIES = 32


def add_dashboard(app: FastAPI, service: Service, token: str | None) -> None:
    admit, shell = gatekeeper(token), cache(render)
    guarded = [Depends(admit)]

    @cached(LRUCache(OPEN_STORIES), lock=threading.Lock())
    def story(job_id: str, first_claim: str) -> Story:
        return Story(Job(service.store, job_id), service.dispatcher.positions)

    def story_of(job_id: str) -> Story:
        """An id may be deleted and used again, so a story is kept under its first claim, once it has one."""
        job = Job(service.store, job_id)
        first = job.control().claim(1)
        return story(job_id, first.token) if first else Story(job, service.dispatcher.positions)

    @app.get("/", include_in_schema=False)
    async def page(request: Request, credentials: Credentials) -> Response:
        """It holds no data. A browser cannot send the token with it, so the refusal is the page that asks for it."""
        headers = {"content-security-policy": "frame-ancestors 'none'"}
        try:
            await admit(request, credentials)
        except HTTPException as refusal:
            if refusal.status_code != 401:
                raise
            return HTMLResponse(shell(), 401, headers | dict(refusal.headers or {}))
        return HTMLResponse(shell(), headers=headers)

    @app.get("/report/{job_id}", dependencies=guarded)
    def report(job_id: str) -> Response:
        """What the job's page shows: losses, samples, attempts, warnings and the account."""
        return JSONResponse(service.with_store(lambda: story_of(job_id).read()))

    @app.get("/samples/{job_id}/{image}", dependencies=guarded, response_class=Response)
    def sample(job_id: str, image: str) -> Response:
        """A small copy of an image, or the video, that `/report` names; or a whole sample by the name in its event."""
        if (found := service.with_store(lambda: story_of(job_id).thumbnail(image))) is None:
            return download(service, job_id, image)
        content, media_type = found
        return Response(content, media_type=media_type)

    @app.get("/hosts", dependencies=guarded)
    def hosts() -> dict[str, list[dict[str, Any]]]:
        """The host ledger: each worker's last benchmark and its faults, and every block."""
        return summarise(service.with_store(Ledger(service.store).snapshot))
