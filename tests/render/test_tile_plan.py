import io
import pickle

import numpy as np
import pytest

from panoweave import simulation as sim
from panoweave.imaging.tiles import TILE_SIZE, list_tile_boxes
from panoweave.pipeline.rendering import create_render_plan
from panoweave.render.footprints import find_tile_layers
from panoweave.render.plan import RenderPlan
from panoweave.render.tile_plan import plan_block
from support.panoramas import LENS, make_panorama


def test_tile_plan_pickles_without_photos_or_layers(executor):
    captures = sim.simulate_captures(sim.generate_row_angles(2), LENS, exposure_jitter=0.3)
    plan = create_render_plan(make_panorama(captures), executor)
    box = list_tile_boxes(plan.canvas.size)[0]
    block_plan = plan_block(plan.settings, find_tile_layers(plan, [box])[0], box, [box])
    class_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("panoweave"):
                class_names.add(name)
            return super().find_class(module, name)

    restored = RecordingUnpickler(io.BytesIO(pickle.dumps(block_plan))).load().tile_plans[0]
    assert class_names == {
        "BlockPlan",
        "BandPlan",
        "BandLayer",
        "WeightLevel",
        "TilePlan",
        "PlaneFormat",
        "WarpRegion",
        "RegionOverlap",
        "Box",
    }
    assert {region.photo_index for region in restored.regions} == set(restored.gain_nodes) == {0, 1}


@pytest.mark.parametrize("blend", ["multiband", "two-band", "feather", "none"])
def test_block_size_has_no_visible_effect(monkeypatch, blend):
    captures = sim.simulate_captures(sim.generate_row_angles(5), LENS, exposure_jitter=0.3)
    panorama = make_panorama(captures, blend=blend, exposure="off", crop="none")
    expected = panorama.render()
    assert expected.shape[1] > 2 * TILE_SIZE
    monkeypatch.setattr(RenderPlan, "block_size", 2 * TILE_SIZE)
    assert np.percentile(np.abs(panorama.render().astype(int) - expected), 99.99) <= 2
