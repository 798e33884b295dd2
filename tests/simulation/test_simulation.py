"""Tests of the geometry and photometry of the simulator, the ground truth of the other tests."""

from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from msgspec.structs import replace
from PIL.ExifTags import IFD, Base

from panoweave import simulation as sim
from panoweave.alignment.overlap import compute_overlap_fractions
from panoweave.errors import UsageError
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.types import Array, Image

PINHOLE = sim.create_pinhole_lens((400, 300))
FISHEYE = Lens((402, 399), 120, circle_radius=195).to_fisheye()


def render_town_image(capture: sim.SimulatedCapture, seed: int = 0) -> Image:
    return sim.render_photo(sim.build_town_square(seed), capture)


def detect_test_corners(image: Image) -> Array:
    return cv2.goodFeaturesToTrack(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 300, 0.02, 6)[:, 0]


@pytest.mark.parametrize("lens", [PINHOLE, FISHEYE], ids=["pinhole", "fisheye"])
@pytest.mark.parametrize("direction", [(20, 5), (170, 0), (0, -90), (0, 90)])
def test_overlapping_renders_agree_within_tenth_of_pixel(lens: Lens, direction: sim.ViewAngles) -> None:
    first, second = sim.simulate_captures([direction, direction], lens, angle_jitter=5)
    pixels = np.stack(np.meshgrid(*map(np.arange, lens.size)), -1)
    coordinate_map = second.camera.project_rays(first.camera.unproject_points(pixels)).astype(np.float32)
    reference = render_town_image(first)
    warped = cv2.remap(render_town_image(second), coordinate_map, None, cv2.INTER_LANCZOS4)
    points = detect_test_corners(reference)
    transferred = second.camera.project_rays(first.camera.unproject_points(points))
    points = points[(lens.compute_border_distance(points) > 15) & (lens.compute_border_distance(transferred) > 15)]
    tracked = cv2.calcOpticalFlowPyrLK(reference, warped, points, points.copy(), maxLevel=0)[0]
    assert len(points) > 40
    assert np.median(np.linalg.norm(tracked - points, axis=1)) < 0.1


@pytest.mark.parametrize("lens", [PINHOLE, FISHEYE], ids=["pinhole", "fisheye"])
def test_balloon_is_single_blob_at_projected_position(lens: Lens) -> None:
    capture = replace(
        sim.simulate_captures([(10, 0)], lens)[0], position=(1.0, -0.3, 0.5), balloon_center=(2.0, -1.0, 8.0)
    )
    label_count, _, _, centroids = cv2.connectedComponentsWithStats(
        sim.compute_balloon_mask(render_town_image(capture)).astype(np.uint8)
    )
    assert label_count == 2
    assert centroids[1] == pytest.approx(capture.project_points(np.array(capture.balloon_center)), abs=0.4)


def test_balloon_mask_is_empty_without_balloon() -> None:
    for capture in sim.simulate_captures(sim.generate_ring_angles(6), PINHOLE, exposure_jitter=1, noise=2):
        assert not sim.compute_balloon_mask(render_town_image(capture)).any()


def test_line_segments_project_onto_image_edges() -> None:
    capture = replace(sim.simulate_captures([(0, 10)], sim.create_pinhole_lens())[0], position=(1.0, 0.0, -2.0))
    gray = cv2.cvtColor(render_town_image(capture), cv2.COLOR_RGB2GRAY).astype(np.float32)
    segments = sim.build_town_square().segments
    points = capture.project_points(np.linspace(segments[:, 0], segments[:, 1], 50)).reshape(-1, 2)
    x, y = np.rint(points[capture.camera.lens.compute_border_distance(points) > 1]).astype(int).T
    gradient_magnitude = np.hypot(*np.gradient(gray))
    assert np.median(gradient_magnitude[y, x]) > 3 * np.median(gradient_magnitude)


def test_gain_and_vignetting_scale_linear_radiance() -> None:
    capture = sim.simulate_captures([(0, 0)], PINHOLE)[0]
    radiance = sim.render_linear_image(sim.build_town_square(), capture)
    scaled_radiance = sim.render_linear_image(sim.build_town_square(), replace(capture, gain=(4, 2, 1), vignetting=0.4))
    assert scaled_radiance[150, 200] / radiance[150, 200] == pytest.approx([4, 2, 1], rel=0.01)
    assert scaled_radiance[0, 0] / radiance[0, 0] == pytest.approx([2.4, 1.2, 0.6], rel=0.01)
    assert abs(radiance ** (1 / sim.GAMMA) * 255 - render_town_image(capture)).max() <= 0.5


def test_rendering_is_deterministic_per_seed() -> None:
    capture = sim.simulate_captures([(0, 0)], PINHOLE, noise=2)[0]
    assert np.array_equal(render_town_image(capture), sim.render_photo(sim.build_town_square.__wrapped__(0), capture))
    assert not np.array_equal(render_town_image(capture), render_town_image(replace(capture, seed=1)))
    assert not np.array_equal(render_town_image(capture), render_town_image(capture, seed=1))


@pytest.mark.parametrize(
    "directions",
    [
        sim.generate_row_angles(4),
        sim.generate_column_angles(3),
        sim.generate_ring_angles(10),
        sim.generate_sphere_angles(36),
    ],
)
def test_every_capture_in_layout_overlaps_another(directions: list[sim.ViewAngles]) -> None:
    cameras = [capture.camera for capture in sim.simulate_captures(directions, PINHOLE)]
    overlapping_pairs = [pair for pair, fraction in compute_overlap_fractions(cameras).items() if fraction > 0.15]
    assert {index for pair in overlapping_pairs for index in pair} == set(range(len(directions)))


def test_exif_is_written_only_when_capture_is_given(tmp_path: Path) -> None:
    capture, image = sim.simulate_captures([(0, 0)], PINHOLE)[0], np.zeros((300, 400, 3), np.uint8)
    with PIL.Image.open(sim.save_jpeg(tmp_path / "a.jpg", image, capture, elapsed_seconds=61)) as saved_image:
        tags = saved_image.getexif().get_ifd(IFD.Exif)
    assert tags[Base.FocalLengthIn35mmFilm] == 30
    assert tags[Base.DateTimeOriginal] == "2024:06:01 10:11:01"
    assert float(tags[Base.ExposureTime]) == pytest.approx(1 / 250)
    with PIL.Image.open(sim.save_jpeg(tmp_path / "b.jpg", image)) as saved_image:
        assert not saved_image.getexif()


def test_tile_transforms_map_to_source_image() -> None:
    for source_image in (sim.generate_map_image((700, 500)), sim.generate_star_field((700, 500))):
        for tile, source_from_tile in sim.extract_tiles(
            source_image, 2, 2, (300, 200), rotation_jitter=4, scale_jitter=0.05, perspective_jitter=0.02
        ):
            points = detect_test_corners(tile)
            u, v = np.rint(cv2.perspectiveTransform(points[None], source_from_tile)[0]).astype(int).T
            x, y = points.astype(int).T
            assert np.corrcoef(tile[y, x, 1], source_image[v, u, 1])[0, 1] > 0.85


def test_tile_grid_larger_than_source_raises_usage_error() -> None:
    with pytest.raises(UsageError, match="larger image"):
        sim.extract_tiles(np.zeros((400, 400, 3), np.uint8), 3, 3)
