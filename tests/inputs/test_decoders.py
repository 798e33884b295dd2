"""Tests that each input format decodes to the saved pixels and that invalid files report a reason."""

import io
import struct
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from panoweave.imaging.raster import convert_pixels
from panoweave.inputs.color import unify_colors
from panoweave.inputs.decoders.base import DecodeError
from panoweave.inputs.decoders.registry import read_header
from support.inputs import COLOR_IMAGE, GRAY_IMAGE, load_input_set, make_swapped_icc_profile

SAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared" / "samples"
UINT16_IMAGE = np.random.default_rng(1).integers(0, 65536, COLOR_IMAGE.shape, np.uint16)


def load_single_photo(path):
    input_set = load_input_set(path)
    assert not input_set.excluded_photos
    return input_set.photos[0]


def compute_mean_absolute_error(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).mean()


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("é ü 写真.JPG", "RGB", {"progressive": True, "quality": 95}, 2),
        ("a.jpg", "CMYK", {"quality": 95}, 2),
        ("a.jpg", "L", {"quality": 95}, 1),
        ("a.png", "P", {}, 4),
        ("a.png", "LA", {}, 0),
        ("a.png", "RGBA", {}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.avif", "RGB", {"quality": 90}, 3),
        ("a.bmp", "RGB", {}, 0),
        ("a.TIF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.tif", "LA", {"compression": "tiff_lzw"}, 0),
        ("a.tif", "P", {}, 4),
        ("a.tif", "CMYK", {}, 0),
        ("misnamed.jpg", "RGB", {"format": "PNG"}, 0),
    ],
)
def test_8_bit_formats_decode_within_tolerance(tmp_path, name, mode, options, tolerance):
    pixels = GRAY_IMAGE if mode[0] == "L" else COLOR_IMAGE
    image = Image.fromarray(pixels).convert(mode, palette=Image.Palette.ADAPTIVE)
    if mode[-1] == "A":
        image.putalpha(Image.fromarray(np.where(np.indices(GRAY_IMAGE.shape)[1] < 90, 255, 0).astype(np.uint8)))
    image.save(tmp_path / name, **options)
    raster = load_single_photo(tmp_path).read_raster()
    assert compute_mean_absolute_error(raster.pixels[:, :90], pixels[:, :90]) <= tolerance
    assert raster.alpha[9, [89, 90]].tolist() == [255, 0] if mode[-1] == "A" else raster.alpha is None


