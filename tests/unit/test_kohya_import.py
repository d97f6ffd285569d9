import json
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support import models
from tests.support.jobs import command
from trainer import JobError, Recipe, check_job
from trainer.entry.cli.kohya import import_kohya
from trainer.recipe.paths import value_at

CONFIG = """
[model]
pretrained_model_name_or_path = '{model}'
[training]
train_data_dir = "img"
reg_data_dir = "reg"
resolution = "64,64"
enable_bucket = true
min_bucket_reso = 32
max_bucket_reso = 128
bucket_reso_steps = 16
train_batch_size = 2
gradient_accumulation_steps = 2
max_train_epochs = 3
max_train_steps = 999
save_every_n_epochs = 1
lr_warmup_steps = 0.25
xformers = true
color_aug = true
huggingface_token = "hush"
network_args = ["conv_dim=2", "rank_dropout=0.1"]
"""
DATASET = """
[general]
shuffle_caption = true
resolution = 64
[[datasets]]
batch_size = 2
[[datasets.subsets]]
image_dir = 'reg/1_dog'
is_reg = true
shuffle_caption = false
[[datasets.subsets]]
image_dir = 'img\\3_sks dog'
num_repeats = 2
class_tokens = "no"
"""


@pytest.fixture(autouse=True)
def folders(own_folders, tmp_path):
    models.write_photos(tmp_path / "img/3_sks dog", [(64, 64), (64, 64), (64, 64), (128, 64)])
    models.write_photos(tmp_path / "img/rejects")
    models.write_photos(tmp_path / "reg/1_dog", [(64, 64), (64, 128)])


def imported(text, name="config.toml", overrides=()):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    raw, unhonoured = import_kohya([Path(name)], overrides)
    return Recipe.model_validate(raw), [line.partition(" =")[0] for line in unhonoured]


def test_a_config_becomes_a_recipe_with_kohyas_defaults_and_step_count(sd):
    Path("config.toml").write_text(CONFIG.format(model=sd))
    result = command("import-kohya", "config.toml")
    Path("recipe.yaml").write_text(result.stdout)
    recipe, plan = Recipe.load("recipe.yaml"), check_job("recipe.yaml")
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.text_encoder, recipe.lora.conv_alpha) == (4, 1, True, 1)
    assert (recipe.train.learning_rate, recipe.train.batch_size, recipe.train.precision) == (2e-6, 4, "fp32")
    # Buckets of 15, 3 and 6 samples make 8 + 2 + 3 batches, which is 7 steps.
    assert (plan["samples"], plan["total_steps"], recipe.checkpoint.snapshot_steps, recipe.train.warmup_steps) == (
        24,
        21,
        7,
        5,
    )
    assert [line.split()[2].strip(":") for line in result.stderr.splitlines()] == [
        "network_args",
        "color_aug",
    ]
    assert "hush" not in result.stdout + result.stderr


def test_a_file_from_windows_is_the_clean_one():
    assert imported(CONFIG.replace("\n", "\r\n").encode("utf-8-sig")) == imported(CONFIG)
    with pytest.raises(JobError, match="single quotes"):
        imported('train_data_dir = "C:\\Users\\me"')


def test_a_dataset_config(sd):
    recipe, unhonoured = imported(DATASET)
    assert (recipe.data.repeats, recipe.data.caption, recipe.data.shuffle_tags, recipe.train.steps) == (
        2,
        "no",
        True,
        1600,
    )
    assert unhonoured == ["shuffle_caption"]
    assert check_job(recipe, overrides=[f"model.name={sd}"])["samples"] == 16


def test_the_guis_json():
    options = {
        "LoRA_type": "Standard",
        "pretrained_model_name_or_path": "/models/ponyXL.safetensors",
        "train_data_dir": "img",
        "reg_data_dir": "",
        "max_resolution": "64,64",
        "epoch": 2,
        "max_train_steps": 0,
        "max_train_epochs": "",
        "optimizer": "AdamW8bit",
        "optimizer_args": "weight_decay=0.1 betas=(0.9,0.99)",
        "learning_rate": "0.0001",
        "text_encoder_lr": 5e-05,
        "lr_warmup": 25,
        "clip_skip": "2",
        "conv_dim": 1,
        "huber_c": 0.1,
        "scale_weight_norms": 1,
        "sample_prompts": "a dog --n blurry --w 64 --h 48 --s 8\n",
    }
    recipe, unhonoured = imported(json.dumps(options), "gui.json")
    train = recipe.train
    assert (train.steps, train.warmup_steps, train.optimizer, train.betas) == (24, 6, "adamw8bit", (0.9, 0.99))
    assert (train.text_encoder_learning_rate, recipe.data.clip_skip, recipe.lora.conv_rank) == (5e-5, 1, None)
    assert (recipe.samples.prompts, recipe.samples.negative_prompt, recipe.samples.size) == (
        ["a dog"],
        "blurry",
        (64, 48),
    )
    assert unhonoured == ["scale_weight_norms"]


