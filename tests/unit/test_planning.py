"""The memory plan, on the headers of full-size models. tests/gpu holds it to the stand-in card."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support import models
from tests.support.card.models import MODELS, write_hollow
from trainer import JobError, check_job
from trainer.entry.cli.commands import app
from trainer.files import ignore
from trainer.host.memory import memory_kills, usable_memory
from trainer.models.registry import FAMILIES
from trainer.planning.fit import GB, find_remedy, fit_into, host_bytes, least_bytes, usable_bytes
from trainer.planning.footprint import Footprint
from trainer.planning.layout import PINNED_SHARE, PROCESS_BYTES, Layout, budget
from trainer.planning.shortage import Room, advice, memory_shortage
from trainer.planning.subject import read_subject
from trainer.preflight import plan as planning
from trainer.preflight.preview import Examined
from trainer.recipe.load import parse_recipe
from trainer.store import open_store
from trainer.supervisor.monitor import room
from trainer.supervisor.monitor.room import disk_shortages
from trainer.supervisor.transfer.inputs import LocalInputs

PLENTY = 1000 * GB
SETTINGS = st.fixed_dictionaries(
    {
        "train.quantize": st.sampled_from([None, "fp8", "4bit"]),
        "train.offload": st.sampled_from(["auto", True, False]),
        "train.precision": st.sampled_from(["auto", "fp32"]),
        "train.batch_size": st.integers(1, 8),
        "data.max_length": st.sampled_from([256, 1024, 8192]),
    }
)


@pytest.fixture(scope="module")
def llama_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-8b")
    rows = models.write_rows(folder / "rows.jsonl", [{"text": f"{n}" + "y" * 9000} for n in range(8)])
    return {"model": {"name": str(write_hollow(MODELS["llama-8b"], folder / "model"))}, "data": {"source": str(rows)}}


@pytest.fixture(scope="module")
def llama_8b(llama_job, tmp_path_factory):
    folder, recipe = tmp_path_factory.mktemp("inputs"), parse_recipe(llama_job)
    inputs = LocalInputs(recipe, open_store(str(folder / "store")), folder)
    frozen = inputs.describe(ignore)
    subject = read_subject(FAMILIES[frozen.family], recipe, inputs.models, inputs.dataset, samples=8, longest_text=9000)
    return lambda changes=(), **fields: Footprint(replace(subject, **fields).with_settings(dict(changes)))


def test_check_says_how_a_job_fits_to_programs_and_to_people(llama_job, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "examine_samples", lambda *_: Examined())  # it starts a process
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(llama_job))

    def check(*flags):
        return CliRunner().invoke(app, ["check", str(recipe), *flags], catch_exceptions=False).stdout

    plan = json.loads(check("--gpu-memory", "12", "--json"))
    fit = plan["fit"]
    assert fit["fits"] and fit["peak_gb"] == plan["memory_gb"]["total"] < fit["usable_gb"]
    assert fit["layout"]["gradient_checkpointing"] and 0 < fit["layout"]["offloaded_blocks"] < 32
    assert fit["host_memory_gb"] > 16.06 - plan["memory_gb"]["weights"] and fit["disk_gb"] > 16.06
    assert "80 GiB: fits with micro-batch 4; peak" in check()
    too_small = check("--gpu-memory", "12", "--set", "train.offload=false")
    assert "12 GiB: does not fit" in too_small and "would fit with --set train.offload=auto" in too_small


@given(SETTINGS, st.floats(2, 100))
def test_a_plan_fits_its_card_and_any_larger_one_and_a_remedy_helps(llama_8b, settings, gib):
    footprint, capacity = llama_8b(settings), usable_bytes(gib)
    fit = fit_into(footprint, capacity)
    assert fit.fits == (fit.peak <= capacity)
    if not fit.fits:
        remedy = find_remedy(footprint, lambda other: fit_into(other, capacity).fits)
        assert fit_into(llama_8b(settings | remedy), capacity).fits if remedy else gib < 4
        return
    assert fit_into(footprint, 1.2 * capacity).fits
    if fit.offloaded_blocks and settings["train.offload"] == "auto":
        assert footprint.step(fit.layout, fit.offloaded_blocks - 1) > budget(capacity)


@given(SETTINGS)
def test_a_host_is_refused_only_beyond_the_plans_error(llama_8b, settings):
    footprint = llama_8b(settings)
    least = max(least_bytes(footprint).values())
    assert not memory_shortage(footprint, Room(least / 1.149, PLENTY), has_encoded=False)
    assert "GPU memory" in memory_shortage(footprint, Room(least / 1.151, PLENTY), has_encoded=False)


def test_host_memory_counts_only_for_weights_that_cannot_be_mapped(llama_8b):
    small = Room(5 * GB, host=3 * GB)
    assert not memory_shortage(llama_8b(), small, has_encoded=False)
    assert "host memory" in memory_shortage(llama_8b({"train.quantize": "fp8"}), small, has_encoded=False)
    assert "host memory" in memory_shortage(llama_8b({"train.precision": "fp32"}), Room(None, 16 * GB), False)
    assert "train.precision=bf16" in advice(llama_8b({"train.precision": "fp32"}), Room(None, 16 * GB))


def test_the_planned_host_can_pin_every_offloaded_block(llama_8b):
    footprint = llama_8b()
    assert PINNED_SHARE * (host_bytes(footprint, 32, 1) - PROCESS_BYTES) == pytest.approx(footprint.on_host(32))


def test_a_guess_refuses_no_host(llama_8b):
    assert not memory_shortage(llama_8b(has_own_names=True), Room(GB, GB), has_encoded=False)


def test_after_running_out_the_advice_is_a_larger_card_or_a_smaller_job(llama_8b):
    words = advice(llama_8b({"train.offload": False}), Room(usable_bytes(24), PLENTY), has_run_out=True)
    assert "has 32 GiB" in words and "--set train.offload=auto" in words


def test_sharding_divides_the_blocks(llama_8b):
    whole, shared = (llama_8b({"train.shard": True}, ranks=ranks) for ranks in (1, 8))
    block = whole.main.blocks[0]
    assert whole.weights(0) - shared.weights(0) == pytest.approx((32 - 32 / 8 - 5) * block)
    assert fit_into(shared, usable_bytes(12)).offloaded_blocks == 0


def test_a_plan_that_cannot_be_made_is_a_note(text_job, tmp_path):
    shutil.copytree(text_job["model"]["name"], broken := tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not a header")
    plan = check_job(text_job | {"model": {"name": str(broken)}}, gpu_memory=24)
    assert "fit" not in plan and "not estimated" in plan["notes"][0]


def test_a_worker_that_the_system_kills_for_memory_before_its_first_step_had_too_little(monkeypatch):
    check, killed = room.RoomCheck(None, ignore, ignore), JobError("worker_killed", "The worker was killed")
    assert check.explain(killed, has_trained=False) is killed
    monkeypatch.setattr(room, "memory_kills", lambda: 10**9)
    assert check.explain(killed, has_trained=False).code == "out_of_memory"
    assert check.explain(killed, has_trained=True) is killed


def test_needs_on_one_disk_add_up(tmp_path):
    share = 0.6 * shutil.disk_usage(tmp_path).free
    assert not disk_shortages({tmp_path / "not" / "yet": share})
    [problem] = disk_shortages({tmp_path / "not" / "yet": share, tmp_path: share})
    assert str(tmp_path) in problem


@pytest.mark.parametrize(
    "files",
    [
        {"pod/memory.max": "1000000", "pod/app/memory.max": "max", "pod/app/memory.events": "oom 3\noom_kill 2"},
        {"memory/memory.limit_in_bytes": "1000000", "memory/memory.oom_control": "under_oom 0\noom_kill 2"},
    ],
    ids=["v2", "v1"],
)
def test_host_memory_follows_the_cgroup(tmp_path, files, monkeypatch):
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    for name, text in {"../../../proc/self/cgroup": "0::/pod/app", **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert (usable_memory(tmp_path), memory_kills(tmp_path)) == (1_000_000, 2)


def test_the_rank_that_makes_a_lokr_whole_adds_no_activations(llama_8b):
    low, whole = (llama_8b({"lora.method": "lokr", "lora.rank": rank}) for rank in (4, 4096))
    layout = Layout(micro_batch_size=1, gradient_checkpointing=True)
    assert whole.activations(layout) == low.activations(layout)
