"""`lora.save_precision`, what `lora.init_from` decides, and `model.assistant_adapter`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.contract.test_use import SAMPLING, content
from tests.faults.test_hub import settings
from tests.support import stock
from tests.support.hub import MODEL, MockHub
from tests.support.jobs import command
from tests.support.local import identical
from trainer import JobError, check_job
from trainer.adapters.precision import for_delivery
from trainer.files import sha256_file
from trainer.objectives.base import Slot
from trainer.recipe.documents import apply_overrides
from trainer.recipe.load import parse_recipe
from trainer.recipe.stored import from_stored, to_stored

BRIEF = {"train.steps": 2, "train.learning_rate": 0.02}


def loss_of(training):
    with torch.no_grad():
        return training.session.family.loss([Slot(training.session._items[0].read(), 0)]).total.item()


def started(bench, job, path, **lora):
    training = bench.load(job | {"lora": {"init_from": str(path), **lora}})
    training.session.method.start_from(path)
    return training


def warnings_of(job):
    return " ".join(check_job(parse_recipe(job))["warnings"])


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_file_and_snapshot_is_rounded(bench, job_on, precision, dtype):
    changes = BRIEF | {"lora.save_precision": precision, "checkpoint.snapshot_steps": 1, "lora.targets": ["to_q"]}
    training = bench.train(job_on("flux"), changes)
    files = [*map(str, training.files), *training.of("snapshot")[0]["files"]]
    weights = [load_file(path) for path in files if path.endswith(".safetensors")]
    assert len(weights) == 4
    assert {value.dtype for tensors in weights for value in tensors.values() if value.dim()} == {dtype}
    path, layer = next(iter(training.session.method.layers.items()))
    assert torch.equal(training.tensors[f"{path}.lora_B.weight"], layer.up.to(dtype))


@pytest.mark.parametrize(("size", "problem"), [(1e5, "too large"), (1e-8, "too small")])
def test_what_fp16_would_spoil_stays_in_fp32(size, problem):
    values = {"a.down": torch.ones(4), "a.up": torch.full((4,), size)}
    delivered, [note] = for_delivery(values, "fp16")
    assert problem in note and identical(delivered, values)
    assert for_delivery(values, "bf16")[1] == []


def test_the_job_warns_of_that(bench, text_job):
    training = bench.train(text_job, BRIEF | {"lora.save_precision": "fp16", "train.learning_rate": 1e-9})
    assert "save_precision" in training.warnings


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("text", {"rank": 3, "alpha": 7, "targets": ["q_proj", "layers.1.mlp.up_proj"]}),
        ("text", {"rank": 16, "alpha": 4, "targets": ["lm_head"]}),
        ("sd", {"rank": 3, "alpha": 7, "targets": ["attn2.to_k"], "text_encoder": True}),
        ("sdxl", {"rank": 2, "alpha": 1, "conv_rank": 3, "conv_alpha": 6}),
        ("flux", {"rank": 3, "alpha": 1}),
    ],
)
def test_the_file_decides_what_the_recipe_leaves_open(bench, text_job, job_on, name, lora):
    job = text_job if name == "text" else job_on(name)
    first = bench.train(job | {"lora": lora}, BRIEF)
    for path in [path for path in first.files if path.suffix == ".safetensors"]:
        second = started(bench, job, path)
        assert identical(second.session.method.adapter().peft_tensors(), first.tensors)
        assert loss_of(second) == loss_of(first)


def test_a_file_that_fits_the_recipe_decides_nothing(bench, text_job):
    first = bench.train(text_job | {"lora": {"alpha": 4, "targets": ["q_proj"]}}, BRIEF)
    lora = started(bench, text_job, first.files[0]).session.method.settings
    assert (lora.rank, lora.alpha, lora.targets) == (16, 16, "auto")


def test_a_written_rank_is_never_replaced_and_an_open_one_stays_open(bench, text_job):
    path = bench.train(text_job, BRIEF).files[0]
    with pytest.raises(JobError, match=r"has rank 4, and lora\.rank is 16"):
        started(bench, text_job, path, rank=16)
    for given in ({}, {"rank": 16}):
        recipe = parse_recipe(text_job | {"lora": {"init_from": str(path), **given}})
        assert from_stored(to_stored(recipe)).lora.leaves_to_file("rank") == (not given)


def test_check_warns_of_dora_and_of_distilled_models(text_job, job_on, tmp_path):
    assert "vLLM" in warnings_of(text_job | {"lora": {"dora": True}})
    assert "A1111" in warnings_of(job_on("sd") | {"lora": {"dora": True}})
    base = job_on("z_image")
    for name, is_distilled in {"Z-Image-Turbo": True, "Z-Image-De-Turbo": False, "turbo/base": False}.items():
        model = {"name": str(shutil.copytree(base["model"]["name"], tmp_path / name))}
        assert ("distilled" in warnings_of(base | {"model": model})) == is_distilled
    schnell = shutil.copytree(job_on("flux")["model"]["name"], tmp_path / "schnell")
    config = schnell / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"guidance_embeds": False}))
    assert "distilled" in warnings_of(base | {"model": {"name": str(schnell)}})
    assert "distilled" not in warnings_of(job_on("flux"))


@pytest.fixture
def assistant(bench, job_on, tmp_path):
    """For Z-Image, in ai-toolkit's spelling."""
    tensors = bench.train(job_on("z_image"), BRIEF | {"train.seed": 9, "lora.alpha": 4, "lora.rank": 4}).tensors
    renamed = {key.replace("transformer.", "diffusion_model.", 1): value for key, value in tensors.items()}
    save_file(renamed, path := tmp_path / "assistant.safetensors")
    return path


