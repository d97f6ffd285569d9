"""A model's captions, through a kill while they are written and another while they train."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

from tests.support import plants
from tests.support.models import write_photos
from tests.support.vision_models import draw, vision_model
from trainer.datasets.autocaption import uncaptioned, with_words
from trainer.datasets.frozen import Dataset
from trainer.files import sha256_file
from trainer.job.captions import BATCH
from trainer.report.story import Story
from trainer.supervisor.transfer.job_identity import JobIdentity


def test_each_image_is_captioned_once_and_the_words_stay_with_the_job(fleet, bench, image_job, tmp_path, monkeypatch):
    photos, tally = write_photos(tmp_path / "mixed", [(32, 32)]), tmp_path / "tally"
    for number in range(BATCH + 2):
        draw(photos / f"bare-{number}.png", (32, 32), number + 1)
    captioner = vision_model(tmp_path / "captioner", "idefics3")
    image_job["data"] = {"source": str(photos), "resolution": 32, "autocaption": str(captioner)}
    image_job["train"]["steps"] = 6
    jobs, brief = fleet(image_job), plants.constant(plants.CAPTION_TOKENS, 6)

    dying = plants.before(plants.CAPTION, plants.after_calls(tally, BATCH + 1, plants.kill_the_supervisor))
    assert jobs.start(plant=[brief, dying]).finish() == -signal.SIGKILL
    early = Story(jobs.job).read()["captions"]["rows"]
    assert len(early) == BATCH

    tally.unlink()
    counting = plants.before(plants.CAPTION, plants.after_calls(tally, 2, plants.kill_the_supervisor))
    second = jobs.start(plant=[brief, counting, plants.pace(0.25)], by_id=True)
    assert second.until("checkpoint")
    second.signal_all(signal.SIGKILL)
    second.finish()

    story = Story(jobs.job).read()
    words = {row["source"]: row["caption"] for row in story["captions"]["rows"]}
    assert words.keys() == {path.name for path in photos.glob("bare-*")}
    assert all(words[row["source"]] == row["caption"] for row in early)
    assert len(set(words.values())) > 1
    own = {"0.png": "shape 0, bright, flat"}
    assert story["preview"]
    assert all(entry["caption"] == (words | own)[entry["source"]] for entry in story["preview"])

    def with_those_words(*arguments, original=JobIdentity.worker_spec):
        spec = original(*arguments)
        dataset = Dataset(Path(spec.dataset))
        captions = {key: words[name] for key, (name, _) in uncaptioned(dataset).items()}
        return replace(spec, dataset=str(with_words(dataset, captions, tmp_path / "captioned").folder))

    monkeypatch.setattr(JobIdentity, "worker_spec", with_those_words)
    unbroken = bench.train(image_job)
    shutil.rmtree(photos)
    shutil.rmtree(captioner)
    third = jobs.run(by_id=True)
    assert 0 < third.of("started")[0]["from_step"] < 6
    assert third.of("succeeded")[0]["artifacts"][0]["sha256"] == sha256_file(unbroken.files[0])
