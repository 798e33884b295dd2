"""Tests of the policy networks: strategy selection, training and weight files."""

import json
from functools import cache
from unittest.mock import Mock

import cv2
import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from panoweave import simulation as sim
from panoweave.cli.main import main
from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.decoders.registry import open_array
from panoweave.model.alignment import Alignment
from panoweave.options import Options
from panoweave.pipeline.registration import find_alignments
from panoweave.registration.policy import network
from panoweave.registration.policy.features import MESH_FEATURE_COUNT, PAIR_FEATURE_COUNT
from panoweave.registration.policy.network import DEFAULT_POLICY_PATH, POLICY_FORMAT, PolicyModel, load_policy
from panoweave.registration.policy.strategies import FALLBACK_STRATEGY, MESH_CELL_COUNTS, STRATEGY_CATALOG
from panoweave.runtime.executor import start_executor
from panoweave.tuner.outcome_cache import OutcomeCache
from panoweave.tuner.outcomes import MeshCase, MeshOutcome, PairOutcome, StrategyOutcome, compute_normalized_error
from panoweave.tuner.training import train_matching_network, train_mesh_network
from panoweave.tuner.trials import generate_training_case

LENS = sim.create_pinhole_lens((480, 360))


@cache
def get_row_captures(parallax=0.0):
    captures = sim.simulate_captures(sim.generate_row_angles(3), LENS, angle_jitter=1, noise=1, parallax=parallax)
    return captures, [sim.render_photo(sim.build_town_square(), capture) for capture in captures]


def register_images(images, **options):
    photos = [open_array(image, index) for index, image in enumerate(images)]
    with start_executor(1) as executor:
        result = find_alignments(photos, Options().replace_values(**{"parallax": "off", **options}), executor)
    return result.alignments, result.excluded_photos


def compute_center_error(alignment, true_cameras):
    """Return the error, in pixels, of transferring the center of the overlap of photos 1 and 2."""
    ray = (true_cameras[1].optical_axis + true_cameras[2].optical_axis)[None]
    point_a, point_b = (camera.project_rays(ray) for camera in true_cameras[1:])
    return np.linalg.norm(alignment.cameras[2].project_rays(alignment.cameras[1].unproject_points(point_a)) - point_b)


@cache
def get_row_with_rotated_photo():
    """Return (cameras, images) of a row whose last photo is rolled by 70°, which corner features cannot match."""
    captures, images = get_row_captures()
    rotated = replace(captures[2], camera=Camera(LENS, captures[2].camera.world_from_camera @ build_rotation(roll=70)))
    cameras = [capture.camera for capture in (*captures[:2], rotated)]
    return cameras, [*images[:2], sim.render_photo(sim.build_town_square(), rotated)]


@pytest.mark.parametrize("tuner", ["on", "Off"])
def test_search_registers_rotated_photo(tuner):
    cameras, images = get_row_with_rotated_photo()
    (alignment,), excluded = register_images(images, tuner=tuner)
    assert not excluded and compute_center_error(alignment, cameras) < 0.5


