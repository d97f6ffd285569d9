"""Each kind of addition works from its own classes and one entry in a registry, as docs/extending.md says."""

import pkgutil
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.local import identical
from trainer import JobError, check_job
from trainer.adapters import registry as methods
from trainer.adapters.adapter import Adapter
from trainer.adapters.method import AdapterMethod
from trainer.adapters.spec import MethodSpec
from trainer.datasets import registry as kinds
from trainer.datasets.findings import Sample
from trainer.datasets.kind import DataKind
from trainer.datasets.staging import stage_dataset
from trainer.files import ignore
from trainer.job.inputs import save_inputs
from trainer.job.layout import Job
from trainer.job.records import AttemptId
from trainer.models.causal_lm.model import CausalLM
from trainer.models.causal_lm.spec import CausalLMSpec
from trainer.models.registry import FAMILIES
from trainer.models.z_image.spec import ZImageSpec
from trainer.objectives import registry as objectives
from trainer.objectives.base import Loss, Slot
from trainer.objectives.next_token import NextToken
from trainer.recipe.load import parse_recipe
from trainer.recipe.rules import MODEL_KEYS, setting_keys
from trainer.recipe.schema import Data
from trainer.store import open_store
from trainer.supervisor.transfer.job_identity import JobIdentity
from trainer.worker.parallel import registry as strategies
from trainer.worker.parallel.replicated import Replicated


