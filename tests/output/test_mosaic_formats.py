"""Tests of what the files of a mosaic record: value ranges, color, planes, layers and location."""

import io
import json

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from msgspec.structs import replace
from PIL import Image, ImageCms
from PIL.ExifTags import GPS, IFD

from panoweave import Panorama
from panoweave import simulation as sim
from panoweave.cli.main import main
from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.loading import load_inputs
from panoweave.model.alignment import Alignment
from panoweave.options import Options
from panoweave.output.georeference import compute_georeference, rotate_north_up
from support.images import make_texture
from support.panoramas import LENS, make_mosaic, make_panorama

TILE_WIDTH, TILE_STEP = 360, 240
P3_PRIMARIES = {"whitepoint": (0.3127, 0.329, 1), "primaries": (0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1)}


def split_tiles(scene):
    """Return two tiles of `scene`, whose last axis is x."""
    return [scene[..., left : left + TILE_WIDTH] for left in (0, TILE_STEP)]


def load_mosaic(directory, executor, **options):
    photos = load_inputs(directory, executor).photos
    lens = Lens(photos[0].size, 1000.0)
    cameras = [Camera(lens, np.array([[1, 0, x / 1000], [0, 1, 0], [0, 0, 1]])) for x in (0, TILE_STEP)]
    return Panorama(Alignment(photos, cameras, "translation"), Options(exposure="off", **options))


def make_planes(*plane_shape):
    planes = [make_texture(600, 90, np.uint16, 1, seed) for seed in range(np.prod(plane_shape, dtype=int))]
    return np.reshape(planes, (*plane_shape, 90, 600))


def convert_to_srgb(pixels, profile):
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    return np.asarray(ImageCms.profileToProfile(Image.fromarray(pixels), source, ImageCms.createProfile("sRGB")), float)


@pytest.mark.parametrize(("low", "high"), [(100, 3160), (-2000, 900), (0, 3e9), (0, 1e-3)])
def test_png_spans_the_range_of_float_measurements(tmp_path, low, high):
    scene = low + (high - low) * make_texture(600, 90, np.float32, 1)
    make_mosaic(split_tiles(scene), [(0, 0), (TILE_STEP, 0)], exposure="off").write(tmp_path / "a.png")
    lowest = min(0, scene.min())
    expected = (scene - lowest) / (scene.max() - lowest) * 65535
    assert np.abs(cv2.imread(tmp_path / "a.png", cv2.IMREAD_UNCHANGED) - expected).mean() < 2
    assert "represent the values" in Image.open(tmp_path / "a.png").info["Description"]


@pytest.mark.parametrize(("dtype", "gamma", "depth"), [("u1", 2.2, "float"), ("u2", 1.8, "float"), ("f4", 1.0, "16")])
def test_profile_describes_pixels_after_depth_conversion(tmp_path, executor, dtype, gamma, depth):
    profile = imagecodecs.cms_profile("rgb", gamma=gamma, **P3_PRIMARIES)
    scene = make_texture(600, 90, np.float32) * 0.4 + 0.4
    white_level = 1 if dtype == "f4" else np.iinfo(dtype).max
    for index, left in enumerate((0, TILE_STEP)):
        tile = (scene[:, left : left + TILE_WIDTH] * white_level).astype(dtype)
        tifffile.imwrite(tmp_path / f"{index}.tif", tile, photometric="rgb", iccprofile=profile)
    panorama, expected = load_mosaic(tmp_path, executor), convert_to_srgb(np.rint(scene * 255).astype("u1"), profile)
    panorama.write(tmp_path / "a.tif", depth=depth)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        levels = np.rint(file.asarray() / (1 if depth == "float" else 65535) * 255).astype(np.uint8)
        assert np.abs(convert_to_srgb(levels, file.pages[0].iccprofile) - expected).mean() < 1.5
    panorama.write(tmp_path / "a.hdr")
    radiance = imagecodecs.rgbe_decode((tmp_path / "a.hdr").read_bytes())
    assert np.abs(255 * (1.055 * radiance ** (1 / 2.4) - 0.055) - expected).mean() < 1.5