def test_flux():
    options = (
        'network_module = "networks.lora_flux"\nt5xxl = "/t5.safetensors"\nfp8_base = true\ntrain_data_dir = "gone"'
    )
    recipe, unhonoured = imported(options)
    train = recipe.train
    assert (train.guidance, train.flow_shift, train.timestep_sampling, train.quantize) == (3.5, 3, "uniform", "fp8")
    assert (recipe.model.text_encoder_2, unhonoured) == ("/t5.safetensors", ["model_prediction_type"])


def gui(overrides=(), **fields):
    usual = {"LoRA_type": "Standard", "train_data_dir": "img", "max_resolution": "64,64", "learning_rate": 1e-4}
    return imported(json.dumps(usual | fields), "gui.json", overrides)


def flags(overrides=(), name="config.toml", **options):
    options = {"network_module": "networks.lora", "train_data_dir": "img", "resolution": 64} | options
    return imported("\n".join(f"{key} = {json.dumps(value)}" for key, value in options.items()), name, overrides)


def test_every_preset_converts_or_is_refused_for_its_method(shared_data):
    refused = []
    for path in (shared_data / "kohya-presets").glob("*.json"):
        try:
            raw, unhonoured = import_kohya([path], ["data.source=img"])
        except JobError as error:
            refused.append(re.search("iA3|relative_step", error.message)[0])
        else:
            assert "put the" not in json.dumps(raw)
            named = [line for line in unhonoured if "without the images" not in line]
            assert len(named) <= (7 if "method" in raw["lora"] else 3), named  # LyCORIS has more options
            assert not re.search(r"network_args: (algo|factor|conv_)", " ".join(named))
    assert Counter(refused) == {"iA3": 2, "relative_step": 1}


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda: gui(LoRA_type="LyCORIS/DyLoRA"), "DyLoRA"),
        (lambda: flags(network_module="lycoris.kohya", network_args=["algo=glora"]), "glora"),
        (lambda: flags(network_module="networks.oft"), "networks.oft"),
        (lambda: gui(sd3_checkbox=True), "sd3"),
        (lambda: gui(optimizer="Adafactor", learning_rate=1.0), "relative_step"),
        (lambda: flags(optimizer_type="Adafactor", optimizer_args=["relative_step=False"]), "scale_parameter"),
        (lambda: imported('train_data_dir = "img"\nlearning_rate = 1e-6'), "full fine-tune"),
        (lambda: flags(unet_lr=0), "text encoders"),
        (lambda: gui(unet_lr=0, text_encoder_lr=1e-5), "text encoders"),
        (lambda: gui(additional_parameters="--network_train_text_encoder_only"), "text encoders"),
    ],
)
def test_what_would_train_something_else_is_refused_by_name(convert, cause):
    with pytest.raises(JobError, match=cause):
        convert()


