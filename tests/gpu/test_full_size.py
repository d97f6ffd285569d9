"""The scripts that run full-size models on the hollow stand-in. Each is run whole by hand; here, on one case."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.card.processes import VARIABLE


@pytest.fixture
def script(stand_in, pytestconfig):
    def run(name, *arguments):
        environment = {key: value for key, value in os.environ.items() if key != VARIABLE}  # it installs its own card
        command = [sys.executable, "-m", f"scripts.{name}", *arguments]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_flux_trains_and_samples_in_8_gib_as_planned(script):
    (row,) = json.loads(script("fit", "flux.yaml", "--card", "8", "--json"))
    assert (row["recipe"], row["card_gb"], row["fits"]) == ("flux.yaml", 8, True)
    assert {"cache", "train", "sample"} <= set(row["phases_gb"])
    assert row["layout"]["offloaded_blocks"] > 0
    assert row["planned_gb"] == pytest.approx(row["peak_gb"], rel=0.15)


def test_the_plan_counts_what_flux2_keeps_without_checkpointing(script):
    (row,) = json.loads(script("fit", "two-field:flux2-klein-4b", "--card", "48", "--json"))
    assert row["layout"] == row["plan"]["layout"] and not row["layout"]["gradient_checkpointing"]
    assert row["planned_gb"] == pytest.approx(row["peak_gb"], rel=0.05)


def test_the_plan_foresees_that_the_vae_of_wan_5b_outgrows_12_gib(script):
    (row,) = json.loads(script("fit", "wan-5b.yaml", "--card", "12", "--json"))
    assert row["error"].startswith("cache: OutOfMemoryError") and not row["plan"]["fits"]


def test_a_step_costs_no_more_than_the_stock_one(script):
    assert "| smollm2-135m |" in script("step_costs", "smollm2-135m")  # it fails if any figure is higher
