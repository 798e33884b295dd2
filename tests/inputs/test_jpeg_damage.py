"""Tests that damaged JPEG scan data is rejected and that cameras' harmless deviations are not."""

import io

import numpy as np
import pytest
from PIL import Image

from panoweave import simulation
from panoweave.inputs.decoders.base import DecodeError
from support.inputs import load_input_set

SCAN_PARAMETERS = b"\x03\x11\x00\x3f\x00"
DEVIATIONS = {
    "none": lambda data: data,
    "bytes between segments": lambda data: data.replace(b"\xff\xda", b"\0\7\0\xff\xda", 1),
    "JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "scan parameters": lambda data: data.replace(SCAN_PARAMETERS, b"\x03\x11\0\0\0", 1),
    "zero padding": lambda data: data[:-2] + bytes(5000) + data[-2:],
    "random padding": lambda data: data if b"\xff\xc2" in data else data[:-2] + bytes(range(200)) + data[-2:],
    "no end marker": lambda data: data[:-2],
    "trailer": lambda data: data + data[:3000],
}


@pytest.fixture(scope="module", params=[{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def jpeg_data(request):
    Image.fromarray(simulation.generate_map_image((480, 360))).save(buffer := io.BytesIO(), "JPEG", **request.param)
    return buffer.getvalue()


def decode_jpeg(data, scale):
    return load_input_set(data).photos[0].read_raster(scale).pixels


@pytest.mark.parametrize("deviation", DEVIATIONS)
@pytest.mark.parametrize("scale", [1, 0.25])
def test_harmless_deviation_decodes_to_same_pixels(jpeg_data, deviation, scale):
    assert np.array_equal(decode_jpeg(DEVIATIONS[deviation](jpeg_data), scale), decode_jpeg(jpeg_data, scale))


@pytest.mark.parametrize("deviation", ["none", "bytes between segments", "scan parameters"])
@pytest.mark.parametrize("damage", ["zeroed end", "zeroed block", "random block", "deleted block"])
def test_damaged_scan_data_is_rejected(jpeg_data, deviation, damage):
    data = bytearray(DEVIATIONS[deviation](jpeg_data))
    start, size = len(data) // 2, len(data) // 5
    if damage == "zeroed end":
        data[start:] = bytes(len(data) - start)
    else:
        random_bytes = np.random.default_rng(0).integers(0, 255, size, np.uint8).tobytes()
        data[start : start + size] = {"zeroed block": bytes(size), "random block": random_bytes}.get(damage, b"")
    with pytest.raises(DecodeError, match="damaged"):
        decode_jpeg(bytes(data), 0.25)
