import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer import JobError, Recipe
from trainer.recipe.load import amend, parse_recipe
from trainer.recipe.rules import changed_settings

CLEAN = "model:\n  name: org/model\ndata:\n  source: photos\n  caption: café\ntrain:\n  learning_rate: 0.0001\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, name="recipe.yaml"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Recipe.load(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "   \n\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace("photos", ".\\photos\\"),
        f"---\n{CLEAN}lora:\n#  rank: 4\n",
        CLEAN + "  optimizer: AdamW\n",
    ],
)
def test_a_recipe_as_people_save_it_is_the_clean_one(load, content):
    assert load(content) == load(CLEAN)


def test_json_is_a_recipe_too(load):
    assert load(load(CLEAN).model_dump_json().encode("utf-8-sig"), name="recipe.json") == load(CLEAN)


@pytest.mark.parametrize("text", ["no", "007", "1e3", "true", "2024-01-01", "1.10"])
def test_text_stays_as_typed(load, text):
    recipe = load(CLEAN.replace("café", text) + f"job_id: {text}\n")
    assert recipe.data.caption == recipe.job_id == text


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CLEAN.replace("0.0001", ".nan"), "train.learning_rate"),
        (CLEAN.replace("0.0001", "0,0001"), "train.learning_rate"),
        (CLEAN.replace("learning_rate", "lerning_rate"), "did you mean train.learning_rate?"),
        (CLEAN + "rank: 4\n", "did you mean lora.rank?"),
        (CLEAN + "  steps: 4\n  epochs: 2\n", "steps or epochs"),
        (CLEAN + "  learning_rate: 1\n", "duplicate key"),
        (CLEAN + "job_id: ../up\n", "job_id"),
        (CLEAN.replace("  name", "\tname"), "spaces, not tabs"),
        (CLEAN.replace("café", "${animal}"), "${animal}"),
        (CLEAN.replace("name: ", "name:\xa0"), "line 2: has a non-breaking space"),
        (CLEAN.replace("  source", "\xa0\xa0source"), "line 4: has a non-breaking space"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        ("model: org/model\ndata: {source: a}", "model: {name: ...}"),
        ("model: {name: a}", "data.source: is required"),
        ("", "must hold settings"),
        ("a: " + "[" * 5000, "deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "at most"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_recipe_names_its_cause(load, content, named):
    with pytest.raises(JobError) as raised:
        load(content)
    assert raised.value.code == "recipe_invalid"
    assert named in raised.value.message


def test_all_problems_are_named_at_once(load):
    with pytest.raises(JobError, match=r"(?s)lora.rank.*train.seed"):
        load(CLEAN, "lora.rank=0", "train.seed=x")


def test_paths_are_relative_to_the_recipe_and_overrides_to_the_shell(load, tmp_path):
    (tmp_path / "sub").mkdir()
    recipe = load(CLEAN + "output: out\n", "store=runs", name="sub/recipe.yaml")
    assert recipe.model.name == "org/model"
    assert (recipe.data.source, recipe.output) == (str(tmp_path / "sub/photos"), str(tmp_path / "sub/out"))
    assert recipe.store == str(tmp_path / "runs")


def test_an_override_replaces_the_other_way_to_give_the_length(load):
    assert load(CLEAN + "  epochs: 2\n", "train.steps=5").train.epochs is None


@given(st.text().map(str.strip).filter(lambda text: text and text.isprintable()))
def test_a_variable_is_only_ever_text(value):
    raw = {"model": {"name": "m"}, "data": {"source": "s", "caption": "${v}"}, "variables": {"v": value}}
    recipe = parse_recipe(json.loads(json.dumps(raw)))
    assert recipe.data.caption == amend(recipe, {"train.seed": 1}).data.caption == value


def test_only_training_settings_count_as_changes(load):
    stored = load(CLEAN)
    free = ["train.micro_batch_size=1", "checkpoint.keep=1", "webhook.url=http://a/b", "lora.alpha=16"]
    assert changed_settings(load(CLEAN, *free), stored, {"lora.alpha": 16.0}) == []
    assert changed_settings(load(CLEAN, "lora.rank=8"), stored, {}) == ["lora.rank was 16, now 8"]
