"""Faults that a test plants in the processes that it starts.

    jobs.run(plant=[plants.pace(0.2), plants.at_step(6, plants.once(plants.die))])
    serve(**planted(plants.before(plants.BENCHMARK, plants.block)))

A *point* names functions of the product, an *action* is a function without arguments, and a *plant* replaces what is at
a point. Plants are pickled into the environment, so actions must be importable functions, or partials of them, and not
lambdas. In each new Python process, inject/sitecustomize.py calls `install`, which changes every module just after it
is imported. This file therefore imports neither torch nor the product.
"""

import base64
import ctypes
import dataclasses
import errno
import hashlib
import importlib.machinery
import os
import pickle
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

from tests.support.card import processes

# The points. No other test code names the product's insides, so when code moves, only these lines follow it.
STEP = ["trainer.worker.training.stepper:Stepper.compute_gradients"]
TIMED_PART_OF_STEP = ["trainer.worker.training.stepper:Stepper._accumulate"]
MICRO_BATCH = ["trainer.worker.training.stepper:Stepper._loss"]
VALIDATE = ["trainer.worker.training.stepper:Stepper.validate"]
_FAMILIES = ["trainer.models.causal_lm.model:CausalLM", "trainer.models.image.family:ImageFamily"]
ENCODE = [f"{family}.encode" for family in _FAMILIES]
LOAD_MODEL = [f"{family}.load" for family in _FAMILIES]
SAMPLE = [f"{family}.generate" for family in _FAMILIES]
SHARD_SIZE = [
    f"{family}.shard_size" for family in (*_FAMILIES, "trainer.models.stable_diffusion.model:StableDiffusion")
]
LOAD_COMPONENT = ["trainer.models.image.components:load_component"]
CAPTION = ["trainer.worker.programs.caption:Captioner.describe"]
CAPTION_TOKENS = ["trainer.worker.programs.caption:MOST_TOKENS"]
WRITE_CACHE = ["trainer.worker.cache:save_file"]
WRITE_CHECKPOINT = ["trainer.worker.training.saver:save_file"]
WRITE_ADAPTER = ["trainer.adapters.adapter:write_tensors"]
BENCHMARK = ["trainer.worker.runtime.bench:benchmark"]
BENCHMARK_RATE = ["trainer.worker.runtime.bench:_rate"]
BENCHMARK_MATMULS = ["trainer.worker.runtime.bench:MATMULS"]
BENCHMARK_COPIES = ["trainer.worker.runtime.bench:COPIED_FLOATS"]
WATCHDOG_FLOOR = ["trainer.supervisor.monitor.watchdog:MIN_DEADLINE"]

_step = 0  # the step that this worker began last, counted from 1


def _note_step(original, stepper, *arguments, **options):
    global _step
    _step = stepper._state.step + 1
    return original(stepper, *arguments, **options)


class Plant(NamedTuple):
    """One change to the product, made in each process that imports the point's module."""

    point: list[str]  # each entry is `module:name` or `module:Class.name`
    replace: Callable  # takes what is there, and returns what to put in its place


def planted(*plants):
    """The environment variables under which processes have these plants. A point that is gone raises here."""
    for plant in plants:
        if not isinstance(plant, Plant):
            raise TypeError(f"{plant!r} is not a plant. See tests/support/plants.py.")
        for target in plant.point:
            pkgutil.resolve_name(target)
    return _environment("PLANTS", plants)


def planted_in_every_test():
    """Hundreds of workers start, so each measures its CPU for a tenth of the usual time."""
    plants = [around(BENCHMARK_RATE, _measure_cpus_briefly)]
    if processes.VARIABLE in os.environ:  # the stand-in card computes on the CPU
        plants.append(constant(BENCHMARK_MATMULS, dict.fromkeys(("cuda", "cpu"), (128, 1, 0.05))))
        plants.append(constant(BENCHMARK_COPIES, dict.fromkeys(("cuda", "cpu"), 8 << 20)))
    return _environment("PLANTS_OF_EVERY_TEST", plants)


