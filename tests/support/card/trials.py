"""Short runs of the product's own `Session` on full-size models. The hollow card must be installed first."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tests.support.card import the_card
from tests.support.card.models import write_hollow
from tests.support.local import Training, Workbench
from tests.support.models import write_photos, write_rows
from trainer.recipe.documents import apply_overrides
from trainer.worker.runtime.faults import classify
from trainer.worker.training.saver import Saver

GB = 1e9
SAMPLES = 8
# The second step is the first that has the optimiser's state, and later ones take no more.
_SHORTENED = {"train.steps": 2, "train.epochs": None, "train.warmup_steps": 0}


def in_a_fork(function, *arguments):
    """The card is then as empty afterwards as before, and the libraries are imported only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def full_size_recipe(model, folder, recipe=None):
    """The recipe, or a two-field one, with the hollow model and the most demanding data that the recipe allows."""
    recipe, place = recipe or {}, folder / model.hub_name
    if not place.exists():
        write_hollow(model, place)
    data = recipe.get("data", {})
    changes = {"model.name": str(place), "output": None}
    if model.is_language_model:
        rows = [{"question": f"{n} why?", "answer": "y" * data.get("max_length", 1024)} for n in range(2 * SAMPLES)]
        changes["data.source"] = str(write_rows(folder / f"rows-{len(rows[0]['answer'])}.jsonl", rows))
    else:
        changes["data.source"] = str(_photos(folder / "photos"))
        if isinstance(data.get("resolution"), list):  # or two steps might miss the largest
            changes["data.resolution"] = max(data["resolution"])
    recipe = apply_overrides(recipe, changes)
    return apply_overrides(recipe, model.settings(folder, recipe))


def measure(recipe, gib):
    """Encodes, loads, takes two steps, validates and samples. Returns the peak of each phase, and the layout."""
    return in_a_fork(measure_here, recipe, gib)


def shortened(recipe):
    """The changes that make a job brief without lowering its peak."""
    is_text = Path(recipe["data"]["source"]).is_file()
    changes = _SHORTENED | ({"samples.max_new_tokens": 2} if is_text else {"samples.inference_steps": 1})
    if recipe.get("train", {}).get("precision", "auto") == "auto":
        changes["train.precision"] = "bf16"
    return changes


def measure_here(recipe, gib):
    card = the_card()
    card.resize(gib)
    card.take_peak()
    peaks, warnings, phase = {}, [], "load"

    def end_phase():
        peaks[phase] = max(peaks.get(phase, 0), round(card.take_peak() / GB, 2))

    def receive(training, reply):
        nonlocal phase
        if reply.kind == "phase":
            end_phase()
            # The probe is reported as loading, since no step has begun.
            phase = "probe" if reply.name == "load" and hasattr(training, "session") else reply.name
        elif reply.kind == "warning":
            warnings.append({"code": reply.code, "message": reply.message})

    layout, error = None, None
    # A checkpoint is copied to the host, and takes nothing on the card.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Training, "send", receive):
        try:
            session = Workbench(folder, "cuda:0").load(recipe, shortened(recipe)).session
            with mock.patch.object(Saver, "save"):
                session.train(None, between_steps=lambda: None, skip_first_sample=True)  # the last takes more
            layout = session.layout
        except Exception as failure:
            if classify(failure).code != "out_of_memory":
                raise
            error = f"{phase}: {classify(failure).message}"
    end_phase()
    for warning in warnings:
        if warning["code"] == "sample_failed":
            if "out of memory" not in warning["message"].lower():
                raise RuntimeError(warning["message"])
            error = error or f"sample: {warning['message']}"
    return {
        "fits": error is None,
        "peak_gb": max(peak for name, peak in peaks.items() if name != "probe"),  # it fills the card on purpose
        "layout": layout,
        "phases_gb": peaks,
        "pinned_gb": round(card.memory.pinned / GB, 2),
        "error": error,
    }


def _photos(folder):
    """Their captions differ in length, from 20 to 125 tokens."""
    if not folder.exists():
        write_photos(folder, [(1024, 1024)] * (SAMPLES // 2))
        for number, caption in enumerate(sorted(folder.glob("*.txt"))):
            caption.write_text("a photo of a dog" + ", on the wet grass of a small garden" * number)
    return folder
