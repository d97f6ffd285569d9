"""`train.compile`: the repeated blocks are compiled in place, so that every name stays, and the code is stored."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trainer.compat import before_each_compilation, blocks_of, compile_for_any_shape
from trainer.files import digest
from trainer.host.cpu import cpu_name
from trainer.worker.cache import store_shard
from trainer.worker.parallel.group import RankGroup
from trainer.worker.runtime.link import Link

MOST_VARIANTS = 256  # past its own limit of 8, torch runs eagerly whichever shapes came last, which a resume changes


def compile_blocks(
    models: Sequence[Any],
    backend: str,
    warm_up: Callable[[], None],
    device: torch.device,
    cache: Path,
    link: Link,
    ranks: RankGroup,
) -> None:
    """`warm_up` must be the same in every attempt: the first shapes that are seen decide the kernels."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
    name = ranks.value_of(0, digest([torch.__version__, hardware, backend])[:16])
    if known := ranks.share(shard := cache / f"compiled-{name}.safetensors"):
        torch.compiler.load_cache_artifacts(load_file(shard)["code"].numpy().tobytes())
    compile_for_any_shape(MOST_VARIANTS)
    before_each_compilation(partial(link.tick, warming=True))  # a new length of row may bring one at any step
    for model in models if isinstance(models, Sequence) else [models]:
        for block in blocks_of(model) or [model]:
            block.compile(backend=backend, dynamic=True)
    warm_up()
    if not known and ranks.is_chief and (saved := torch.compiler.save_cache_artifacts()):
        store_shard(shard, {"code": torch.frombuffer(bytearray(saved[0]), dtype=torch.uint8)}, link)