@pytest.mark.parametrize(
    ("convert", "key", "value", "named"),
    [
        (lambda: gui(["data.source=reg"], train_data_dir="", epoch=3), "train.steps", 6, []),
        (lambda: gui(epoch=3, train_batch_size=8, enable_bucket=True, min_bucket_reso=32), "train.steps", 5, []),
        (lambda: gui(["train.epochs=2"], lr_warmup=50), "train.warmup_steps", 12, []),
        (lambda: gui(["train.epochs=1.5"], lr_warmup=50), "train.warmup_steps", 9, []),
        (lambda: gui(train_data_dir="s3://b/far", max_train_epochs=2, lr_warmup=10), "train.warmup_ratio", 0.1, []),
        (lambda: gui(noise_offset=0.1, noise_offset_type="Original"), "train.noise_offset", 0.1, []),
        (
            lambda: gui(noise_offset=0.1, noise_offset_type="Multires", multires_noise_iterations=6),
            "train.noise_offset",
            0,
            ["multires_noise_iterations"],
        ),
        (
            lambda: gui(LoRA_type="Flux1", noise_offset=0.1, min_snr_gamma=5, model_prediction_type="raw"),
            "train.noise_offset",
            0,
            [],
        ),
        (lambda: gui(t5xxl="t5.safetensors", sd3_t5_dropout_rate=0.1), "model.text_encoder_2", None, []),
        (lambda: gui(lr_scheduler="cosine_with_restarts", lr_scheduler_num_cycles="", epoch=4), "train.cycles", 4, []),
        (lambda: flags(save_every_n_steps=4, save_every_n_epochs=1), "checkpoint.snapshot_steps", 4, []),
        (lambda: gui(additional_parameters="--network_train_unet_only --log_prefix=x"), "lora.text_encoder", False, []),
        (lambda: gui(max_grad_norm=1, additional_parameters="--max_grad_norm 0"), "train.max_grad_norm", 0, []),
        (lambda: gui(additional_parameters='--loss_type "huber"'), "lora.rank", 4, ["loss_type"]),
        (lambda: gui(unet_lr=0, text_encoder_lr=0), "lora.text_encoder", True, []),
        (lambda: flags(network_dim=8, network_alpha=0), "lora.alpha", 8, []),
        (lambda: flags(in_json="meta.json", train_data_dir="gone", dataset_repeats=5), "data.repeats", 5, []),
        (
            lambda: flags(optimizer_type="Prodigy", optimizer_args=["decouple=False", "d0=1e-6"]),
            "train.optimizer",
            "prodigy",
            ["optimizer_args: decouple"],
        ),
        (
            lambda: flags(["train.learning_rate=1e-4"], optimizer_type="Adafactor", learning_rate=1),
            "train.learning_rate",
            1e-4,
            ["optimizer_args: relative_step", "optimizer_args: scale_parameter"],
        ),
        (
            lambda: flags(max_train_steps=9, lr_scheduler_type="CosineAnnealingLR", lr_scheduler_args=["T_max=9"]),
            "train.schedule",
            "cosine",
            [],
        ),
    ],
)
def test_an_option_means_what_it_does_in_kohya(convert, key, value, named):
    recipe, unhonoured = convert()
    assert (value_at(recipe, key), unhonoured) == (value, named)


def test_the_same_images_at_several_resolutions():
    dataset = "[[datasets]]\nresolution = {}\n[[datasets.subsets]]\nimage_dir = 'img/3_sks dog'\nnum_repeats = 2\n"
    recipe, unhonoured = imported(dataset.format(32) + dataset.format([64, 64]))
    assert (recipe.data.resolution, recipe.data.subsets, unhonoured) == ([32, 64], [], [])


def test_a_windows_path_is_anchored_as_any_other():
    with_slashes = flags(name="configs/a.toml", train_data_dir="./reg", output_dir="./out")
    assert flags(name="configs/a.toml", train_data_dir=".\\reg", output_dir=".\\out") == with_slashes
    assert with_slashes[0].data.source == str(Path("reg").absolute())


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"network_args": ["algo=loha"], "save_precision": "bf16"}, {"method": "loha", "save_precision": "bf16"}),
        ({"network_args": ["algo=lokr", "factor=8"]}, {"method": "lokr", "factor": 8, "rank": 8, "conv_rank": 8}),
        ({"network_args": ["algo=lokr", "factor=-1"], "network_dim": 10**10}, {"factor": None, "rank": 4096}),
        ({"network_args": ["algo=lokr", "full_matrix=True"]}, {"rank": 4096, "conv_rank": 4096}),
        ({"network_weights": "a.safetensors", "dim_from_weights": True}, {"rank": None, "alpha": None}),
    ],
)
def test_lycoris_networks(tmp_path, options, settings):
    usual = {"train_data_dir": "img", "network_module": "lycoris.kohya", "network_dim": 8}
    (path := tmp_path / "config.json").write_text(json.dumps(usual | options))
    recipe, unhonoured = import_kohya([path])
    assert {name: recipe["lora"].get(name) for name in settings} == settings
    assert [line for line in unhonoured if "preset" not in line] == []


def test_chroma_has_one_text_encoder_and_no_guidance(tmp_path):
    options = {"train_data_dir": "img", "network_module": "networks.lora_flux", "model_type": "chroma"}
    options |= {"t5xxl": "org/t5", "guidance_scale": 0.0, "apply_t5_attn_mask": True, "model_prediction_type": "raw"}
    (path := tmp_path / "config.json").write_text(json.dumps(options))
    recipe, unhonoured = import_kohya([path])
    assert recipe["model"]["text_encoder"] == "org/t5" and "text_encoder_2" not in recipe["model"]
    assert "guidance" not in recipe["train"] and not recipe["lora"].get("text_encoder") and not unhonoured