# Plants


def around(point, wrapper):
    """Calls `wrapper(original, *arguments, **options)` in place of the point."""
    return Plant(point, partial(_wrapped, wrapper))


def before(point, action):
    """Does `action` before each call of the point."""
    return around(point, partial(_act_first, action))


def constant(point, value):
    """Gives the point another value."""
    return Plant(point, partial(_return_value, value))


def at_step(step, action):
    """Does `action` as this step begins."""
    return before(STEP, partial(_during_steps, step, step, action))


def pace(seconds, then=None):
    """Makes each step longer by `seconds`. With `then={6: 9}`, by 9 seconds from step 6 on."""
    return before(TIMED_PART_OF_STEP, partial(_sleep_by_step, {0: seconds, **(then or {})}))


def pace_until(marker, seconds):
    """Makes each step longer by `seconds` until the file `marker` exists."""
    return before(TIMED_PART_OF_STEP, partial(_sleep_unless_marked, marker, seconds))


def measures(from_step=0, **figures):
    """Replaces figures of the benchmark. Where two such plants apply, the later one wins."""
    return around(BENCHMARK, partial(_replace_figures, from_step, figures))


def slow_micro_batch(seconds):
    """Makes each micro-batch longer. The worker is idle meanwhile, as when it waits for a GPU."""
    return before(MICRO_BATCH, sleep(seconds))


def slow_text_encoder_load(seconds):
    """Makes each text encoder of an image model take longer to load. The worker is idle meanwhile."""
    return around(LOAD_COMPONENT, partial(_load_text_encoders_slowly, seconds))


def deadly_sample():
    """Kills the worker the moment that it begins any sample."""
    return before(SAMPLE, die)


def watchdog_floor(seconds):
    """Lowers the shortest deadline that the watchdog learns, so that a test need not wait for the real one."""
    return constant(WATCHDOG_FLOOR, seconds)


def small_scratch_disk(megabytes):
    """The environment variables under which a command's scratch folder is a real file system of this size.

    With 0 it is full from the start. Otherwise the action `fill_scratch_disk` fills it. Only the command and its
    descendants see it. It needs Linux's user namespaces: call `isolation.require_namespaces` first.
    """
    return {"SCRATCH_DISK_MEGABYTES": str(megabytes), "PYTHONPATH": _python_path()}


# Actions


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_the_supervisor():
    os.kill(os.getppid(), signal.SIGKILL)
    block()


