"""Tests that each output format stores the given pixels."""

import io
import json
import math
import uuid
import xml.etree.ElementTree as ET
from operator import attrgetter

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.canvas import Canvas
from panoweave.output import pyramid, strips
from panoweave.output.paths import is_panoweave_output
from panoweave.output.registry import FORMATS, check_format
from panoweave.output.writers import tiff
from panoweave.output.writers.jpeg import encode_image
from support.images import make_texture, make_tiled_image, write_test_image

FILENAMES = ["a.jpg", "a.png", "a.tif", "a.ptif", "a.ome.tif", "a.webp", "a.avif", "a.dzi", "a.cube.json"]
FILENAMES += ["a.psd", "a.exr", "a.hdr"]


def compute_mean_absolute_error(a, b):
    return np.abs(np.asarray(a, float) - b).mean()


def add_transparent_hole(pixels):
    alpha = np.full(pixels.shape[:2], 255, np.uint8)
    alpha[101:300, 451:600] = pixels[101:300, 451:600] = 0
    return pixels, alpha


def read_directory_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", [suffix for spec in FORMATS for suffix in spec.suffixes])
def test_every_registered_suffix_is_written(tmp_path, suffix):
    assert is_panoweave_output(write_test_image(make_tiled_image(make_texture(40, 30)), tmp_path / f"a{suffix}"))


@pytest.mark.parametrize(
    "spec",
    [spec for spec in FORMATS if spec.name in ("JPEG", "PNG", "TIFF", "WebP", "AVIF", "PSD")],
    ids=attrgetter("name"),
)
def test_supports_alpha_matches_written_file(tmp_path, spec):
    image = make_tiled_image(*add_transparent_hole(make_texture(480, 120)))
    with Image.open(write_test_image(image, tmp_path / f"a{spec.suffixes[0]}")) as decoded:
        assert decoded.mode == ("RGBA" if spec.supports_alpha else "RGB")


def test_ome_uuid_is_derived_from_canvas_and_photo_fingerprints(tmp_path):
    image = make_tiled_image(make_texture(41, 31))
    hashed_text = (
        "(Canvas(projection='rectilinear', focal=100.0, centre=(20.0, 15.0), size=(41, 31), view=(0.0, 0.0, 0.0)), "
        f"[{image.alignment.photos[0].fingerprint!r}])"
    )
    ome_xml = tifffile.tiffcomment(write_test_image(image, tmp_path / "a.ome.tif"))
    assert ET.fromstring(ome_xml).get("UUID") == uuid.uuid5(uuid.NAMESPACE_OID, hashed_text).urn


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("size", [(3, 2), (2100, 1027), (40_000, 150)])
def test_concatenated_jpeg_strips_match_single_pass_encoding(tmp_path, size, channel_count):
    pixels = make_texture(*size, channel_count=channel_count)
    actual = Image.open(write_test_image(make_tiled_image(pixels), tmp_path / "a.jpg"))
    assert np.array_equal(actual, Image.open(io.BytesIO(encode_image(pixels, 92))))


