"""Tests of photo grouping and camera estimation against simulated ground truth."""

import itertools
import math
from functools import cache

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from panoweave.errors import InsufficientPhotosError, UsageError
from panoweave.geometry.camera import Camera
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.rotation import build_rotation, compute_angle_between, decompose_rotation, normalize_rays
from panoweave.geometry.transforms import transform_points
from panoweave.inputs.decoders.registry import open_array
from panoweave.interchange.lens_file import serialize_lens
from panoweave.matching.verification.photometric import compute_overlap_similarity
from panoweave.model.matches import TiePoints
from panoweave.model.photo import CaptureMetadata
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.registration.placement.pose_inference import estimate_pole_poses
from panoweave.registration.policy.selection import STRICT_STRATEGY, TILE_STRATEGY, select_rule_based_strategy
from panoweave.registration.policy.strategies import INITIAL_STRATEGY, GraphStatistics
from panoweave.runtime.executor import start_executor

LENS = sim.create_pinhole_lens((480, 360))
get_scene = cache(sim.build_town_square)
get_map_image = cache(sim.generate_map_image)


def render_town_captures(captures):
    return [sim.render_photo(get_scene(), capture) for capture in captures]


@cache
def get_pan():
    """Return (captures, images) of a four-photo horizontal pan."""
    captures = sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=1, exposure_jitter=0.3, noise=1)
    return captures, render_town_captures(captures)


def register_images(images, metadata=None, control_points=None, directory=None, **options):
    photos = [open_array(image, index) for index, image in enumerate(images)]
    if metadata:
        photos = [
            replace(photo, capture=photo_metadata) for photo, photo_metadata in zip(photos, metadata, strict=True)
        ]
    if directory:
        photos = [replace(photo, path=directory / f"{photo.input_index}.png") for photo in photos]
    with start_executor(1) as executor:
        result = find_alignments(photos, Options(**{"parallax": "off", **options}), executor, control_points)
    return result.alignments, result.excluded_photos


def get_photo_indices(alignments):
    return [[photo.input_index for photo in alignment.photos] for alignment in alignments]


def compute_max_pair_error(alignment, true_cameras):
    """Return the maximum, over overlapping pairs, of the median reprojection error in pixels."""
    errors = []
    cameras = {photo.input_index: camera for photo, camera in zip(alignment.photos, alignment.cameras, strict=True)}
    for a, b in itertools.combinations(cameras, 2):
        points_a = true_cameras[a].lens.sample_grid(12, 0.03).reshape(-1, 2)
        points_b = true_cameras[b].project_rays(true_cameras[a].unproject_points(points_a))
        visible = true_cameras[b].lens.compute_border_distance(points_b) > 0
        if visible.sum() >= 10:
            transferred = cameras[b].project_rays(cameras[a].unproject_points(points_a[visible]))
            errors.append(np.median(np.linalg.norm(transferred - points_b[visible], axis=1)))
    return max(errors)


def get_cameras(captures):
    return [capture.camera for capture in captures]


def compute_max_tile_error(alignment, tiles):
    """Return the maximum error, in pixels, of any tile center transferred into the first tile."""
    center = alignment.cameras[0].lens.principal_point[None]
    residuals = [
        alignment.cameras[0].project_rays(camera.unproject_points(center))
        - transform_points(np.linalg.inv(tiles[0][1]) @ map_from_tile, center)
        for camera, (_, map_from_tile) in zip(alignment.cameras, tiles, strict=True)
    ]
    return np.abs(residuals).max()


def compute_max_overlap_error(alignment, tiles):
    """Return the maximum transfer error, in pixels, within any overlap. No lens is extrapolated beyond its tile."""
    residuals = []
    for a, b in itertools.combinations(range(len(tiles)), 2):
        camera_a, camera_b = alignment.cameras[a], alignment.cameras[b]
        points_a = camera_a.lens.sample_grid(12).reshape(-1, 2)
        points_b = transform_points(np.linalg.inv(tiles[b][1]) @ tiles[a][1], points_a)
        visible = camera_b.lens.compute_border_distance(points_b) > 0
        residuals.append((camera_b.project_rays(camera_a.unproject_points(points_a)) - points_b)[visible])
    return np.abs(np.concatenate(residuals)).max()