def test_training_sees_the_model_that_diffusers_makes_with_the_assistant(bench, job_on, assistant, tmp_path):
    job = job_on("z_image")
    pipeline = stock.pipeline_of(job["model"]["name"])
    pipeline.load_lora_weights(str(assistant))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(tmp_path / "fused")
    assisted = loss_of(bench.load(job, {"model.assistant_adapter": str(assistant)}))
    assert assisted == pytest.approx(loss_of(bench.load(job, {"model.name": str(tmp_path / "fused")})), rel=1e-5)
    assert assisted != pytest.approx(loss_of(bench.load(job)), rel=1e-3)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_the_assistant_is_in_neither_the_samples_nor_the_result(bench, job_on, assistant, quantize):
    changes = SAMPLING | BRIEF | {"samples.inference_steps": 1, "train.quantize": quantize, "checkpoint.every_steps": 1}
    plain = bench.train(job_on("z_image"), changes)
    assisted = bench.train(job_on("z_image"), changes | {"model.assistant_adapter": str(assistant)})
    assert content(assisted.of("sample")[0]) == content(plain.of("sample")[0])
    assert assisted.tensors.keys() == plain.tensors.keys() and not identical(assisted.tensors, plain.tensors)
    assert identical(assisted.again().run(assisted.checkpoints[1]).tensors, assisted.tensors)


def test_an_assistant_for_another_model_is_refused(bench, job_on, text_job, assistant, sd):
    for job, path, problem in (
        (job_on("flux"), assistant, "for no layer of this model"),
        (job_on("flux"), sd / "vae/diffusion_pytorch_model.safetensors", "holds no LoRA"),
        (job_on("flux"), sd, r"one \.safetensors file"),
        (text_job, assistant, "do not apply"),
    ):
        with pytest.raises(JobError, match=problem):
            bench.load(job, {"model.assistant_adapter": str(path)})


