"""`python timed.py SCRIPT ARGUMENTS...` runs another trainer unchanged, and prints an event at each optimiser step."""

import json
import runpy
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def on_step(optimizer, *_):
    if type(optimizer).__name__ == "AcceleratedOptimizer":  # it wraps the one that is counted
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    trained = sum(parameter.numel() for group in optimizer.param_groups for parameter in group["params"])
    print("\n" + json.dumps({"type": "job.progress", "data": {"parameters": trained}}), flush=True)


register_optimizer_step_post_hook(on_step)
sys.argv.pop(0)
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
