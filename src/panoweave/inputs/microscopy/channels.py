"""The channels of microscopy tiles: grouping of files by their names, and selection by name or index."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from panoweave.errors import UsageError
from panoweave.geometry.types import Array
from panoweave.inputs.decoders.base import MeanSource
from panoweave.inputs.decoders.common import JpegSource
from panoweave.inputs.decoders.header import ImageHeader
from panoweave.inputs.microscopy.names import get_stack_pattern, parse_stack_names
from panoweave.model.photo import DecodeSettings, Photo, PixelSource
from panoweave.model.plane_metadata import PlaneMetadata

logger = logging.getLogger(__name__)

ChannelPaths: TypeAlias = dict[str, Path]  # the files of one tile, by channel name

_CHANNEL_NAME_PATTERN = (
    r"dapi|hoechst\d*|fitc|tritc|e?[gyrcb]fp|mcherry|tdtomato|dsred|cy\d(?:\.5)?|(?:alexa|af)\d{3}|t(?:exas|x)[-_ ]?red"
    r"|bright[-_ ]?field|bf|dic|phase|trans|\d{3} ?nm"
)
_UNAMBIGUOUS_PATTERN = (
    rf"(?<![a-z])(?:w\d[-_ ]?)?(?:{_CHANNEL_NAME_PATTERN})(?![a-z\d])|(?<![a-z])(?:channel|chan|ch)[-_ ]?\d+"
)
# These tokens can also be column numbers, camera numbers or ordinary words.
_AMBIGUOUS_PATTERN = (
    r"(?<![a-z])(?:[cw]|band)\d+|(?<![a-z])(?:red|green|blue|nir)(?![a-z])|(?<=[-_ ])(?:405|488|561|640|647)(?!\d)"
)
_ROW_PATTERN = re.compile(r"(?<![a-z])r(?:ow)?[-_ ]?\d+", re.IGNORECASE)
_COLUMN_PATTERN = re.compile(r"(?<![a-z])c\d+", re.IGNORECASE)


def find_multichannel_tiles(headers: Mapping[Path, ImageHeader]) -> list[ChannelPaths]:
    """Return the tiles that are stored as one file per channel, z plane or time point, including incomplete ones."""
    channel_pattern, tiles = _find_channel_files(headers)
    paths = [path for path, header in headers.items() if len(header.planes) == 1 and not _is_color_jpeg(header)]
    if not paths or not re.search(stack_pattern := get_stack_pattern(paths[0].name), paths[0].name, re.IGNORECASE):
        return tiles
    stacks = _group_channel_paths(paths, re.compile("|".join([*channel_pattern, stack_pattern]), re.IGNORECASE))
    names = list(dict.fromkeys(name for stack in stacks for name in stack))
    complete_count = sum(len(stack) == len(names) for stack in stacks)
    return stacks if complete_count > max(1, len(stacks) / 2) and parse_stack_names(names) else tiles


def _find_channel_files(headers: Mapping[Path, ImageHeader]) -> tuple[list[str], list[ChannelPaths]]:
    """Return the pattern of the channel tokens, if there are any, and the tiles that have one file per channel."""
    for pattern in (_UNAMBIGUOUS_PATTERN, f"{_UNAMBIGUOUS_PATTERN}|{_AMBIGUOUS_PATTERN}"):
        # A color JPEG is far more likely to be an ordinary photo than a channel.
        paths = [
            path for path, header in headers.items() if pattern == _UNAMBIGUOUS_PATTERN or not _is_color_jpeg(header)
        ]
        if not paths:  # compiling the pattern takes milliseconds
            continue
        tiles = _group_channel_paths(paths, re.compile(pattern, re.IGNORECASE))
        multichannel_tiles = [tile for tile in tiles if len(tile) > 1]
        has_gray_channel = pattern == _UNAMBIGUOUS_PATTERN and any(
            headers[path].source.is_gray for tile in multichannel_tiles for path in tile.values()
        )
        complete_count = sum(len(tile) == max(map(len, multichannel_tiles)) for tile in multichannel_tiles)
        if (len(tiles) > 1 and 2 * complete_count >= len(tiles)) or len(multichannel_tiles) > 1 or has_gray_channel:
            channel_names = {name for tile in multichannel_tiles for name in tile}
            logger.debug("Detected channel files: names=%s tile_count=%d", sorted(channel_names), len(tiles))
            return [pattern], [tile for tile in tiles if tile.keys() <= channel_names]
    return [], []


def describe_plane_files(headers: Sequence[ImageHeader], settings: DecodeSettings) -> PlaneMetadata | None:
    """Return the metadata of a photo that consists of `headers`; None for one file per channel."""
    if len(headers) == 1:
        return headers[0].plane_metadata
    stack = parse_stack_names([name for name, _ in settings.channel_paths])
    if not stack or any(len(header.planes) > 1 for header in headers):
        return None
    return replace(headers[0].plane_metadata or stack, axes=stack.axes, channel_names=stack.channel_names)


def list_channel_planes(photo: Photo) -> list[tuple[int, ...]]:
    """Return the plane indices of each channel of `photo`. Without metadata, each plane counts as a channel."""
    plane_indices: Array = np.arange(max(1, len(photo.planes)))
    if photo.plane_metadata:
        axes = dict(photo.plane_metadata.axes)
        axes.setdefault("C", 1)
        plane_indices = np.moveaxis(plane_indices.reshape(list(axes.values())), list(axes).index("C"), 0)
    elif photo.decode_settings.channel_paths:
        plane_indices = plane_indices.reshape(len(photo.decode_settings.channel_paths), -1)
    return [tuple(indices) for indices in plane_indices.reshape(len(plane_indices), -1).tolist()]


def average_planes(photo: Photo, plane_indices: tuple[int, ...]) -> PixelSource:
    """Return the source of the mean of the planes `plane_indices` of `photo`."""
    planes = tuple((photo.planes or (photo.source,))[index] for index in plane_indices)
    return planes[0] if len(planes) == 1 else MeanSource(planes)


def get_channel_names(photo: Photo) -> tuple[str, ...]:
    """Return the name of each channel of `photo`; empty if they have none."""
    file_names = tuple(name for name, _ in photo.decode_settings.channel_paths)
    return photo.plane_metadata.channel_names if photo.plane_metadata else file_names


def find_channel_index(photo: Photo, channel: str) -> int:
    """Return the index of `channel`, a case-insensitive name or a zero-based index. Raise `UsageError` if unknown."""
    names, channel_count = get_channel_names(photo), len(list_channel_planes(photo))
    if channel.casefold() in (folded_names := [name.casefold() for name in names]):
        return folded_names.index(channel.casefold())
    if channel.isdecimal() and len(channel) < 9 and int(channel) < channel_count:
        return int(channel)
    name_text = f"one of {', '.join(names)}, or " if names else ""
    raise UsageError(
        f"channel={channel} is not a channel of {photo.name}. Give {name_text}an index from 0 to {channel_count - 1}."
    )


def _is_color_jpeg(header: ImageHeader) -> bool:
    return isinstance(header.source, JpegSource) and not header.source.is_gray


def _group_channel_paths(paths: list[Path], pattern: re.Pattern[str]) -> list[ChannelPaths]:
    tiles: dict[tuple[Path, str], ChannelPaths] = {}
    for path in paths:
        relative_name = f"{path.parent.name}/{_mask_column_token(path.name)}"  # the directory may name the channel
        if tokens := pattern.findall(relative_name):
            tiles.setdefault((path.parent.parent, pattern.sub("*", relative_name)), {})["\0".join(tokens)] = path
    # Tokens common to all files, as from a directory named dapi_test, are not part of a channel name.
    token_lists = [name.split("\0") for tile in tiles.values() for name in tile]
    common_tokens = set.intersection(*map(set, token_lists)) if token_lists else set()
    return [
        {
            "-".join(token for token in name.split("\0") if token not in common_tokens) or name: path
            for name, path in tile.items()
        }
        for tile in tiles.values()
    ]


def _mask_column_token(name: str) -> str:
    """If `name` has a row number, rewrite the nearest `c<number>` token so that it does not match as a channel."""
    if (row_match := _ROW_PATTERN.search(name)) and (column_matches := list(_COLUMN_PATTERN.finditer(name))):
        column_match = min(
            column_matches,
            key=lambda candidate: (
                max(candidate.start() - row_match.end(), row_match.start() - candidate.end()),
                -candidate.start(),
            ),
        )
        return f"{name[: column_match.start()]}column{name[column_match.start() + 1 :]}"
    return name
