"""Gathers what a job's page shows from the store. Reading again fetches only the events that are new."""

import io
import math
import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from PIL import Image

from trainer.contracts import events
from trainer.events import Event
from trainer.files import digest
from trainer.job.account import statement
from trainer.job.captions import Batch, StoredCaptions
from trainer.job.details import Positions, full_status
from trainer.job.history import History
from trainer.job.inputs import Stored, load_inputs
from trainer.job.layout import Job
from trainer.job.preview import read_preview, runs
from trainer.redact import unsigned
from trainer.report.attempts import Attempts
from trainer.report.curves import Curve
from trainer.sources.base_models import is_hub_id
from trainer.store.base import NotFound

MOST_SAMPLES = 400  # more are thinned out by step
MOST_WARNINGS = 200  # the last
CAPTION_BATCHES = 16  # that are shown
THUMBNAIL = (512, 512)


class Story:
    """One job's page, as JSON. It remembers the events that it has read."""

    def __init__(self, job: Job, positions: Positions | None = None) -> None:
        """A server gives its `positions`, as to `full_status`."""
        self._job, self._positions = job, positions
        self._history, self._lock = History(job), threading.Lock()
        self._attempts, self._loss = Attempts(), Curve()
        self._metrics: dict[str, Curve] = defaultdict(Curve)
        self._samples: dict[int, dict[str, dict[str, Any]]] = defaultdict(dict)  # by step, then prompt
        self._images: dict[str, str] = {}
        self._captions: dict[str, dict[int, Batch]] = defaultdict(dict)  # by their prefix; a batch never changes
        self._warnings: deque[dict[str, Any]] = deque(maxlen=MOST_WARNINGS)

    def read(self, price_per_hour: float | None = None) -> dict[str, Any]:
        with self._lock:
            status = full_status(self._job, self._positions)
            control, stored = self._job.control(), load_inputs(self._job)
            self._catch_up()
            attempts = self._attempts.read(control, status)
            if attempts and status.state == "running":  # its events may be newer than its heartbeat
                status = replace(status, step=max(status.step or 0, attempts[-1]["to_step"]))
            if price_per_hour is None and stored:
                price_per_hour = stored.recipe.host.price_per_hour
            totals, seconds = attempts[-1]["totals"] if attempts else ({}, 0)
            model, loss = stored and stored.recipe.model.name, self._loss.to_json()
            return {
                "status": status.to_json(),
                "model": model and (model if is_hub_id(model) else PurePosixPath(unsigned(model)).name),
                "settings": stored.frozen.settings | stored.frozen.resolved if stored and stored.frozen else {},
                "account": statement(totals, seconds, price_per_hour),
                "attempts": attempts,
                "losses": loss["training"],
                "validations": loss["validation"],
                "metrics": {name: curve.to_json() for name, curve in self._metrics.items()},
                "samples": self._some_samples({snapshot["step"] for snapshot in status.details["snapshots"]}),
                "preview": [_previewed(entry) for entry in read_preview(self._job)],
                "warnings": list(self._warnings),
                **self._model_captions(stored),
            }

    def thumbnail(self, name: str) -> tuple[bytes, str] | None:
        """A small copy of a picture, or a video as it is, and its media type."""
        if name not in self._images:  # the page may have its name from before the server was restarted
            with self._lock:
                self._catch_up()
        with suppress(KeyError, NotFound, OSError):  # no such sample, or no picture: the page shows a gap
            content = self._job.store.get(key := self._images[name])
            if key.endswith(".mp4"):
                return content, "video/mp4"
            image = Image.open(io.BytesIO(content))
            image.thumbnail(THUMBNAIL)
            image.save(small := io.BytesIO(), "webp", quality=85)
            return small.getvalue(), "image/webp"
        return None

    def _model_captions(self, stored: Stored | None) -> dict[str, Any]:
        if not (stored and stored.frozen and (model := stored.recipe.data.autocaption)):
            return {}
        captions = StoredCaptions(self._job, stored.frozen.dataset, stored.recipe.data)
        known = self._captions[captions.prefix]
        if wanted := set(range(CAPTION_BATCHES)) - known.keys():
            known |= captions.read(wanted)
        rows = [{"source": name, "caption": text} for batch in known.values() for name, text in batch.values()]
        return {
            "captions": {
                "model": model if is_hub_id(model) else PurePosixPath(model).name,
                "prompt": stored.recipe.data.autocaption_prompt,
                "rows": sorted(rows, key=lambda row: row["source"]),
                "all_at": self._job.store.uri(captions.prefix) if len(known) == CAPTION_BATCHES else None,
            }
        }

    def _catch_up(self) -> None:
        for event in self._history.unread():
            self._note(event)

    def _note(self, event: Event) -> None:
        attempt, news = event["data"]["attempt"], events.read_event(event)
        self._attempts.note(event, news)
        match news:
            case events.JobProgress():
                for curve, value in self._figures(news):
                    if value is not None:
                        curve.training[attempt].append((news.step, value))
            case events.JobValidation():
                for curve, value in self._figures(news):
                    curve.validation[news.step] = value
            case events.JobSample():
                sample: dict[str, Any] = {"step": news.step, "prompt": news.prompt}
                if news.text is not None:
                    sample["text"] = news.text
                if key := news.file.get("key"):
                    sample["image"] = digest(key)[:16]
                    self._images[sample["image"]] = key
                    if key.endswith(".mp4"):
                        sample["video_bytes"] = news.file.get("bytes", 0)
                self._samples[news.step][news.prompt] = sample
            case events.JobWarning():
                self._warnings.append({"attempt": attempt, "code": news.code, "message": news.message})

    def _figures(self, news: events.JobProgress | events.JobValidation) -> list[tuple[Curve, float | None]]:
        """`metrics` holds every field that this release has no name for, so some may be no numbers."""
        numbers = {name: value for name, value in news.metrics.items() if isinstance(value, int | float)}
        return [(self._loss, news.loss), *((self._metrics[name], value) for name, value in numbers.items())]

    def _some_samples(self, snapshot_steps: set[int]) -> list[dict[str, Any]]:
        """Steps that have a snapshot are the last to be left out, since their samples are what it is chosen by."""
        steps = sorted(self._samples)
        room = max(MOST_SAMPLES // max(map(len, self._samples.values()), default=1) - 1, 1)
        kept = _spread([step for step in steps if step in snapshot_steps], room)
        others = _spread([step for step in steps if step not in snapshot_steps], room - len(kept))
        return [sample for step in sorted({*kept, *others, *steps[-1:]}) for sample in self._samples[step].values()]


def _previewed(entry: dict[str, Any]) -> dict[str, Any]:
    """Text is cut into its pieces here, since JavaScript counts characters otherwise."""
    return entry | {"pieces": list(runs(entry))} if "text" in entry else entry


def _spread(steps: list[int], most: int) -> list[int]:
    return steps[:: math.ceil(len(steps) / most)] if steps and most else []