def test_search_registers_and_levels_row():
    captures, images = get_pan()
    (alignment,), excluded = register_images(images)
    assert not excluded and alignment.motion == "rotation"
    assert compute_max_pair_error(alignment, get_cameras(captures)) < 0.2
    world_from_true_world = alignment.cameras[0].world_from_camera @ captures[0].camera.camera_from_world
    assert math.degrees(compute_angle_between(world_from_true_world[:, 1], np.array([0, 1, 0]))) < 1.5


def test_search_is_independent_of_photo_order():
    _, images = get_pan()
    (forward,), _ = register_images(images)
    (backward,), _ = register_images(images[::-1])
    for a, b in zip(forward.cameras, backward.cameras[::-1], strict=True):
        assert a.lens == b.lens and np.array_equal(a.world_from_camera, b.world_from_camera)


def test_360_loop_closes_despite_wrong_exif_focal_length():
    captures = sim.simulate_captures(sim.generate_ring_angles(9), LENS, angle_jitter=1, noise=1)
    (alignment,), _ = register_images(
        render_town_captures(captures), [CaptureMetadata(focal_length=1.3 * LENS.focal)] * 9
    )
    assert compute_max_pair_error(alignment, get_cameras(captures)) < 0.3
    assert alignment.cameras[0].lens.focal == pytest.approx(LENS.focal, rel=0.01)


def test_search_excludes_duplicate_textureless_and_unmatched_photos():
    captures, images = get_pan()
    extra_images = [images[1].copy(), np.full_like(images[0], 128), get_map_image()[:360, :480]]
    (alignment,), excluded = register_images(images + extra_images)
    assert get_photo_indices([alignment]) == [[0, 1, 2, 3]]
    assert compute_max_pair_error(alignment, get_cameras(captures)) < 0.2
    assert [item.reason for item in excluded] == [
        "it is a copy of array 1",
        "it has too little texture to match",
        "it overlaps no other photo",
    ]


@pytest.mark.parametrize(
    ("lens", "roll"),
    [(sim.create_pinhole_lens((240, 180)), 0), (sim.create_pinhole_lens((480, 360), 42), 0), (LENS, 65)],
    ids=str,
)
def test_search_registers_downscaled_zoomed_or_rotated_photo(lens, roll):
    captures, images = get_pan()
    modified = replace(
        captures[2], camera=Camera(lens, captures[2].camera.world_from_camera @ build_rotation(roll=roll))
    )
    (alignment,), excluded = register_images([*images[:2], *render_town_captures([modified]), images[3]])
    assert not excluded and compute_max_pair_error(alignment, get_cameras([*captures[:2], modified, captures[3]])) < 0.5


def test_search_recovers_circular_fisheye():
    lens = Lens((640, 640), 195.0, circle_radius=305.0).to_fisheye()
    captures = sim.simulate_captures(sim.generate_ring_angles(6), lens, angle_jitter=1, noise=1)
    (alignment,), excluded = register_images(render_town_captures(captures))
    assert not excluded and alignment.cameras[0].lens.circle_radius == pytest.approx(305, rel=0.03)
    assert compute_max_pair_error(alignment, get_cameras(captures)) < 0.5


def test_fisheye_nadir_registers_against_predicted_view(executor):
    lens = Lens((640, 480), 230.0).to_fisheye()
    captures = sim.simulate_captures([*sim.generate_ring_angles(4, pitch=-15), (70, -86)], lens)
    photos = [open_array(image, index) for index, image in enumerate(render_town_captures(captures))]
    pose = next(estimate_pole_poses(photos[4], lens, photos, dict(enumerate(get_cameras(captures[:4])))))
    assert pose == pytest.approx(captures[4].camera.world_from_camera, abs=0.005)


@pytest.mark.parametrize(
    ("gap_seconds", "expected_groups"), [(120, [[0, 1, 2, 3], [4, 5, 6, 7]]), (0, [list(range(8))])]
)
def test_time_gap_splits_repeated_pan_into_two_panoramas(gap_seconds, expected_groups):
    repeated_images = render_town_captures(
        sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=1, noise=1, seed=5)
    )
    alignments, _ = register_images(
        get_pan()[1] + repeated_images,
        [CaptureMetadata(timestamp=2.0 * index + gap_seconds * (index > 3)) for index in range(8)],
    )
    assert sorted(get_photo_indices(alignments)) == expected_groups


