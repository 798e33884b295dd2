"""Tests that decoder warnings are filtered once, at import."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from panoweave.inputs.decoders import common
from support.inputs import COLOR_IMAGE, load_input_set, write_images

LOAD_SCRIPT = """
import sys, warnings
from panoweave.inputs.decoders.registry import read_header
from pathlib import Path
read_header(Path(sys.argv[1]))
warnings.warn("from the application")
"""


def test_concurrent_jobs_leave_warning_filters_unchanged(tmp_path, monkeypatch):
    write_images(tmp_path, ["a.jpg"])
    barrier, read_header, observed_filters = threading.Barrier(2, timeout=60), common.read_header, []

    def read_header_concurrently(path, stream):
        barrier.wait()
        observed_filters.append(list(warnings.filters))
        return read_header(path, stream)

    monkeypatch.setattr(common, "read_header", read_header_concurrently)
    expected_filters = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        input_sets = list(pool.map(load_input_set, [tmp_path] * 2))
    assert [len(input_set.photos) for input_set in input_sets] == [1, 1]
    assert [*observed_filters, warnings.filters] == [expected_filters] * 3


def test_filter_hides_only_decoder_warnings(tmp_path):
    path, truncated_exif = tmp_path / "a.jpg", b"Exif\0\0II*\0\x08\0\0\0\x05\0"
    Image.fromarray(COLOR_IMAGE).save(path, exif=truncated_exif)
    with pytest.warns(UserWarning, match="Corrupt EXIF"):
        Image.Exif().load(truncated_exif)
    # pytest resets the filters, so the effect of the import is visible only in another process.
    process = subprocess.run([sys.executable, "-c", LOAD_SCRIPT, path], capture_output=True, text=True, check=True)
    assert "from the application" in process.stderr and "Corrupt EXIF" not in process.stderr
