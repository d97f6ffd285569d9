"""Control images find their targets by name, or are named."""

import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pictures import as_zip, picture, write_files
from trainer import JobError
from trainer.datasets.images.buckets import Buckets
from trainer.datasets.images.controls import control_size, controls_in, sample_controls
from trainer.datasets.staging import stage_dataset
from trainer.recipe.paths import anchor_paths, inputs_of
from trainer.recipe.schema import Data, Recipe, Samples
from trainer.serving.payload import Body, Terms, make_ticket
from trainer.sources.guard import Guard

A, B, X, Y, Z = (picture("PNG", colour) for colour in ("red", "blue", "green", "black", "white"))
TARGETS = {"after/a.png": A, "after/b.png": B}


@pytest.fixture
def stage(tmp_path):
    def stage(files, shown=None, **changes):
        if files:  # they join those of earlier calls
            shutil.copytree(write_files(tmp_path / "written", files), tmp_path, dirs_exist_ok=True)
        data = Data(**{"source": "after", "control": "before", "caption": "edit"} | changes)
        return stage_dataset(data, tmp_path / "staged", shown=shown)

    return stage


def pairs(staged, split="train"):
    """The bytes of each target, with those of its controls."""
    dataset = staged.dataset
    return {
        dataset.media(content["image"]).read_bytes(): [dataset.media(one).read_bytes() for one in controls_in(content)]
        for _, content in dataset.read(split)
    }


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        ({"after/a.png": A, "after/b.png": B, "before/A.JPG": X, "before/b.png.webp": Y}, {}),
        ({"after/\u00e9.png": A, "after/b.png": B, "before/e\u0301.png": X, "before/b .png": Y}, {}),
        (TARGETS | {"before/a_0.png": X, "before/b_0000.png": Y}, {}),
        (TARGETS | {"before/a_input.png": X, "before/control-b.png": Y, "before/._a.png": b"junk"}, {}),
        ({"after/1_after.png": A, "after/output_2.png": B, "before/1_before.png": X, "before/2.png": Y}, {}),
        ({"after/a.png": A, "after/a_1.png": B, "before/a.png": X, "before/a_1.png": Y}, {}),
        ({"after/cat/0.png": A, "after/dog/0.png": B, "before/all/cat/0.png": X, "before/all/dog/0.png": Y}, {}),
        ({"after/0.png": A, "after/dog/0.png": B, "before/0.png": X, "before/dog/0.png": Y}, {}),
        (TARGETS | {"after/before/a.png": X, "after/before/b.png": Y}, {"control": "after/before"}),
        (TARGETS | {"before.zip": as_zip({"before/a.png": X, "before/b.png": Y})}, {"control": ["before.zip"]}),
        ({"d/after/a.png": A, "d/after/b.png": B, "d/a.png": X, "d/b.png": Y}, {"source": "d/after", "control": "d"}),
    ],
)
def test_files_as_users_name_them_give_the_same_dataset(stage, files, changes):
    clean = {"t/a.png": A, "t/b.png": B, "c/a.png": X, "c/b.png": Y}
    digest, staged = stage(clean, source="t", control="c").digest, stage(files, **changes)
    assert pairs(staged) == {A: [X], B: [Y]}
    assert (staged.digest, staged.findings.warnings) == (digest, [])


def test_pairs_may_lie_in_one_archive_with_one_caption(stage):
    files = {"a_start.png": X, "a_start2.png": Z, "a_end.png": A, "a.txt": "one", "b_start.png": Y, "b_end.png": B}
    staged = stage({"all.zip": as_zip(files | {"b_end.txt": "two"})}, source="all.zip", control="all.zip")
    assert pairs(staged) == {A: [X, Z], B: [Y]}
    assert {content["caption"] for _, content in staged.dataset.read("train")} == {"one", "two"}
    assert ["another number of controls" in warning for warning in staged.findings.warnings] == [True]


def test_many_folders_may_hold_files_of_one_name(stage):
    colours = [(0, 0, number) for number in range(200)]
    expected = {picture("PNG", colour): [picture("PNG", colour[::-1])] for colour in colours}
    files = {f"after/{n}/image.png": target for n, target in enumerate(expected)}
    files |= {f"before/{n}/image.png": control for n, [control] in enumerate(expected.values())}
    began = time.process_time()
    assert pairs(stage(files)) == expected
    assert time.process_time() - began < 10  # it takes a minute if each target compares every pair of folders


def test_controls_keep_the_order_of_their_sources_and_numbers(stage):
    files = {"after/a.png": A, "before/a_10.png": Y, "before/a_9.png": X, "more/a.png": Z}
    with pytest.raises(JobError, match="a gap in the numbers"):
        stage(files)
    files = {"after/a.png": A, "first/a_1.png": Y, "first/a_0.png": X, "more/a.png": Z}
    assert pairs(stage(files, control=["more", "first"])) == {A: [Z, X, Y]}