@pytest.mark.parametrize("name", FILENAMES)
def test_output_bytes_are_independent_of_jobs_and_memory(tmp_path, monkeypatch, name):
    image = make_tiled_image(*add_transparent_hole(make_texture(1100, 600)))
    serial_directory, parallel_directory = tmp_path / "serial", tmp_path / "parallel"
    serial_directory.mkdir(), parallel_directory.mkdir()
    write_test_image(image, serial_directory / name, jobs=1)
    monkeypatch.setattr(strips, "MEMORY_BUDGET_DIVISOR", 256)  # only the shorter tile row fits in memory
    write_test_image(image, parallel_directory / name, jobs=3, memory="256M")
    assert read_directory_files(serial_directory) == read_directory_files(parallel_directory)
    assert [path.name for path in serial_directory.iterdir() if not path.is_dir()] == [name]
    assert is_panoweave_output(serial_directory / name)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_is_lossless_with_alpha_for_uncovered_pixels(tmp_path, dtype, channel_count):
    pixels, alpha = add_transparent_hole(make_texture(700, 1100, dtype, channel_count))
    decoded = cv2.imread(write_test_image(make_tiled_image(pixels, alpha), tmp_path / "a.png"), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(decoded[..., 2::-1] if channel_count == 3 else decoded[..., 0], pixels)
    assert np.array_equal(decoded[..., 3], (alpha > 0) * np.iinfo(dtype).max)
    opaque_path = write_test_image(make_tiled_image(pixels), tmp_path / "b.png")
    assert cv2.imread(opaque_path, cv2.IMREAD_UNCHANGED).shape == pixels.shape


@pytest.mark.parametrize("name", ["a.tif", "a.btf", "a.ptif"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_tiff_is_lossless(tmp_path, dtype, channel_count, name):
    pixels, alpha = add_transparent_hole(make_texture(700, 530, dtype, channel_count))
    path = write_test_image(make_tiled_image(pixels, alpha), tmp_path / name)
    decoded = tifffile.imread(path, key=0)
    if channel_count == 1 and dtype != np.uint8:
        assert np.array_equal(cv2.imread(path, cv2.IMREAD_UNCHANGED), pixels)
    else:
        assert np.array_equal(decoded[..., :-1].squeeze(), pixels) and np.array_equal(decoded[..., -1] > 0, alpha > 0)
    assert decoded.dtype == dtype and is_panoweave_output(path)


def test_linear_radiance_is_gamma_encoded_for_integer_formats(tmp_path):
    image = make_tiled_image(np.full((40, 40, 3), 0.5**2.2, np.float32))
    assert compute_mean_absolute_error(Image.open(write_test_image(image, tmp_path / "a.jpg")), 127.5) < 1
    decoded = cv2.imread(write_test_image(image, tmp_path / "a.png"), cv2.IMREAD_UNCHANGED)
    assert compute_mean_absolute_error(decoded, 32767.5) < 4


@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_compression_writes_a_pyramid(tmp_path, channel_count):
    pixels = make_texture(33_001, 60, channel_count=channel_count)
    with Image.open(write_test_image(make_tiled_image(pixels), tmp_path / "a.tif", tiff_compression="jpeg")) as image:
        assert image.info["compression"] == "jpeg" and image.n_frames == 8
        assert compute_mean_absolute_error(image, pixels) < 3
        image.seek(1)
        assert image.size == (16_501, 30)
        assert compute_mean_absolute_error(np.asarray(image)[:, :-1], cv2.resize(pixels[:, :-1], (16_500, 30))) < 5


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.ome.btf"])
def test_large_tiff_is_a_lossless_pyramid(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tiff, "MAX_STRIP_TIFF_PIXEL_COUNT", 10_000)
    pixels = make_texture(1100, 60)
    with tifffile.TiffFile(write_test_image(make_tiled_image(pixels), tmp_path / name)) as file:
        assert np.array_equal(file.asarray(), pixels) and len(file.series[0].levels) == 3
        assert file.is_ome == (".ome" in name)


def test_jpeg_compression_of_16_bit_tiff_is_rejected(tmp_path):
    with pytest.raises(PanoweaveError, match="requires 8 bits"):
        write_test_image(make_tiled_image(make_texture(40, 30, np.uint16)), tmp_path / "a.tif", tiff_compression="jpeg")


def test_planes_of_different_depths_keep_their_values(tmp_path):
    planes = [make_texture(40, 30, dtype, 1) for dtype in (np.uint8, np.uint16)]
    assert np.array_equal(
        tifffile.imread(write_test_image(list(map(make_tiled_image, planes)), tmp_path / "a.ome.tif")), planes
    )


@pytest.mark.parametrize(("dtype", "compression"), [("uint8", "jpeg"), ("uint16", "deflate"), ("float32", "deflate")])
def test_pyramid_is_the_same_when_reduced_from_the_store(tmp_path, monkeypatch, dtype, compression):
    alpha = np.full((1031, 2101), 255, np.uint8)
    alpha[501:, 999:] = 0
    image = make_tiled_image(cv2.copyTo(make_texture(2101, 1031), alpha).astype(dtype), alpha)
    path = write_test_image(image, tmp_path / "a.ptif", tiff_compression=compression)
    monkeypatch.setattr(pyramid, "MAX_PENDING_BYTES", 0)
    assert write_test_image(image, tmp_path / "b.ptif", tiff_compression=compression).read_bytes() == path.read_bytes()


def test_lossless_pyramid_decodes_no_tile(tmp_path, monkeypatch):
    monkeypatch.delattr(pyramid.DeflateCodec, "decode")
    with tifffile.TiffFile(write_test_image(make_tiled_image(make_texture(2101, 1031)), tmp_path / "a.ptif")) as file:
        assert [page.shape[:2] for page in file.pages] == [(1031, 2101), (516, 1051), (258, 526), (129, 263)]


def test_pyramid_levels_have_no_dark_fringe(tmp_path):
    image = make_tiled_image(*add_transparent_hole(np.full((600, 700, 3), 50_000, np.uint16)))
    half_resolution = tifffile.imread(write_test_image(image, tmp_path / "a.ptif"), key=1)
    assert set(np.unique(half_resolution[..., 3])) == {0, 65535}
    assert np.abs(half_resolution[half_resolution[..., 3] > 0][:, :3].astype(int) - 50_000).max() <= 2


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_multiple_planes_are_written_to_single_tiff(tmp_path, name):
    planes = [make_texture(1100, 300, np.uint16, 1, seed) for seed in range(3)]
    with tifffile.TiffFile(write_test_image([make_tiled_image(plane) for plane in planes], tmp_path / name)) as file:
        assert np.array_equal(file.series[0].asarray(), planes)
        if name == "a.ome.tif":
            assert file.is_ome and file.is_bigtiff
            assert [level.shape for level in file.series[0].levels] == [(3, 300, 1100), (3, 150, 550), (3, 75, 275)]
    with pytest.raises(PanoweaveError, match="3 planes, and the PNG format supports one"):
        write_test_image([make_tiled_image(plane) for plane in planes], tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.webp", "a.avif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_webp_and_avif_preserve_pixels_and_alpha_within_tolerance(tmp_path, name, channel_count):
    pixels, alpha = add_transparent_hole(make_texture(640, 320, np.uint16, channel_count))
    decoded = np.asarray(Image.open(write_test_image(make_tiled_image(pixels, alpha), tmp_path / name)).convert("RGBA"))
    assert compute_mean_absolute_error(decoded[..., :channel_count].squeeze()[alpha > 0], pixels[alpha > 0] / 257) < 3
    assert compute_mean_absolute_error(decoded[..., 3], alpha) < 0.1


def test_deep_zoom_pyramid_has_expected_levels_and_tile_overlap(tmp_path):
    pixels = make_texture(2600, 515)
    descriptor = ET.parse(write_test_image(make_tiled_image(pixels), tmp_path / "a.dzi")).getroot()
    assert descriptor[0].attrib == {"Width": "2600", "Height": "515"}
    tile_size, overlap = int(descriptor.get("TileSize")), int(descriptor.get("Overlap"))
    for level in range(13):
        width, height = (math.ceil(length / 2 ** (12 - level)) for length in (2600, 515))
        tile_paths = list((tmp_path / "a_files" / str(level)).iterdir())
        assert len(tile_paths) == math.ceil(width / tile_size) * math.ceil(height / tile_size)
        for tile_path in tile_paths:
            x, y = (
                slice(max(0, int(n) * tile_size - overlap), (int(n) + 1) * tile_size + overlap)
                for n in tile_path.stem.split("_")
            )
            assert Image.open(tile_path).size == (len(range(width)[x]), len(range(height)[y]))
            assert level < 12 or compute_mean_absolute_error(Image.open(tile_path), pixels[y, x]) < 3


def test_cubemap_faces_have_correct_orientation(tmp_path):
    def compute_ray_color(rays):
        return 128 + 100 * np.sin(6 * rays / np.linalg.norm(rays, axis=-1, keepdims=True))

    canvas = Canvas("equirectangular", 2200 / (2 * np.pi), (1099.5, 549.5), (2200, 1100))
    canvas_rays = canvas.unproject_pixels(np.arange(2200), np.arange(1100)[:, None])
    image = make_tiled_image(compute_ray_color(canvas_rays).round().astype(np.uint8), canvas=canvas)
    settings = json.loads(write_test_image(image, tmp_path / "a.cube.json").read_text())["multiRes"]
    face_size = settings["cubeResolution"]
    assert settings["maxLevel"] == 2 and abs(face_size - 2200 / np.pi) < 2
    u, v = np.meshgrid(*[(np.arange(face_size) + 0.5) / face_size * 2 - 1] * 2)
    ones = np.ones_like(u)
    faces = {"f": (u, v, ones), "b": (-u, v, -ones), "r": (ones, v, -u), "l": (-ones, v, u), "u": (u, -ones, v)}
    for face, rays in (faces | {"d": (u, ones, -v)}).items():
        tile_directory = tmp_path / settings["basePath"]
        rows = [
            np.hstack([Image.open(tile_directory / f"2/{face}{row}_{column}.jpg") for column in (0, 1)])
            for row in (0, 1)
        ]
        error = np.abs(np.vstack(rows) - compute_ray_color(np.stack(rays, -1)))
        assert error.mean() < 1.2 and error.max() < 9
        assert Image.open(tile_directory / f"1/{face}0_0.jpg").size == (face_size // 2, face_size // 2)


def test_partial_cubemap_omits_empty_tiles_and_limits_yaw(tmp_path):
    canvas = Canvas("cylindrical", 400, (199.5, 99.5), (400, 200), view=(70, 0, 0))
    image = make_tiled_image(make_texture(400, 200), canvas=canvas)
    settings = json.loads(write_test_image(image, tmp_path / "a.cube.json").read_text())
    assert settings["maxYaw"] == pytest.approx(np.degrees(0.5), abs=0.01)
    assert {path.name[0] for path in tmp_path.rglob("*.jpg")} == {"f"}
    with pytest.raises(PanoweaveError, match="planar mosaic"):
        write_test_image(make_tiled_image(make_texture(400, 200), motion="affine"), tmp_path / "b.cube.json")


def test_unsupported_suffix_and_oversized_output_are_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"Use \.jpg"):
        check_format(tmp_path / "a.gif")
    with pytest.raises(PanoweaveError, match=r"65,500 pixels per side\. Write a \.tif .* --width 65500"):
        check_format(tmp_path / "A.JPG", (65_501, 10))
    with pytest.raises(PanoweaveError, match="--width 8191"):
        check_format(tmp_path / "a.webp", (10_000, 20_000))