def test_second_viewpoint_yields_separate_panorama():
    translated_captures = [
        replace(capture, position=(1.2, 0, 0.8))
        for capture in sim.simulate_captures(sim.generate_row_angles(4), LENS, angle_jitter=1, noise=1, seed=5)
    ]
    alignments, _ = register_images(get_pan()[1] + render_town_captures(translated_captures))
    assert sorted(get_photo_indices(alignments)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("view_count", [1, 2])
def test_brackets_are_grouped_in_ascending_exposure(view_count):
    captures = sim.simulate_captures(
        [direction for direction in sim.generate_row_angles(view_count) for _ in range(3)],
        LENS,
        angle_jitter=0.3,
        noise=1,
    )
    captures = [
        replace(capture, gain=(gain,) * 3) for capture, gain in zip(captures, [1, 0.25, 4] * view_count, strict=True)
    ]
    (alignment,), _ = register_images(render_town_captures(captures))
    assert sorted(alignment.brackets) == [(1, 0, 2), (4, 3, 5)][:view_count]
    assert compute_max_pair_error(alignment, get_cameras(captures)) < 0.3


def test_slow_auto_exposure_pan_is_not_grouped_as_bracket():
    (alignment,), _ = register_images(
        render_town_captures(
            sim.simulate_captures(sim.generate_row_angles(6, step=2.5), LENS, exposure_jitter=0.4, noise=1)
        )
    )
    assert len(alignment.photos) == 6 and not alignment.brackets


def test_same_view_pair_is_excluded_only_if_another_panorama_exists():
    image = get_map_image()[:360, :480]
    near_duplicates = [image, cv2.add(image, 3)]
    assert get_photo_indices(register_images(near_duplicates)[0]) == [[0, 1]]
    alignments, excluded = register_images(get_pan()[1] + near_duplicates)
    assert get_photo_indices(alignments) == [[0, 1, 2, 3]] and "same view" in excluded[0].reason


def test_search_aligns_moving_subject_over_static_background():
    frames = [get_pan()[1][0].copy() for _ in range(3)]
    for index, frame in enumerate(frames):
        frame[110:250] = get_map_image()[300:440, 170 * index : 170 * index + 480]
    (alignment,), _ = register_images(frames)
    transferred = alignment.cameras[0].project_rays(alignment.cameras[2].unproject_points(np.array([[50.0, 180]])))
    assert transferred[0] == pytest.approx((390, 180), abs=1)


def test_search_ignores_static_overlay():
    captures, images = get_pan()
    overlaid_images = [image.copy() for image in images]
    for image in overlaid_images:
        image[300:] = get_map_image()[500:560, 500:980]
    (alignment,), excluded = register_images(overlaid_images)
    assert not excluded and compute_max_pair_error(alignment, get_cameras(captures)) < 0.5


def test_search_rejects_orbiting_camera():
    captures = []
    for angle in range(-36, 37, 9):
        pose = build_rotation(yaw=angle, pitch=5)
        captures.append(
            sim.SimulatedCapture(Camera(LENS, pose), tuple((np.array([0, 0, 22]) - 22 * pose[:, 2]) * (1, 0, 1)))
        )
    with pytest.raises(InsufficientPhotosError, match="panoweave scene") as error:
        panoweave.align(render_town_captures(captures), parallax="off")
    assert "--points" not in str(error.value)


def test_failure_without_overlap_suggests_control_points():
    with pytest.raises(InsufficientPhotosError, match=r"overlaps no other photo.*--points"):
        panoweave.align([get_pan()[1][0], get_map_image()[:360, :480]])


@pytest.mark.parametrize("has_gimbal", [False, True])
def test_search_infers_pose_of_textureless_sky_photo(has_gimbal):
    directions = (
        [(0, 0), (0, 20), (0, 40), (0, 60)] if not has_gimbal else [(0, 60), (0, 0), (25, 10), (0, 25), (0, 42)]
    )
    simulated_captures = sim.simulate_captures(directions, LENS, angle_jitter=0.3, noise=1)
    images, sky_index = render_town_captures(simulated_captures), directions.index((0, 60))
    images[sky_index] = cv2.GaussianBlur(images[sky_index], (0, 0), 14)
    metadata = [
        CaptureMetadata(gimbal_angles=(yaw + 77, pitch, 0) if has_gimbal else None) for yaw, pitch in directions
    ]
    (alignment,), excluded = register_images(images, metadata)
    assert alignment.inferred_indices == (sky_index,) and not excluded
    assert compute_max_pair_error(alignment, get_cameras(simulated_captures)) < 15
    images[sky_index] = np.full_like(images[sky_index], 10)
    assert not register_images(images, metadata)[0][0].inferred_indices


def test_search_infers_poses_of_two_textureless_zenith_photos():
    captures = sim.simulate_captures(
        [*sim.generate_ring_angles(8, 8), *sim.generate_ring_angles(8, 38), (0, 78), (180, 78)],
        sim.create_pinhole_lens((400, 300), 75),
        noise=1,
    )
    images = render_town_captures(captures)
    for capture, image in zip(captures, images, strict=True):
        rays = normalize_rays(capture.camera.unproject_points(np.indices((400, 300), float).T))
        sky_weight = np.clip((-rays[..., 1:2] - 0.5) * 10, 0, 1)
        image[:] = image * (1 - sky_weight) + sky_weight * ((110, 150, 200) + 40 * rays[..., :1])
    (alignment,), excluded = register_images(images)
    assert not excluded and alignment.inferred_indices == (16, 17)
    assert all(camera.optical_axis[1] < -0.9 for camera in alignment.cameras[-2:])


def test_reference_photo_has_identity_pose_and_no_warp():
    (alignment,), _ = register_images(get_pan()[1], reference="2", parallax=4)
    camera = alignment.cameras[alignment.reference_index]
    assert alignment.reference_index == 2 and camera.mesh is None
    assert camera.lens.distortion == pytest.approx((0, 0, 0), abs=1e-6)
    assert decompose_rotation(camera.world_from_camera) == pytest.approx((0, 0, 0), abs=1e-4)
    with pytest.raises(UsageError, match="not among"):
        register_images(get_pan()[1], reference="9")


def test_calibrated_lens_is_not_optimized(tmp_path):
    lens = replace(LENS, focal=1.01 * LENS.focal)
    (tmp_path / "lens.json").write_bytes(serialize_lens(lens))
    (alignment,), _ = register_images(get_pan()[1], lens=str(tmp_path / "lens.json"))
    assert {camera.lens for camera in alignment.cameras} == {lens}


def test_control_points_register_textureless_photos():
    points_a = np.array([[300.0, 40], [450, 60], [440, 300], [320, 280]])
    uniform_images = [np.full((360, 480), gray_level, np.uint8) for gray_level in (100, 110)]
    (alignment,), _ = register_images(
        uniform_images, control_points={(0, 1): TiePoints(points_a, points_a - (280, 10))}
    )
    assert alignment.cameras[1].project_rays(alignment.cameras[0].unproject_points(points_a)) == pytest.approx(
        points_a - (280, 10), abs=0.1
    )


@pytest.mark.parametrize(
    ("motion", "perturbation"),
    [
        ("translation", {}),
        ("similarity", {"rotation_jitter": 3, "scale_jitter": 0.03}),
        ("homography", {"perspective_jitter": 0.05}),
    ],
)
def test_planar_scene_selects_simplest_motion_model(motion, perturbation):
    tiles = sim.extract_tiles(get_map_image(), 3, 3, (400, 300), **perturbation)
    (alignment,), _ = register_images([image for image, _ in tiles])
    assert alignment.motion == motion and compute_max_overlap_error(alignment, tiles) < 0.25


@pytest.mark.parametrize("is_serpentine", [False, True])
def test_tile_grid_registers_with_low_contrast_narrow_overlap_and_empty_tile(is_serpentine):
    specimen = cv2.GaussianBlur(np.random.default_rng(0).normal(900, 40, (700, 900)), (0, 0), 1).astype(np.uint16)
    tiles = sim.extract_tiles(specimen, 4, 4, (200, 150), overlap=0.09, jitter=2)
    tiles[5] = (np.full_like(tiles[5][0], 900), tiles[5][1])
    if is_serpentine:
        tiles[4:8], tiles[12:] = tiles[7:3:-1], tiles[:11:-1]
    (alignment,), excluded = register_images([image for image, _ in tiles], parallax="auto")
    assert not excluded
    assert alignment.motion == "translation"
    assert alignment.inferred_indices == (6 if is_serpentine else 5,)
    assert compute_max_tile_error(alignment, tiles) < 5 and not any(camera.mesh for camera in alignment.cameras)


def test_stage_positions_disambiguate_repeated_pattern(tmp_path):
    tiles = sim.extract_tiles(np.tile(get_map_image()[:90, :90], (8, 10, 1)), 3, 2, (240, 200), overlap=0.25)
    position_lines = "".join(
        f"{index}.png; ; ({pose[0, 2] + index % 3}, {pose[1, 2] - 2})\n" for index, (_, pose) in enumerate(tiles)
    )
    (tmp_path / "tiles.txt").write_text(f"dim = 2\n{position_lines}")
    (alignment,), _ = register_images(
        [image for image, _ in tiles], directory=tmp_path, positions=str(tmp_path / "tiles.txt")
    )
    assert compute_max_tile_error(alignment, tiles) < 0.4


def test_search_registers_star_field():
    tiles = sim.extract_tiles(sim.generate_star_field(), 3, 1, rotation_jitter=40, overlap=0.5)
    (alignment,), excluded = register_images([image for image, _ in tiles])
    assert not excluded and compute_max_tile_error(alignment, tiles) < 1.5


def test_large_input_set_merges_only_overlapping_sequences(tmp_path):
    tiles = [image for image, _ in sim.extract_tiles(get_map_image(), 6, 5, (280, 220))]
    metadata = [CaptureMetadata(camera_id="first" if index < 12 else "second") for index in range(34)]
    alignments, excluded = register_images(tiles + get_pan()[1], metadata, directory=tmp_path)
    assert not excluded and get_photo_indices(alignments) == [list(range(30)), list(range(30, 34))]


@pytest.mark.parametrize(
    ("statistics", "tried_strategies", "expected_strategy"),
    [
        (GraphStatistics(), [], INITIAL_STRATEGY),
        (GraphStatistics(match_count=4), [INITIAL_STRATEGY], None),
        (GraphStatistics(textureless_count=1, match_count=3), [INITIAL_STRATEGY], None),
        (GraphStatistics(disconnected_count=1, translation_fraction=1), [INITIAL_STRATEGY], TILE_STRATEGY),
        (GraphStatistics(rejected_count=3), [INITIAL_STRATEGY], STRICT_STRATEGY),
        (GraphStatistics(rejected_count=3), [INITIAL_STRATEGY, STRICT_STRATEGY], None),
    ],
)
def test_rules_select_untried_strategy_for_statistics(statistics, tried_strategies, expected_strategy):
    assert select_rule_based_strategy(statistics, tried_strategies) == expected_strategy


def test_strategy_description_is_stable():
    assert str(STRICT_STRATEGY) == "1000 sift at 0.3 MP, sensitivity 1, ratio 0.7, estimator auto, strict"
    assert str(TILE_STRATEGY) == "phase correlation"


def test_search_excludes_fully_transparent_photo():
    images = get_pan()[1]
    _, (excluded,) = register_images([*images[:3], np.dstack([images[3], np.zeros((360, 480), np.uint8)])])
    assert excluded.photo == "array 3" and "transparent" in excluded.reason


def test_overlap_similarity_tolerates_blur_and_gain_but_not_misalignment(executor):
    image = get_pan()[1][1]
    left, right = open_array(image[:, :320], 0), open_array(cv2.blur(image[:, 160:], (9, 9)) // 4, 1)
    aligned_score, misaligned_score = (
        compute_overlap_similarity(left, right, np.array([[1, 0, -x], [0, 1, 0], [0, 0, 1.0]])) for x in (160, 100)
    )
    assert aligned_score > 0.9 and misaligned_score < 0.6
