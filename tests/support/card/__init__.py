"""A stand-in CUDA card, on which the CPU build of torch runs the product as `cuda:0`. docs/gpu.md describes it.

    card = install(gib=24)  # first in its process, and for good
    card.memory.peak, card.counts.flops

A *computing* card has real numbers, for tiny models. A *hollow* one follows shapes alone, for full-size ones.
Every process of a test imports this file, so it imports little until it is used.
"""

import logging
import os
import sys

CONTEXT_BYTES = 10**9  # what a real card loses to the driver, the CUDA context and the libraries' workspaces
installed = []


def the_card():
    (card,) = installed
    return card


def install(gib=24, hollow=False):
    """Returns the `Card`."""
    if "torch" in sys.modules:
        raise RuntimeError("The stand-in card must be installed before torch is imported")
    from tests.support.card.memory import load_hooks

    load_hooks()
    from tests.support.card.device import Card

    installed.append(Card(gib, hollow))
    return the_card()


def install_in_script():
    """A hollow card, in a process that is set up as a worker is, offline and without the libraries' chatter."""
    from trainer.worker.runtime.environment import tune_process

    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    tune_process()
    logging.disable(logging.WARNING)
    return install(hollow=True)
