"""When a glance at the host stands for a full benchmark."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from trainer.contracts.host_report import Report
from trainer.host.recent import VALID_SECONDS, RecentBenchmark

FULL = Report("card", "cuda", tflops=100, memory_gb_per_second=900, free_memory_gb=23, total_memory_gb=24)
GLANCE = replace(FULL, tflops=90, memory_gb_per_second=0, free_memory_gb=11, nvml={"ecc_errors": 1})


def second_look(glance=GLANCE, seconds=60, asked="auto", may_glance=True):
    """The report, and whether each benchmark was a glance."""
    clock, looks = SimpleNamespace(now=lambda: 0), []
    recent = RecentBenchmark(clock)
    recent.measure("auto", lambda _: FULL, True)
    clock.now = lambda: seconds
    return recent.measure(asked, lambda brief: looks.append(brief) or (glance if brief else FULL), may_glance), looks


def test_a_glance_has_the_earlier_speeds_and_all_else_as_it_is_now():
    assert second_look() == (replace(GLANCE, **FULL.speeds), [True])


@pytest.mark.parametrize("change", [{"tflops": 70}, {"correct": False}, {"kind": "cpu"}, {"fault": "gone"}])
def test_a_glance_that_finds_a_change_is_followed_by_a_benchmark(change):
    assert second_look(replace(GLANCE, **change)) == (FULL, [True, False])


@pytest.mark.parametrize("case", [{"seconds": VALID_SECONDS}, {"asked": "fp16"}, {"may_glance": False}])
def test_an_old_or_another_benchmark_is_of_no_use(case):
    assert second_look(**case) == (FULL, [False])
