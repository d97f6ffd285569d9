"""A recipe on the worker's own code, with no supervisor, store or checkpoint: RECIPE FOLDER"""

import json
import sys
from pathlib import Path

from trainer.worker.runtime.environment import tune_process

tune_process()

import torch  # noqa: E402

from tests.support.local import Workbench  # noqa: E402
from trainer.contracts.messages import Started, Stepped  # noqa: E402

EVENTS = {Started: "job.started", Stepped: "job.progress"}


def announce(reply):
    if name := EVENTS.get(type(reply)):
        print(json.dumps({"type": name, "data": {}}), flush=True)


training = Workbench(sys.argv[2], "cuda" if torch.cuda.is_available() else "cpu").load(
    json.loads(Path(sys.argv[1]).read_text())
)
training.send = announce
training.run()
