"""OME-Zarr writer: an OME-NGFF 0.4 multiscale image in Zarr format 2, with one chunk per tile."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array
from panoweave.imaging.tiles import TILE_SIZE, list_tile_boxes
from panoweave.inputs.decoders.header import SOFTWARE_NAME
from panoweave.model.plane_metadata import PlaneMetadata
from panoweave.model.tiled_image import TiledImage
from panoweave.output.metadata.exif import build_metadata, build_text_fields
from panoweave.output.metadata.planes import describe_planes
from panoweave.output.paths import check_directory_replaceable
from panoweave.output.pyramid import PyramidLevel, render_pyramids
from panoweave.output.settings import EncoderSettings
from panoweave.output.tile_store import open_tile_store
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_directory_atomically

_COMPRESSOR = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0}
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}  # in NGFF's order
_RGB_COLORS = {"red": "FF0000", "green": "00FF00", "blue": "0000FF"}
_CHANNEL_COLORS = ("0000FF", "00FF00", "FF0000", "FF00FF", "00FFFF", "FFFF00")


class BloscCodec(Record):
    """Blosc compression of a chunk whose channel axis is first."""

    def encode(self, pixels: Array) -> bytes:
        chunk = b"".join(channel.data for channel in cv2.split(pixels))
        return bytes(
            imagecodecs.blosc_encode(chunk, 1, compressor="zstd", shuffle=1, typesize=pixels.itemsize, numthreads=1)
        )

    def decode(self, data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        chunk = np.frombuffer(imagecodecs.blosc_decode(data, numthreads=1), dtype).reshape(-1, *shape[:2])
        return np.asarray(cv2.merge(list(chunk)))


def write_image(planes: Sequence[TiledImage], path: Path, settings: EncoderSettings, executor: Executor) -> None:
    """Write the directory `path`. The color channels of a plane are consecutive on the channel axis."""
    metadata = describe_planes(planes, build_metadata(planes[0], settings, planes[0].dtype))
    plane_axes = dict(metadata.axes)
    axes = [axis for axis in _AXIS_TYPES if axis in "CYX" or axis in plane_axes]
    plane_indices = [dict(zip(plane_axes, index, strict=True)) for index in np.ndindex(*plane_axes.values())]
    with open_tile_store(path, planes, settings) as store:
        pyramids = render_pyramids(planes, store, BloscCodec(), executor, include_alpha=False)
        with write_directory_atomically(path, force=settings.force) as directory:
            for level_index, levels in enumerate(zip(*pyramids, strict=True)):
                (array_directory := directory / str(level_index)).mkdir()
                _write_json(array_directory / ".zarray", _describe_array(levels[0], axes, plane_axes))
                for level, indices in zip(levels, plane_indices, strict=True):
                    plane_directory = array_directory.joinpath(*(str(indices.get(axis, 0)) for axis in axes[:-2]))
                    _write_chunks(level, plane_directory, executor)
            coarsest_levels = [
                (indices.get("C", 0), pyramid[-1]) for indices, pyramid in zip(plane_indices, pyramids, strict=True)
            ]
            attributes = {
                "generator": SOFTWARE_NAME,
                **({"description": planes[0].description} if planes[0].description else {}),
                **build_text_fields(planes[0], settings),
                "multiscales": [_describe_multiscale(axes, metadata, len(pyramids[0]))],
                "omero": _describe_channels(coarsest_levels, metadata),
            }
            _write_json(directory / ".zattrs", attributes)
            _write_json(directory / ".zgroup", {"zarr_format": 2})
            if path.exists():
                check_directory_replaceable(path, [], settings.force)


def _write_json(path: Path, value: object) -> None:
    path.write_bytes(json.dumps(value, indent=2).encode())


def _write_chunks(level: PyramidLevel, directory: Path, executor: Executor) -> None:
    for box in executor.job.track_progress(list_tile_boxes(level.size)):
        row_directory = directory / str(box.top // TILE_SIZE)
        if not box.left:
            row_directory.mkdir(parents=True)
        (row_directory / str(box.left // TILE_SIZE)).write_bytes(level.read_encoded_tile(box))


def _describe_array(level: PyramidLevel, axes: Sequence[str], plane_axes: dict[str, int]) -> dict[str, object]:
    sizes = plane_axes | {"C": plane_axes.get("C", 1) * level.channel_count, "Y": level.size[1], "X": level.size[0]}
    chunk_sizes = {"C": level.channel_count, "Y": TILE_SIZE, "X": TILE_SIZE}
    return {
        "zarr_format": 2,
        "shape": [sizes[axis] for axis in axes],
        "chunks": [chunk_sizes.get(axis, 1) for axis in axes],
        "dtype": level.dtype.str,
        "compressor": _COMPRESSOR,
        "filters": None,
        "fill_value": 0,
        "order": "C",
        "dimension_separator": "/",
    }


def _describe_multiscale(axes: Sequence[str], metadata: PlaneMetadata, level_count: int) -> dict[str, object]:
    spacings = dict(zip("XY", metadata.pixel_size or (), strict=False))
    spacings |= {"Z": metadata.z_spacing} if metadata.z_spacing else {}
    base_scale, datasets = np.array([spacings.get(axis, 1.0) for axis in axes]), []
    for level_index in range(level_count):
        scale = base_scale * [2**level_index if axis in "XY" else 1 for axis in axes]
        transformations = [
            {"type": "scale", "scale": scale.tolist()},
            {"type": "translation", "translation": ((scale - base_scale) / 2).tolist()},  # of the first pixel center
        ]
        datasets.append({"path": str(level_index), "coordinateTransformations": transformations})
    axis_records = [
        {"name": axis.lower(), "type": _AXIS_TYPES[axis]} | ({"unit": "micrometer"} if axis in spacings else {})
        for axis in axes
    ]
    return {"version": "0.4", "name": "mosaic", "type": "mean", "axes": axis_records, "datasets": datasets}


def _describe_channels(levels: Sequence[tuple[int, PyramidLevel]], metadata: PlaneMetadata) -> dict[str, object]:
    """Return the display settings. `levels` holds the channel index and the coarsest level of each plane."""
    ranges: dict[int, tuple[float, float]] = {}
    for index, level in levels:
        pixels, (low, high) = level.read_region(Box.from_size(level.size)), ranges.get(index, (0, 0))
        ranges[index] = min(low, pixels.min().item()), max(high, pixels.max().item())
    dtype, is_rgb, channels = levels[0][1].dtype, levels[0][1].channel_count == 3, []
    for index, (low, high) in ranges.items():
        name = metadata.channel_names[index] if metadata.channel_names else f"channel {index}"
        if is_rgb:
            colors = {f"{name} {label}" if len(ranges) > 1 else label: color for label, color in _RGB_COLORS.items()}
        else:
            colors = {name: _CHANNEL_COLORS[index % len(_CHANNEL_COLORS)] if len(ranges) > 1 else "FFFFFF"}
        window = {"min": low, "max": high if dtype.kind == "f" else np.iinfo(dtype).max, "start": low, "end": high}
        channels += [
            {"label": label, "color": color, "active": True, "window": window} for label, color in colors.items()
        ]
    return {"version": "0.4", "channels": channels, "rdefs": {"model": "color" if len(channels) > 1 else "greyscale"}}
