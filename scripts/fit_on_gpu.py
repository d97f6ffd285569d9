"""The cases of scripts.fit on a real GPU, each held to a smaller card's memory. All of their weights are zero.

    python -m scripts.fit_on_gpu flux.yaml:24 two-field:llama-8b:12 --processes 2

Each case is a recipe and a card's GiB. Those that run at once must fit on the GPU together.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from scripts.fit import known_recipes
from tests.support.card import installed
from trainer.worker.runtime.environment import tune_process


def try_case(case):
    tune_process()
    logging.disable(logging.WARNING)
    from tests.support.card.real import LimitedCard
    from tests.support.card.trials import full_size_recipe, measure_here

    name, _, gib = case.rpartition(":")
    recipe, model = known_recipes()[name]
    installed.append(LimitedCard())
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        result = measure_here(full_size_recipe(model, Path(folder), recipe), int(gib))
    del result["pinned_gb"]
    return result | {"seconds": round(time.monotonic() - began)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="RECIPE:GIB")
    parser.add_argument("--processes", type=int, default=1, help="cases at a time")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}

    failed = []
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        cases = {pool.submit(try_case, case): case for case in options.cases}
        for done in as_completed(cases):
            if error := done.exception():
                traceback.print_exception(error)
            else:
                print(cases[done], json.dumps(done.result()), flush=True)
            if error or not done.result()["fits"]:
                failed.append(cases[done])
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
