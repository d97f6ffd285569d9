"""The pages of docs/guides, whose recipes and commands the tests take from their text."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from trainer.recipe.documents import apply_overrides, read_settings


class Guide:
    def __init__(self, name):
        self.text = (Path(__file__).parents[2] / f"docs/guides/{name}.md").read_text()

    def blocks(self, language):
        return re.findall(rf"(?s)```{language}\n(.*?)```", self.text)

    def block(self, language):
        [only] = self.blocks(language)
        return only

    def write_recipe(self, path, changes):
        """The guide's recipe, with the changes that make it small."""
        Path(path).write_text(self.block("yaml"))
        settings = apply_overrides(read_settings(Path(path)), changes)
        Path(path).write_text(json.dumps(settings))
        return settings


def shell(commands):
    """Runs them as typed, with this environment's `train-lora` and `python`. Returns what they printed."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "env": environment}
    done = subprocess.run(["bash", "-euc", commands], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