def test_search_registers_blurred_underexposed_photo():
    captures, images = get_row_captures()
    (alignment,), excluded = register_images([*images[:2], cv2.GaussianBlur(images[2], (0, 0), 3) // 6])
    assert not excluded and not alignment.inferred_indices
    assert compute_center_error(alignment, [capture.camera for capture in captures]) < 1.5


def test_search_excludes_unmatched_photo():
    (alignment,), excluded = register_images([*get_row_captures()[1], sim.generate_map_image((480, 360))])
    assert len(alignment.photos) == 3 and [item.photo for item in excluded] == ["array 3"]


def test_tuner_off_uses_no_catalog_strategy_but_fallback():
    (alignment,), _ = register_images([*get_row_captures()[1], sim.generate_map_image((480, 360))], tuner="off")
    assert set(alignment.strategies) & set(map(str, STRATEGY_CATALOG)) == {str(FALLBACK_STRATEGY)}


def test_tuner_file_is_read_once(monkeypatch):
    read_text_file = Mock(wraps=network.read_text_file)
    monkeypatch.setattr(network, "read_text_file", read_text_file)
    register_images(get_row_captures(0.4)[1], tuner=DEFAULT_POLICY_PATH, parallax="auto")
    read_text_file.assert_called_once_with(DEFAULT_POLICY_PATH)


def test_explicit_options_override_policy():
    (alignment,), _ = register_images(
        [*get_row_with_rotated_photo()[1], sim.generate_map_image((480, 360))], detector="orb", estimator="ransac"
    )
    assert {("orb" in name, "ransac" in name) for name in alignment.strategies if "estimator" in name} == {(True, True)}
    (alignment,), _ = register_images(get_row_captures(0.4)[1], parallax=5)
    assert alignment.strategies[-1] == "local warps of 5 × 4 cells"


def test_bundled_weights_are_small_and_match_strategy_catalog():
    assert DEFAULT_POLICY_PATH.stat().st_size < 100_000 and load_policy(str(DEFAULT_POLICY_PATH)) == load_policy("on")


def test_custom_weights_determine_strategy_and_mesh_size(tmp_path):
    weights = json.loads(DEFAULT_POLICY_PATH.read_text())
    weights["linking"]["outer"][-1][len(STRATEGY_CATALOG) - 1] += 50
    weights["linking"]["outer"][-1][-1] -= 10
    weights["warping"]["outer"][-1][0] -= 50
    (tmp_path / "Custom.json").write_text(json.dumps(weights, indent=1), "utf-8-sig")
    (alignment,), _ = register_images(get_row_with_rotated_photo()[1], tuner=tmp_path / "Custom.json")
    assert str(STRATEGY_CATALOG[-1]) in alignment.strategies
    (alignment,), _ = register_images(get_row_captures(0.4)[1], tuner=tmp_path / "Custom.json", parallax="auto")
    assert max(alignment.cameras[0].mesh.offsets.shape) - 2 in (MESH_CELL_COUNTS[0], 2 * MESH_CELL_COUNTS[0])


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (None, "there is no file"),
        (lambda weights: [1, 2], "is not a tuner file"),
        (lambda weights: weights | {"format": "panoweave tuner 0"}, "another version"),
        (lambda weights: weights | {"linking": weights["warping"]}, "damaged"),
        (lambda weights: weights | {"warping": weights["warping"] | {"inner": []}}, "damaged"),
    ],
)
def test_invalid_weights_file_is_rejected(tmp_path, corrupt_weights, message):
    if corrupt_weights:
        (tmp_path / "bad.json").write_text(json.dumps(corrupt_weights(json.loads(DEFAULT_POLICY_PATH.read_text()))))
    with pytest.raises(PanoweaveError, match=message):
        load_policy(str(tmp_path / "bad.json"))


def test_training_learns_strategy_selection_and_stopping():
    """The first policy feature determines the successful strategy. Strategy 0 is fastest but mismatches."""
    rng = np.random.default_rng(0)

    def make_pair_outcome(kind):
        errors = {0: 100.0, **{-1: {3: 0.1}, 0: {}, 1: {7: 0.1}}[kind]} if kind else {}
        outcomes = [
            StrategyOutcome(0.2 if index else 0.01, 0.0, errors.get(index), 1.0)
            for index in range(len(STRATEGY_CATALOG))
        ]
        return PairOutcome((0, 1), [kind, *rng.normal(size=PAIR_FEATURE_COUNT - 1)], outcomes)

    def make_mesh_case(kind):
        mesh_outcomes = [MeshOutcome(np.exp(0.05 * kind * cell_count), 0, 0) for cell_count in MESH_CELL_COUNTS]
        return MeshCase([kind, *rng.normal(size=MESH_FEATURE_COUNT - 1)], 4, mesh_outcomes)

    matching_network = train_matching_network(
        [make_pair_outcome(kind) for kind in [-1, 0, 1] * 150], rng, step_count=500
    )
    policy = PolicyModel(
        POLICY_FORMAT,
        matching_network,
        train_mesh_network([make_mesh_case(kind) for kind in [-1, 1] * 50], rng, step_count=200),
    )
    selected = [
        policy.select_strategy(np.array([make_pair_outcome(kind).policy_features]), [], STRATEGY_CATALOG)
        for kind in (-1, 0, 1)
    ]
    assert selected == [STRATEGY_CATALOG[3], None, STRATEGY_CATALOG[7]]
    losses = policy.mesh_network(np.array([make_mesh_case(kind).policy_features for kind in (-1, 1)]))
    assert losses.argmin(1).tolist() == [len(MESH_CELL_COUNTS) - 1, 0]


