"""Writes jobs straight into a store, as attempts would have left them, at no cost in workers."""

import hashlib
import io
import json
import secrets
import time

from PIL import Image

from trainer import Recipe
from trainer.errors import JobError
from trainer.events import make_event
from trainer.host.identity import this_process
from trainer.job.account import statement
from trainer.job.captions import StoredCaptions
from trainer.job.checkpoints import MANIFEST, Ref
from trainer.job.frozen import Frozen
from trainer.job.history import write_chunk
from trainer.job.index import update_index
from trainer.job.inputs import save_inputs
from trainer.job.layout import RESULT, Job, claim_name
from trainer.job.preview import save_preview
from trainer.job.published import record_snapshot, snapshot_folder
from trainer.job.records import Beat, Claim, Ending, Manifest

HOST = {"device": "NVIDIA RTX 4090", "tflops": 160.0, "precision": "bf16"}
PRICE = 0.69
WEIGHTS = "pytorch_lora_weights.safetensors"
KILLED = {**this_process(), "started": -1000}  # another process has its id now


class StoredJob:
    """Each method adds to the attempt that `begin` began, and returns the job."""

    def __init__(self, store, job_id, total_steps=900, learning_rate=1e-4, **recipe):
        self.job, self.total_steps, self.claim, self.step, self.saved = Job(store, job_id), total_steps, None, 0, 0
        inputs = {"model": {"name": "owner/model"}, "data": {"source": "s3://bucket/data.zip"}}
        self._recipe = Recipe.model_validate({"job_id": job_id, "host": {"price_per_hour": PRICE}} | inputs | recipe)
        settings = {"train.steps": total_steps, "train.learning_rate": learning_rate, "lora.rank": 16}
        self._frozen = Frozen("sd", "model", "data", None, settings, {}, 5, total_steps)
        self._seq = 0

    def begin(self, process=None, worker="worker-1"):
        number = self.claim.number + 1 if self.claim else 1
        self.claim = Claim(number, secrets.token_hex(6), worker, process or this_process(), time.time(), 600)
        self.job.settle(claim_name(number), self.claim.encode())
        save_inputs(self.job, self.claim.attempt, self._recipe, self._frozen)
        update_index(self.job, self._recipe)
        self.step = self.saved
        facts = {"from_step": self.step, "total_steps": self.total_steps, "worker": worker, "host": HOST}
        return self._store(self._event("started", start_seconds=4, **facts)).beat()

    def train(self, to_step, loss=lambda step: 1 / step, **metrics):
        steps, self.step = range(self.step + 1, to_step + 1), to_step
        figures = {"loss": loss, **metrics}
        return self._store(
            *(self._event("progress", step=step, **{name: of(step) for name, of in figures.items()}) for step in steps)
        )

    def validate(self, loss, **metrics):
        return self._store(self._event("validation", step=self.step, loss=loss, **metrics))

    def beat(self, health="healthy", phase="train"):
        beat = Beat(self._status() | {"health": health, "phase": phase}, time.time(), 60, self._seq, self._logbook())
        self.job.store.put(self.job.beat_key(self.claim.attempt), beat.encode())
        return self

    def save(self):
        """Only the manifest, and no event: as if the attempt had died before announcing it."""
        self.saved = self.step
        key = Ref(self.step, self.claim.attempt).key(self.job, MANIFEST)
        self.job.store.put(key, Manifest(self.step, self._frozen.fingerprint, "0" * 64, 0).encode())
        return self

    def sample(self, prompt, text=None, image=None):
        file = {}
        if text is None:
            (image or Image.new("RGB", (32, 32), "teal")).save(png := io.BytesIO(), "png")
            file = self._publish("samples", f"{self.step}-{self._seq}.png", png.getvalue())
        return self._store(self._event("sample", step=self.step, prompt=prompt, text=text, **file))

    def video(self, prompt, content):
        file = self._publish("samples", f"{self.step}-{self._seq}.mp4", content)
        return self._store(self._event("sample", step=self.step, prompt=prompt, text=None, **file))

    def captions(self, batch):
        StoredCaptions(self.job, self._frozen.dataset, self._recipe.data).settle(0, batch)
        return self

    def snapshot(self, content=b"a snapshot"):
        file = self._publish(snapshot_folder(self.step), WEIGHTS, content)
        record_snapshot(self.job, self.step, self.claim.attempt, [file])
        return self._store(self._event("snapshot", step=self.step, artifacts=[file]))

    def preview(self, *entries):
        save_preview(self.job, self.claim.attempt, json.dumps(entries).encode())
        return self

    def succeed(self, content=b"an adapter"):
        files = [self._publish("artifacts", WEIGHTS, content)]
        event = self.save()._event("succeeded", artifacts=files, step=self.step, seconds=60, account=self._account())
        self.job.settle(
            RESULT, Ending("succeeded", event, None, 60, self._seq, self._status(), self._logbook()).encode()
        )
        return self._conclude(event)

    def fail(self, code, message="It went wrong"):
        error = JobError(code, message)
        event = self._event(error.outcome, error=error.to_json(), step=self.step, account=self._account())
        ending = Ending(error.outcome, event, error.to_json(), 60, self._seq, self._status(), self._logbook())
        self.job.end(self.claim.attempt, ending)
        return self._conclude(event)

    def _conclude(self, event):
        update_index(self._store(event).job, self._recipe)
        return self

    def _status(self):
        return {"step": self.step, "total_steps": self.total_steps}

    def _logbook(self):
        return {"training": 45, "starting": 10, "phases": {"start": 2, "bench": 3, "load": 5, "train": 45, "sample": 5}}

    def _account(self):
        return statement(self._logbook(), 60, PRICE)

    def _event(self, kind, /, **data):
        self._seq += 1
        return make_event(kind, job_id=self.job.id, attempt=self.claim.number, seq=self._seq, **data)

    def _store(self, *events):
        write_chunk(self.job, self.claim.attempt, events)
        return self

    def _publish(self, folder, name, content):
        self.job.store.put(key := self.job.key(folder, self.claim.attempt, name), content)
        sha256 = hashlib.sha256(content).hexdigest()
        return {"name": name, "key": key, "uri": self.job.store.uri(key), "sha256": sha256, "bytes": len(content)}
