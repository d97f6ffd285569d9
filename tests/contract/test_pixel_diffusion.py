"""Unconditional pixel diffusion, in both of the layouts that its models have."""

import textwrap
import zipfile
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image, ImageChops

from scripts.drawing import SUNS, write_suns
from tests.support import stock
from tests.support.tiny.pixel_diffusion import ddpm
from trainer import JobError, check_job
from trainer.contracts.use import Merge
from trainer.datasets.order import derive_seed
from trainer.objectives.base import Slot
from trainer.worker.runtime.link import Link
from trainer.worker.use.merge import merge

BRIEF = {"train.steps": 3, "checkpoint.every_steps": None, "lora.conv_rank": 2, "lora.dropout": 0}
LAYOUTS = pytest.mark.parametrize("name", ["ddpm", "ddpm_in_folders"])


@LAYOUTS
def test_stock_diffusers_predicts_as_training_does_with_the_adapter_or_merged(name, job_on, bench, tmp_path):
    training = bench.train(job := job_on(name), BRIEF)
    noisy, time = torch.randn(1, 3, 32, 32), torch.tensor([400])
    with torch.no_grad():
        ours = training.session.family.denoise([Slot(training.session._items[0].read(), 0)], noisy, time)

    pipeline = stock.pipeline_of(job["model"]["name"])
    assert (pipeline.unet(noisy, time).sample - ours).abs().max() > 0.01
    loading = training.files[-1].read_text().split("To load it:\n\n")[1].split("\n\n")[0]
    exec(
        textwrap.dedent(loading),
        {"diffusers": diffusers, "pipeline": pipeline, "THIS_FOLDER": training.files[0].parent},
    )
    torch.testing.assert_close(pipeline.unet(noisy, time).sample, ours, atol=1e-4, rtol=0)

    (out := tmp_path / "merged").mkdir()
    merge(Merge(replace(training._spec, out=str(out)), str(training.files[0])), Link(training))
    torch.testing.assert_close(stock.pipeline_of(out).unet(noisy, time).sample, ours, atol=1e-4, rtol=0)


def test_a_sample_is_the_stock_pipeline_s_and_its_prompt_chooses_the_noise(job_on, bench):
    training = bench.train(job := job_on("ddpm"), BRIEF | {"samples": {"prompts": ["a"], "inference_steps": 2}})
    pipeline = stock.pipeline_of(job["model"]["name"])
    pipeline = diffusers.DDIMPipeline(pipeline.unet, pipeline.scheduler)
    pipeline.scheduler.register_to_config(clip_sample=False, timestep_spacing="trailing")
    noise = torch.Generator().manual_seed(derive_seed(derive_seed(0, "sample", 0), "a"))
    [expected] = pipeline(generator=noise, num_inference_steps=2).images
    before, after = (Image.open(sample["path"]) for sample in training.of("sample"))
    assert max(high for _, high in ImageChops.difference(before, expected).getextrema()) <= 1
    assert before.tobytes() != after.tobytes()


def test_a_picture_is_its_own_latent(job_on, bench, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    Image.new("RGB", (90, 40), (255, 0, 51)).save(folder / "wide.png")
    session = bench.load(job_on("ddpm"), {"data.source": str(folder)}).session
    latent = session.family.draw_latent(Slot(session._items[0].read(), 0))
    torch.testing.assert_close(latent.values, torch.tensor([1, -1, -0.6]).view(3, 1, 1).expand(3, 32, 32))


@LAYOUTS
def test_check_plans_it_and_asks_for_no_captions(name, job_on, bench):
    job = job_on(name) | {"lora": {"targets": ["to_q", "to_out.0"]}}
    plan = check_job(job, sizes=True)
    assert (plan["family"], plan["buckets"], "notes" in plan) == ("pixel_diffusion", {"32x32": 5}, False)
    assert plan["warnings"] == ["A pixel_diffusion model reads no text, so the captions of 5 images are not used"]
    stored = Path(bench.train(job, {"train.steps": 1}).checkpoints[1]).stat().st_size
    assert plan["checkpoint"]["bytes"] == pytest.approx(stored, rel=0.15)

    for caption in Path(job["data"]["source"]).glob("*.txt"):
        caption.unlink()
    assert check_job(job)["warnings"] == []
    with pytest.raises(JobError, match=r"data\.trigger_word"):
        check_job(job, overrides=["data.trigger_word=sks"])


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"in_channels": 1}, "only RGB"), ({"num_class_embeds": 3}, "class labels"), ({"sample_size": 28}, "of 16")],
)
def test_other_unets_are_refused_by_check(settings, said, image_job, tmp_path):
    with pytest.raises(JobError, match=said):
        check_job(image_job | {"model": {"name": str(ddpm(tmp_path / "base", **settings))}})


def test_the_packaged_pictures_are_those_that_the_script_draws():
    def pictures(path):
        with zipfile.ZipFile(path) as archive:
            return [Image.open(archive.open(name)).tobytes() for name in archive.namelist()]

    write_suns("drawn.zip")
    assert pictures("drawn.zip") == pictures(SUNS) != []
