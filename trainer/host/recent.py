"""Spares a host that has just passed its benchmark a second full one, if a glance finds it unchanged."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from trainer.clock import SYSTEM, Clock
from trainer.contracts.host_report import Report

VALID_SECONDS = 3600.0
LEAST_SHARE = 0.8  # of the earlier rate of products, that a glance must reach


class RecentBenchmark:
    """The last full benchmark of one device."""

    def __init__(self, clock: Clock = SYSTEM) -> None:
        self._clock = clock
        self._last: tuple[Hashable, float, Report] | None = None

    def forget(self) -> None:
        """After anything that casts doubt on the host."""
        self._last = None

    def measure(self, asked: Hashable, benchmark: Callable[[bool], Report], may_glance: bool) -> Report:
        """`asked` names the device and precision. `benchmark` is told whether a glance will do."""
        if may_glance and self._last:
            asked_then, when, earlier = self._last
            if asked == asked_then and self._clock.now() - when < VALID_SECONDS:
                glance = benchmark(True)
                if _confirms(glance, earlier):
                    names = ("copy_gb_per_second", "disk_mb_per_second")
                    rates: dict[str, Any] = {name: getattr(earlier, name) for name in names}
                    return replace(glance, **{**rates, **earlier.speeds})
        self.forget()
        report = benchmark(False)
        self._last = asked, self._clock.now(), report
        return report


def _confirms(glance: Report, earlier: Report) -> bool:
    is_same = (glance.peer_group, glance.gpu_uuid) == (earlier.peer_group, earlier.gpu_uuid)
    is_sound = all(report.correct and not report.fault for report in (glance, earlier))
    return is_same and is_sound and glance.tflops >= LEAST_SHARE * earlier.tflops