def test_training_case_is_reproducible_with_valid_held_out_matches(executor):
    captures, images = get_row_captures()
    photos = [open_array(image, index) for index, image in enumerate(images)]
    dataset = [Alignment(photos, [capture.camera for capture in captures], "rotation", dict.fromkeys([(0, 1), (1, 2)]))]
    fingerprints = [
        [photo.fingerprint for photo in generate_training_case(dataset, 3, 0, variant).photos] for variant in (0, 0, 1)
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    checks = []
    for case_index in range(6):
        case = generate_training_case(dataset, 3, case_index)
        alignments = find_alignments(case.photos, Options(parallax="off"), executor).alignments
        if alignments and len(alignments[0].photos) == case.panorama_photo_count:
            camera_a, camera_b = alignments[0].cameras[:2]
            transferred = camera_b.project_rays(camera_a.unproject_points(case.held_out_points[0, 1].points_a))
            checks.append(
                compute_normalized_error(case, (0, 1), transferred)
                < 1
                < compute_normalized_error(case, (0, 1), transferred + 8)
            )
    assert len(checks) >= 3 and all(checks)


def test_outcome_cache_resumes_after_truncated_write(tmp_path):
    def load_outcomes(seed, count, compute_outcomes):
        return OutcomeCache(tmp_path, [], seed).load_or_compute_outcomes(count, "squares", int, compute_outcomes)

    assert load_outcomes(0, 3, lambda indices: (index**2 for index in indices)) == [0, 1, 4]
    with next(tmp_path.rglob("squares.jsonl")).open("ab") as file:
        file.write(b"9")
    assert load_outcomes(0, 5, list) == [0, 1, 4, 3, 4]
    assert load_outcomes(0, 4, list) == [0, 1, 4, 3]
    assert load_outcomes(1, 3, list) == [0, 1, 2]


def test_train_command_reproduces_weights_from_cache(tmp_path, capsys):
    (tmp_path / "sets/walk").mkdir(parents=True)
    for index, image in enumerate(get_row_captures(0.4)[1]):
        cv2.imwrite(str(tmp_path / f"sets/walk/{index}.png"), image)
    directory, cache_directory = str(tmp_path / "sets"), str(tmp_path / "cache")
    arguments = ["train", directory, "--towns", "0", "--count", "20", "--cache", cache_directory, "-o"]
    assert [main([*arguments, str(tmp_path / name)]) for name in ("a.json", "b.json")] == [0, 0]
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    assert msgspec.json.encode(load_policy(str(tmp_path / "a.json"))) != DEFAULT_POLICY_PATH.read_bytes()
    assert main([*arguments, str(tmp_path / "a.json")]) == 1 and "exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--count", "3"], "count"), (["--towns", "0"], "towns"), (["--seed", "-1"], "seed")],
)
def test_train_command_rejects_invalid_arguments(tmp_path, capsys, arguments, message):
    assert main(["train", *arguments, "-o", str(tmp_path / "tuner.json")]) == 2
    assert message in capsys.readouterr().err
