"""Every setting of a job. A `None` that a description calls "by family" is filled in when the job is frozen.

kinds.py explains `usual_kind`, `Operational`, `Input`, `Selector` and `Output`. Every new setting is also `Added`.
"""
# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from trainer.recipe.documents import apply_overrides, parse_overrides, read_settings
from trainer.recipe.ids import check_job_id
from trainer.recipe.kinds import Added, Input, Kind, Operational, Output, Section, Selector
from trainer.recipe.paths import anchor_paths
from trainer.recipe.validation import validate_written
from trainer.recipe.variables import fill_variables

Text = Annotated[str, Field(min_length=1, max_length=100_000)]
Name = Annotated[str, Field(pattern=r"^[\w./@ -]{1,128}$")]
Count = Annotated[int, Field(ge=1, le=1_000_000_000)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Repeats = Annotated[int, Field(ge=1, le=100_000)]
Pixels = Annotated[int, Field(ge=16, le=8192)]
MOST_RANK = 4096
Rank = Annotated[int, Field(ge=1, le=MOST_RANK)]
Timestep = Annotated[int, Field(ge=0, le=1000)]
LabelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
LabelValue = Annotated[str, Field(max_length=255)]
EventType = Literal[
    "job.started",
    "job.progress",
    "job.checkpoint",
    "job.heartbeat",
    "job.validation",
    "job.sample",
    "job.snapshot",
    "job.warning",
    "job.stalled",
    "job.succeeded",
    "job.invalid",
    "job.failed",
    "job.cancelled",
    "job.suspended",
    "job.refused",
]
Auto = Literal["auto"]
Controls = Text | Annotated[list[Text], Field(min_length=1, max_length=8)]
Frames = Annotated[int, Field(ge=1, le=1001)]
Role = Literal[
    "system",
    "prompt",
    "input",
    "completion",
    "messages",
    "text",
    "tools",
    "history",
    "reasoning",
    "chosen",
    "rejected",
    "label",
    "images",
    "image",
    "caption",
]


class Model(Section):
    usual_kind = Kind.MODEL

    name: Text
    """Hub id, folder, archive or single `.safetensors` file; local, `s3://` or `http(s)://`."""
    revision: Selector[Text | None] = None
    """Hub branch, tag or commit. The first attempt pins the commit."""
    config: Text | None = None
    """For a single file: the hub id or folder with its configurations and tokenizers. Default: by its architecture."""
    vae: Text | None = None
    """Images: a VAE to use in place of the model's own, given as `name` is."""
    text_encoder: Text | None = None
    """Images: likewise the first text encoder, such as Flux's `clip_l`."""
    text_encoder_2: Text | None = None
    """Images: likewise the second, such as Flux's `t5xxl`."""
    assistant_adapter: Added[Text | None] = None
    """A LoRA that is on only while a distilled model trains: a file, a URL or the Hub's `owner/repo/x.safetensors`."""


class Subset(Section):
    usual_kind = Kind.SELECTOR

    source: Input[Text]
    repeats: Repeats | None = None
    caption: Text | None = None
    masks: Input[Text | None] = None
    regularisation: bool = False
    columns: Added[dict[Role, Text]] = {}
    captions: Added[Input[Text | None]] = None
    control: Added[Input[Controls | None]] = None


class Data(Section):
    usual_kind = Kind.FROZEN

    source: Input[Text]
    """Folder, archive or file of images, rows or text; local, `s3://`, `http(s)://` or `hf://datasets/owner/name`."""
    caption: Text | None = None
    """Caption for images that have none of their own."""
    captions: Added[Input[Text | None]] = None
    """A table of images and captions that lies outside `source`, or kohya's `in_json`. Only its images train."""
    autocaption: Added[Text | None] = None
    """A vision-language model that captions the images which have no caption of their own, once for the job."""
    autocaption_prompt: Added[Text] = "Describe this image in one sentence."
    """What that model is asked."""
    control: Added[Input[Controls | None]] = None
    """Editing: a source, or a list of them, of the images to be edited, named as those of `source` are."""
    subfolders: Added[bool] = True
    """Images: `false` reads as kohya does: no folder inside one of images, and none beside the `10_name` folders."""
    repeats: Repeats | None = None
    """Times that each sample of `source` is seen in an epoch. Default: from a `10_name` folder, else 1."""
    subsets: Selector[Annotated[list[Subset], Field(max_length=1000)]] = []
    """More sources, each with its own `repeats`, `caption(s)`, `masks`, `control`, `columns` and `regularisation`."""
    regularisation: Input[Text | None] = None
    """Images of the general class, repeated to match the training images in number."""
    regularisation_caption: Text | None = None
    """Caption for those that have none of their own."""
    masks: Input[Text | None] = None
    """A source of masks named as the images of `source` are, white where the loss counts; or `alpha`."""
    resolution: Pixels | Annotated[list[Pixels], Field(min_length=1, max_length=16)] | None = None
    """Each image's area is at most this squared. A list trains a diffusion model at each. Default: the model's."""
    buckets: bool = True
    """`false` crops every image to a square."""
    bucket_step: Annotated[int, Field(ge=16, le=1024, multiple_of=16)] | None = None
    """Bucket sides are multiples of this. Default: 64, or 16 under a resolution of 256."""
    bucket_sides: tuple[Pixels, Pixels] | None = None
    """The shortest and longest side. Default: any, up to an aspect of 4."""
    upscale: bool = True
    """`false` leaves a small image at its own size."""
    fps: Added[Annotated[float, Field(ge=1, le=120)] | None] = None
    """Video: the frames that are taken from each second of a clip. Default: the model's rate."""
    frames: Added[Frames | Annotated[list[Frames], Field(min_length=1, max_length=16)] | None] = None
    """Video: the length that is trained, or a list of them. A clip gets the longest that it fills."""
    first_frame: Added[bool | None] = None
    """Wan 2.2 5B: train video from an image, the clip's first frame. Default: as the model's pipeline does."""
    flip: bool = False
    """Mirror each image half of the time."""
    trigger_word: Text | None = None
    """Takes the place of `[trigger]` in captions and prompts, and is put first in every caption that lacks it."""
    caption_prefix: Text | None = None
    """Put before every caption."""
    caption_suffix: Text | None = None
    """Put after every caption."""
    shuffle_tags: bool = False
    """Shuffle a caption's comma-separated tags at every step. The text encoders then stay loaded."""
    keep_tags: Annotated[int, Field(ge=0)] = 0
    """Leading tags that are neither shuffled nor dropped."""
    tag_dropout: Fraction = 0.0
    """Chance of dropping each other tag. The text encoders then stay loaded."""
    caption_dropout: Fraction = 0.0
    """Chance of training on an empty caption."""
    caption_tokens: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Tokens read of a caption; CLIP reads them in pieces of 75. Default: 75 for CLIP, else 512."""
    clip_skip: Annotated[int, Field(ge=1, le=12)] = 1
    """Stable Diffusion 1 and 2: 2 reads CLIP's last layer but one, as in kohya."""
    max_length: Annotated[int, Field(ge=2, le=10_000_000)] = 1024
    """Text: tokens per sample, without its images'. Longer plain text is split; a chat is cut, with a warning."""
    validation: Input[Annotated[Fraction | Text | None, Field(union_mode="left_to_right")]] = None
    """Another source, or the fraction of `source` to hold out."""
    validation_control: Added[Input[Controls | None]] = None
    """Editing: the control images of `validation`, if that is a source. Default: they are among those of `control`."""
    columns: dict[Role, Text] = {}
    """The column for each role, such as `{prompt: ticket, completion: reply}` or `{image: file, caption: words}`."""
    template: Text = "auto"
    """Text: `auto` uses the model's chat template if it has one, and `plain` never does. Or a Jinja file."""
    template_args: Added[dict[str, JsonValue]] = {}
    """Text: switches for the chat template, such as `{enable_thinking: false}`."""
    skip_bad: Added[Selector[bool]] = False
    """Leave out files and rows that cannot be used, with a warning, in place of refusing the data."""

    @field_validator("validation")
    @classmethod
    def _fraction_or_source(cls, value: float | str | None) -> float | str | None:
        if isinstance(value, str) and value.strip("-%").replace(".", "").replace(",", "").isdigit():
            raise ValueError("write a fraction under 1, such as 0.1, or the path of another source")
        return value or None

    @field_validator("template")
    @classmethod
    def _choice_or_file(cls, value: str) -> str:
        if "{{" in value or "{%" in value:
            raise ValueError("save the template to a .jinja file, and name that")
        if value not in ("auto", "plain") and not {".", "/", "\\"} & set(value):
            raise ValueError("write auto, plain, or the path of a .jinja file")
        return value

    @property
    def template_file(self) -> str | None:
        return None if self.template in ("auto", "plain") else self.template

    def kind_of(self, name: str) -> Kind:
        return Kind.INPUT if name == "template" and self.template_file else super().kind_of(name)

    @property
    def resolutions(self) -> list[int]:
        if isinstance(self.resolution, list):
            return sorted(set(self.resolution))
        return [self.resolution] if self.resolution else []

    @property
    def all_subsets(self) -> list[Subset]:
        subsets = [
            Subset(
                source=self.source,
                repeats=self.repeats,
                caption=self.caption,
                masks=self.masks,
                captions=self.captions,
                control=self.control,
            )
        ]
        if self.regularisation:
            subsets.append(Subset(source=self.regularisation, caption=self.regularisation_caption, regularisation=True))
        return [*subsets, *self.subsets]


class Lora(Section):
    usual_kind = Kind.FROZEN

    method: Added[Literal["lora", "lokr", "loha"]] = "lora"
    """LoRA, or LyCORIS' Kronecker (LoKr) or Hadamard (LoHa) product."""
    factor: Added[Count | None] = None
    """LoKr: the side of the first matrix, or the nearest below it that divides a layer's. Default: an even split."""
    rank: Rank = 16
    """Rank of each adapter pair."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: the rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: Auto | Annotated[list[Text], Field(min_length=1)] = "auto"
    """Endings of the names of layers or fused experts. `auto`: linear layers but the head; for images, the blocks'."""
    text_encoder: bool = False
    """Also train the CLIP text encoders."""
    conv_rank: Rank | None = None
    """UNets: also train the resnets and samplers, their 3x3 convolutions at this rank."""
    conv_alpha: Positive | None = None
    """Alpha of those convolutions. Default: their rank."""
    dora: bool = False
    """Also learn each output's magnitude (DoRA)."""
    rslora: Added[bool] = False
    """Scale the update by alpha / √rank, which keeps high ranks learning (rank-stabilised LoRA)."""
    new_tokens: Added[Annotated[list[Text], Field(max_length=10_000)]] = []
    """Text: tokens to add. Their embeddings are trained, and the tokenizer is delivered with the adapter."""
    init_from: Input[Text | None] = None
    """A PEFT, diffusers or kohya adapter to start from. It decides the rank and the layers that are not given."""
    save_precision: Added[Literal["fp32", "fp16", "bf16"]] = "fp32"
    """Of the delivered files, which are half as large in fp16 or bf16. Checkpoints stay in fp32."""

    @field_validator("targets", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        if value == "all-linear":
            return "auto"
        return value.split(",") if isinstance(value, str) and value != "auto" else value

    @model_validator(mode="after")
    def _suits_method(self) -> Self:
        if self.factor and self.method != "lokr":
            raise ValueError("lora.factor needs lora.method: lokr")
        for name in ("dora", "rslora", "new_tokens"):
            if self.method != "lora" and getattr(self, name):
                raise ValueError(f"lora.{name} cannot be used with lora.method: {self.method}")
        return self

    def leaves_to_file(self, name: str) -> bool:
        """Whether `init_from` decides this setting, whose default does not show that it was left out."""
        return bool(self.init_from) and name in ("rank", "text_encoder") and name not in self.model_fields_set

    @model_serializer(mode="wrap")
    def _stay_open(self, dump: SerializerFunctionWrapHandler) -> Any:
        """A recipe that is stored or sent leaves out what it left out."""
        return {name: value for name, value in dump(self).items() if not self.leaves_to_file(name)}


class Train(Section):
    usual_kind = Kind.FROZEN

    steps: Count | None = None
    """Optimiser steps. Give this or `epochs`. Default: by family."""
    epochs: Annotated[Count | Annotated[float, Field(gt=0, le=1e9)] | None, Field(union_mode="left_to_right")] = None
    """Passes over the data, each of ceil(samples / batch_size) steps. A fraction is rounded up to a whole step."""
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 4
    """Samples per optimiser step."""
    micro_batch_size: Operational[Auto | Count] = "auto"
    """Samples per forward pass; gradients accumulate up to `batch_size`. `auto`: the most that fit."""
    learning_rate: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """Peak rate. Default: by family; 1 for Prodigy, which finds the rate itself."""
    text_encoder_learning_rate: Positive | None = None
    """Peak rate of `lora.text_encoder`. Default: the same."""
    optimizer: Literal["adamw", "adamw8bit", "prodigy", "adafactor"] = "adamw"
    """Adafactor runs at the given rate, not at a relative one."""
    d_coef: Positive = 1.0
    """Prodigy: scales the rate that it finds."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's and Prodigy's betas."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled weight decay."""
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
    warmup_ratio: Added[Annotated[float, Field(ge=0, le=1)]] = 0.0
    """The warm-up as a share of all steps. Give this or `warmup_steps`."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the initial adapter, sample order, noise and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the base model; the adapter is always fp32. `auto`: bf16 on CUDA (fp16 on older cards), else fp32."""
    quantize: Literal["fp8", "4bit"] | None = None
    """Keep the linear layers of the base model's blocks in fp8 or NF4, to save memory."""
    ema_decay: Fraction = 0.0
    """Validate, sample and export a moving average of the adapter, with this decay."""
    patience: Count | None = None
    """Stop after this many validations in a row without a better loss, and export the best."""
    keep_best: Added[bool] = False
    """Export the adapter of the best validation, and still train to the end."""
    objective: Added[Literal["auto", "sft", "dpo", "kto"]] = "auto"
    """Text: `auto` is DPO for rows with `chosen` and `rejected`, KTO for rows with a boolean `label`, else `sft`."""
    beta: Added[Positive] = 0.1
    """DPO and KTO: how closely the model is held to its reference."""
    prior_loss_weight: Annotated[float, Field(ge=0)] = 1.0
    """Weight of the loss on regularisation images."""
    noise_offset: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Adds noise that is even across each latent channel."""
    timestep_range: tuple[Timestep, Timestep] = (0, 1000)
    """The noise levels that are trained, from clean to pure noise."""
    prediction: Literal["epsilon", "v_prediction"] | None = None
    """UNets: what the model predicts. Default: what its files say."""
    zero_terminal_snr: bool | None = None
    """UNets: the last timestep is pure noise. Default: what the model's files say."""
    min_snr_gamma: Positive | None = None
    """UNets: Min-SNR loss weighting; 5 is usual."""
    timestep_sampling: Literal["logit_normal", "uniform"] = "logit_normal"
    """Flow models: how noise levels are drawn, before the shift."""
    flow_shift: Positive | None = None
    """Flow models: above 1 trains more on high noise. Default: the shift of the model's sampler at that size."""
    guidance: Annotated[float, Field(ge=0)] = 1.0
    """Flux dev: the guidance input during training."""
    gradient_checkpointing: Operational[bool] = False
    """Recompute activations to save memory. Turned on by itself when one sample does not fit."""
    offload: Added[Operational[Auto | bool]] = "auto"
    """CUDA: swap frozen blocks in from host memory, changing no bit. `auto`: as many as need be; `true`: all."""
    shard: Added[Operational[bool]] = False
    """Divide the frozen base model among the ranks, for one that is larger than a card."""
    deterministic: Operational[bool] = True
    """Use deterministic GPU kernels. Without them a resumed run is equal only within rounding."""
    compile: Operational[bool | Literal["inductor", "aot_eager", "eager"]] = False
    """Compile the model's blocks with `torch.compile`; `true` is `inductor`. The code is stored with the job."""
    validation_steps: Operational[Count] = 250
    """Steps between validations. The first and last step are always validated."""
    processes: Operational[Auto | Annotated[int, Field(ge=1, le=64)]] = "auto"
    """Ranks on each node. `auto`: one for each GPU, up to the batch size; 1 on a CPU."""
    nodes: Operational[Annotated[int, Field(ge=1, le=256)]] = 1
    """Machines that train together. Run the same command on each."""
    rendezvous: Operational[Text | None] = None
    """`host` or `host:port` of the node that the others connect to. Default: whichever claims the job."""

    @field_validator("rendezvous")
    @classmethod
    def _address(cls, value: str | None) -> str | None:
        url = urlsplit(f"//{value}")
        if value and (url.netloc != value or not url.hostname or url.username or url.port == 0):
            raise ValueError("write host or host:port, such as 10.0.0.1:29500")
        return value

    @field_validator("optimizer", "schedule", "precision", "quantize", "objective", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.shard and self.offload is True:
            raise ValueError("shard and offload: true cannot be combined, since each rank's part stays on its card")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.timestep_range[0] >= self.timestep_range[1]:
            raise ValueError("timestep_range must run from low to high")
        if self.optimizer == "prodigy" and self.text_encoder_learning_rate not in (None, self.learning_rate or 1):
            raise ValueError("Prodigy has one rate for all layers: leave text_encoder_learning_rate out")
        return self


class Checkpoint(Section):
    every_seconds: Added[Auto | Seconds | None] = "auto"
    """Seconds between checkpoints. `auto`: 15, or longer where their measured size, upload or pause calls for it."""
    max_gb_per_hour: Added[Positive] = 50
    """Ceiling on the traffic of checkpoints. An interval that the recipe sets is kept even if it sends more."""
    every_steps: Count | None = None
    """Steps between checkpoints. Whichever interval ends first counts."""
    keep: Count = 3
    """Checkpoints kept in the store."""
    snapshot_steps: Count | None = None
    """Also export the adapter at this interval. Snapshots are never pruned."""


class Webhook(Section):
    url: Text | None = None
    """Receives the events, signed with `TRAIN_LORA_WEBHOOK_SECRET`."""
    events: Added[Annotated[list[EventType], Field(min_length=1)] | None] = None
    """The types that are sent, such as `[job.succeeded, job.failed]`. Default: all."""

    @field_validator("events", mode="before")
    @classmethod
    def _full_names(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list):
            return value
        return [f"job.{str(name).strip().removeprefix('job.')}" for name in names]

    @field_validator("url")
    @classmethod
    def _http(cls, value: str | None) -> str | None:
        if value is not None:
            url = urlsplit(value)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("must be an http:// or https:// URL")
        return value


class Tracking(Section):
    tensorboard: Output[Text | None] = None
    """A folder for TensorBoard's logs."""
    wandb: Name | None = None
    """A Weights & Biases project. The key comes from `WANDB_API_KEY`."""
    mlflow: Name | None = None
    """An MLflow experiment, on the server at `MLFLOW_TRACKING_URI`."""

    @field_validator("tensorboard", "wandb", "mlflow", mode="before")
    @classmethod
    def _no_switch(cls, value: Any) -> Any:
        if str(value).lower() in ("true", "false") or "://" in str(value):
            raise ValueError("name a local folder (tensorboard), a project (wandb) or an experiment (mlflow)")
        return value


class Hub(Section):
    repo: Annotated[str, Field(pattern=r"^\w[\w.-]{0,95}/\w[\w.-]{0,95}$")] | None = None
    """`owner/name` on the Hugging Face Hub, which also gets the finished files. It needs `HF_TOKEN`."""
    private: bool = True
    """If the repository has to be made."""


class Heartbeat(Section):
    every_seconds: Annotated[float, Field(ge=0.05, le=3600)] = 5
    """Seconds between heartbeats."""
    stall_seconds: Auto | Seconds = "auto"
    """Seconds without progress before the worker is restarted. `auto` learns it from the job's pace."""


class Limits(Section):
    max_attempts: Count = 3
    """Attempts in a row that may die with no new checkpoint."""
    attempt_seconds: Seconds | None = None
    """Save and exit 75 before one run has lasted this long. An upload that is moving is finished even so."""
    total_seconds: Seconds | None = None
    """Fail once all attempts together have run this long."""
    gang_seconds: Seconds = 120
    """Exit 75 when `train.nodes` have not all joined within this time."""
    store_outage_seconds: Seconds = 900
    """Train on to the local disk while the store is unreachable, and exit 75 once that has lasted this long."""
    grace_seconds: Added[Seconds] = 30
    """The time that the platform allows between its stop signal and its kill. It decides which state is saved."""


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
    price_per_hour: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Dollars for all of the job's machines, for the account in its result and report."""


class Samples(Section):
    prompts: Annotated[list[Text], Field(max_length=100)] = []
    """Generated from before the first step and after the last."""
    every_steps: Count | None = None
    """Also generate at this interval."""
    max_new_tokens: Count = 64
    """Text: length of each answer."""
    inference_steps: Annotated[int, Field(ge=1, le=1000)] = 25
    """Images: denoising steps."""
    negative_prompt: Annotated[str, Field(max_length=100_000)] = ""
    """Images: what to steer away from."""
    guidance: Annotated[float, Field(ge=0)] | None = None
    """Images: guidance scale. Default: by family."""
    size: tuple[Pixels, Pixels] | None = None
    """Images: width and height. Default: the training resolution, as a square or in the control's shape."""
    control: Added[Input[Controls | None]] = None
    """Editing, and video from an image: what each prompt is given, frozen with the data. Default: a sample's."""
    frames: Added[Frames | None] = None
    """Video: the length of a sample. Default: the longest that is trained."""


class Recipe(Section):
    job_id: str | None = None
    """Default: derived from the training settings and the data, so a rerun resumes and an edit starts anew."""
    extends: Added[Annotated[str | None, Kind.FROZEN]] = None
    """A job of the same store to go on from: its last checkpoint, data and caches, and every setting not given here."""
    labels: Added[Annotated[dict[LabelName, LabelValue], Field(max_length=16)]] = {}
    """Your own marks, such as `{customer: "42"}`. Every event and the status echo them, and `list` filters by them."""
    model: Model
    data: Data
    lora: Lora = Lora()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    store: Output[Text | None] = None
    """A folder or `s3://bucket/prefix`. Default: `TRAIN_LORA_STORE`, then `./runs`."""
    output: Output[Text | None] = None
    """A folder that also gets the finished files."""
    webhook: Webhook = Webhook()
    tracking: Tracking = Tracking()
    hub: Hub = Hub()
    heartbeat: Heartbeat = Heartbeat()
    limits: Limits = Limits()
    host: Host = Host()
    samples: Samples = Samples()
    variables: Annotated[dict[str, str], Field(exclude=True)] = {}
    """Values for `${name}` in strings; `$${` is a literal `${`. A setting that is an unset `${name?}` is left out."""

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        # A section whose lines are all commented out reads as null.
        raw = {key: value for key, value in raw.items() if value is not None or key not in cls.model_fields}
        # A dump has no `variables`, so text that was filled in is never filled again.
        return fill_variables(raw) if isinstance(raw.get("variables"), dict) else raw

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train.patience and not self.data.validation:
            raise ValueError("train.patience needs data.validation")
        if self.train.keep_best and not self.data.validation:
            raise ValueError("train.keep_best needs data.validation")
        if self.train.text_encoder_learning_rate and not self.lora.text_encoder:
            raise ValueError("train.text_encoder_learning_rate needs lora.text_encoder: true")
        if self.train.quantize and self.lora.dora:
            raise ValueError("lora.dora cannot be used with train.quantize")
        return self

    @field_validator("job_id", "extends")
    @classmethod
    def _safe_id(cls, value: str | None) -> str | None:
        return None if value is None else check_job_id(value)

    @classmethod
    def load(cls, path: str | Path, overrides: Iterable[str] = ()) -> "Recipe":
        """Read a YAML or JSON file. Overrides are `dotted.key=value`. Raises `JobError`."""
        written, changes = read_settings(Path(path)), parse_overrides(overrides)
        recipe = validate_written(cls, apply_overrides(written, changes))
        return anchor_paths(recipe, Path(path).absolute().parent, typed=changes)