def test_an_assistant_on_the_hub_is_pinned_and_needed_only_for_training(fleet, bench, job_on, assistant, tmp_path):
    job, store = job_on("z_image"), str(tmp_path / "store")
    (repository := tmp_path / "repository").mkdir()
    for name in ("v1.safetensors", "v2.safetensors"):
        shutil.copyfile(assistant, repository / name)
    with MockHub(repository) as hub:
        environment = settings(hub.url, tmp_path / "cache")
        jobs = fleet(job | {"model": job["model"] | {"assistant_adapter": f"{MODEL}/v2.safetensors"}}, store)
        [done] = jobs.run(BRIEF, **environment).of("succeeded")
        jobs.run(BRIEF | {"model.assistant_adapter": f"{MODEL}/v1.safetensors"}, expect=2, **environment)
    assert [path.name for path in (tmp_path / "cache").rglob("*.safetensors")] == ["v2.safetensors"]
    local = bench.train(job, BRIEF | {"model.assistant_adapter": str(assistant)})
    assert done["artifacts"][0]["sha256"] == sha256_file(local.files[0])
    shutil.rmtree(tmp_path / "cache")
    merged = command("merge", done["job_id"], tmp_path / "merged", "--store", store, environment=environment)
    assert merged.returncode == 0, merged.stderr


def test_the_plan_counts_the_assistant(job_on, tmp_path):
    stem, rank = "transformer.transformer_blocks.0.attn.to_q", 1 << 20
    [shape] = [
        tensor.shape
        for path in Path(job_on("flux")["model"]["name"]).glob("transformer/*.safetensors")
        for key, tensor in load_file(path).items()
        if f"transformer.{key}" == f"{stem}.weight"
    ]
    pair = {f"{stem}.lora_A.weight": torch.ones(rank, shape[1]), f"{stem}.lora_B.weight": torch.ones(shape[0], rank)}
    save_file(pair, path := tmp_path / "assistant.safetensors")
    job = apply_overrides(job_on("flux"), {"train.precision": "bf16"})

    plain = check_job(job, gpu_memory=24)["fit"]
    assisted = check_job(apply_overrides(job, {"model.assistant_adapter": str(path)}), gpu_memory=24)["fit"]
    assert assisted["peak_gb"] - plain["peak_gb"] == pytest.approx(2 * rank * sum(shape) / 1e9, abs=0.011)


def test_check_refuses_a_wrong_assistant_on_the_hub_without_downloading_it(job_on, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    stem = "diffusion_model.transformer_blocks.0.attn.to_q"
    pair = {f"{stem}.lora_A.weight": torch.ones(4, 5), f"{stem}.lora_B.weight": torch.ones(5, 4)}
    save_file(pair, repository / "other.safetensors")
    job = apply_overrides(job_on("flux"), {"model.assistant_adapter": f"{MODEL}/other.safetensors"})
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(job))
    with MockHub(repository) as hub:
        checked = command("check", recipe, environment=settings(hub.url, tmp_path / "cache"))
    assert checked.returncode == 2
    assert "model.assistant_adapter is for another model" in checked.stderr
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_check_refuses_an_adapter_that_is_for_another_model(job_on, tmp_path):
    to_q = "transformer_blocks.0.attn.to_q"
    for name, stem, problem in (
        ("flux", f"transformer.{to_q}", "has 5 inputs"),
        ("flux", "lycoris_" + to_q.replace(".", "_"), "has 5 inputs"),
        ("flux", "transformer.layers.0.attention.to_q", "has no layer"),
        ("flux", f"unet.{to_q}", "has no layer"),
        ("wan_experts_i2v", "diffusion_model.blocks.0.self_attn.q", "which of the model's two experts"),
    ):
        pair = {f"{stem}.lora_A.weight": torch.ones(4, 5), f"{stem}.lora_B.weight": torch.ones(5, 4)}
        save_file(pair, path := tmp_path / "other.safetensors")
        for key in ("lora.init_from", "model.assistant_adapter"):
            takes_none = (name, key) == ("wan_experts_i2v", "model.assistant_adapter")
            with pytest.raises(JobError, match=f"do not apply.*\n  {key}" if takes_none else f"{key} .*{problem}"):
                check_job(parse_recipe(apply_overrides(job_on(name), {key: str(path)})))
