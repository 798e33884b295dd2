"""Tests of microscope files: series, wells, channels, cycles and measured fields."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from msgspec.structs import replace

import panoweave
from panoweave.cli.main import main
from panoweave.simulation.slide import PIXEL_SIZE_MICROMETERS, SimulatedSlide

SLIDE = SimulatedSlide((3, 2), (160, 128), overlap=0.2, stage_error=3, area_per_nucleus=300)
SAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared" / "samples"


def compute_max_error(panorama, true_positions):
    differences = [panorama.to_canvas(index, (0, 0)) for index in range(len(panorama.photos))] - true_positions
    return np.abs(differences - differences.mean(0)).max()


def create_metadata(position, channel_names, axes="CYX", plane_count=None, unit=("µm", 1)):
    x, y = (np.array(position) * PIXEL_SIZE_MICROMETERS / unit[1]).tolist()
    plane = {"PositionX": x, "PositionY": y, "PositionXUnit": unit[0], "PositionYUnit": unit[0]}
    return {
        "axes": axes,
        "PhysicalSizeX": PIXEL_SIZE_MICROMETERS,
        "PhysicalSizeY": PIXEL_SIZE_MICROMETERS,
        "Channel": {"Name": channel_names},
        "Plane": {name: [value] * (plane_count or len(channel_names)) for name, value in plane.items()},
    }


def read_ome_pixels(path):
    with tifffile.TiffFile(path) as file:
        return tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"], file.asarray()


def test_series_form_one_mosaic_whose_project_renders_the_same(tmp_path):
    SLIDE.write_ome_tiff(tmp_path / "slide.ome.tif")
    (panorama,) = panoweave.align(tmp_path / "slide.ome.tif", jobs=1).panoramas
    assert compute_max_error(panorama, SLIDE.true_positions) < 0.1
    assert panorama.photos[4].name.endswith("slide.ome.tif#4")
    panorama.write(tmp_path / "out.ome.tif")
    pixels, image = read_ome_pixels(tmp_path / "out.ome.tif")
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "Actin"]
    assert pixels["PhysicalSizeX"] == PIXEL_SIZE_MICROMETERS
    panorama.save(tmp_path / "project.json")
    assert np.array_equal(panoweave.Panorama.load(tmp_path / "project.json").render(), image)


def test_directory_of_z_stacks_is_positioned_by_its_metadata(tmp_path):
    order = [4, 0, 5, 2, 1, 3]
    for rank, index in enumerate(order):
        channels = [SLIDE.render_tile(index, channel_index) for channel_index in (0, 1)]
        metadata = create_metadata(SLIDE.stage_positions[index] * (-1, 1), ["a", "b"], "ZCYX", 6, ("mm", 1000))
        stack = np.array([[channel // (z + 1) for channel in channels] for z in range(3)])
        tifffile.imwrite(tmp_path / f"{rank}.ome.tif", stack, photometric="minisblack", metadata=metadata)
    (panorama,) = panoweave.align(tmp_path, jobs=1, channel="B").panoramas
    assert compute_max_error(panorama, SLIDE.true_positions[order]) < 0.1
    panorama.write(tmp_path / "out.ome.tif")
    image = read_ome_pixels(tmp_path / "out.ome.tif")[1]
    assert image.shape[:2] == (3, 2)
    np.testing.assert_allclose(image[0].mean((1, 2)) / image[2].mean((1, 2)), 3, rtol=0.01)


@pytest.mark.parametrize(
    "name_format", ["s{tile}_t{time}_z{z}_ch{channel}.tif", "ch{channel}_z{z}_pos{tile}_time{time}.tif"]
)
def test_one_file_per_plane_keeps_the_axes(name_format, tmp_path):
    slide = replace(SLIDE, stage_error=1.5)
    (tile_directory := tmp_path / "tiles").mkdir()
    for tile, time, z, channel in np.ndindex(6, 2, 3, 2):
        name = name_format.format(tile=tile, time=time, z=z, channel=channel)
        tifffile.imwrite(tile_directory / name, slide.render_tile(tile) + 10000 * time + 2000 * z + 500 * channel)
    (panorama,) = panoweave.align(tile_directory, jobs=1, exposure="off", channel="ch1").panoramas
    assert compute_max_error(panorama, slide.true_positions) < 0.1
    panorama.save(tmp_path / "project.json")
    panoweave.Panorama.load(tmp_path / "project.json").write(tmp_path / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        planes = file.asarray().transpose([file.series[0].axes.index(axis) for axis in "TZCYX"])[..., 50, 50]
        assert 'Name="ch1"' in file.ome_metadata
    expected_offsets = np.tensordot((10000, 2000, 500), np.indices((2, 3, 2)), 1)
    assert planes - planes[0, 0, 0] == pytest.approx(expected_offsets, abs=1)


def test_z_number_that_differs_between_tiles_is_no_stack(tmp_path):
    slide = replace(SLIDE, stage_error=1.5)
    for index, tile in enumerate(slide.render_tiles()):
        tifffile.imwrite(tmp_path / f"tile{index}_z{index % 4}.tif", tile)
    assert compute_max_error(panoweave.align(tmp_path, jobs=1).panoramas[0], slide.true_positions) < 0.1


def test_wells_with_equal_positions_are_separate_mosaics(tmp_path):
    path, slide = tmp_path / "plate.ome.tif", replace(SLIDE, grid_size=(2, 1))
    with tifffile.TiffWriter(path, ome=True) as writer:
        for seed, index in np.ndindex(2, 2):
            metadata = create_metadata(slide.stage_positions[index], ["DAPI"], "YX")
            writer.write(replace(slide, seed=seed).render_tile(index), metadata=metadata)
    samples = [f'<WellSample ID="WellSample:{i}" Index="{i}"><ImageRef ID="Image:{i}"/></WellSample>' for i in range(4)]
    wells = [f'<Well ID="Well:{i}" Row="0" Column="{i}">{samples[2 * i]}{samples[2 * i + 1]}</Well>' for i in range(2)]
    xml = tifffile.tiffcomment(path).replace("<Image ", f'<Plate ID="Plate:0">{"".join(wells)}</Plate><Image ', 1)
    tifffile.tiffcomment(path, xml.encode())
    panoramas = panoweave.align(path, jobs=1).panoramas
    assert [[photo.name[-1] for photo in panorama.photos] for panorama in panoramas] == [["0", "1"], ["2", "3"]]


def test_channel_is_selected_by_name_index_or_quality(tmp_path):
    other_slide, rng = replace(SLIDE, cycle_index=1), np.random.default_rng(0)
    for index, position in enumerate(SLIDE.stage_positions):
        noisy_tile = (other_slide.render_tile(index) + rng.uniform(0, 4000, (128, 160))).astype(np.uint16)
        metadata = create_metadata(position, ["noisy", "clean"])
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", [noisy_tile, SLIDE.render_tile(index)], metadata=metadata)
    for channel, slide in [(None, SLIDE), ("Noisy", other_slide), (0, other_slide), ("1", SLIDE)]:
        (panorama,) = panoweave.align(tmp_path, jobs=1, channel=channel).panoramas
        assert compute_max_error(panorama, slide.true_positions) < 0.5
    with pytest.raises(panoweave.UsageError, match="one of noisy, clean, or an index from 0 to 1"):
        panoweave.align(tmp_path, channel=2)


def test_cycles_are_registered_to_the_first_and_keep_all_channels(tmp_path):
    later_slide = replace(SLIDE, cycle_index=1, slide_shift=(-31, 18))
    SLIDE.write_ome_tiff(tmp_path / "b.ome.tif")
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as writer:
        for index, position in enumerate(later_slide.stage_positions + 5000):
            rings = later_slide.render_tile(index, 1)
            channels = [rings, np.zeros_like(rings), later_slide.render_tile(index)]
            writer.write(channels, photometric="minisblack", metadata=create_metadata(position, ["x", "y", "DAPI"]))
    (panorama,) = panoweave.align([tmp_path / "b.ome.tif", tmp_path / "a.ome.tif"], cycles=True, jobs=1).panoramas
    assert compute_max_error(panorama, np.vstack([SLIDE.true_positions, later_slide.true_positions])) < 0.2
    panorama.save(tmp_path / "project.json")
    panoweave.Panorama.load(tmp_path / "project.json").write(tmp_path / "out.ome.tif")
    pixels, image = read_ome_pixels(tmp_path / "out.ome.tif")
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI (cycle 1)", "Actin", "x", "y", "DAPI (cycle 2)"]
    assert np.corrcoef(image[[0, 4], 30:-30, 45:-45].reshape(2, -1))[0, 1] > 0.99
    with pytest.raises(panoweave.UsageError, match="at least two inputs"):
        panoweave.align(tmp_path / "b.ome.tif", cycles=True)


def test_measured_fields_are_applied_recorded_and_saved(tmp_path):
    rng, tile_directory = np.random.default_rng(0), tmp_path / "tiles"
    positions = SLIDE.write_tile_files(tile_directory)
    flat, dark = rng.uniform(0.6, 1.4, (128, 160)).astype(np.float32), rng.integers(90, 900, (128, 160), np.uint16)
    for path in tile_directory.glob("*.tif"):
        tifffile.imwrite(path, np.rint(tifffile.imread(path) * flat / flat.mean() + dark).astype(np.uint16))
    fields = {"flat_field": tile_directory / "flat.tif", "dark_field": tile_directory / "dark.tif"}
    tifffile.imwrite(fields["flat_field"], flat * 7)
    tifffile.imwrite(fields["dark_field"], dark)
    panoweave.align(tile_directory, positions=positions, jobs=1, **fields).panoramas[0].save(tmp_path / "project.json")
    panorama = panoweave.Panorama.load(tmp_path / "project.json")
    panorama.write(tmp_path / "out.ome.tif")
    points = panorama.to_canvas(0, np.dstack(np.meshgrid(np.arange(5, 155), np.arange(5, 123)))).astype(np.float32)
    corrected = cv2.remap(tifffile.imread(tmp_path / "out.ome.tif"), points, None, cv2.INTER_CUBIC)
    assert np.abs(corrected / SLIDE.render_tile(0)[5:123, 5:155] - 1).mean() < 0.05  # the shot noise is resampled
    assert "Dark field: dark.tif. Flat field: flat.tif." in tifffile.tiffcomment(tmp_path / "out.ome.tif")
    with pytest.raises(panoweave.PanoweaveError, match="input"):
        panorama.write(fields["flat_field"], force=True)
    tifffile.imwrite(fields["flat_field"], flat[:100])
    with pytest.raises(panoweave.PanoweaveError, match=r"flat\.tif is 160 × 100"):
        panoweave.align(tile_directory, **fields)


@pytest.mark.parametrize(
    ("name", "module", "tile_count", "size", "channel_names", "plane_count", "pixel_size"),
    [
        ("two_tiles.czi", "czifile", 2, (1756, 624), ["EGFP"], 1, 1.083),
        ("tiles_z.czi", "czifile", 4, (510, 512), ["Ch1", "T PMT"], 4, 0.830),
        ("tiles.lif", "liffile", 4, (97, 97), ["Green", "Red"], 12, 3.968),
    ],
)
def test_vendor_file_gives_one_mosaic(name, module, tile_count, size, channel_names, plane_count, pixel_size, tmp_path):
    pytest.importorskip(module)
    if not (SAMPLE_DIRECTORY / name).exists():
        pytest.skip("requires the shared samples")
    max_shift = 0.5 if module == "liffile" else None  # its tiles are simulated ramps, which match anywhere
    (panorama,) = panoweave.align(SAMPLE_DIRECTORY / name, jobs=1, max_shift=max_shift).panoramas
    assert len(panorama.photos) == tile_count and panorama.size == pytest.approx(size, rel=0.03)
    panorama.write(tmp_path / "out.ome.tif")
    pixels, image = read_ome_pixels(tmp_path / "out.ome.tif")
    assert [channel["Name"] for channel in np.atleast_1d(pixels["Channel"])] == channel_names
    assert np.prod(image.shape[:-2]) == plane_count and pixels["PhysicalSizeX"] == pytest.approx(pixel_size, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "output_name", "photo_count"), [("slide", "slide.ome.tif", 24), ("survey", "map.tif", 12)]
)
def test_demo_stitches_all_of_its_inputs(kind, output_name, photo_count, tmp_path, capsys):
    assert main(["demo", str(tmp_path), "--kind", kind, "--width", "300"]) == 0
    assert f"{output_name}: {photo_count} photos, 300 ×" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("compression", "is_color"),
    [("zstd0:", False), ("zstd1:PreProcess=HiLoByteUnpack", False), ("zstd1:", True), ("uncompressed:", True)],
)
def test_czi_scenes_keep_their_pixels(compression, is_color, tmp_path):
    pytest.importorskip("czifile")
    czi, path = pytest.importorskip("pylibCZIrw.czi"), tmp_path / "scenes.czi"
    images = np.random.default_rng(0).integers(0, 60000, (2, 40, 128, 3 if is_color else 1), np.uint16)
    with czi.create_czi(str(path), compression_options=compression) as writer:
        for scene, column in np.ndindex(2, 2):
            tile = images[scene, :, 64 * column : 64 * column + 64, ::-1].copy()
            writer.write(tile, location=(64 * column, 50 * scene), scene=scene)
    rendered = [panorama.render() for panorama in panoweave.align(path, jobs=1).panoramas]
    assert np.array_equal(rendered, images if is_color else images[..., 0])


def test_local_cluster_writes_the_same_slide_as_threads(tmp_path):
    for module_name in ("distributed", "cryptography"):
        pytest.importorskip(module_name)
    replace(SLIDE, vignetting=0.2).write_ome_tiff(tmp_path / "slide.ome.tif")
    for name, options in {"threads": [], "cluster": ["--cluster", "local"]}.items():
        output_path = tmp_path / f"{name}.ome.tif"
        assert main(["stitch", str(tmp_path / "slide.ome.tif"), "-o", str(output_path), "--jobs", "1", *options]) == 0
    assert (tmp_path / "cluster.ome.tif").read_bytes() == (tmp_path / "threads.ome.tif").read_bytes()
