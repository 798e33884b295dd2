import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from panoweave import Panorama
from panoweave import simulation as sim
from panoweave.composite.layer import Layer
from panoweave.composite.seams.watershed import fuse_labels
from panoweave.geometry.camera import Camera
from panoweave.geometry.mesh import Mesh
from panoweave.inputs.decoders.registry import open_array
from panoweave.inputs.masks import attach_masks
from panoweave.pipeline.seam_alignment import align_seams
from support.panoramas import make_mosaic, make_panorama, render_captures

LENS = sim.create_pinhole_lens((640, 480), 60)
CAPTURES = sim.simulate_captures(sim.generate_row_angles(2, 26), LENS, noise=1.5, exposure_jitter=0.2)


def compute_object_position(azimuth_degrees):
    return 12 * np.sin(np.radians(azimuth_degrees)), -0.5, 12 * np.cos(np.radians(azimuth_degrees))


def measure_blob_areas(image):
    areas = cv2.connectedComponentsWithStats(sim.compute_balloon_mask(image).astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return areas[areas > 10]


@pytest.mark.parametrize(
    ("azimuth_a", "azimuth_b", "expected_count"),
    [(-7, 7, 1), (7, -7, 1), (0, 3, 1), (-25, 8, 1), (-8, 25, 1), (-15, 2, 1), (15, -15, 0), (0, 90, 0), (16, 90, 0)],
)
def test_moving_object_appears_intact_at_most_once(azimuth_a, azimuth_b, expected_count):
    captures = [
        replace(capture, balloon_center=compute_object_position(azimuth))
        for capture, azimuth in zip(CAPTURES, (azimuth_a, azimuth_b), strict=True)
    ]
    (static_image,) = render_captures([replace(CAPTURES[0], balloon_center=compute_object_position(-13))])
    (expected_area,) = measure_blob_areas(static_image)
    areas = measure_blob_areas(make_panorama(captures, projection="cylindrical").render())
    assert areas == pytest.approx([expected_area] * expected_count, rel=0.12)


def make_masked_panorama(tmp_path, captures, photo_index, mask_color):
    """Return a panorama in which the mask of photo `photo_index` has `mask_color` over the balloon."""
    images = render_captures(captures)
    mask = np.full_like(images[photo_index], 255)
    balloon_mask = sim.compute_balloon_mask(images[photo_index]).astype(np.uint8)
    mask[cv2.dilate(balloon_mask, np.ones((5, 5), np.uint8)) > 0] = mask_color
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    panorama = make_panorama(captures, images, crop="none")
    photos = attach_masks(list(panorama.photos), [(str(photo_index), tmp_path / "mask.png")])
    return Panorama(replace(panorama.alignment, photos=photos), panorama.options)


@pytest.mark.parametrize("masked_index", [0, 1])
def test_green_mask_region_is_always_included(tmp_path, masked_index):
    captures = list(CAPTURES)
    captures[masked_index] = replace(
        captures[masked_index], balloon_center=compute_object_position(8 - 16 * masked_index)
    )
    assert len(measure_blob_areas(make_panorama(captures).render())) == 0
    assert len(measure_blob_areas(make_masked_panorama(tmp_path, captures, masked_index, (0, 255, 0)).render())) == 1


@pytest.mark.parametrize(("azimuth", "is_uncovered"), [(-12, False), (-30, True)])
def test_black_mask_region_is_always_excluded(tmp_path, azimuth, is_uncovered):
    position = compute_object_position(azimuth)
    panorama = make_masked_panorama(tmp_path, [replace(CAPTURES[0], balloon_center=position), CAPTURES[1]], 0, 0)
    x, y = panorama.to_canvas(0, [CAPTURES[0].project_points(np.array(position))])[0].astype(int)
    assert len(measure_blob_areas(panorama.render())) == 0
    assert panorama.owners()[y, x] == (-1 if is_uncovered else 1)
    assert panorama.render(crop="inside").max(2).all()


def test_alpha_channel_masks_pixels():
    captures = [replace(CAPTURES[0], balloon_center=compute_object_position(-30)), CAPTURES[1]]
    first, second = render_captures(captures)
    alpha = 255 - 255 * cv2.dilate(sim.compute_balloon_mask(first).astype(np.uint8), np.ones((3, 3), np.uint8))
    assert len(measure_blob_areas(make_panorama(captures, [first, second], crop="none").render())) == 1
    masked_panorama = make_panorama(captures, [np.dstack([first, alpha]), second], crop="none")
    assert len(measure_blob_areas(masked_panorama.render())) == 0


@pytest.mark.parametrize(("moving_objects", "expected_count"), [("auto", 1), ("all", 5)])
def test_action_sequence_shows_one_or_all_instances(moving_objects, expected_count):
    captures = sim.simulate_captures(sim.generate_row_angles(5, 13), sim.create_pinhole_lens((400, 300), 60), noise=1)
    captures = [
        replace(capture, balloon_center=compute_object_position(azimuth))
        for capture, azimuth in zip(captures, range(-26, 27, 13), strict=True)
    ]
    (expected_area,) = measure_blob_areas(render_captures(captures[:1])[0])
    areas = measure_blob_areas(make_panorama(captures, projection="cylindrical").render(moving_objects=moving_objects))
    assert areas == pytest.approx([expected_area] * expected_count, rel=0.12)


def create_gray_tiles():
    """Return two uniform 800 × 600 tiles, for a mosaic in which they overlap in the columns 400 to 799."""
    return [np.full((600, 800, 3), 128, np.uint8) for _ in range(2)]


def test_seam_avoids_structure_that_thumbnails_do_not_resolve():
    first, second = create_gray_tiles()
    railing = np.tile(np.uint8([60, 60, 196, 196]), 60)[:, None]
    first[100:500, 480:720], second[100:500, 80:320] = railing, np.roll(railing, 2)
    owners = make_mosaic([first, second], [(0, 0), (400, 0)], exposure="off").owners()
    assert len(np.unique(owners[100:500, 480:720])) == 1


@pytest.mark.parametrize("clipped_index", [0, 1])
def test_clipped_region_comes_from_the_photo_with_detail(clipped_index):
    tiles = create_gray_tiles()
    for index, tile in enumerate(tiles):
        left = 450 + 200 * clipped_index - 400 * index  # nearer to the center of the clipped photo
        tile[200:300, left : left + 100] = 255 if index == clipped_index else 230
    owners = make_mosaic(tiles, [(0, 0), (400, 0)], exposure="off").owners()
    assert (owners[220:280, 470 + 200 * clipped_index :][:, :60] == 1 - clipped_index).all()


def test_fusion_accepts_only_the_cheaper_regions_of_a_proposal():
    labels, proposal, boundary_cost, background_cost = np.zeros((4, 20, 60), np.uint8)
    proposal[5:15, 5:15] = proposal[5:15, 25:35] = proposal[5:15, 45:55] = 255
    background_cost[10, 8:12] = background_cost[10, 28:32] = 200
    boundary_cost[:, :20], boundary_cost[:, 20:] = 1, 50
    expected = np.where(np.arange(60) < 20, proposal, 0)
    assert np.array_equal(fuse_labels(labels, proposal, boundary_cost, background_cost), expected)


def create_sheared_mosaic():
    """Return a mosaic whose second tile is displaced by up to 3 px in a textured band across the whole overlap."""
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(480, 1000)), (0, 0), 2)
    scene = np.clip(128 + 50 * noise / noise.std(), 0, 240).astype(np.uint8)
    x, y = np.meshgrid(np.arange(640, dtype=np.float32), np.arange(480, dtype=np.float32))
    second = cv2.remap(scene, x + 360 + 3 * np.exp(-(((y - 120) / 50) ** 2)), y, cv2.INTER_CUBIC)
    mosaic = make_mosaic([scene[:, :640], second], [(0, 0), (360, 0)])
    mesh = Mesh((640, 480), np.zeros((5, 6), complex))
    cameras = [replace(camera, mesh=mesh) for camera in mosaic.alignment.cameras]
    return Panorama(replace(mosaic.alignment, cameras=cameras), mosaic.options)