def test_ome_outputs_keep_axes_names_and_sizes(tmp_path, executor):
    scene, names = make_planes(3, 2), ["<nuclei> & µ", "actin"]
    sizes = {"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65, "PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    for index, tile in enumerate(split_tiles(scene)):
        metadata = {"axes": "ZCYX", "Channel": {"Name": names}, **sizes}
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", tile, metadata=metadata, photometric="minisblack")
    panorama = load_mosaic(tmp_path, executor)
    panorama.write(tmp_path / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        planes = file.asarray() if file.series[0].axes == "CZYX" else file.asarray().swapaxes(0, 1)
        ome_pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert np.abs(planes - scene.swapaxes(0, 1).astype(float)).mean() < 1
    assert [channel["Name"] for channel in ome_pixels["Channel"]] == names
    assert [ome_pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.65, 0.65, 2]

    panorama.write(tmp_path / "a.ome.zarr")
    group = pytest.importorskip("zarr").open_group(tmp_path / "a.ome.zarr", mode="r")
    (multiscale,) = group.attrs["multiscales"]
    assert [axis["name"] for axis in multiscale["axes"]] == list("czyx")
    scales = [dataset["coordinateTransformations"][0]["scale"] for dataset in multiscale["datasets"]]
    assert scales == [[1, 2, 0.65, 0.65], [1, 2, 1.3, 1.3]]
    assert [channel["label"] for channel in group.attrs["omero"]["channels"]] == names
    assert np.array_equal(group["0"], planes)
    assert np.abs(group["1"] - planes.reshape(2, 3, 45, 2, 300, 2).mean((3, 5))).max() <= 0.5


@pytest.mark.parametrize("unit", ["microns", "um", "\\u00B5m", "Micrometers"])
def test_channel_files_with_slices_give_two_axes(tmp_path, executor, unit):
    for index, tile in enumerate(split_tiles(make_planes(2, 3))):
        for name, stack in zip(["DAPI", "GFP"], tile, strict=True):
            metadata = {"axes": "ZYX", "unit": unit, "spacing": 1.5}
            tifffile.imwrite(
                tmp_path / f"tile{index}_{name}.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata
            )
    load_mosaic(tmp_path, executor).write(tmp_path / "a.ome.tif")
    pixels = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "a.ome.tif"))["OME"]["Image"]["Pixels"]
    assert [pixels[name] for name in ("SizeC", "SizeZ", "PhysicalSizeX", "PhysicalSizeZ")] == [2, 3, 0.5, 1.5]
    assert np.abs(tifffile.imread(tmp_path / "a.ome.tif") - make_planes(2, 3).astype(float)).mean() < 1


def test_layers_have_one_page_per_channel(tmp_path, executor):
    tiles = split_tiles(make_planes(2))
    for index, tile in enumerate(tiles):
        for name, plane in zip(["DAPI", "GFP"], tile, strict=True):
            tifffile.imwrite(tmp_path / f"tile{index}_{name}.tif", plane)
    load_mosaic(tmp_path, executor).save(project_path := tmp_path / "p.json")
    assert main(["render", str(project_path), "-o", str(tmp_path / "a.tif"), "--layers", str(tmp_path / "layers")]) == 0
    for path, tile in zip(sorted((tmp_path / "layers").iterdir()), tiles, strict=True):
        pages = tifffile.imread(path, key=slice(None))
        assert np.abs(pages[..., 0][pages[..., 1] > 0] - tile.ravel().astype(float)).mean() < 1


@pytest.mark.parametrize(("name", "depth"), [("a.psd", "8"), ("a.psb", "16")])
def test_photoshop_layers_composite_to_the_unblended_image(tmp_path, name, depth):
    psd_tools = pytest.importorskip("psd_tools")
    captures = sim.simulate_captures(sim.generate_row_angles(3), LENS, angle_jitter=2)
    panorama = make_panorama(captures, crop="none", depth=depth)
    panorama.write(tmp_path / name)
    document, white_level = psd_tools.PSDImage.open(tmp_path / name), 2 ** int(depth) - 1
    blended_layer, *layers = document
    assert sorted(layer.name for layer in layers) == [photo.name for photo in panorama.photos]
    labels = panorama.owners()
    for layer in layers:
        mask = np.asarray(layer.mask.topil()) > 0
        assert (labels[layer.top : layer.bottom, layer.left : layer.right][mask] == int(layer.name[-1])).mean() > 0.99
        assert (layer.numpy("shape") > 0).sum() > 1.05 * mask.sum()  # there is content to reveal
    for stored in (blended_layer.numpy(), document.numpy()):
        assert np.array_equal(np.rint(stored[..., :3] * white_level)[labels >= 0], panorama.render()[labels >= 0])
    blended_layer.visible = False
    composite = np.asarray(document.composite(ignore_preview=True, color=0.0, alpha=0.0).convert("RGB"))
    assert np.abs(composite - panorama.render(blend="none") / white_level * 255)[labels >= 0].mean() < 0.6


def test_exr_is_linear_without_a_depth_option(tmp_path):
    open_exr = pytest.importorskip("OpenEXR")
    panorama = make_panorama(sim.simulate_captures(sim.generate_row_angles(2), LENS))
    panorama.write(tmp_path / "a.exr")
    with open_exr.File(str(tmp_path / "a.exr")) as file:
        assert np.array_equal(file.channels()["RGB"].pixels, panorama.render(depth="float").clip(0))


