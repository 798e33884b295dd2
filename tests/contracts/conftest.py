"""Fixtures of the contract tests, which use only released names and the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import panoweave


@pytest.fixture(scope="session")
def fixture_directory(tmp_path_factory):
    """A copy of `fixtures/`, so that tests can save projects beside the photos."""
    return Path(shutil.copytree(Path(__file__).parent / "fixtures", tmp_path_factory.mktemp("contracts") / "fixtures"))


@pytest.fixture(scope="session")
def row_paths(fixture_directory):
    """Three 400 × 300 photos, 25° apart."""
    return sorted((fixture_directory / "row").iterdir())


@pytest.fixture
def panorama(fixture_directory):
    """The panorama of `row_paths`: cylindrical, 635 × 261."""
    return panoweave.Panorama.load(fixture_directory / "row.json")


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs `python -m panoweave` in `tmp_path` and asserts its exit status."""

    def run_process(*arguments, expected_status=0):
        command = [sys.executable, "-m", "panoweave", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
        assert result.returncode == expected_status, result.stderr
        return result

    return run_process


@pytest.fixture
def run_json_command(run_command):
    """Like `run_command`, but the function adds `--json` and returns the printed object."""

    def run_process(*arguments, expected_status=0):
        return json.loads(run_command(*arguments, "--json", expected_status=expected_status).stdout)

    return run_process