@pytest.mark.parametrize(
    ("files", "changes", "said"),
    [
        (TARGETS | {"before/a.png": X}, {}, "b.png: has no control image of the same name in before"),
        (TARGETS | {"before/a.png": X, "before/b.png": Y, "c/a.png": Z}, {"control": ["before", "c"]}, "b.png: has no"),
        (TARGETS | {"before/a.jpg": X, "before/a.webp": Z, "before/b.png": Y}, {}, "could take any of a.jpg, a.webp"),
        ({"after/cat/0.png": A, "after/dog/0.png": B, "before/cat/0.png": X}, {}, "dog/0.png: has no control"),
        (TARGETS | {"before/a.png": X, "before/b.png": b"text"}, {}, "control 1 of b.png: is not an image"),
        (TARGETS, {"control": "after"}, "names the images' own folder"),
        ({"after/a.png": A, "held/a.png": B, "before/a.png": X}, {"validation": "held"}, "data.validation_control"),
        ({"after/a.png": A} | {f"before/a_{n}.png": X for n in range(9)}, {}, "has 9 control images"),
        ({"after/rows.jsonl": '{"text": "words"}\n', "before/a.png": X}, {}, "paired with image files"),
    ],
)
def test_what_cannot_be_paired_is_named(stage, files, changes, said):
    with pytest.raises(JobError) as caught:
        stage(files, **changes)
    assert said in caught.value.message


def test_skip_bad_leaves_out_the_unpaired_and_what_is_unused_is_named(stage):
    staged = stage(TARGETS | {"before/a.png": A, "before/c.png": Y}, skip_bad=True)
    assert pairs(staged) == {A: [A]}
    for words in ("b.png: has no control", "unused (1): c.png", "is a copy of them"):
        assert words in " ".join(staged.findings.warnings)


def test_validation_data_and_subsets_have_controls(stage):
    files = TARGETS | {"before/a.png": X, "before/b.png": Y}
    staged = stage(files, validation=0.5)
    assert pairs(staged) | pairs(staged, "validation") == {A: [X], B: [Y]}
    staged = stage({"held/a.png": Z, "held-before/a.png": A}, validation="held", validation_control="held-before")
    assert pairs(staged, "validation") == {Z: [A]}
    assert pairs(stage({}, subsets=[{"source": "held", "control": "held-before"}])) == {A: [X], B: [Y], Z: [A]}
    staged = stage({"more/c.png": Z, "before/c.png": B}, validation="more")
    assert (pairs(staged, "validation"), staged.findings.warnings) == ({Z: [B]}, [])


def test_the_samples_controls_are_frozen_with_the_data(stage):
    staged = stage({"after/a.png": A, "before/a.png": X, "z.png": Z, "y.png": Y, "bad.png": b"text"})
    assert [path.read_bytes() for path in sample_controls(Samples(), staged.dataset)] == [X]
    given = stage({}, shown=["z.png", "y.png"])
    assert [path.read_bytes() for path in sample_controls(Samples(), given.dataset)] == [Z, Y]
    assert given.digest != staged.digest
    for location, said in (("bad.png", "is not an image"), (".", "must be one image")):
        with pytest.raises(JobError, match=said):
            stage({}, shown=location)


@given(st.tuples(st.integers(16, 4000), st.integers(16, 4000)), st.integers(1, 5), st.booleans())
def test_a_control_of_its_targets_shape_gets_its_bucket(size, zoom, upscale):
    bucket = (buckets := Buckets(1024, 64, upscale=upscale)).nearest(size)
    assert control_size((size[0] * zoom, size[1] * zoom), size, bucket, buckets) == bucket


def test_each_location_of_a_list_is_an_input(tmp_path):
    written = {"model": {"name": "a/b"}, "data": {"source": "t", "control": ["c", "s3://b/d"]}}
    inputs = inputs_of(anchor_paths(Recipe.model_validate(written | {"samples": {"control": ["e.png"]}}), tmp_path))
    assert [inputs[key] for key in ("data.control.0", "data.control.1")] == [str(tmp_path / "c"), "s3://b/d"]
    assert inputs["samples.control.0"] == str(tmp_path / "e.png")


def test_a_payload_is_guarded_at_each_location_of_a_list(tmp_path):
    task = 'model: {name: a/b}\ndata: {source: after, control: ["${first?}", fixed, "${last}"]}\n'
    terms = Terms(str(tmp_path / "store"), Guard.from_environment(), write_files(tmp_path / "tasks", {"t.yaml": task}))
    assert make_ticket(Body(input={"task": "t", "last": "mine"}), terms).recipe
    with pytest.raises(JobError, match=r"data\.control\.1"):
        make_ticket(Body(input={"task": "t", "last": str(tmp_path / "private")}), terms)