def save_geotagged_photo(path, pixels, latitude, longitude):
    exif = Image.Exif()
    exif[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "NS"[int(latitude < 0)],
        GPS.GPSLatitude: (abs(latitude) // 1, abs(latitude) % 1 * 60, 0.0),
        GPS.GPSLongitudeRef: "EW"[int(longitude < 0)],
        GPS.GPSLongitude: (abs(longitude) // 1, abs(longitude) % 1 * 60, 0.0),
    }
    Image.fromarray(pixels).save(path, exif=exif, quality=95)


@pytest.mark.parametrize(("epsg", "origin", "heading"), [(32633, (400e3, 5800e3), 27), (32719, (350e3, 6300e3), 200)])
def test_geotiff_places_a_marker_at_its_coordinates(tmp_path, capsys, epsg, origin, heading):
    rasterio = pytest.importorskip("rasterio")
    from rasterio.warp import transform

    ground = cv2.resize(make_texture(2800, 2000), (700, 500), interpolation=cv2.INTER_AREA)
    cv2.circle(ground, (520, 140), 5, (255, 0, 255), -1)

    def locate_pixel(x, y):
        offset = 0.2 * complex(x, -y) * np.exp(-1j * np.radians(heading))
        return origin[0] + offset.real, origin[1] + offset.imag

    (photo_directory := tmp_path / "photos").mkdir()
    for index, (left, top) in enumerate((left, top) for top in (0, 200) for left in (0, 170, 340)):
        easting, northing = locate_pixel(left + 179.5, top + 149.5)
        (longitude,), (latitude,) = transform(f"EPSG:{epsg}", "EPSG:4326", [easting + 900 * (index == 4)], [northing])
        save_geotagged_photo(
            photo_directory / f"{index}.jpg", ground[top : top + 300, left : left + 360], latitude, longitude
        )
    assert main(["stitch", str(photo_directory), "--georeference", "-o", str(tmp_path / "map.tif"), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)["panoramas"][0]["georeference"]
    assert record["residual_m"] < 0.1 and record["outliers"] == 1
    with rasterio.open(tmp_path / "map.tif") as dataset:
        assert dataset.crs.to_epsg() == epsg and dataset.overviews(1) and dataset.block_shapes[0] == (512, 512)
        assert dataset.transform[:5] == pytest.approx([0.2, 0, record["origin"][0], 0, -0.2], abs=1e-3)
        red, green, blue = dataset.read([1, 2, 3]).astype(np.float32)
        marker = np.unravel_index(cv2.blur(red + blue - 2 * green, (7, 7)).argmax(), red.shape)
        assert dataset.xy(*marker) == pytest.approx(locate_pixel(520, 140), abs=0.4)


@pytest.mark.parametrize(
    ("tilts", "recorded_focal"),
    [((10, -10, 10), None), ((10, 10, 10), 60.0)],
    ids=["alternating-lines-without-focal", "one-heading-with-focal"],
)
def test_georeference_uses_the_nadir_of_tilted_cameras(tmp_path, executor, tilts, recorded_focal):
    utm, cameras = pytest.importorskip("utm"), []
    for index, (x, y) in enumerate((x, y) for y in (0, 50, 100) for x in (0, 40, 80)):
        save_geotagged_photo(
            tmp_path / f"{index}.jpg", make_texture(64, 48, seed=index), *utm.to_latlon(5e5 + x, 5e6 - y, 31, "T")
        )
        pose = np.array([[1, 0, x / 100], [0, 1, y / 100], [0, 0, 1]]) @ build_rotation(tilts[y // 50], 5, 0)
        # The true focal length is 60 pixels, and that of a planar camera's lens is the diagonal.
        cameras.append(Camera(Lens((64, 48), 80.0), build_rotation(0, 0, 70) @ pose @ np.diag([80, 80, 60])))
    photos = load_inputs(tmp_path, executor).photos
    photos = [replace(photo, capture=replace(photo.capture, focal_length=recorded_focal)) for photo in photos]
    alignment = Alignment(photos, cameras, "homography")
    canvas = Canvas("rectilinear", 1000.0, (-0.5, -0.5), (10, 10))
    georeference = compute_georeference(rotate_north_up(alignment), canvas)
    assert (*georeference.origin, georeference.pixel_size) == pytest.approx((5e5, 5e6, 0.1), abs=0.01)
    with pytest.raises(PanoweaveError, match="not north-up"):
        compute_georeference(alignment, canvas)


def test_georeference_without_positions_is_rejected(tmp_path, capsys):
    for index in range(3):
        Image.fromarray(make_texture(64, 48, seed=index)).save(tmp_path / f"{index}.jpg")
    assert main(["stitch", str(tmp_path), "--georeference", "-o", str(tmp_path / "map.tif")]) == 1
    assert "distinct GPS positions" in capsys.readouterr().err


def test_georeference_rejects_contradicting_options(tmp_path):
    with pytest.raises(PanoweaveError, match="boundary_warp"):
        Options(georeference=True, boundary_warp=0.5)
    mosaic = make_mosaic(split_tiles(make_planes()), [(0, 0), (TILE_STEP, 0)], georeference=True)
    with pytest.raises(PanoweaveError, match="strip_location"):
        mosaic.write(tmp_path / "map.tif", strip_location=True)
