"""Tests of the keyword types that editors and type checkers see."""

import runpy
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[2] / "scripts/generate_keywords.py"
PROGRAM = """
from pathlib import Path
import panoweave

panorama = panoweave.align("card", projection="cylindrical", lens=Path("lens.json"), depth=16).panoramas[0]
panorama.write("out.jpg", width=2000, force=True)
panoweave.stitch("card", projektion="cylindrical")
panorama.render(detector="sift")
"""


def test_keyword_module_matches_option_declarations():
    script = runpy.run_path(SCRIPT_PATH)
    assert script["OUTPUT_PATH"].read_text("utf-8") == script["generate_module"](), f"run {SCRIPT_PATH}"


def test_mypy_rejects_only_invalid_keywords(monkeypatch, tmp_path):
    mypy_api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(SCRIPT_PATH.parents[1])
    (program_path := tmp_path / "program.py").write_text(PROGRAM)
    lines = mypy_api.run([str(program_path)])[0].splitlines()
    errors = [line for line in lines if "program.py" in line and "error:" in line]
    assert [line.split('"')[1] for line in errors] == ["projektion", "detector"]
