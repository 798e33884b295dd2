"""Tests that each record converts to its runtime type and back with the released keys, in their order."""

import msgspec
import pytest

from panoweave.interchange import project_schema as schema

LENS_FIELDS = b'"size":[600,400],"focal":500.0,"distortion":[0.1,0.2,0.3],"shift":[4.0,-5.0],"circle":190.0'


def test_canvas_round_trips_released_keys():
    text = b'{"projection":"panini","focal":500.0,"centre":[10.5,20.5],"size":[700,300],"view":[1.0,2.0,3.0]}'
    canvas = schema.create_canvas(msgspec.json.decode(text, type=schema.CanvasRecord))
    assert msgspec.json.encode(schema.create_canvas_record(canvas)) == text


@pytest.mark.parametrize(
    "template",
    [b'{"model":"division",%b}', b'{"model":"hugin",%b,"kind":"thoby","shear":[6.0,7.0],"orientation":6}'],
)
def test_lens_round_trips_released_keys(template):
    lens = schema.create_lens(msgspec.json.decode(template % LENS_FIELDS, type=schema.LensRecord))
    assert msgspec.json.encode(schema.create_lens_record(lens)) == template % LENS_FIELDS


def test_photo_round_trips_released_keys(tmp_path):
    text = (
        b'{"path":"in/a.tif","size":[600,400],"fingerprint":"ab","position":3,"orientation":6,"frame":[12,400.5],'
        b'"channels":{"DAPI":"in/a.tif"},"white_balance":[2.0,1.0,1.5],"converted_to":"AAE=","masks":["m.png"],'
        b'"outlines":[["keep",[[0.0,0.0],[9.0,0.0],[9.0,9.0]]]]}'
    )
    photo = schema.create_unresolved_photo(msgspec.json.decode(text, type=schema.PhotoRecord), tmp_path)
    assert photo.name == f"{tmp_path / 'in/a.tif'}#12"
    assert msgspec.json.encode(schema.create_photo_record(photo, tmp_path)) == text
