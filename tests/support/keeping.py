"""Jobs that follow one another on one worker: in this process, or through a launcher as a service runs them."""

import itertools
from functools import partial
from pathlib import Path

import psutil
from safetensors.torch import load_file

from tests.support import plants
from tests.support.keeping_plants import READ_BASE, note_reading
from tests.support.local import identical
from trainer import run_job
from trainer.recipe.documents import apply_overrides
from trainer.supervisor.launcher import Launcher
from trainer.worker.keeping.kept import KeptBase
from trainer.worker.keeping.shelf import KeepingShelf
from trainer.worker.keeping.tidying import free_the_job

BRIEF = {"train.steps": 2, "train.warmup_steps": 0}
UNCHECKED = (None, None)  # in place of a cold worker's result, for a job that only warms the worker


class WarmWorker:
    """In this process. Each job is held to the bits and the layout of a cold worker's."""

    def __init__(self, workbench, monkeypatch):
        self.kept, self._workbench, self._read = KeptBase(), workbench, []
        original = KeepingShelf._read
        monkeypatch.setattr(
            KeepingShelf, "_read", lambda shelf, name, read: self._read.append(name) or original(shelf, name, read)
        )

    def cold(self, recipe, changes=()):
        """The tensors and the layout."""
        training = self._workbench.train(recipe, BRIEF | dict(changes))
        return training.tensors, training.of("started")[0]["layout"]

    def run(self, recipe, changes=(), cold=None, meddle=None, is_last=False):
        """Returns whether the job found its main models kept."""
        tensors, layout = cold or self.cold(recipe, changes)
        self._read.clear()
        training = self._workbench.load(recipe, BRIEF | dict(changes), self.kept).run()
        if tensors:
            assert identical(training.tensors, tensors) and training.of("started")[0]["layout"] == layout, changes
        was_kept = next(iter(training.session.method.models)) not in self._read
        if meddle:
            meddle(training.session)
        its_objects = training.session.hand_back()
        del training
        if is_last:
            free_the_job(its_objects)
        return was_kept


class Service:
    """Real workers under one launcher. Each notes the models that it reads from their files."""

    def __init__(self, folder, *more_plants):
        self._folder, self._count = Path(folder), itertools.count()
        self._notes = self._folder / "read.txt"
        self._notes.touch()
        environment = plants.planted(plants.around(READ_BASE, partial(note_reading, self._notes)), *more_plants)
        self.launcher = Launcher(environment, keep_spare=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.close()

    def run(self, recipe, changes=()):
        """Returns the outcome, and leaves `read`, `events` and the `output` folder of this job."""
        self._notes.write_text("")
        self.output, self.events = self._folder / f"output-{next(self._count)}", []
        places = {"store": str(self.output.with_suffix(".store")), "output": str(self.output)}
        recipe = apply_overrides(recipe, BRIEF | places | dict(changes))
        result = run_job(recipe, on_event=self.events.append, launcher=self.launcher)
        self.read = self._notes.read_text().split()
        return result.outcome

    def has_made(self, training):
        return identical(load_file(self.output / training.files[0].name), training.tensors)

    @property
    def host(self):
        return next(event["data"]["host"] for event in self.events if event["type"] == "job.started")

    @staticmethod
    def workers():
        """Oldest first."""
        children = sorted(psutil.Process().children(), key=psutil.Process.create_time)
        return [child for child in children if "trainer.worker" in child.cmdline()]
