"""The instances of moving objects over all photos. Cuts remove every instance that they can; one is then restored."""

from collections.abc import Iterator, Mapping, Sequence

import cv2
import numpy as np
from msgspec.structs import replace

from panoweave.composite.layer import Layer
from panoweave.composite.seams.overlap import CutLayer, ObjectInstance
from panoweave.geometry.types import Array, Pair, Rays
from panoweave.numerics.graph import find_connected_components

MAX_AREA_RATIO = 3  # between two instances of one object
MAX_COLOR_DISTANCE = 45  # between their mean colors, in 8-bit levels


def restore_instances(cut_layers: Mapping[int, CutLayer], neighbor_lists: Sequence[Sequence[int]]) -> list[Layer]:
    """Return the layers, with the most central instance shown of each object that the cuts removed from several photos.

    An object that was found in one photo only stays removed, since another photo may show it outside any overlap.
    `cut_layers` is ordered bottom first, and its keys index `neighbor_lists`.
    """
    layers = {index: cut_layer.layer for index, cut_layer in cut_layers.items()}
    layer_indices = {layer.photo_index: index for index, layer in layers.items()}
    z_order = {index: position for position, index in enumerate(layers)}
    instances = [instance for cut_layer in cut_layers.values() for instance in cut_layer.object_instances]
    owners = [layer_indices[instance.photo_index] for instance in instances]

    def list_upper_indices(index: int) -> list[int]:
        return [other for other in neighbor_lists[index] if z_order[other] > z_order[index]]

    def is_visible(member: int) -> bool:
        center = instances[member].outline.mean(0)
        return _is_opaque(layers[owners[member]], center) and not any(
            _is_opaque(layers[index], center) for index in list_upper_indices(owners[member])
        )

    for group in find_connected_components(range(len(instances)), _match_instances(instances, owners, neighbor_lists)):
        restorable = [member for member in group if instances[member].is_restorable]
        if len(group) < 2 or not restorable or any(map(is_visible, group)):
            continue
        member = max(restorable, key=lambda member: instances[member].centrality)
        for index in [owners[member], *list_upper_indices(owners[member])]:
            layers[index] = _fill_seam_mask(layers[index], instances[member].outline, index == owners[member])
    return list(layers.values())


def _match_instances(
    instances: Sequence[ObjectInstance], owners: Sequence[int], neighbor_lists: Sequence[Sequence[int]]
) -> Iterator[Pair]:
    """Yield the index pairs of the instances that look alike and belong to overlapping layers."""
    colors, areas = (
        np.array([instance.color for instance in instances]),
        np.array([instance.area for instance in instances]),
    )
    owner_array = np.array(owners)
    for index, owner in enumerate(owners):
        others = np.flatnonzero(np.isin(owner_array[:index], neighbor_lists[owner]))
        is_similar = np.linalg.norm(colors[others] - colors[index], axis=1) < MAX_COLOR_DISTANCE
        is_similar &= np.abs(np.log(areas[others] / areas[index])) < np.log(MAX_AREA_RATIO)
        yield from ((other, index) for other in others[is_similar].tolist())


def _is_opaque(layer: Layer, ray: Rays) -> bool:
    point: Array = layer.camera.project_rays(ray[None, None]).astype(np.float32)
    if not (np.isfinite(point).all() and layer.compute_valid_mask(point).all()):
        return False
    return layer.seam_mask is None or bool(layer.seam_mask.sample_points(point)[0, 0] > 127)


def _fill_seam_mask(layer: Layer, outline: Rays, is_opaque: bool) -> Layer:
    """Return `layer` with its seam mask set inside the polygon `outline`."""
    points = layer.camera.project_rays(outline)
    if layer.seam_mask is None or not np.isfinite(points).all():
        return layer
    polygon = np.rint(layer.seam_mask.from_photo(points).clip(-1e4, 1e4)).astype(np.int32)
    region = cv2.GaussianBlur(cv2.fillPoly(np.zeros_like(layer.seam_mask.pixels), [polygon], (255,)), (3, 3), 0)
    pixels = (
        cv2.max(layer.seam_mask.pixels, region)
        if is_opaque
        else cv2.min(layer.seam_mask.pixels, cv2.bitwise_not(region))
    )
    return replace(layer, seam_mask=layer.seam_mask.replace_pixels(pixels))
