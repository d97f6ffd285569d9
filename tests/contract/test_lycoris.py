"""LoKr and LoHa, held to the LyCORIS library, to PEFT and to diffusers."""

import random
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.contract.test_delivery import loss_of, started
from tests.contract.test_merge import merged
from tests.contract.test_use import SAMPLING, content, generated
from tests.support import models, plants, stock
from tests.support.local import identical
from trainer import JobError, check_job
from trainer.adapters.lycoris.layers import LycorisLayer
from trainer.adapters.registry import choose_method
from trainer.files import sha256_file
from trainer.recipe.documents import apply_overrides
from trainer.recipe.schema import Lora
from trainer.worker.use.changes import read_effects

BRIEF = {"train.steps": 2, "train.learning_rate": 0.02, "lora.rank": 2, "lora.alpha": 3}
LOKR, LOHA = BRIEF | {"lora.method": "lokr", "lora.factor": 4}, BRIEF | {"lora.method": "loha"}


def inputs_for(layer):
    base = layer.base_layer
    return torch.randn(1, base.in_channels, 6, 6) if hasattr(base, "in_channels") else torch.randn(3, base.in_features)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sdxl", LOKR | {"lora.conv_rank": 3, "lora.conv_alpha": 1, "lora.text_encoder": True}),
        ("sd", LOHA | {"lora.conv_rank": 3, "lora.conv_alpha": 1}),
        ("flux", LOKR | {"lora.factor": None, "lora.rank": 4}),
        ("qwen_image", LOHA),
    ],
)
@torch.no_grad()
def test_the_lycoris_library_and_merge_give_each_layer_its_trained_effect(bench, job_on, name, changes):
    from lycoris.modules import get_module, make_module

    with torch.enable_grad():
        training = bench.train(job_on(name), changes)
    method, tensors = training.session.method, load_file(training.files[1])
    named = {path: stem for stem, members in method.kohya_names.items() for path in members}
    if name == "flux":  # its original layers are fused
        named = {path: "lycoris_" + path.removeprefix("transformer.").replace(".", "_") for path in named}
    assert {key.partition(".")[0] for key in tensors} == set(named.values())
    if changes["lora.method"] == "lokr":  # LyCORIS scales one of these forms, and not the other
        assert {"lokr_w2", "lokr_w2_a"} <= {key.partition(".")[2] for key in tensors}

    trained = {path: (x := inputs_for(layer), layer(x)) for path, layer in method.layers.items()}
    for path, layer in method.layers.items():
        model, _, inner = path.partition(".")
        method.models[model].set_submodule(inner, layer.base_layer)
    effects, changed = read_effects(training.files[0], method.models), 0
    for path, (x, ours) in trained.items():
        (model, _, inner), base = path.partition("."), method.layers[path].base_layer
        changed += not torch.allclose(base(x), ours, atol=1e-3)
        merged = effects[model].changes[f"{inner}.weight"](base.weight.clone())
        torch.testing.assert_close(torch.func.functional_call(base, {"weight": merged}, x), ours, atol=1e-5, rtol=1e-4)
        if "lokr_w2_b" in method.layers[path].factors and getattr(base, "kernel_size", (1, 1)) != (1, 1):
            continue  # the library takes the kernel for inputs as it guesses the factor; `merged` is ComfyUI's rule
        make_module(*get_module(tensors, named[path]), named[path], base).apply_to()
        torch.testing.assert_close(base(x), ours, atol=1e-5, rtol=1e-4)
    assert changed > len(trained) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["z_image", "flux2_klein"])
