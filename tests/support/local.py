"""A job's training in this process, without a supervisor: quick enough to repeat at every step."""

import itertools
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainer.files import ignore
from trainer.recipe.documents import apply_overrides
from trainer.recipe.load import parse_recipe
from trainer.store import open_store
from trainer.supervisor.transfer.job_identity import JobIdentity
from trainer.worker.runtime.device import Device
from trainer.worker.runtime.link import Link
from trainer.worker.training.session import Session


class Training:
    """One attempt's session, and the messages that it would have sent to its supervisor."""

    def __init__(self, spec, device, kept=None):
        self.messages, self._spec, self._device = [], spec, device
        self.session = Session(spec, device, Link(self), kept, keeps=kept is not None)

    def send(self, reply):
        self.messages.append({"kind": reply.kind, **asdict(reply)})

    def again(self):
        """Another attempt, with this one's cache."""
        return Training(replace(self._spec, out=tempfile.mkdtemp(dir=self._spec.out)), self._device)

    def run(self, checkpoint=None):
        # Each step waits for the last checkpoint, which a newer one would otherwise replace.
        self.session.train(checkpoint, between_steps=lambda: self.session.saver.flush())
        self.files = self.session.export()
        self.tensors = load_file(self.files[0])
        return self

    def of(self, kind):
        return [message for message in self.messages if message["kind"] == kind]

    @property
    def checkpoints(self):
        return {message["step"]: message["path"] for message in self.of("checkpoint")}

    @property
    def warnings(self):
        return [message["code"] for message in self.of("warning")]


class Workbench:
    """Makes a `Training` from a recipe, each in a folder of its own."""

    def __init__(self, folder, place="cpu", probes=True):
        self._probes = probes  # a worker on a CPU does not, unless its memory is limited
        self._folder, self._place, self._count = Path(folder), place, itertools.count()

    def load(self, recipe, changes=(), kept=None):
        """With `kept`, as a service's worker does."""
        recipe = parse_recipe(apply_overrides(recipe, {"checkpoint.every_seconds": None, **dict(changes)}))
        folder = self._folder / f"training-{next(self._count)}"
        folder.mkdir()
        job_identity = JobIdentity(recipe, open_store(str(folder / "store")), folder)
        job_identity.frozen = job_identity.inputs.describe(ignore)
        spec = job_identity.worker_spec("job", folder / "cache", folder, ignore)
        precision = recipe.train.precision.replace("auto", "fp32")
        return Training(spec, Device(torch.device(self._place), precision, reports_full_memory=self._probes), kept)

    def train(self, recipe, changes=(), checkpoint=None):
        return self.load(recipe, changes).run(checkpoint)


def identical(one, other):
    assert one and other, "there are no tensors to compare"
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
