"""Clips as cameras and editors write them, from their files to the frames that train."""

import random
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import numpy
import pytest
from PIL import Image

from tests.support.clips import encode_clip, write_clip
from tests.support.models import write_photos
from trainer.datasets.clips import decoding
from trainer.datasets.clips.frames import extent_of, load_frames, middle_frame
from trainer.datasets.clips.video import Video, save_sample
from trainer.datasets.kind import Timing
from trainer.datasets.staging import stage_dataset
from trainer.errors import JobError
from trainer.recipe.schema import Data
from trainer.store import open_store

av = pytest.importorskip("av")
ORANGE = numpy.full((32, 32, 3), (220, 110, 30), numpy.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    return tmp_path / "clips"


def stage(source, fps=16, frames=(5, 9), **settings):
    data = Data(**{"source": str(source), "resolution": 64, "upscale": False} | settings)
    timing = Timing(fps, frames) if fps else None
    return stage_dataset(data, source.parent / "staged", video=lambda: timing), data


def frames_of(path, **options):
    staged, data = stage(path.parent, **options)
    [sample] = staged.dataset.read("train")
    return load_frames(sample.content, staged.dataset, data).astype(int)


def numbered(count):
    return [numpy.full((32, 32, 3), 6 * number, numpy.uint8) for number in range(count)]


def numbers_in(frames):
    return [round(frame.mean() / 6) for frame in frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *(("a.mp4", "libx264"), ("a.MOV", "libx264"), ("a.mkv", "libx264"), ("a.flv", "libx264")),
        *(("a.mts", "libx264"), ("a.avi", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4")),
        *(("a.wmv", "wmv2"), ("a.mpg", "mpeg2video")),
    ],
)
def test_every_container_gives_the_frames_that_are_on_the_screen(folder, name, codec):
    """Noise gives the frames a real weight: MPEG keeps one time for all that share a packet."""
    noise = numpy.random.default_rng(0).integers(0, 256, (30, 224, 256, 3), numpy.uint8)
    pictures = [
        numpy.vstack([numpy.tile(grey, (1, 8, 1)), rest]) for grey, rest in zip(numbered(30), noise, strict=True)
    ]
    frames = frames_of(encode_clip(folder / name, pictures, 30, codec), frames=(5, 16, 17))
    assert numbers_in(frames[:, :3]) == [number * 30 // 16 for number in range(16)]


@pytest.mark.parametrize("seed", range(8))
def test_a_variable_rate_is_taken_by_time(folder, seed):
    draw = random.Random(seed)
    times = [int(time) for time in numpy.cumsum([500, *(draw.choice([10, 30, 40, 170]) for _ in range(29))])]
    path = encode_clip(folder / draw.choice(["a.mp4", "a.mkv"]), numbered(30), 30, times=times)
    expected = [sum(time - 500 <= 50 * moment for time in times) - 1 for moment in range(9)]
    assert numbers_in(frames_of(path, fps=20)) == expected


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_clip_is_turned_and_mirrored_as_its_header_says(folder, turns, is_mirrored):
    stored = numpy.zeros((32, 64, 3), numpy.uint8)
    stored[:16, :16] = 255
    tag = lambda stream: stream.set_display_rotation(90 * turns, hflip=is_mirrored)  # noqa: E731
    shown = numpy.rot90(stored, turns)[:, :: -1 if is_mirrored else 1]
    assert abs(frames_of(encode_clip(folder / "a.mp4", [stored] * 5, prepare=tag))[4] - shown).mean() < 2


def test_pixels_that_are_not_square_are_stretched(folder):
    def tag(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert frames_of(encode_clip(folder / "a.mp4", [ORANGE] * 5, prepare=tag)).shape == (5, 32, 64, 3)


@pytest.mark.parametrize("colour_range", [1, 2])
@pytest.mark.parametrize(("matrix", "number"), [("ITU709", 1), ("ITU601", 6), ("BT2020", 9)])
def test_colours_follow_the_matrix_and_the_range(folder, matrix, number, colour_range):
    def tag(stream):
        stream.colorspace, stream.color_range = number, colour_range

    path = encode_clip(folder / "a.mp4", [ORANGE] * 5, prepare=tag, dst_colorspace=matrix, dst_color_range=colour_range)
    assert abs(frames_of(path)[0] - ORANGE).max() <= 3


@pytest.mark.parametrize(("width", "matrix"), [(1280, "ITU709"), (640, "ITU601")])
def test_a_clip_that_names_no_matrix_is_judged_by_its_size(folder, width, matrix):
    picture = numpy.broadcast_to(ORANGE[0, 0], (32, width, 3))
    path = encode_clip(folder / "a.mp4", [picture] * 5, dst_colorspace=matrix, dst_color_range=1)
    assert abs(frames_of(path) - ORANGE[0, 0]).max() <= 3


def test_what_is_transparent_is_white(folder):
    with av.open(str(folder / "a.mov"), "w") as file:
        stream = file.add_stream("qtrle", 16, width=32, height=32, pix_fmt="argb")
        for _ in range(5):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(numpy.zeros((32, 32, 4), numpy.uint8), "rgba")))
    assert (frames_of(folder / "a.mov") == 255).all()


def test_an_interlaced_or_slow_clip_is_named(folder):
    encode_clip(folder / "fields.mp4", numbered(9), prepare=lambda stream: stream.options.update(flags="+ildct"))
    write_clip(folder / "slow.mp4", 4, fps=8)
    warnings = "\n".join(stage(folder)[0].findings.warnings)
    assert "deinterlace them (1): fields.mp4" in warnings
    assert "repeat some (1): slow.mp4" in warnings


def test_clips_and_stills_are_captioned_and_bucketed_alike_in_a_folder_or_an_archive(folder, tmp_path):
    write_photos(folder / "3_thing", [(32, 32)])
    write_clip(folder / "3_thing/short.mp4", 8)
    write_clip(folder / "long.mp4", 40, (64, 32))
    (folder / "metadata.csv").write_text("video,prompt\nlong.mp4,blocks slide\n")
    staged, data = stage(folder)
    found = {
        name: (content["caption"], content["repeats"], str(extent_of(content, staged.dataset, data)))
        for name, content in staged.dataset.read("train")
    }
    assert found == {
        "3_thing/0.png": ("shape 0, bright, flat", 3, "32x32"),
        "3_thing/short.mp4": ("thing", 3, "32x32x5"),
        "long.mp4": ("blocks slide", 1, "64x32x9"),
    }
    assert any("first 0.6 s" in warning and "long.mp4" in warning for warning in staged.findings.warnings)
    shutil.make_archive(tmp_path / "all", "zip", folder)
    assert stage(tmp_path / "all.zip")[0].digest == staged.digest
    held_out = stage(write_photos(tmp_path / "stills"), validation=str(folder))[0]
    assert (held_out.kind.name, held_out.validation_samples) == ("video clips", 3)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "sep=;\nVideo;Prompt\nb.png;still\na.mp4;moving\n"),
        ("metadata.csv", "My clips,\n\nvideo,prompt\nb.png,still\na.mp4,moving\n"),
        ("a.jsonl", '{"image_path": "b.png", "caption": "still"}\n{"video_path": "a.mp4", "caption": "moving"}\n'),
    ],
)
def test_the_column_of_clips_is_found_below_titles_and_stills(folder, name, table):
    write_clip(folder / "a.mp4")
    Image.fromarray(ORANGE).save(folder / "b.png")
    (folder / name).write_text(table)
    captions = {name: content["caption"] for name, content in stage(folder)[0].dataset.read("train")}
    assert captions == {"a.mp4": "moving", "b.png": "still"}


