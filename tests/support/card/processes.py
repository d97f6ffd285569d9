"""Gives the stand-in card to every process of a test: the command line's, and its workers'. It imports no torch."""

import importlib.machinery
import os
import sys

from tests.support.card import installed

VARIABLE = "STAND_IN_CARD_GIB"


def install_if_asked():
    """inject/sitecustomize.py calls this. A process that never imports torch, as a supervisor, is left as it is."""
    if VARIABLE in os.environ:
        sys.meta_path.insert(0, _AroundTorch())


class _AroundTorch:
    """An import hook."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_with_card(module):
            from tests.support.card.memory import load_hooks

            load_hooks()
            execute(module)
            from tests.support.card.device import Card

            installed.append(Card(float(os.environ[VARIABLE]), is_hollow=False))

        spec.loader.exec_module = execute_with_card
        return spec