@pytest.mark.parametrize(
    "pixels",
    [UINT16_IMAGE, UINT16_IMAGE[..., 0], UINT16_IMAGE / np.float32(999), (UINT16_IMAGE[..., 0] / 99).astype("f2")],
)
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "tile": (32, 32), "byteorder": ">", "bigtiff": True}])
def test_high_bit_depth_tiff_decodes_losslessly(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb" if pixels.ndim == 3 else None, **options)
    assert np.array_equal(load_single_photo(tmp_path).read_raster().pixels, pixels)


def test_16_bit_png_lzw_and_planar_tiff_decode_losslessly(tmp_path):
    cv2.imwrite(tmp_path / "a.png", UINT16_IMAGE[..., ::-1])
    cv2.imwrite(tmp_path / "lzw.tif", UINT16_IMAGE[..., ::-1])
    tifffile.imwrite(
        tmp_path / "planar.tif", np.moveaxis(UINT16_IMAGE, 2, 0), photometric="rgb", planarconfig="separate"
    )
    photos = load_input_set(tmp_path).photos
    assert [np.array_equal(photo.read_raster().pixels, UINT16_IMAGE) for photo in photos] == [True] * 3


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_high_bit_depth_avif_scales_to_16_bits(tmp_path, bit_depth):
    pixels = np.rint(COLOR_IMAGE[..., ::-1] * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    cv2.imwrite(tmp_path / "a.avif", pixels, [cv2.IMWRITE_AVIF_DEPTH, bit_depth, cv2.IMWRITE_AVIF_QUALITY, 95])
    assert compute_mean_absolute_error(load_single_photo(tmp_path).read_raster().pixels / 257, COLOR_IMAGE) < 3


@pytest.mark.parametrize("orientation_code", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif", "a.tif", "lzw.tif"])
def test_decoder_applies_exif_orientation(tmp_path, orientation_code, name):
    image = Image.fromarray(COLOR_IMAGE)
    exif = image.getexif()
    exif[0x0112] = orientation_code
    expected = np.array(ImageOps.exif_transpose(image))
    image.save(tmp_path / name, exif=exif, **({"compression": "tiff_lzw"} if name == "lzw.tif" else {}))
    photo = load_single_photo(tmp_path)
    assert photo.orientation == orientation_code and photo.size == expected.shape[1::-1]
    assert compute_mean_absolute_error(photo.read_raster().pixels, expected) < 5
    samples = photo.read_raster(0.25).sample_points(np.array([[[20.0, 30.0], [50.0, 61.0]]]))
    assert compute_mean_absolute_error(samples[0], expected[[30, 61], [20, 50]]) < 8


@pytest.mark.parametrize("layout", [{}, {"planarconfig": "contig"}, {"planarconfig": "separate"}, {"imagej": True}])
def test_tiff_decoder_preserves_all_planes(tmp_path, layout):
    planes = np.stack([np.zeros_like(UINT16_IMAGE[..., 0]), *np.moveaxis(UINT16_IMAGE, 2, 0), UINT16_IMAGE[::-1, :, 0]])
    stored = np.moveaxis(planes, 0, 2) if layout.get("planarconfig") == "contig" else planes
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **layout)
    photo = load_single_photo(tmp_path)
    assert np.array_equal([plane.decode_raster(1).pixels for plane in photo.planes], planes)
    assert compute_mean_absolute_error(photo.read_raster().pixels, planes.mean(0)) < 0.5


def test_tiff_decoder_ignores_thumbnail_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(COLOR_IMAGE)
        file.write(cv2.resize(COLOR_IMAGE, (256, 190)), subfiletype=1)
    assert (load_single_photo(tmp_path).size, load_single_photo(tmp_path).planes) == ((101, 75), ())


def test_mixed_icc_profiles_convert_to_one_profile(tmp_path):
    srgb, swapped = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), make_swapped_icc_profile()
    upsampled = cv2.resize(COLOR_IMAGE.astype(np.uint16) * 257, (202, 150))
    Image.fromarray(COLOR_IMAGE).save(tmp_path / "1.png", icc_profile=srgb)
    Image.fromarray(COLOR_IMAGE[..., [1, 0, 2]]).save(tmp_path / "2.png", icc_profile=swapped)
    tifffile.imwrite(tmp_path / "3.tif", upsampled[..., [1, 0, 2]], iccprofile=swapped)
    tifffile.imwrite(tmp_path / "4.tif", UINT16_IMAGE)
    radiance = convert_pixels(upsampled, np.float32, 3) * 3
    tifffile.imwrite(tmp_path / "5.tif", radiance[..., [1, 0, 2]], photometric="rgb", iccprofile=swapped)
    for name in ("6.png", "7.png", "8.png"):
        Image.fromarray(COLOR_IMAGE).save(tmp_path / name, icc_profile=srgb)
    photos = unify_colors(load_input_set(tmp_path).photos)
    assert {photo.icc_profile for photo in photos} == {srgb}
    pixels = [photo.read_raster().pixels for photo in photos]
    assert compute_mean_absolute_error(pixels[1], COLOR_IMAGE) < 0.5
    assert compute_mean_absolute_error(pixels[2], upsampled) < 30
    assert np.array_equal(pixels[3], UINT16_IMAGE)
    assert compute_mean_absolute_error(pixels[4], radiance) < 0.01


def write_dng(path, raw_value, as_shot_neutral):
    tags = [(50706, "B", 4, (1, 4, 0, 0)), (33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    tags += [(50717, "I", 1, 4095), (50728, "2I", 3, [n for value in as_shot_neutral for n in (value, 100)])]
    tifffile.imwrite(path, np.full((64, 96), raw_value, np.uint16), photometric="cfa", extratags=tags, metadata=None)


def test_raw_files_share_white_balance_without_auto_brightness(tmp_path):
    pytest.importorskip("rawpy")
    write_dng(tmp_path / "1.DNG", 400, (50, 100, 70))
    write_dng(tmp_path / "2.DNG", 400, (90, 100, 40))
    write_dng(tmp_path / "3.DNG", 100, (50, 100, 70))
    first, second, dark = (photo.read_raster().pixels for photo in unify_colors(load_input_set(tmp_path).photos))
    assert first.dtype == np.uint16 and np.array_equal(first, second)
    assert first[30, 40, 0] > first[30, 40, 2] > first[30, 40, 1] > 1.8 * dark[30, 40, 1]
    half_size = load_single_photo(tmp_path / "1.DNG").read_raster(0.5).pixels
    assert compute_mean_absolute_error(half_size[9], first[18, ::2]) < 100


@pytest.mark.parametrize("raw_value", [20, 160, 2600])
def test_raw_values_convert_to_proportional_floats(tmp_path, raw_value):
    pytest.importorskip("rawpy")
    write_dng(tmp_path / "1.DNG", raw_value, (100, 100, 100))
    for source in (tmp_path, (tmp_path / "1.DNG").read_bytes()):
        linear_pixels = convert_pixels(load_single_photo(source).read_raster().pixels, np.float32, 3)
        assert linear_pixels[30, 40, 1] == pytest.approx(raw_value / 4095, rel=0.01)


@pytest.mark.skipif(not SAMPLE_DIRECTORY.is_dir(), reason="needs the samples")
def test_heic_orientation_is_applied_once():
    pytest.importorskip("pillow_heif")
    photo = load_single_photo(SAMPLE_DIRECTORY / "turned.heic")
    assert photo.size == (3024, 4032) == photo.read_raster().size and photo.capture.focal_length and photo.icc_profile


@pytest.mark.parametrize(("name", "module", "extra"), [("a.HEIC", "pillow_heif", "heif"), ("a.nef", "rawpy", "raw")])
def test_missing_decoder_reports_required_extra(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(60))
    assert f"requires the `{extra}` extra" in load_input_set(tmp_path).excluded_photos[0].reason


def encode_test_image(format, pixels=COLOR_IMAGE, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def make_tiff_with_header_width(width):
    width_tag = struct.pack("<HHI", 256, 4, 1)
    return encode_test_image("TIFF").replace(width_tag + struct.pack("<I", 101), width_tag + struct.pack("<I", width))


def read_failure_reason(path):
    """Return the reason why the file is rejected, by its header or during decoding; None if it decodes."""
    input_set = load_input_set(path)
    if input_set.excluded_photos:
        return input_set.excluded_photos[0].reason
    (photo,) = input_set.photos
    try:
        assert photo.read_raster().size == photo.size == read_header(path).source.size
    except DecodeError as error:
        assert path.name in str(error)
        return error.reason
    return None


def make_jpeg_with_header_size(width, height):
    return encode_test_image("JPEG").replace(struct.pack(">HH", 75, 101), struct.pack(">HH", height, width), 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an image"),
        (encode_test_image("JPEG")[:-200], "truncated"),
        (encode_test_image("PNG")[:-2000], "truncated"),
        (encode_test_image("TIFF")[:-2000], "too short"),
        (make_tiff_with_header_width(999), "too short"),
        (make_jpeg_with_header_size(20000, 20000), "too short"),
        (make_jpeg_with_header_size(101, 150), "truncated"),
        (encode_test_image("PNG", np.zeros((16, 40000), np.uint8)), "32,766"),
        (encode_test_image("PNG", GRAY_IMAGE[:8]), "16 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_reports_failure_reason(tmp_path, data, message):
    (tmp_path / "a.jpg").write_bytes(data)
    assert message in read_failure_reason(tmp_path / "a.jpg")


def test_jpeg_decoder_accepts_extraneous_bytes(tmp_path):
    valid_jpeg = encode_test_image("JPEG")
    (tmp_path / "a.jpg").write_bytes(valid_jpeg)
    expected = load_single_photo(tmp_path).read_raster().pixels
    (tmp_path / "a.jpg").write_bytes(valid_jpeg.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1))
    assert (load_single_photo(tmp_path).read_raster().pixels == expected).all()


def test_jpeg_gray_border_is_not_treated_as_truncation(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_test_image("JPEG", np.pad(GRAY_IMAGE, (0, 60), constant_values=128)))
    assert load_single_photo(tmp_path).read_raster().pixels[-1, -1] == 128


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.*")  # pytest resets the filter that the import installs
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP"]),
    st.dictionaries(st.integers(0, 199), st.integers(0, 255), max_size=3),
)
def test_fuzzed_header_decodes_or_reports_reason(tmp_path_factory, format, mutations):
    path, data = tmp_path_factory.getbasetemp() / "damaged.jpg", bytearray(encode_test_image(format))
    path.write_bytes(data)
    assert read_failure_reason(path) is None
    for offset, value in mutations.items():
        data[offset] = value
    path.write_bytes(data)
    assert read_failure_reason(path) != ""
