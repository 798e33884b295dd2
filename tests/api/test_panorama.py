"""Tests of `Panorama` as an immutable value with shared stage results."""

import pickle

import numpy as np
import pytest
from msgspec.structs import replace

import panoweave
from panoweave import simulation as sim
from support.panoramas import LENS, make_panorama, render_captures

CAPTURES = sim.simulate_captures(sim.generate_row_angles(3), LENS, exposure_jitter=0.3)
SOLVER_STAGES = {"framing", "colour", "seams"}


@pytest.fixture
def panorama():
    return make_panorama(CAPTURES)


def collect_stages(method, *arguments, **options):
    job = panoweave.Job()
    method(*arguments, job=job, **options)
    return set(job.seconds) & SOLVER_STAGES


def test_repeated_calls_solve_gains_and_seams_once(panorama, tmp_path):
    assert collect_stages(panorama.render, scale=0.2) == SOLVER_STAGES
    assert collect_stages(panorama.render, scale=0.2) == set()
    assert collect_stages(panorama.write, tmp_path / "out.jpg", quality=80) == set()
    assert collect_stages(panorama.changed(projection="mercator").render) == {"framing"}


def test_every_depth_has_the_same_seams(panorama):
    expected = panorama.render()
    assert collect_stages(panorama.render, depth="16") == {"colour"}
    assert np.abs(panorama.render(depth="16") / 257 - expected).mean() < 0.5
    assert np.array_equal(make_panorama(CAPTURES, depth="float").owners(), panorama.owners())


def test_memo_does_not_return_results_of_other_options(panorama):
    panorama.render()
    assert np.array_equal(
        panorama.render(exposure="off", yaw=3), make_panorama(CAPTURES, exposure="off", yaw=3).render()
    )


def test_derived_panoramas_keep_notes(panorama):
    annotated = replace(panorama, notes=["a note"])
    assert annotated.changed(yaw=5).with_photos(render_captures(CAPTURES)).notes == ["a note"]


def test_attributes_cannot_be_assigned(panorama):
    with pytest.raises(AttributeError):
        panorama.notes = []


def test_pickled_panorama_renders_identical_image(panorama):
    expected = panorama.render()
    assert np.array_equal(pickle.loads(pickle.dumps(panorama)).render(), expected)
