"""The life of a service's worker over several jobs, with real processes."""

import os
from pathlib import Path

from tests.support import plants
from tests.support.keeping import BRIEF, Service
from tests.support.keeping_plants import fail_if_told, print_a_secret
from tests.support.servers import eventually
from trainer.models.causal_lm.spec import MODEL


def test_one_worker_runs_jobs_until_one_fails(bench, text_job, tmp_path):
    in_each_step = [plants.before(plants.STEP, action) for action in (plants.once(print_a_secret), fail_if_told)]
    second = {"lora.rank": 2, "train.seed": 9, "lora.targets": ["q_proj"]}
    with Service(tmp_path, *in_each_step) as service:
        first = {"train.gradient_checkpointing": True, "samples.prompts": ["a"], "samples.max_new_tokens": 2}
        assert service.run(text_job, first) == "succeeded" and service.read == [MODEL]
        worker, measured = service.workers()[0], service.host

        assert service.run(text_job, second) == "succeeded" and not service.read
        assert service.has_made(bench.train(text_job, BRIEF | second))
        assert service.host["kept_host_gb"] > 0 == measured["kept_host_gb"]

        def holds_no_file_of_a_job():
            held = [os.readlink(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]  # noqa: PTH115
            return "/active/" not in " ".join([*held, Path(f"/proc/{worker.pid}/maps").read_text()])

        eventually(holds_no_file_of_a_job)

        Path("fail").touch()
        assert service.run(text_job, {"limits.max_attempts": 1}) == "failed" and not service.read
        [log] = service.output.with_suffix(".store").rglob("*.log")
        assert "planted" in log.read_text() and "of the first job" not in log.read_text()
        assert not worker.is_running()


def test_a_worker_ends_for_another_base_and_when_it_is_idle_for_too_long(text_job, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_LORA_KEEP_SECONDS", "4")
    with Service(tmp_path) as service:
        assert service.run(text_job) == "succeeded"
        first, spare = service.workers()
        assert service.run(text_job, {"train.quantize": "fp8"}) == "succeeded" and service.read == [MODEL]
        assert not first.is_running() and spare.is_running()
        eventually(lambda: not spare.is_running())
