"""Finds the adapter that `lora.init_from` names and checks it from its header alone."""

import json
import re
import shutil
from pathlib import Path

from safetensors import SafetensorError

from trainer.errors import JobError
from trainer.files import CARD, CARD_MARK, NEW_TOKENS_KEY, OnBytes, digest, ignore, sha256_file
from trainer.recipe.schema import MOST_RANK, Lora
from trainer.redact import unsigned
from trainer.sources.adapter_headers import Contents, read_contents
from trainer.sources.fetch import fetch_source
from trainer.sources.guard import Guard
from trainer.sources.walk import list_files
from trainer.store import is_bucket

WEIGHTS, CONFIG = "adapter.safetensors", "adapter_config.json"
_SEED = "seed"  # a file beside them, with the seed that the adapter was trained with, where that is known
_STANDARD_NAMES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


def stage_adapter(
    location: str, lora: Lora, scratch: Path, folder: Path, on_bytes: OnBytes = ignore, guard: Guard | None = None
) -> str:
    """Copy the adapter into `folder` and return its digest."""
    shown = f"lora.init_from ({unsigned(location)})"
    files = [
        path for path in list_files(fetch_source(location, scratch, on_bytes, guard)) if path.suffix == ".safetensors"
    ]
    files = [path for path in files if path.name in _STANDARD_NAMES] or files
    if len(files) != 1:
        raise JobError("recipe_invalid", f"{shown} must hold one .safetensors adapter; it has {len(files)}")
    try:
        contents = read_contents(files[0], {})
    except (SafetensorError, ValueError) as error:
        raise JobError("recipe_invalid", f"{shown} is not a safetensors file: {error}") from None
    keys, metadata = contents.shapes, contents.metadata
    if contents.method != lora.method:
        found = f"is a {contents.method}, and lora.method is {lora.method}"
        raise JobError("recipe_invalid", f"{shown} {found if contents.method else 'holds no LoRA, LoKr or LoHa'}")

    if (tokens := json.loads(metadata.get(NEW_TOKENS_KEY, "[]"))) != lora.new_tokens[: len(tokens)]:
        problem = f"{shown} has {len(tokens)} tokens of its own, such as {tokens[0][:40]}"
        raise JobError("recipe_invalid", f"{problem}. Begin lora.new_tokens with them, in their order.")

    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(files[0], folder / WEIGHTS)

    def beside(name: str) -> Path:
        """A single file in a bucket has come without its neighbours."""
        if is_bucket(location) and location.endswith(".safetensors"):
            try:
                return fetch_source(f"{location.rpartition('/')[0]}/{name}", scratch, on_bytes, guard)
            except JobError as error:
                if error.code != "source_missing":
                    raise
        return files[0].with_name(name)

    # Only a PEFT file has its configuration fetched, so that no other adapter's digest depends on how it was named.
    is_peft = any(key.startswith("base_model.") for key in keys)
    config = beside(CONFIG) if is_peft else files[0].with_name(CONFIG)
    if seed := metadata.get("ss_seed") or _seed_in(beside(CARD)):
        (folder / _SEED).write_text(seed, encoding="utf-8")
    if is_peft and not config.exists():
        raise JobError("recipe_invalid", f"{shown} needs its {CONFIG}, which holds alpha. Name the folder with both.")
    try:
        (folder / CONFIG).write_text(json.dumps(json.loads(config.read_bytes()) if config.exists() else {}))
    except ValueError as error:
        raise JobError("recipe_invalid", f"{CONFIG} of {shown} is not JSON: {error}") from None
    _check_ranks(staged_contents(folder), lora, shown)
    return adapter_digest(folder)


def staged_contents(folder: Path) -> Contents:
    """Of the adapter that `stage_adapter` put into `folder`."""
    return read_contents(folder / WEIGHTS, json.loads((folder / CONFIG).read_bytes()))


def starting_rank(file: Contents, lora: Lora) -> int:
    """The recipe's, or the file's where that gives none."""
    return min(file.rank() or lora.rank, MOST_RANK) if lora.leaves_to_file("rank") else lora.rank


def adapter_digest(folder: Path) -> str:
    return digest([sha256_file(folder / name) for name in (WEIGHTS, CONFIG)])


def seed_warnings(folder: Path, seed: int) -> list[str]:
    """Of the adapter that `stage_adapter` put into `folder`."""
    if not ((folder / _SEED).is_file() and (folder / _SEED).read_text(encoding="utf-8") == str(seed)):
        return []
    return [
        f"lora.init_from was trained with the same seed, {seed}, so this job replays its order of samples and its "
        "noise. Set another train.seed, or go on from that job with `extends`."
    ]


def _check_ranks(file: Contents, lora: Lora, shown: str) -> None:
    rank, wide = starting_rank(file, lora), file.ranks(wide=True)
    ranks = file.ranks(wide=False) | (set() if len(wide) == 1 and not lora.conv_rank else wide)
    # Up to four layers are fused into one in a kohya file for Flux.
    if not ranks <= {*(rank * count for count in range(1, 5)), lora.conv_rank}:
        wanted = "all layers here have one rank" if lora.leaves_to_file("rank") else f"lora.rank is {rank}"
        raise JobError("recipe_invalid", f"{shown} has rank {', '.join(map(str, sorted(ranks)))}, and {wanted}")


def _seed_in(card: Path) -> str | None:
    """Our model card lists every setting that is not the default."""
    if not (card.is_file() and CARD_MARK.encode() in (text := card.read_bytes())):
        return None
    return found[1].decode() if (found := re.search(rb"^    train\.seed: (\d+)", text, re.MULTILINE)) else "0"
