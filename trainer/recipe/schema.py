"""Every setting of a job. A `None` that a description calls "by family" is filled in when the job is frozen."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from trainer.recipe.ids import check_job_id
from trainer.recipe.variables import fill_variables

Text = Annotated[str, Field(min_length=1, max_length=100_000)]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]
Role = Literal["system", "prompt", "input", "completion", "messages", "text"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )


class Model(Section):
    name: Text
    """Hub id, folder, `s3://` prefix, or the `s3://` or `http(s)://` address of an archive."""
    revision: Text | None = None
    """Hub branch, tag or commit. The first attempt pins the commit."""


class Data(Section):
    source: Text
    """Folder, archive or `.jsonl`/`.json`/`.csv`/`.tsv`/`.parquet` file; local, `s3://` or `http(s)://`."""
    caption: Text | None = None
    """Caption for images that have none of their own."""
    resolution: Annotated[int, Field(ge=8, le=8192)] | None = None
    """Images: each bucket's area is at most this squared. Default: the model's native size."""
    max_length: Annotated[int, Field(ge=2, le=10_000_000)] = 1024
    """Text: tokens per row. Longer rows are cut, with a warning."""
    validation: Annotated[Fraction | Text | None, Field(union_mode="left_to_right")] = None
    """Another source, or the fraction of `source` to hold out."""
    columns: dict[Role, Text] = {}
    """Text: the column for each role, such as `{prompt: ticket, completion: reply}`."""
    template: Literal["auto", "plain"] = "auto"
    """Text: `auto` uses the model's chat template if it has one; `plain` never does."""

    @field_validator("validation")
    @classmethod
    def _fraction_or_source(cls, value: float | str | None) -> float | str | None:
        if isinstance(value, str) and value.strip("-%").replace(".", "").replace(",", "").isdigit():
            raise ValueError("write a fraction under 1, such as 0.1, or the path of another source")
        return value or None


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """Rank of each adapter pair."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: the rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: Auto | Annotated[list[Text], Field(min_length=1)] = "auto"
    """Endings of layer names. `auto`: all linear layers but the head (text), all transformer-block layers (images)."""
    text_encoder: bool = False
    """Only `false` is supported."""
    init_from: Text | None = None
    """A PEFT, diffusers or kohya adapter of the same rank to start from."""

    @field_validator("targets", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        if value == "all-linear":
            return "auto"
        return value.split(",") if isinstance(value, str) and value != "auto" else value

    @field_validator("text_encoder")
    @classmethod
    def _denoiser_only(cls, value: bool) -> bool:
        if value:
            raise ValueError("training the text encoder is not supported")
        return value


class Train(Section):
    steps: Count | None = None
    """Optimiser steps. Give this or `epochs`. Default: by family."""
    epochs: Count | None = None
    """Passes over the data, each of ceil(samples / batch_size) steps."""
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 4
    """Samples per optimiser step."""
    micro_batch_size: Auto | Count = "auto"
    """Samples per forward pass; gradients accumulate up to `batch_size`. Halved when memory runs out."""
    learning_rate: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """Peak rate. Default: by family."""
    optimizer: Literal["adamw"] = "adamw"
    """The optimiser."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    schedule: Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"] = (
        "constant"
    )
    """Shape of the learning rate after the warm-up. `polynomial` is quadratic."""
    cycles: Count = 1
    """Cycles of `cosine_with_restarts`."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps of linear warm-up, with any schedule."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the initial adapter, sample order, noise and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the base model; the adapter is always fp32. `auto`: bf16 on CUDA (fp16 on older cards), else fp32."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory. Turned on by itself when one sample does not fit."""
    deterministic: bool = True
    """Use deterministic GPU kernels. Without them a resumed run is equal only within rounding."""
    validation_steps: Count = 250
    """Steps between validations. The first and last step are always validated."""
    processes: Auto | Annotated[int, Field(ge=1, le=1)] = "auto"
    """Only one process, on one device, is supported."""

    @field_validator("optimizer", "schedule", "precision", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Checkpoint(Section):
    every_seconds: Seconds | None = 15
    """Seconds between checkpoints."""
    every_steps: Count | None = None
    """Steps between checkpoints. Whichever interval ends first counts."""
    keep: Count = 3
    """Checkpoints kept in the store."""


class Webhook(Section):
    url: Text | None = None
    """Receives the events, signed with `TRAIN_LORA_WEBHOOK_SECRET`."""

    @field_validator("url")
    @classmethod
    def _http(cls, value: str | None) -> str | None:
        if value is not None:
            url = urlsplit(value)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("must be an http:// or https:// URL")
        return value


class Heartbeat(Section):
    every_seconds: Annotated[float, Field(ge=0.05, le=3600)] = 5
    """Seconds between heartbeats."""
    stall_seconds: Auto | Seconds = "auto"
    """Seconds without progress before the worker is restarted. `auto` learns it from the job's pace."""


class Limits(Section):
    max_attempts: Count = 3
    """Attempts in a row that may die with no new checkpoint."""
    attempt_seconds: Seconds | None = None
    """Save and exit 75 before one invocation has run this long."""
    total_seconds: Seconds | None = None
    """Fail once all attempts together have run this long."""
    store_outage_seconds: Seconds = 60
    """Exit 75 when a store request has kept failing for this long."""


class Host(Section):
    check: bool = True
    """`false` turns every refusal into a warning."""
    device: Literal["auto", "gpu", "cuda", "mps", "cpu"] = "auto"
    """`auto` takes CUDA, then Apple MPS, then the CPU. `gpu` never falls back to the CPU."""
    min_tflops: Positive | None = None
    """Floor for the measured matmul rate."""
    min_gpu_memory_gb: Positive | None = None
    """Floor for free GPU memory. Implies `device: gpu`."""
    min_disk_gb: Positive | None = None
    """Floor for free scratch space."""
    min_download_mb_per_second: Positive | None = None
    """Floor for the rate at which weights and data download."""
    min_speed_ratio: Annotated[float, Field(ge=0, le=1)] = 0.75
    """Refuse a host under this share of the median of other hosts with the same device."""
    max_refusals: Annotated[int, Field(ge=0)] = 3
    """Refusals in a row, after which the job runs on a slow host, or fails on an unfit one."""


class Samples(Section):
    prompts: Annotated[list[Text], Field(max_length=100)] = []
    """Generated from before the first step and after the last."""
    every_steps: Count | None = None
    """Also generate at this interval."""
    max_new_tokens: Count = 64
    """Text: length of each answer."""
    inference_steps: Annotated[int, Field(ge=1, le=1000)] = 25
    """Images: denoising steps."""


class Recipe(Section):
    job_id: str | None = None
    """Default: derived from the training settings and the data, so a rerun resumes and an edit starts anew."""
    model: Model
    data: Data
    lora: Lora = Lora()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    store: Text | None = None
    """A folder or `s3://bucket/prefix`. Default: `TRAIN_LORA_STORE`, then `./runs`."""
    output: Text | None = None
    """A folder that also gets the finished files."""
    webhook: Webhook = Webhook()
    heartbeat: Heartbeat = Heartbeat()
    limits: Limits = Limits()
    host: Host = Host()
    samples: Samples = Samples()
    variables: Annotated[dict[str, str], Field(exclude=True)] = {}
    """Values for `${name}` in the recipe's strings. Write `$${` for a literal `${`."""

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        # A section whose lines are all commented out reads as null.
        raw = {key: value for key, value in raw.items() if value is not None or key not in cls.model_fields}
        # A dump has no `variables`, so text that was filled in is never filled again.
        return fill_variables(raw) if isinstance(raw.get("variables"), dict) else raw

    @field_validator("job_id")
    @classmethod
    def _safe_id(cls, value: str | None) -> str | None:
        return None if value is None else check_job_id(value)

    @classmethod
    def load(cls, path: str | Path, overrides: Iterable[str] = ()) -> "Recipe":
        """Read a YAML or JSON file. Overrides are `dotted.key=value`. Raises `JobError`."""
        from trainer.recipe.load import load_recipe

        return load_recipe(Path(path), overrides)
