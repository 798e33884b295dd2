"""Tests of parsing numbers with decimal commas and thousands separators."""

import pytest

from panoweave.errors import PanoweaveError
from panoweave.interchange.numbers import parse_numbers


def parse_row(text, max_magnitude=6000):
    cells = text.split(";")
    return parse_numbers([("line 1", cell) for cell in cells], [max_magnitude] * len(cells))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\uff11\uff12\uff0e\uff15;1\u202f250", [12.5, 1250]),
        ("1.250;7", [1.25, 7]),
        ("1,250;20,585", [1.25, 20.585]),
        ("1,250;0,000", [1.25, 0]),
        ("1,250;3.5", [1250, 3.5]),
        ("1.250;3,5", [1250, 3.5]),
        ("1,250.5;1.250,5;1 250,5;1'250.5", [1250.5] * 4),
        ("−1,5E2;1,000,000", [-150, 1e6]),
    ],
)
def test_decimal_mark_is_inferred_from_the_file(text, expected):
    assert parse_row(text) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("1,250;7", "thousands or decimals"), ("1,2,3", "number"), ("", "number")]
)
def test_ambiguous_or_invalid_number_is_rejected(text, message):
    with pytest.raises(PanoweaveError, match=f"line 1.*{message}"):
        parse_row(text)
