"""What `train-lora check` reports: the job that a recipe would run."""

from typing import Any

from trainer.data.order import steps_per_epoch
from trainer.data.pictures import count_buckets
from trainer.files import ignore
from trainer.recipe.paths import with_values
from trainer.store.base import Store
from trainer.supervisor.intake import Intake
from trainer.supervisor.sizing import size_up


def describe_plan(job_id: str, intake: Intake, store: Store, sizes: bool = False) -> dict[str, Any]:
    recipe, frozen = intake.recipe, intake.frozen or intake.materials.describe(ignore)
    plan = {
        "job_id": job_id,
        "stored": intake.frozen is not None,
        "store": store.location,
        "family": frozen.family,
        "samples": frozen.samples,
        "total_steps": frozen.total_steps,
        "steps_per_epoch": steps_per_epoch(frozen.samples, recipe.train.batch_size),
        "defaults": frozen.resolved,
    }
    if staged := intake.materials.staged:
        plan["validation_samples"] = staged.validation_samples
    if staged and staged.kind == "images":
        buckets = count_buckets(staged.dataset, with_values(recipe, frozen.resolved).data)
        plan |= {
            "buckets": dict(buckets),
            "captions": dict(staged.findings.captions),
            "folders": staged.findings.folders,
        }
    if sizes:
        plan |= size_up(with_values(recipe, frozen.resolved), frozen, intake.materials)
    ties = ["The store has no put-if-absent; ties are settled by listing"] * (not store.conditional)
    return plan | {"warnings": intake.warnings(frozen.total_steps) + ties}