def test_diffusers_loads_a_lokr_from_either_file(bench, job_on, name):
    training = bench.train(job := job_on(name), LOKR)
    for file in training.files[:2]:
        pipeline = stock.pipeline_of(job["model"]["name"])
        pipeline.load_lora_weights(str(file))
        for path, layer in training.session.method.layers.items():
            theirs, x = pipeline.transformer.get_submodule(path.partition(".")[2]), inputs_for(layer)
            torch.testing.assert_close(theirs(x), layer(x), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("error:Unexpected keyword arguments")
@pytest.mark.parametrize("changes", [LOKR | {"lora.rank": 4}, LOHA])
def test_peft_loads_a_language_model_s(bench, text_job, llama, changes):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    training, ids = bench.train(text_job, changes), torch.arange(20)[None]
    base = AutoModelForCausalLM.from_pretrained(llama)
    before, ours = base(ids).logits, training.session.family.model(ids).logits
    theirs = PeftModel.from_pretrained(base, training.files[0].parent)(ids).logits
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(before, ours, atol=1e-2)


@pytest.mark.parametrize("changes", [LOKR, LOHA])
def test_resuming_generating_and_starting_from_it_with_a_quantised_base_and_dropout(bench, job_on, changes):
    changes = SAMPLING | changes | {"train.quantize": "fp8", "lora.dropout": 0.2, "samples.inference_steps": 1}
    changes |= {"checkpoint.every_steps": 1, "train.gradient_checkpointing": True, "train.precision": "bf16"}
    training = bench.train(job := job_on("flux"), changes)
    assert identical(training.again().run(training.checkpoints[1]).tensors, training.tensors)
    first, last = map(content, training.of("sample"))
    assert generated(training, str(training.files[0])) == last != first

    lora = {"method": changes["lora.method"], "init_from": str(training.files[1])}
    second = bench.load(job | {"lora": lora})
    second.session.method.start_from(training.files[1])
    assert identical(second.session.method.adapter().peft_tensors(), training.tensors)
    with pytest.raises(JobError, match=r"lora\.method is lora"):
        bench.load(job, {"lora.init_from": lora["init_from"]})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), [("flux2_klein", LOHA), ("wan_experts", LOKR)])
def test_a_file_in_fp16_starts_a_job_and_merges(bench, job_on, name, changes):
    training = bench.train(job := job_on(name), changes | {"lora.save_precision": "fp16", "train.batch_size": 4})
    second = started(bench, job, training.files[0], method=changes["lora.method"], save_precision="fp16")
    assert second.session.method.settings.targets == "auto"
    assert identical(second.session.method.adapter().peft_tensors(), training.tensors)
    assert loss_of(bench.load(job, {"model.name": str(merged(training))})) == pytest.approx(loss_of(second), rel=1e-5)


def test_a_killed_job_gives_the_unbroken_adapter(fleet, bench, text_job):
    job = text_job | {"lora": {"method": "lokr", "rank": 2, "dropout": 0.1, "save_precision": "bf16"}}
    jobs = fleet(job)
    first = jobs.start(plant=plants.pace(0.25))
    assert first.until("checkpoint", lambda data: data["step"] >= 2)
    first.signal_all(signal.SIGKILL)
    first.finish()
    second = jobs.run(by_id=True)
    assert 2 <= second.of("started")[0]["from_step"] < job["train"]["steps"]
    assert second.of("succeeded")[0]["artifacts"][0]["sha256"] == sha256_file(bench.train(job).files[0])


def test_the_planned_shapes_are_those_that_peft_makes():
    draw = random.Random(0)
    for _ in range(200):
        method, rank, sides = draw.choice(["lokr", "loha"]), draw.randint(1, 12), draw.choices(range(1, 200), k=2)
        settings = Lora(method=method, rank=rank, factor=draw.choice([None, 2, 5, 16]) if method == "lokr" else None)
        base = draw.choice([torch.nn.Linear(*sides), torch.nn.Conv2d(*sides, draw.choice([1, 3]))])
        made = [tuple(factor.shape) for factor in LycorisLayer(base, settings, rank, 1, None).factors.values()]
        assert choose_method(settings).parameter_shapes(base.weight.shape, settings) == made


def test_what_peft_could_not_load_is_refused(bench, text_job, tmp_path):
    for key, value in {"lora.dora": True, "lora.rslora": True, "lora.new_tokens": ["a"], "lora.factor": 2}.items():
        with pytest.raises(JobError, match=key):
            bench.load(text_job, LOHA | {key: value})
    for problem, change in {
        "Conv1D": {"model.name": str(models.language_model(tmp_path / "gpt2", "gpt2"))},
        "fused experts": {"lora.targets": ["experts.down_proj"]},
    }.items():
        with pytest.raises(JobError, match=problem):
            check_job(apply_overrides(text_job, LOKR | change))
