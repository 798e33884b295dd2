"""The identity of the tiles in a file with several series, whatever its format."""

import hashlib

from msgspec.structs import replace

from panoweave.inputs.decoders.header import ImageHeader


def identify_series(header: ImageHeader, file_fingerprint: str) -> ImageHeader:
    """Return `header` with a fingerprint and a region for each series, so that the file is hashed only once."""
    series = []
    for index, tile in enumerate(header.series):
        region = f"{header.source.path} {tile.stage_location.region}"  # two such files are two slides
        fingerprint = hashlib.sha256(f"{file_fingerprint}#{index}".encode()).hexdigest()
        series.append(
            replace(tile, stage_location=replace(tile.stage_location, region=region), fingerprint=fingerprint)
        )
    return replace(header, series=tuple(series))
