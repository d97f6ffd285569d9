"""Plants for the tests of kept workers. Like plants.py, this imports neither torch nor the product."""

import sys
from pathlib import Path

READ_BASE = ["trainer.worker.keeping.shelf:KeepingShelf._read"]


def note_reading(notes, original, shelf, name, read):
    with notes.open("a") as file:
        print(name, file=file)
    return original(shelf, name, read)


def print_a_secret():
    print("of the first job", file=sys.stderr)


def fail_if_told():
    if Path("fail").exists():
        raise RuntimeError("planted")