@pytest.fixture
def classes_here(monkeypatch):
    """Lets `here:Class` name a class of this file, which pytest imports under no stable name."""
    resolve = pkgutil.resolve_name
    monkeypatch.setattr(
        pkgutil, "resolve_name", lambda name: globals().get(name.removeprefix("here:")) or resolve(name)
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_spec_names_real_settings_and_its_own_components(name):
    spec = FAMILIES[name]
    assert spec.settings <= set(setting_keys())
    assert type(pkgutil.resolve_name(spec.implementation).spec) is type(spec)
    replaceable = set(MODEL_KEYS) - {"model.config", "model.assistant_adapter"}
    assert spec.settings & replaceable == {f"model.{part}" for part in getattr(spec, "components", [])} & replaceable


@pytest.mark.parametrize("name", ["sd", "qwen_image", "z_image"])
def test_a_second_text_encoder_is_refused_where_there_is_none(job_on, name):
    job = job_on(name)
    job["model"]["text_encoder_2"] = job["model"]["name"] + "/text_encoder"
    with pytest.raises(JobError, match=r"do not apply[\s\S]*model\.text_encoder_2"):
        check_job(job)


def test_sample_and_subset_settings_that_do_nothing_are_warned_of(text_job, job_on):
    text_job["data"]["subsets"] = [{"source": text_job["data"]["source"], "caption": "a dog"}]
    of_samples, of_subset = check_job(text_job | {"samples": {"inference_steps": 3}})["warnings"]
    assert "samples.inference_steps does nothing" in of_samples and of_subset.endswith("for text (1): caption")
    warnings = check_job(job_on("flux") | {"samples": {"negative_prompt": "blur"}})["warnings"]
    assert warnings == ["samples.negative_prompt does nothing for a flux model"]


def test_a_job_that_froze_with_such_a_setting_is_still_accepted(job_on, monkeypatch, tmp_path):
    job = job_on("z_image") | {"job_id": "old", "store": str(tmp_path / "store")}
    job["model"]["text_encoder_2"] = job["model"]["name"] + "/text_encoder"
    with monkeypatch.context() as first_release:
        first_release.setattr(ZImageSpec, "settings", ZImageSpec.settings | {"model.text_encoder_2"})
        identity = JobIdentity(recipe := parse_recipe(job), store := open_store(job["store"]), tmp_path / "inputs")
        frozen = identity.inputs.describe(ignore)
    claim = AttemptId(1, "0" * 8)
    save_inputs(Job(store, "old"), claim, recipe, frozen)
    assert check_job(job)["stored"]


class Poems(DataKind):
    name = description = "poems"

    def recognises(self, source):
        return any(name.endswith(".poem") for name in source.files)

    def read(self, source, data, dataset, findings):
        for name, path in source.files.items():
            yield Sample(name, {"media": {"poem": dataset.keep(path)}})

    def media_problem(self, path, name):
        return None if path.stat().st_size else f"{name}: is empty"


class PoetSpec(CausalLMSpec):
    name, implementation, data_kind = "poet", "here:Poet", Poems()


class Poet(CausalLM):
    spec = PoetSpec()

    def encode(self, sample, dataset):
        text = dataset.media(sample.content["media"]["poem"]).read_text()
        return super().encode(Sample(sample.name, {"text": text}), dataset)


def test_a_new_family_with_a_new_kind_of_data(bench, text_job, tmp_path, monkeypatch, classes_here):
    monkeypatch.setattr(kinds, "DATA_KINDS", [Poems(), *kinds.DATA_KINDS])
    monkeypatch.setitem(FAMILIES, "poet", PoetSpec())
    (folder := tmp_path / "poems").mkdir()
    (folder / "rose.poem").write_text("a rose is a rose")
    job = text_job | {"data": {"source": str(folder)}}
    assert (check_job(job)["family"], check_job(text_job)["family"]) == ("poet", "causal_lm")
    first, *_, last = bench.train(job).of("step")
    assert last["loss"] < first["loss"]

    staged = stage_dataset(Data(source=str(folder)), tmp_path / "staged")
    [sha256] = staged.dataset.media_names()
    staged.dataset.media(sha256).write_text("a tulip")
    assert not staged.dataset.is_intact(staged.digest)
    (folder / "blank.poem").touch()
    with pytest.raises(JobError, match=r"the poem of blank\.poem: is empty"):
        check_job(job)


class WithDoubledLoss(NextToken):
    metric_names = ("doubled",)

    def loss(self, model, slots):
        total = super().loss(model, slots).total
        return Loss(total, (2 * total,))


def test_a_new_objectives_metrics_are_averaged_as_its_loss_is(bench, text_job, monkeypatch):
    changes = {"train.steps": 3, "train.micro_batch_size": 1, "data.validation": 0.3}
    plain = bench.train(text_job, changes)
    monkeypatch.setattr(objectives, "OBJECTIVES", [WithDoubledLoss, *objectives.OBJECTIVES])
    measured = bench.train(text_job, changes)
    reports = [*measured.of("step"), *measured.of("validation")]
    assert len(reports) == 5
    assert [report["metrics"] for report in reports] == [{"doubled": pytest.approx(2 * r["loss"])} for r in reports]
    assert identical(measured.tensors, plain.tensors)


class Shifted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer, self.shift = base, nn.Parameter(torch.zeros(base.out_features))

    def forward(self, x):
        return self.base_layer(x) + self.shift


@dataclass
class Shifts(Adapter):
    peft_type = "SHIFT"
    configs: ClassVar = {"model": {}}
    tensors: dict

    paths = property(lambda self: list(self.tensors))

    def peft_tensors(self):
        return self.tensors

    def kohya_tensors(self, names):
        return self.tensors

    def verify(self, path, names):
        assert identical(load_file(path), self.tensors)


class ShiftMethod(AdapterMethod):
    disabled, start_from = nullcontext, None

    def adapt(self, name, model, paths):
        for path in paths:
            model.set_submodule(path, Shifted(model.get_submodule(path)))

    def parameters(self):
        [(name, model)] = self.models.items()
        return {path: value for path, value in model.named_parameters(name) if value.requires_grad}

    def adapter(self):
        return Shifts({path: value.detach().clone() for path, value in self.parameters().items()})


class ShiftSpec(MethodSpec):
    implementation = "here:ShiftMethod"

    def is_chosen(self, settings):
        return True

    def parameter_shapes(self, weight, settings):
        return [(weight[0],)]


def test_a_new_adapter_method_trains_resumes_and_exports(bench, text_job, monkeypatch, classes_here):
    monkeypatch.setattr(methods, "METHODS", [ShiftSpec(), *methods.METHODS])
    changes = {"train.steps": 3, "train.quantize": "fp8"}
    unbroken = bench.train(text_job, changes)
    assert all(name.endswith(".shift") and value.any() for name, value in unbroken.tensors.items())
    assert identical(bench.train(text_job, changes, unbroken.checkpoints[1]).tensors, unbroken.tensors)
    assert '"peft_type": "SHIFT"' in unbroken.files[1].read_text()


@pytest.mark.parametrize("dora", [False, True])
def test_a_disabled_lora_leaves_the_base_model(bench, text_job, dora):
    def loss(session):
        return session.family.loss([Slot(session._items[0].read(), 0)]).total.item()

    changes = {"train.steps": 3, "lora.dora": dora}
    base, trained = loss(bench.load(text_job, changes).session), bench.train(text_job, changes).session
    with trained.method.disabled():
        assert loss(trained) == pytest.approx(base, rel=1e-5)
    assert loss(trained) != pytest.approx(base, rel=1e-3)


class WithSparePasses(Replicated):
    losses: ClassVar = []

    def in_step(self, micro_batches, spare_pass):
        yield from micro_batches
        self.losses.append(loss := spare_pass())
        if loss.requires_grad:
            (0 * loss).backward()


def test_a_new_strategys_spare_passes_change_nothing(bench, text_job, monkeypatch):
    changes = {"train.steps": 3, "data.validation": 0.3}
    plain = bench.train(text_job, changes)
    monkeypatch.setattr(strategies, "STRATEGIES", [WithSparePasses, *strategies.STRATEGIES])
    spared = bench.train(text_job, changes)
    assert len(WithSparePasses.losses) == 1 + 3 + 2  # the memory probe, the steps and the validations
    assert identical(spared.tensors, plain.tensors) and spared.of("validation") == plain.of("validation")
