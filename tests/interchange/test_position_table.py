"""Tests of tile positions in tables."""

from pathlib import Path

import pytest

from panoweave.errors import PanoweaveError
from panoweave.interchange.fiji import parse_tile_configuration


@pytest.mark.parametrize(
    "text",
    [
        "file,x,y\na.tif,0,-2.5\nb.tif,900,3\n",
        "Slide 7\n\nFILE_NAME;STAGE_X;STAGE_Y\r\na.tif;0;-2,5\r\n;;\r\nb.tif;900;3\r\n",
        "row\tcol\tY Position (µm)\tX Position (µm)\timage\n0\t0\t-2.5\t0\ta.tif\n0\t1\t3\t900\tb.tif\n",
        ',"filename","row","column"\n0,"a.tif",-2.5,0\n1,"b.tif",3,900\n',
        "file: a.tif; corr: -1.0; position: (0, -2.5); grid: (0, 0);\nfile: b.tif; corr: 0.9; position: (900, 3);\n",
    ],
    ids=["plain", "spreadsheet", "reordered", "cells", "mist"],
)
def test_table_gives_the_position_of_each_file(text):
    assert parse_tile_configuration(text, Path("p")) == {("a.tif", None): (0, -2.5, 0), ("b.tif", None): (900, 3, 0)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x,y\na.tif,0,5,2,5\n", "Line 2 of p has 5 values, but its header has 3"),
        ("file,x,y\na.tif,0,n/a\n", "Line 2 of p has 'n/a' where a number is expected"),
        ("file,x_px,x_um,y\na.tif,0,0,0\n", "two x columns, x_px and x_um"),
        ("a.tif,0,5\n", "needs a header with the columns file, x and y"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_line(text, message):
    with pytest.raises(PanoweaveError, match=message):
        parse_tile_configuration(text, Path("p"))
