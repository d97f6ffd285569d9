"""What the benchmark measured."""

from dataclasses import dataclass, field
from typing import Any

# The figures that are compared between hosts, with the unit of each.
SPEEDS = {"tflops": "TFLOP/s", "memory_gb_per_second": "GB/s of memory", "launches_per_second": "launches/s"}


@dataclass(frozen=True)
class Report:
    """The figures of one benchmark of one device."""

    device: str  # the card's or processor's name
    kind: str  # cuda, mps or cpu
    precision: str = "fp32"
    cores: int = 1  # what the machine appears to offer
    threads: int = 1  # what its quota allows
    tflops: float = 0.0
    correct: bool = True
    memory_gb_per_second: float = 0.0
    copy_gb_per_second: float | None = None
    launches_per_second: float = 0.0
    free_memory_gb: float | None = None
    total_memory_gb: float | None = None
    free_disk_gb: float = 0.0
    disk_mb_per_second: float = 0.0
    gpu_uuid: str | None = None
    nvml: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why a GPU that is present cannot be used
    seconds: float = 0.0
    kept_host_gb: float = 0.0  # of the host's memory, that the last job's base takes and this job may have

    @property
    def peer_group(self) -> str:
        """Hosts are compared only with those that should run at the same speed."""
        share = f"{self.cores} cores" if self.kind == "cpu" else f"{self.total_memory_gb or 0:.0f} GB"
        return f"{self.device}, {share}, {self.precision}"

    @property
    def speeds(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in SPEEDS}
