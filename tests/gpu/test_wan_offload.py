"""Two experts on one card."""

from tests.support.local import identical

BRIEF = {"train.steps": 3, "train.warmup_steps": 0, "train.precision": "bf16", "train.quantize": "fp8"}


def test_offloading_both_experts_changes_no_bit(gpu, job_on):
    job = job_on("wan_experts")
    whole = gpu.train(job, BRIEF | {"train.offload": False})
    swapped = gpu.train(job, BRIEF | {"train.offload": True, "train.gradient_checkpointing": True})
    assert identical(swapped.tensors, whole.tensors)
    assert all(tensor.any() for tensor in whole.tensors.values())
    [started] = swapped.of("started")
    assert started["layout"]["offloaded_blocks"] == started["layout"]["blocks"] == 4
