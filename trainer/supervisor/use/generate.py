"""Has a finished job answer a prompt, or draw it."""

import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.contracts.messages import Sampled
from trainer.contracts.use import Generate
from trainer.datasets.clips.decoding import require_pyav
from trainer.datasets.clips.kind import Clips
from trainer.datasets.frozen import Dataset
from trainer.datasets.order import derive_seed
from trainer.errors import JobError, writing
from trainer.host.scratch import run_folder
from trainer.job.layout import Job
from trainer.models.registry import FAMILIES
from trainer.recipe.schema import Samples
from trainer.supervisor.use.controls import bring_controls
from trainer.supervisor.use.finished import bring_here, find_finished
from trainer.supervisor.use.program import OnProgress, ask_program

ANSWER_TOKENS = 256  # the default of samples is short, since they hold up training
_CHANGEABLE = ("samples.", "host.device", "train.offload", "train.precision", "train.quantize")


def generate(
    job: Job,
    prompt: str,
    changes: Mapping[str, Any],
    *,
    base: bool,
    output: Path | None,
    seed: int | None,
    step: int | None,
    on_progress: OnProgress,
) -> dict[str, Any]:
    if not prompt.strip():
        raise JobError("setup_invalid", "The prompt is empty")
    finished = find_finished(job, step, {**changes, "samples.prompts": [prompt]}, _CHANGEABLE)
    recipe = finished.recipe
    family = FAMILIES[finished.frozen.family]
    takes_clips = isinstance(family.data_kind, Clips)
    frames = (recipe.samples.frames or finished.frozen.resolved.get("samples.frames", 1)) if takes_clips else 1
    if frames > 1:
        require_pyav("Writing an MP4 file")
    if family.predicts != "tokens":
        suffix = ".mp4" if frames > 1 else ".png"
        output = _check_output(output or _free_name(f"{job.id}-base" if base else job.id, suffix), suffix)
    elif output or seed is not None:
        problem = f"Job {job.id} answers with its likeliest text, so it takes neither an output file nor a seed"
        raise JobError("setup_invalid", problem)
    if seed is not None and not 0 <= seed < 2**63:
        raise JobError("setup_invalid", f"The seed must lie between 0 and {2**63 - 1}")

    with run_folder() as scratch:
        spec, adapter = bring_here(finished, scratch, scratch)
        bring_controls(finished, "samples.control" in changes, Dataset(Path(spec.dataset)), scratch)
        if "samples.max_new_tokens" not in changes and recipe.samples.max_new_tokens == Samples().max_new_tokens:
            spec.recipe["samples"]["max_new_tokens"] = ANSWER_TOKENS
        if takes_clips:
            spec.recipe["samples"]["frames"] = frames
        seed = derive_seed(recipe.train.seed, "sample", 0) if seed is None else seed
        answer, warnings = ask_program(Generate(spec, None if base else adapter, seed), on_progress)
        assert isinstance(answer, Sampled)
        if output and answer.path:
            with writing(output), Path(answer.path).open("rb") as picture, output.open("xb") as target:
                shutil.copyfileobj(picture, target)
    made = {"file": str(output)} if output else {"text": answer.text}
    return {"job_id": job.id, "prompt": prompt, "base": base, **made, "warnings": warnings}


def _free_name(stem: str, suffix: str) -> Path:
    names = (Path(f"{stem}-{number}{suffix}" if number > 1 else stem + suffix) for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _check_output(path: Path, suffix: str) -> Path:
    path = path.expanduser().absolute()
    if path.suffix.lower() != suffix:
        what = "The picture is a PNG" if suffix == ".png" else "The video is an MP4"
        raise JobError("setup_invalid", f"{what}, so {path.name} must end in {suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # to find out now, and not after minutes of work
        path.unlink()
    return path
