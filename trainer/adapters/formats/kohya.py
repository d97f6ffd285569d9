"""kohya's layout, for ComfyUI and the web UIs. Each layer carries its alpha as a tensor."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from trainer.adapters.adapter import Adapter, KohyaNames, Provenance, write_tensors
from trainer.adapters.lora.spec import plain_alpha
from trainer.datasets.order import steps_per_epoch

MAX_TAGS = 1000


class Base(NamedTuple):
    """A base model, as kohya's metadata names it."""

    version: str
    architecture: str
    network: str
    prediction: str | None = None


def plain_name(prefix: str, path: str) -> str:
    return f"{prefix}_{path.replace('.', '_')}"


def write_kohya(adapter: Adapter, names: KohyaNames, origin: Provenance, base: Base, folder: Path) -> Path:
    path = folder / f"{origin.job_id}.kohya.safetensors"
    return write_tensors(path, adapter.kohya_tensors(names), _metadata(origin, base))


def _metadata(origin: Provenance, base: Base) -> dict[str, str]:
    data, lora, train = origin.recipe.data, origin.recipe.lora, origin.recipe.train
    side, sizes = max(data.resolutions), sorted(origin.buckets.items())

    def sides(bucket: str) -> list[int]:
        """A clip's bucket also has its length."""
        return [int(side) for side in bucket.split("x")[:2]]

    buckets = {at: {"resolution": sides(size), "count": n} for at, (size, n) in enumerate(sizes)}
    convolutions = {"conv_dim": lora.conv_rank, "conv_alpha": lora.conv_alpha}
    if lora.conv_rank:
        convolutions["conv_alpha"] = plain_alpha(lora.conv_alpha or lora.conv_rank, lora.conv_rank, lora)
    is_lora = lora.method == "lora"
    arguments = convolutions | ({} if is_lora else {"algo": lora.method, "factor": lora.factor})
    values = {
        "ss_v2": base.version.startswith("sd_v2"),
        "ss_base_model_version": base.version,
        "ss_network_module": base.network if is_lora else "lycoris.kohya",
        "ss_network_dim": lora.rank,
        "ss_network_alpha": lora.alpha and plain_alpha(lora.alpha, lora.rank, lora),
        "ss_network_dropout": lora.dropout,
        "ss_network_args": json.dumps({key: str(value) for key, value in arguments.items() if value}),
        "ss_output_name": origin.job_id,
        "ss_sd_model_name": Path(origin.recipe.model.name).name,
        "ss_steps": origin.steps,
        "ss_epoch": math.ceil(origin.steps / steps_per_epoch(origin.samples, train.batch_size)),
        "ss_seed": train.seed,
        "ss_resolution": (side, side),
        "ss_clip_skip": data.clip_skip,
        "ss_learning_rate": train.learning_rate,
        "ss_optimizer": train.optimizer,
        "ss_lr_scheduler": train.schedule,
        "ss_total_batch_size": train.batch_size,
        "ss_num_train_images": origin.samples,
        "ss_tag_frequency": json.dumps({"dataset": dict(origin.tags.most_common(MAX_TAGS))}),
        "ss_dataset_dirs": json.dumps({"dataset": {"n_repeats": 1, "img_count": origin.samples}}),
        "ss_bucket_info": json.dumps({"buckets": buckets}),
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"{base.architecture}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": origin.job_id,
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": {"epsilon": "epsilon", "v_prediction": "v"}.get(base.prediction or ""),
        "modelspec.trigger_phrase": data.trigger_word,
    }
    return {key: str(value) for key, value in values.items() if value is not None}