def test_every_bad_clip_is_named_at_once_or_left_out(folder, tmp_path):
    write_clip(folder / "good.mp4")
    alone = stage(folder)[0].digest
    write_clip(folder / "short.mp4", 4)
    write_clip(folder / "endless.mp4", 602, fps=1)
    write_clip(folder / "wide.mp4", 1, (8200, 16))
    noise = numpy.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), numpy.uint8)
    whole = save_sample(Video(noise, 16), tmp_path / "whole").read_bytes()
    (folder / "cut.mp4").write_bytes(whole[: len(whole) * 2 // 3])
    (folder / "damaged.mp4").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    (folder / "empty.mp4").touch()
    (folder / "playlist.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    with pytest.raises(JobError) as refusal:
        stage(folder)
    for words in (
        "short.mp4: is too short: data.frames needs 5 frames, and its 0.25 s give 4",
        *("endless.mp4: lasts 602 s", "wide.mp4: is 8200x16", "cut.mp4: ", "damaged.mp4: "),
        *("empty.mp4: is empty", "playlist.mp4: is not a video", "7 problems"),
    ):
        assert words in refusal.value.message
    assert stage(folder, skip_bad=True)[0].digest == alone


def test_the_mask_of_a_clip_is_an_image(folder):
    write_clip(folder / "a.mp4")
    video = write_clip(folder / "a-masklabel.mp4", seed=1)
    with pytest.raises(JobError, match=r"a\.mp4: its mask, a-masklabel\.mp4, must be one image"):
        stage(folder)
    video.unlink()
    Image.fromarray(ORANGE).save(folder / "a-masklabel.png")
    [sample] = stage(folder)[0].dataset.read("train")
    assert {"clip", "mask"} <= sample.content.keys()


def test_downloaded_clips_take_twice_their_size_at_most_and_then_once(folder, tmp_path, s3):
    for seed in range(4):
        encode_clip(folder / f"{seed}.mp4", numpy.random.default_rng(seed).integers(0, 256, (9, 64, 64, 3), "uint8"))
    open_store(s3).upload("all.zip", Path(shutil.make_archive(tmp_path / "all", "zip", folder)))

    def size(root):
        return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())

    scratch, sizes = tmp_path / "staged", []
    data = Data(source=f"{s3}/all.zip")
    stage_dataset(data, scratch, lambda _: sizes.append(size(scratch)), video=lambda: Timing(16, (9,)))
    assert 1 < max(sizes) / size(folder) < 2.05
    assert 1 <= size(scratch) / size(folder) < 1.05


def test_for_an_image_model_a_video_is_an_unused_file(folder):
    write_clip(folder / "a.mp4")
    with pytest.raises(JobError, match="Clips train only a video model"):
        stage(folder, fps=None)
    among_photos = stage(write_photos(folder), fps=None)[0]
    assert any("unused (1): a.mp4" in warning for warning in among_photos.findings.warnings)
    (folder / "a.mp4").unlink()
    assert stage(folder, fps=None)[0].digest == among_photos.digest


def test_only_clips_need_pyav(folder, monkeypatch):
    clip = write_clip(folder.parent / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr(decoding, "find_spec", lambda name: None)
    assert frames_of(write_photos(folder, [(32, 32)]) / "0.png").shape == (1, 32, 32, 3)
    shutil.copy(clip, folder)
    with pytest.raises(JobError, match="`video` extra"):
        stage(folder)


def test_a_sample_reads_back_as_it_was_drawn(folder):
    drawn = numpy.stack([numpy.roll(ORANGE, number, 2) for number in range(9)])
    assert abs(frames_of(save_sample(Video(drawn, 16.0), folder / "sample")) - drawn).max() <= 4


def test_a_captioner_is_shown_the_middle_of_what_trains(folder):
    encode_clip(folder / "a.mp4", numbered(30))
    dataset = stage(folder)[0].dataset
    [sample] = dataset.read("train")
    assert numbers_in([numpy.asarray(middle_frame(sample.content, dataset))]) == [4]
