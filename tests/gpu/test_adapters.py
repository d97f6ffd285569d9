"""LoKr, LoHa and the assistant adapter, on a card."""

import pytest

from tests.gpu.test_memory import BRIEF
from tests.support.local import identical


@pytest.mark.parametrize(("method", "quantize"), [("lokr", "fp8"), ("loha", None)])
def test_offload_may_change_on_a_resume_under_an_assistant(gpu, job_on, method, quantize):
    assistant = gpu.train(job := job_on("z_image"), BRIEF | {"train.steps": 1}).files[0]
    changes = BRIEF | {"lora.method": method, "model.assistant_adapter": str(assistant), "train.quantize": quantize}
    whole = gpu.train(job, changes | {"train.offload": False})
    offloaded = changes | {"train.offload": True, "train.gradient_checkpointing": True}
    assert identical(gpu.train(job, offloaded, whole.checkpoints[1]).tensors, whole.tensors)
