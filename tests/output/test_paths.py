"""Tests of overwrite protection, atomic writes and resumable output."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from panoweave.errors import CancelledError, PanoweaveError
from panoweave.imaging.tiles import list_tile_boxes
from panoweave.options import Options
from panoweave.output import tile_store
from panoweave.output.paths import add_path_number, check_output_path
from panoweave.output.registry import FORMATS
from panoweave.runtime.files import make_temporary_path, write_atomically
from panoweave.runtime.job import Job
from support.images import make_texture, make_tiled_image, write_test_image


def check_path(path, input_paths=(), force=False, is_derived=False):
    check_output_path(path, input_paths=input_paths, force=force, is_derived=is_derived)


def list_filenames(directory):
    return sorted(path.name for path in directory.iterdir())


def test_overwrite_requires_force_and_derived_path_requires_software_tag(tmp_path):
    generated_path = write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / "generated.jpg")
    foreign_path = tmp_path / "foreign.jpg"
    Image.new("RGB", (40, 30)).save(foreign_path)
    check_path(tmp_path / "new.jpg", is_derived=True)
    check_path(foreign_path, force=True)
    check_path(generated_path, force=True, is_derived=True)
    with pytest.raises(PanoweaveError, match="--force"):
        check_path(generated_path)
    with pytest.raises(PanoweaveError, match="did not write it"):
        check_path(foreign_path, force=True, is_derived=True)
    assert list_filenames(tmp_path) == ["foreign.jpg", "generated.jpg"]


def test_generated_text_files_are_identified_by_header(tmp_path):
    path = tmp_path / "a-2.json"
    for generated_text in ['{\n  "format": "panoweave-project"', "# hugin project file\n# Written by panoweave\np f2"]:
        path.write_text(generated_text)
        check_path(path, force=True, is_derived=True)
    for foreign_text in ['{"notes": "panoweave"}', "", "# hugin project file\np f2"]:
        path.write_text(foreign_text)
        with pytest.raises(PanoweaveError, match="did not write it"):
            check_path(path, force=True, is_derived=True)


@pytest.mark.skipif(os.name == "nt", reason="creating links requires privileges")
def test_input_is_never_overwritten_through_path_alias(tmp_path):
    photo_path = write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / "photo.jpg")
    (tmp_path / "soft.jpg").symlink_to(photo_path)
    (tmp_path / "hard.jpg").hardlink_to(photo_path)
    (tmp_path / "sub").mkdir()
    for name in ["photo.jpg", "soft.jpg", "hard.jpg", "sub/../photo.jpg"]:
        with pytest.raises(PanoweaveError, match="one of the inputs"):
            check_path(tmp_path / name, [tmp_path / "missing.jpg", photo_path], force=True)


def test_unwritable_path_reports_cause(tmp_path):
    (tmp_path / "a.jpg").mkdir()
    for name, message in [
        ("none/a.jpg", "none does not exist"),
        ("a.jpg", "it is a directory"),
        ("a" * 300, "Cannot write"),
    ]:
        with pytest.raises(PanoweaveError, match=message):
            check_path(tmp_path / name, force=True)


def test_only_generated_tile_directory_is_replaced(tmp_path):
    path = write_test_image(make_tiled_image(make_texture(600, 30)), tmp_path / "a.dzi")
    with pytest.raises(PanoweaveError, match="contains an input"):
        check_path(path, [tmp_path / "a_files/0/0_0.jpg"], force=True)
    check_path(path, force=True)
    write_test_image(make_tiled_image(make_texture(40, 30)), path, force=True)
    assert list_filenames(tmp_path) == ["a.dzi", "a_files"] and not (tmp_path / "a_files/10").exists()
    (tmp_path / "b_files").mkdir()
    with pytest.raises(PanoweaveError, match="did not write it"):
        check_path(tmp_path / "b.dzi", force=True)


def test_numbered_path_preserves_compound_suffix():
    assert [add_path_number(Path(name), 2).name for name in ["a.b.JPG", "a.ome.tif"]] == ["a.b-2.JPG", "a-2.ome.tif"]


def test_atomic_write_reports_full_disk_and_preserves_existing_file(tmp_path):
    (path := tmp_path / "a.json").write_text("previous")
    with pytest.raises(PanoweaveError, match=r"a\.json: no space left"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list_filenames(tmp_path) == ["a.json"] and path.read_text() == "previous"


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.ptif", "a.dzi"])
def test_cancelled_write_leaves_no_files(tmp_path, name):
    job = Job()
    image = make_tiled_image(make_texture(1100, 600), on_tile=lambda box: job.cancel())
    with pytest.raises(CancelledError):
        write_test_image(image, tmp_path / name, job)
    assert list_filenames(tmp_path) == []


@pytest.mark.skipif(os.name == "nt", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.ptif", "a.dzi", "a.webp"])
def test_file_size_limit_error_leaves_no_files(tmp_path, name):
    import resource

    image, limits = make_tiled_image(make_texture(2100, 900)), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PanoweaveError, match="Cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, limits[1]))
        try:
            write_test_image(image, tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_filenames(tmp_path) == []


_CRASHING_WRITER_SCRIPT = """
import itertools, os, pathlib, sys
from support.images import make_texture, make_tiled_image, write_test_image
from panoweave.output import tile_store
tile_store.TILES_PER_COMMIT, counter = 4, itertools.count()
image = make_tiled_image(make_texture(12000, 40), on_tile=lambda box: next(counter) < 20 or os._exit(9))
write_test_image(image, pathlib.Path(sys.argv[1]), jobs=1)
"""


@pytest.mark.parametrize(("quality", "should_resume"), [(92, True), (80, False)])
def test_killed_render_resumes_only_with_identical_options(tmp_path, quality, should_resume):
    path, rendered_boxes = tmp_path / "a.ptif", []
    process = subprocess.run([sys.executable, "-c", _CRASHING_WRITER_SCRIPT, path], cwd=Path(__file__).parents[1])
    assert process.returncode == 9
    assert not path.exists()
    (tmp_path / ".a.ptif.0123abcd.part").touch()
    write_test_image(make_tiled_image(make_texture(12000, 40), on_tile=rendered_boxes.append), path, quality=quality)
    assert len(rendered_boxes) <= 12 if should_resume else len(rendered_boxes) == 24
    assert list_filenames(tmp_path) == ["a.ptif"]
    reference_path = write_test_image(make_tiled_image(make_texture(12000, 40)), tmp_path / "b.ptif", quality=quality)
    assert path.read_bytes() == reference_path.read_bytes()


@pytest.mark.parametrize(("is_other_version", "expected_tile_count"), [(False, 0), (True, 6)])
def test_cancelled_render_resumes_only_with_same_version(tmp_path, monkeypatch, is_other_version, expected_tile_count):
    monkeypatch.setattr(tile_store, "MIN_RESUME_TILE_COUNT", 4)
    job, pixels, rendered_boxes = Job(), make_texture(3000, 40), []
    with pytest.raises(CancelledError):
        write_test_image(make_tiled_image(pixels, on_tile=lambda box: job.cancel()), tmp_path / "a.dzi", job)
    if is_other_version:
        monkeypatch.setattr("importlib.metadata.version", lambda name: "0.0.0")
    write_test_image(make_tiled_image(pixels, on_tile=rendered_boxes.append), tmp_path / "a.dzi")
    assert len(rendered_boxes) == expected_tile_count


def test_tile_store_rejects_concurrent_writer(tmp_path):
    def attempt_concurrent_write(box):
        with pytest.raises(PanoweaveError, match="another run is writing it"):
            write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / "a.ptif")

    image = make_tiled_image(make_texture(40, 30), on_tile=attempt_concurrent_write)
    assert write_test_image(image, tmp_path / "a.ptif").exists()


@pytest.mark.skipif(os.name == "nt", reason="requires flock")
@pytest.mark.parametrize("name", ["a.png", "a.ome.zarr", "long" * 20 + ".ptif"])
def test_only_abandoned_temporary_files_are_removed(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(PanoweaveError, match="Another program"), write_atomically(path, force=False) as active_path:
        make_temporary_path(path).write_bytes(b"partial")
        (make_temporary_path(path) / "new").mkdir(parents=True)
        write_test_image(make_tiled_image(make_texture(40, 30)), path)
        assert list_filenames(tmp_path) == [active_path.name, name]
    assert list_filenames(tmp_path) == [name]


@pytest.mark.parametrize("name", [f"a{spec.suffixes[0]}" for spec in FORMATS])
def test_file_created_during_rendering_is_kept(tmp_path, name):
    path = tmp_path / name
    image = make_tiled_image(make_texture(40, 30), on_tile=lambda box: path.write_text("other"))
    with pytest.raises(PanoweaveError, match=r"Another program|did not write it"):
        write_test_image(image, path)
    assert path.read_text() == "other" and list_filenames(tmp_path) == [name]


def test_file_is_written_on_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse_link(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / "a.png")
    assert list_filenames(tmp_path) == ["a.png"] and Image.open(tmp_path / "a.png").size == (40, 30)


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX modes")
@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", 0o600), ("a.png", 0o444), ("a.tif", 0o666), ("a.ome.zarr", 0o700)]
)
def test_replaced_file_keeps_its_mode(tmp_path, name, mode):
    (path := write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / name)).chmod(mode)
    check_path(path, force=True, is_derived=True)
    write_test_image(make_tiled_image(make_texture(30, 40)), path, force=True)
    assert path.stat().st_mode & 0o777 == mode and list_filenames(tmp_path) == [name]


def test_foreign_zarr_directory_is_never_replaced(tmp_path):
    (path := tmp_path / "a.ome.zarr").mkdir()
    (path / ".zattrs").write_text('{"multiscales": []}')
    with pytest.raises(PanoweaveError, match="did not write it"):
        check_path(path, force=True)


@pytest.mark.skipif(os.name == "nt", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("name", ["a.ptif", "a.dzi", "a.html", "a.ome.zarr"])
def test_write_resumes_after_full_disk(tmp_path, monkeypatch, name):
    import resource

    monkeypatch.setattr(tile_store, "TILES_PER_COMMIT", 2)
    pixels, rendered_boxes = np.random.default_rng(0).integers(256, size=(512, 4096), dtype=np.uint8), []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(PanoweaveError, match="repeat the command to resume"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, limits[1]))
        try:
            write_test_image(make_tiled_image(pixels), tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    write_test_image(make_tiled_image(pixels, on_tile=rendered_boxes.append), tmp_path / name)
    assert len(rendered_boxes) in (4, 5) and not list(tmp_path.glob(".*"))


def test_full_disk_while_copying_from_store_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tile_store, "TILES_PER_COMMIT", 2)
    image, path = make_tiled_image(make_texture(1100, 40)), tmp_path / "a.ptif"
    with pytest.raises(PanoweaveError), tile_store.open_tile_store(path, [image], Options()) as store:
        for box in list_tile_boxes(image.canvas.size):
            store.put_tile("image", box, b"pixels")
        with write_atomically(path):
            raise OSError(errno.ENOSPC, "No space left on device")
    assert list_filenames(tmp_path) == [".a.ptif.resume"]
