"""Which recipe fits which card: the product's own training, at full model size, on the hollow stand-in card.

    python -m scripts.fit [--json]                                         every recipe on every card
    python -m scripts.fit flux.yaml --card 12 --set train.quantize=4bit    one case

Each case is described on stderr as it ends. stdout gets the table of docs/gpu.md, or a JSON list. It needs g++, and
neither a GPU nor a network. To add a model, add a file to tests/support/card/families/.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.card import CONTEXT_BYTES, install_in_script
from trainer import check_job
from trainer.host.cpu import offered_cores, thread_count
from trainer.planning.layout import GIB, WORKING_ROOM, budget
from trainer.recipe.documents import apply_overrides

CARDS = (8, 12, 24, 48, 80)
PACKAGED = Path(__file__).parents[1] / "recipes"
# Further rows, each a recipe and its changes.
VARIANTS = [
    ("two-field:llama-8b", {"train.quantize": "4bit"}),
    ("two-field:qwen3-30b-a3b", {"train.quantize": "4bit"}),
    ("flux.yaml", {"data.shuffle_tags": True}),
]

read_yaml = YAML(typ="safe").load


def read_changes(settings):
    return {key: read_yaml(value) for key, _, value in (setting.partition("=") for setting in settings)}


def known_recipes():
    """By name, each recipe and its model. The card must be installed first."""
    from tests.support.card.models import all_models

    models = all_models()
    by_hub_name = {model.hub_name: model for model in models.values()}
    recipes = {f"two-field:{name}": ({}, model) for name, model in models.items()}
    for path in sorted(PACKAGED.glob("*.yaml")):
        recipe = read_yaml(path)
        recipes[path.name] = recipe, by_hub_name[recipe["model"]["name"]]
    return recipes


def has_ample_room(result, gib):
    """Whether a job that ran so on a larger card would make all the same choices on this one."""
    return result["fits"] and max(result["phases_gb"].values()) * 1e9 + WORKING_ROOM < budget(gib * GIB - CONTEXT_BYTES)


def try_cards(cards, case):
    """The rows of one recipe, from the smallest card to the largest."""
    from tests.support.card.trials import full_size_recipe, measure

    name, changes = case
    label = " ".join([name, *(f"{key}={value}".lower() for key, value in changes.items())])
    recipe, model = known_recipes()[name]
    rows, result = [], None
    with tempfile.TemporaryDirectory() as folder:
        recipe = full_size_recipe(model, Path(folder), apply_overrides(recipe, changes))
        for gib in sorted(cards, reverse=True):
            if result is None or not has_ample_room(result, gib):
                result = measure(recipe, gib)
            plan = check_job(recipe | {"store": f"{folder}/store"}, gpu_memory=gib)["fit"]
            rows.insert(0, {"recipe": label, "card_gb": gib, **result, "planned_gb": plan["peak_gb"], "plan": plan})
            print(describe(rows[0]), file=sys.stderr, flush=True)
    return rows


def describe(row):
    verdict = f"fits with {row['layout']}" if row["fits"] else f"FAILS in {row['error']}"
    peaks = f"peak {row['peak_gb']} GB, planned {row['planned_gb']}, {row['phases_gb']}"
    return f"{row['recipe']} on {row['card_gb']} GiB: {peaks}, {verdict}"


def cell(row):
    if not row["fits"]:
        return "no"
    layout = row["layout"]
    marks = [f"m{layout['micro_batch_size']}"]
    if layout["gradient_checkpointing"]:
        marks.append("c")
    if layout["offloaded_blocks"]:
        marks.append(f"o{layout['offloaded_blocks']}")
    return f"{row['peak_gb']:.1f} ({row['planned_gb']:.1f}) {' '.join(marks)}"


def table(rows_by_recipe):
    cards = [f"{row['card_gb']} GiB" for row in rows_by_recipe[0]]
    lines = [["Recipe", *cards], ["---"] * (1 + len(cards))]
    lines += [[f"`{rows[0]['recipe']}`", *map(cell, rows)] for rows in rows_by_recipe]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", help="such as flux.yaml or two-field:flux; by default, all")
    parser.add_argument("--card", type=int, action="append", metavar="GIB", help="may be repeated")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--processes", type=int, default=min(thread_count(offered_cores()), 8), help="recipes at a time"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    install_in_script()
    import tests.support.card.trials  # noqa: F401  # once, and not in each fork

    recipes = known_recipes()
    if unknown := set(options.recipes) - set(recipes):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(recipes)}")
    cases = [(name, {}) for name in options.recipes or recipes] + ([] if options.recipes else VARIANTS)
    cases = [(name, variant | read_changes(options.set)) for name, variant in cases]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
        rows_by_recipe = list(pool.map(partial(try_cards, options.card or CARDS), cases))
    if options.json:
        print(json.dumps([row for rows in rows_by_recipe for row in rows], indent=1))
    else:
        print(table(rows_by_recipe))


if __name__ == "__main__":
    main()
