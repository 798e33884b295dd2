"""Tests of output metadata, verified with exiftool."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import tifffile
from msgspec.structs import replace
from PIL import Image, ImageCms
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.loading import load_inputs
from panoweave.runtime.executor import start_executor
from support.images import make_texture, make_tiled_image, write_test_image

pytestmark = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")

FILENAMES = ["a.jpg", "a.png", "a.tif", "a.ptif", "a.webp", "a.avif"]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PARTIAL_SPHERE_CANVAS = Canvas("equirectangular", 1000 / (2 * np.pi), (149.5, 29.5), (300, 100))


def read_exiftool_tags(*paths):
    return json.loads(subprocess.run(["exiftool", "-j", "-n", *paths], capture_output=True, check=True).stdout)


def load_test_photos(directory):
    with start_executor(1) as executor:
        return load_inputs(directory, executor).photos


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, second in enumerate([30, 10]):
        exif = Image.Exif()
        exif.update({Tag.Model: f"Model {index}", Tag.Artist: "Zoë".encode(), Tag.Copyright: "CC0", Tag.Orientation: 3})
        exif[IFD.Exif] = {
            Tag.DateTimeOriginal: f"2020:01:02 03:04:{second}",
            Tag.BodySerialNumber: "SECRET",
            Tag.MakerNote: b"SECRET",
            Tag.ExposureTime: 0.01,
            Tag.FocalLength: 24.0,
        }
        exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (12.0, 30.0, 0.0), GPS.GPSAltitudeRef: b"\0"}
        Image.fromarray(make_texture(64, 48, seed=index)).save(
            directory / f"{index}.jpg", exif=exif, icc_profile=SRGB_PROFILE
        )
    return load_test_photos(directory)


def test_output_copies_earliest_photo_tags_except_private_ones(tmp_path, photos):
    image = make_tiled_image(make_texture(300, 100), canvas=PARTIAL_SPHERE_CANVAS, photos=photos, is_inpainted=True)
    paths = [write_test_image(image, tmp_path / name) for name in FILENAMES]
    all_tags = {
        "Software": "panoweave",
        "Model": "Model 1",
        "Artist": "Zoë",
        "Copyright": "CC0",
        "ExposureTime": 0.01,
        "DateTimeOriginal": "2020:01:02 03:04:10",
        "GPSLatitude": -12.5,
        "ProfileDescription": "sRGB built-in",
        "ProjectionType": "equirectangular",
        "FullPanoWidthPixels": 1000,
        "FullPanoHeightPixels": 500,
        "CroppedAreaImageWidthPixels": 300,
        "CroppedAreaLeftPixels": 350,
        "CroppedAreaTopPixels": 220,
        "DigitalSourceType": "http://cv.iptc.org/newscodes/digitalsourcetype/compositeSynthetic",
    }
    for path, tags in zip(paths, read_exiftool_tags(*paths), strict=True):
        expected_tags = dict(all_tags)
        if path.suffix == ".ptif":  # exiftool 12 mislabels BigTIFF GPS tags
            with tifffile.TiffFile(path) as file:
                assert file.pages[0].tags["GPSTag"].value["GPSLatitude"] == (12, 1, 30, 1, 0, 1)
            del expected_tags["GPSLatitude"]
        assert {name: tags.get(name) for name in expected_tags} == expected_tags, path
        assert not {"Orientation", "ThumbnailImage", "Warning"} & tags.keys()
        assert b"SECRET" not in path.read_bytes()


def test_stripped_output_and_web_tiles_retain_only_display_metadata(tmp_path, photos):
    image = make_tiled_image(make_texture(300, 100), canvas=PARTIAL_SPHERE_CANVAS, photos=photos)
    paths = [write_test_image(image, tmp_path / name, strip_metadata=True) for name in FILENAMES]
    write_test_image(image, tmp_path / "a.dzi")
    *stripped_tags, tile_tags = read_exiftool_tags(*paths, tmp_path / "a_files/9/0_0.jpg")
    for tags in [*stripped_tags, tile_tags]:
        assert not {"Model", "Artist", "GPSLatitude", "DateTimeOriginal"} & tags.keys()
        assert tags["Software"] == "panoweave" and tags["ProfileDescription"] == "sRGB built-in"
    assert all(tags["FullPanoWidthPixels"] == 1000 for tags in stripped_tags)


@pytest.mark.parametrize(
    "tiff_options",
    [
        {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"},
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm"}},
    ],
)
def test_planar_mosaic_preserves_physical_pixel_size(tmp_path, tiff_options):
    tifffile.imwrite(tmp_path / "tile.tif", make_texture(64, 48, np.uint16, 1), **tiff_options)
    pixels = make_texture(300, 100, np.uint16, 1)
    image = make_tiled_image(pixels, photos=load_test_photos(tmp_path), motion="translation")
    image = replace(image, canvas=replace(image.canvas, focal=50.0))  # half resolution: 1 µm per pixel
    paths = [write_test_image(image, tmp_path / name) for name in ["a.tif", "a.jpg", "a.png"]]
    tiff, jpeg, png = read_exiftool_tags(*paths)
    assert [tiff["XResolution"], jpeg["YResolution"], png["PixelsPerUnitX"]] == pytest.approx([25400, 25400, 1e6])
    ome_xml = tifffile.tiffcomment(write_test_image(image, tmp_path / "a.ome.tif"))
    ome_pixels = tifffile.xml2dict(ome_xml)["OME"]["Image"]["Pixels"]
    assert [ome_pixels["PhysicalSizeX"], ome_pixels["PhysicalSizeY"]] == pytest.approx([1, 1])


@pytest.mark.parametrize("strip_metadata", [False, True])
def test_required_exif_tags_and_inpainting_mark_are_present(tmp_path, photos, strip_metadata):
    image = make_tiled_image(make_texture(300, 100), photos=photos, is_inpainted=True)
    paths = [
        write_test_image(image, tmp_path / name, strip_metadata=strip_metadata) for name in ["a.jpg", "a.tif", "a.psd"]
    ]
    result = subprocess.run(
        ["exiftool", "-validate", "-warning", "-a", *paths], capture_output=True, text=True, check=True
    )
    assert "Validate" in result.stdout and "Missing" not in result.stdout and "Non-standard" not in result.stdout
    paths += [write_test_image(image, tmp_path / name, strip_metadata=strip_metadata) for name in ["a.exr", "a.hdr"]]
    assert all(b"compositeSynthetic" in path.read_bytes() for path in paths)


def test_heading_is_that_of_the_view_center_and_is_stripped_with_the_location(tmp_path):
    for index, direction in enumerate([340.0, 10.0, 40.0, 200.0]):  # the last is a compass error
        exif = Image.Exif()
        exif[Tag.Artist], exif[IFD.GPSInfo] = "Author", {GPS.GPSImgDirection: direction}
        Image.fromarray(make_texture(64, 48, seed=index)).save(tmp_path / f"{index}.jpg", exif=exif)
    canvas = replace(PARTIAL_SPHERE_CANVAS, view=(-15, 0, 0))
    image = make_tiled_image(make_texture(300, 100), canvas=canvas, photos=load_test_photos(tmp_path))
    cameras = [Camera(image.alignment.cameras[0].lens, build_rotation(yaw, 0, 0)) for yaw in (-30, 0, 30, 60)]
    image = replace(image, alignment=replace(image.alignment, cameras=cameras))
    tags, stripped_tags = read_exiftool_tags(
        write_test_image(image, tmp_path / "a.jpg"), write_test_image(image, tmp_path / "b.jpg", strip_location=True)
    )
    assert tags["PoseHeadingDegrees"] == 355
    assert stripped_tags["Artist"] == "Author" and not [
        name for name in stripped_tags if "GPS" in name or "Pose" in name
    ]
