"""Runs the examples of docs/guide/migrating.md."""

import re
from pathlib import Path

import cv2
import pytest

from panoweave import simulation as sim
from panoweave.cli.main import main
from support.panoramas import LENS, save_photos

GUIDE = (Path(__file__).parents[2] / "docs/guide/migrating.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def photo_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = save_photos(tmp_path, sim.simulate_captures(sim.generate_row_angles(2), LENS, noise=1))
    for path, name in zip(paths, ("a.jpg", "b.jpg"), strict=True):
        path.rename(name)


def test_python_examples_produce_panoramas():
    variables = {}
    for example in re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL):
        exec(example, variables)
    for image in (variables["image"], variables["next_image"], cv2.imread("opencv.png")):
        assert image.shape[1] > 1.3 * LENS.size[0]


def test_shell_examples_write_their_outputs():
    assert [main(line.split()) for line in re.findall(r"^panoweave (?=align|render)(.*)", GUIDE, re.MULTILINE)] == [
        0,
        0,
    ]
    assert Path("hugin.tif").is_file() and any(Path("layers").iterdir())
