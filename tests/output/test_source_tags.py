"""Tests of the tags that are read from a source photo."""

import pytest
from PIL import Image

from panoweave.output.metadata.source_tags import read_source_tags


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["scan.jpg", "scan.png", "scan.bmp"])
def test_resolution_is_read_without_decompression_bomb_warning(tmp_path, monkeypatch, name):
    Image.new("RGB", (64, 48)).save(tmp_path / name, dpi=(600, 300))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    assert read_source_tags(tmp_path / name).dpi == pytest.approx((600, 300), abs=0.1)
