"""A dataset takes its own size in the scratch space, and no more, on its way in, to the store and back."""

import io
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.hub import serve_range
from tests.support.servers import Server
from trainer.datasets.packing import FolderAsTar
from trainer.files import free_stretch
from trainer.job.frozen import Frozen
from trainer.recipe.load import parse_recipe
from trainer.store import open_store
from trainer.supervisor.transfer.inputs import LocalInputs

PHOTOS = 16


class FileServer(Server):
    def __init__(self, path):
        self.content = path.read_bytes()
        super().__init__()

    def answer(self, request):
        return serve_range(request, self.content)


def room_taken(folder):
    """On the disk: a file with several names counts once, and a hole not at all."""
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({about.st_ino: about.st_blocks * 512 for about in found}.values())


@pytest.fixture
def photos(tmp_path):
    """Noise, which no archive shrinks. Together they are more than one part of an upload."""
    (probe := tmp_path / "probe").write_bytes(bytes(range(256)) * 4096)
    free_stretch(probe, 0, 1 << 20)
    if probe.stat().st_blocks > 64:
        pytest.skip("this file system makes no holes")
    (folder := tmp_path / "photos").mkdir()
    for number in range(PHOTOS):
        noise = random.Random(number).randbytes(3 * 500 * 500)
        Image.frombytes("RGB", (500, 500), noise).save(folder / f"{number}.png", compress_level=0)
    return folder


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar"])
def test_the_scratch_space_never_holds_a_second_copy(photos, packing, s3, tmp_path, monkeypatch):
    scratch, store, taken = tmp_path / "scratch", open_store(s3), []
    remove = shutil.rmtree

    def measure(*_):
        taken.append(room_taken(scratch))

    monkeypatch.setattr(shutil, "rmtree", lambda *given, **options: (measure(), remove(*given, **options)))
    with FileServer(Path(shutil.make_archive(tmp_path / "packed", packing, photos))) as server:
        recipe = parse_recipe({"model": {"name": "a/b"}, "data": {"source": f"{server.url}/photos", "caption": "a"}})
        first = LocalInputs(recipe, store, scratch)
        frozen = Frozen("", "", first.read_data(measure).digest, None, {}, {}, PHOTOS, 0)
    first.upload(frozen, measure)
    remove(scratch)
    restored = LocalInputs(recipe, store, scratch).stored_dataset(frozen, measure)

    assert len(restored.media_names()) == PHOTOS
    assert room_taken(photos) <= max(taken) < 1.2 * room_taken(photos)


def test_the_user_s_own_files_are_neither_linked_nor_consumed(photos, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "packed", "zip", photos))
    before = archive.read_bytes()
    for source in (photos, archive):
        recipe = parse_recipe({"model": {"name": "a/b"}, "data": {"source": str(source), "caption": "a"}})
        LocalInputs(recipe, open_store(str(tmp_path / "store")), tmp_path / "scratch").read_data(lambda _: None)
    assert archive.read_bytes() == before
    assert {path.stat().st_nlink for path in photos.iterdir()} == {1}


@given(st.lists(st.sampled_from([0, 1, 511, 512, 513, 9000]), max_size=5), st.integers(0, 12_000), st.integers(0, 3000))
def test_a_folder_reads_as_a_tar_from_any_position(tmp_path_factory, sizes, start, count):
    folder = tmp_path_factory.mktemp("folder")
    (folder / "images").mkdir()
    files = {f"images/{index:064x}": random.Random(index).randbytes(size) for index, size in enumerate(sizes)}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    packed = FolderAsTar(folder)

    with packed.open("rb") as file:
        whole = file.read()
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == files
    with packed.open("rb") as file:
        assert file.seek(0, io.SEEK_END) == len(whole)
        file.seek(start)
        assert file.read(count) == whole[start : start + count]
