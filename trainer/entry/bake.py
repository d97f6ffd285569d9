"""`python -m trainer.entry.bake MODEL...` puts the files that training needs, and no others, into the hub cache."""

import json
import sys
from pathlib import Path

from trainer.models.registry import FAMILIES
from trainer.sources.hub import download


def bake(name: str) -> Path:
    """A repository that no family recognises, such as a lone VAE, gives whatever any family might want of it."""
    specs = list(FAMILIES.values())
    files = sorted({spec.config_file for spec in specs})
    folder = download(name, None, files)
    configs = {file: json.loads((folder / file).read_bytes()) for file in files if (folder / file).exists()}
    own = [spec for spec in specs if spec.recognises(configs.get(spec.config_file, {}))]
    return download(name, folder.name, sorted({pattern for spec in own or specs for pattern in spec.hub_files()}))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(bake(name))