def block():
    time.sleep(3600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def start_a_child():
    os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_scratch_disk():
    """Takes all the space that is left on a `small_scratch_disk`."""
    folder = _scratch_folder()
    disk = os.statvfs(folder)
    assert folder.is_mount() and disk.f_blocks * disk.f_frsize < 1 << 30, "the test has no small_scratch_disk"
    with (folder / "filler").open("ab", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(1 << 16))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def run_out_of_memory():
    raise MemoryError


def break_the_gpu():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def raise_the_unprintable():
    class Unprintable(Exception):
        def __str__(self):
            raise self

    raise Unprintable(object())


# Functions that make actions


def sleep(seconds):
    return partial(time.sleep, seconds)


def note_rank(path):
    """Appends the worker's rank to a file."""
    return partial(_append_rank, path)


def in_turn(*actions):
    return partial(_do_all, actions)


def once(action):
    """Only the first time, across all workers that share the scratch folder."""
    return partial(_unless_marked, f"planted-{hashlib.sha256(pickle.dumps(action)).hexdigest()[:12]}", action)


def after_calls(tally, count, action):
    """Once it has been called `count` times, which the file `tally` counts."""
    return partial(_past_count, tally, count, action)


def from_step(step, action):
    return partial(_during_steps, step, float("inf"), action)


def on_rank(rank, action):
    return partial(_if_rank, rank, action)


# What runs in the planted process


def install():
    """Arranges for the plants in the environment to be applied as their modules are imported."""
    if megabytes := os.environ.pop("SCRATCH_DISK_MEGABYTES", None):  # descendants inherit the mount itself
        _mount_scratch_disk(float(megabytes))
    plants = []
    for variable in ("PLANTS_OF_EVERY_TEST", "PLANTS"):
        if text := os.environ.get(variable):
            plants += pickle.loads(base64.b64decode(text))
    plants.append(around(STEP, _note_step))  # the last is outermost, so that all others know the step
    sys.meta_path.insert(0, _PlantingFinder(plants))


class _PlantingFinder:
    """An import hook that applies plants to a module before anything can import names from it."""

    def __init__(self, plants):
        self._by_module = {}
        for plant in plants:
            for target in plant.point:
                module, name = target.split(":")
                self._by_module.setdefault(module, []).append((name, plant.replace))

    def find_spec(self, module_name, path, target=None):
        if module_name not in self._by_module:
            return None
        spec = importlib.machinery.PathFinder.find_spec(module_name, path)
        if spec:
            spec.loader.exec_module = partial(self._execute_and_plant, spec.loader.exec_module)
        return spec

    def _execute_and_plant(self, execute, module):
        execute(module)
        for name, replace in self._by_module[module.__name__]:
            *classes, attribute = name.split(".")
            owner = reduce(getattr, classes, module)
            setattr(owner, attribute, replace(getattr(owner, attribute)))


def _environment(variable, plants):
    return {variable: base64.b64encode(pickle.dumps(list(plants))).decode(), "PYTHONPATH": _python_path()}


def _python_path():
    inject = str(Path(__file__).with_name("inject"))
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", inject)]
    return os.pathsep.join([inject, *others])


def _scratch_folder():
    return Path(os.environ["TRAIN_LORA_WORKDIR"])


def _mount_scratch_disk(megabytes):
    new_user_namespace, new_mount_namespace = 0x10000000, 0x00020000
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    _scratch_folder().mkdir(parents=True, exist_ok=True)
    if libc.unshare(new_user_namespace | new_mount_namespace):
        raise OSError(ctypes.get_errno(), "unshare failed")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    size = max(int(megabytes * 1e6), 4096)  # to tmpfs, 0 means no limit
    if libc.mount(b"tmpfs", bytes(_scratch_folder()), b"tmpfs", 0, f"size={size}".encode()):
        raise OSError(ctypes.get_errno(), "mount failed")
    if not megabytes:
        fill_scratch_disk()


def _wrapped(wrapper, original):
    return lambda *arguments, **options: wrapper(original, *arguments, **options)  # a function, so it binds as a method


def _return_value(value, original):
    return value


def _act_first(action, original, *arguments, **options):
    action()
    return original(*arguments, **options)


def _measure_cpus_briefly(original, work, where, seconds, burst=1):
    return original(work, where, seconds / 10 if where.type == "cpu" else seconds, burst)


def _replace_figures(first_step, figures, original, *arguments, **options):
    report = original(*arguments, **options)
    return dataclasses.replace(report, **figures) if _step >= first_step else report


def _load_text_encoders_slowly(seconds, original, kind, name, *arguments, **options):
    if name.startswith("text_encoder"):
        time.sleep(seconds)
    return original(kind, name, *arguments, **options)


def _sleep_by_step(seconds_from_step):
    time.sleep(seconds_from_step[max(step for step in seconds_from_step if step <= _step)])


def _sleep_unless_marked(marker, seconds):
    if not marker.exists():
        time.sleep(seconds)


def _during_steps(first, last, action):
    if first <= _step <= last:
        action()


def _append_rank(path):
    with Path(path).open("a") as file:
        file.write(os.environ["RANK"])


def _do_all(actions):
    for action in actions:
        action()


def _unless_marked(name, action):
    mark = _scratch_folder() / name
    if not mark.exists():
        mark.touch()
        action()


def _past_count(tally, count, action):
    with Path(tally).open("a") as file:
        file.write(".")
    if Path(tally).stat().st_size > count:
        action()


def _if_rank(rank, action):
    if os.environ.get("RANK") == str(rank):
        action()
