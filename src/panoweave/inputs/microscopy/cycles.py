"""Imaging cycles: repeated scans of one slide with other stains, whose channels form one image."""

from collections.abc import Sequence

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.inputs.microscopy.channels import get_channel_names, list_channel_planes
from panoweave.model.photo import Photo
from panoweave.model.plane_metadata import PlaneMetadata


def merge_cycle_metadata(photos: Sequence[Photo]) -> PlaneMetadata:
    """Return the metadata of all channels of `photos`, one tile per cycle. The channel is the slowest axis.

    Raise `PanoweaveError` if the cycles differ in their planes per channel.
    """
    channel_lists = list(map(list_channel_planes, photos))
    if len({len(channels[0]) for channels in channel_lists}) > 1:
        counts = [len(channels[0]) for channels in channel_lists]
        raise PanoweaveError(f"The cycles differ in their number of z-slices or time points: {counts}.")
    entries = [
        (cycle_number, name)
        for cycle_number, (photo, channels) in enumerate(zip(photos, channel_lists, strict=True), 1)
        for name in get_channel_names(photo) or [f"Channel {index}" for index in range(len(channels))]
    ]
    names = [name for _, name in entries]
    unique_names = tuple(f"{name} (cycle {number})" if names.count(name) > 1 else name for number, name in entries)
    metadata = photos[0].plane_metadata or PlaneMetadata((("Z", len(channel_lists[0][0])),))
    other_axes = [(axis, size) for axis, size in metadata.axes if axis != "C"]
    return replace(metadata, axes=(("C", len(entries)), *other_axes), channel_names=unique_names)