def test_seam_warp_closes_a_gap_and_is_saved(tmp_path, executor):
    panorama = align_seams(create_sheared_mosaic(), executor)
    owners = panorama.owners()
    seam_points = np.array([(np.flatnonzero(owners[row] == 1)[0], row) for row in range(20, 460, 10)], float)
    first_points, second_points = panorama.to_photo(0, seam_points), panorama.to_photo(1, seam_points)
    true_offsets = 360 + 3 * np.exp(-(((second_points[:, 1] - 120) / 50) ** 2))
    assert np.abs(first_points[:, 0] - second_points[:, 0] - true_offsets).max() < 0.7

    assert np.array_equal(Panorama(panorama.alignment, panorama.options).render(), panorama.render())
    panorama.save(tmp_path / "project.json")
    loaded = Panorama.load(tmp_path / "project.json")
    for index, points in enumerate((first_points, second_points)):
        assert loaded.to_photo(index, seam_points) == pytest.approx(points, abs=1e-6)
        assert loaded.to_canvas(index, points) == pytest.approx(seam_points, abs=0.02)


def test_fisheye_rim_is_an_exact_circle(executor):
    lens = replace(sim.create_pinhole_lens((2400, 2400)), circle_radius=1100.3)
    layer = Layer(0, open_array(np.zeros((2400, 2400), np.uint8), 0), Camera(lens, np.eye(3)))
    directions = np.exp(1j * np.linspace(0, 2 * np.pi, 500))[None]
    for radius, expected in ((1099.6, 255), (1100.0, 0)):
        points = np.dstack([radius * directions.real, radius * directions.imag]) + lens.principal_point
        assert (layer.compute_valid_mask(points.astype(np.float32)) == expected).all()
