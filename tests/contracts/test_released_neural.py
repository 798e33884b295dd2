"""The scene checkpoint written by 0.1.0, and the names that the scene and fill pages in docs/ show."""

import inspect
import lzma
from importlib.util import find_spec

import cv2
import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from panoweave.generative.flows import anagram, guided, hybrid
from panoweave.generative.sampling import noised, sample
from panoweave.generative.unet import UNet
from panoweave.scene.building import build_scene
from panoweave.scene.picture import fit_picture

RECORDED_STEP_COUNT = 90
RECORDED_PSNR = 18.493
RECORDED_VIEW_PSNRS = [18.821, 18.166]
RECORDED_RESUMED_VIEW_PSNRS = [18.846, 18.148]  # after three more steps


@pytest.fixture
def checkpoint_path(fixture_directory, tmp_path):
    (path := tmp_path / "scene" / "checkpoint.pt").parent.mkdir()
    path.write_bytes(lzma.decompress((fixture_directory / "checkpoint.pt.xz").read_bytes()))
    return path


def assert_state_superset(actual, expected):
    """Assert that the nested checkpoint state `actual` holds every key and value of `expected`."""
    if isinstance(expected, dict):
        for key in expected:
            assert_state_superset(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected)
    else:
        assert actual == expected


def create_flow(clean_image):
    """Return the flow whose only sample is `clean_image`."""
    return lambda noisy, time: (clean_image - noisy) / (1 - time)


def test_checkpoint_renders_recorded_psnr_and_round_trips(checkpoint_path, fixture_directory):
    original = torch.load(checkpoint_path, weights_only=True)
    scene = build_scene(fixture_directory / "scene", checkpoint_path.parent, minutes=0)
    assert scene.psnr == pytest.approx(RECORDED_PSNR, abs=0.02)
    assert len(scene.views) == 9
    [excluded] = scene.left_out
    assert excluded.photo.endswith("9.png") and excluded.reason
    saved = torch.load(checkpoint_path, weights_only=True)
    assert saved["scores"] == pytest.approx(RECORDED_VIEW_PSNRS, abs=0.02)
    del original["scores"]
    assert_state_superset(saved, original)


@pytest.mark.skipif(not (find_spec("viser") and find_spec("pycolmap")), reason="needs the neural extra")
def test_scene_command_resumes_checkpoint(checkpoint_path, fixture_directory, run_json_command):
    original = torch.load(checkpoint_path, weights_only=True)
    summary = run_json_command("scene", fixture_directory / "scene", "-o", "scene", "--steps", "3", "--field", "grid")
    assert summary.keys() >= {"output", "checkpoint", "orbit", "psnr", "device", "photos", "left_out"}
    assert (summary["resumed_at"], summary["steps"]) == (RECORDED_STEP_COUNT, RECORDED_STEP_COUNT + 3)
    assert summary["poses"] == "transforms.json"
    assert [view["psnr"] for view in summary["held_out"]] == pytest.approx(RECORDED_RESUMED_VIEW_PSNRS, abs=0.1)
    assert [view["photo"] for view in summary["held_out"]] == summary["photos"][::8]
    assert all(entry.keys() >= {"step", "seconds", "psnr"} for entry in summary["curve"])
    assert summary["seconds"].keys() >= {"reading", "posing", "training", "scoring", "filming"}

    directory = checkpoint_path.parent
    assert {path.name for path in directory.iterdir()} >= {"orbit.mp4", "psnr.csv", "psnr.svg", "views"}
    assert {path.name for path in directory.glob("views/*")} >= {"01-0.png", "01-0-depth.png", "01-0-depth16.png"}
    assert (directory / "psnr.csv").read_text().startswith("step,seconds,psnr")
    # Adam state is indexed by parameter order, which must match the order of the model's keys.
    trainer = torch.load(checkpoint_path, weights_only=True)["trainer"]
    assert list(trainer["model"]) == list(original["trainer"]["model"])
    parameters = list(trainer["model"].values())
    assert all(state["exp_avg"].shape == parameters[index].shape for index, state in trainer["adam"]["state"].items())


@pytest.mark.parametrize(
    ("function", "positional_names", "keyword_names"),
    [
        (build_scene, "photos output", "minutes steps field lens force jobs job"),
        (fit_picture, "picture field steps jobs", ""),
        (sample, "flow noisy steps", "start known limit renewal generator progress"),
        (noised, "pictures time generator", ""),
        (guided, "conditioned plain strength", ""),
        (anagram, "upright upside_down", ""),
        (hybrid, "far near sigma", ""),
        (UNet, "channels", "hints conditions widths"),
    ],
)
def test_signature_matches_release(function, positional_names, keyword_names):
    names = list(inspect.signature(function).parameters)
    assert names[: len(positional_names.split())] == positional_names.split()
    assert set(names) >= set(keyword_names.split())


def test_pretrained_signature_matches_release():
    pytest.importorskip("diffusers")
    from panoweave.generative.pretrained import Pretrained

    inspect.signature(Pretrained).bind("name", "prompt")
    inspect.signature(Pretrained).bind(name="name", prompt="prompt")
    inspect.signature(Pretrained.flow).bind("self")


@pytest.mark.parametrize("field", ["grid", "mlp"])
def test_fit_picture_returns_rgb_image(field, row_paths):
    image = cv2.imread(str(row_paths[0]))[:12, :16]
    fitted = fit_picture(image, field, steps=2)
    assert (fitted.shape, fitted.dtype) == (image.shape, np.uint8)


def test_sample_supports_documented_calls():
    generator = torch.Generator().manual_seed(0)
    noise, ones = torch.randn(1, 1, 8, 8, generator=generator), torch.ones(1, 1, 8, 8)
    flow, zero_flow, mask = create_flow(ones), create_flow(0 * ones), noise > 0
    torch.testing.assert_close(sample(flow, noise, 4), ones)
    torch.testing.assert_close(sample(flow, noised(-ones, 0.5, generator), 1, start=0.5), ones)
    torch.testing.assert_close(sample(flow, noise, 4, known=(-ones, mask)), torch.where(mask, -ones, ones))
    torch.testing.assert_close(sample(guided(flow, zero_flow, 2.0), noise, 4), 2 * ones)
    torch.testing.assert_close(sample(anagram(flow, zero_flow), noise, 4), ones / 2)
    torch.testing.assert_close(sample(hybrid(flow, flow, 1.0), noise, 4), ones)
    assert sample(UNet(1), noise, 2).shape == noise.shape
