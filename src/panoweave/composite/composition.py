"""Solves gains and seams, which belong to the photos and do not depend on the canvas."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from panoweave.composite.bounding_spheres import compute_photo_spheres, find_sphere_neighbors
from panoweave.composite.canvas.selection import compute_native_focal
from panoweave.composite.exposure.compensation import compensate_exposure
from panoweave.composite.layer import Layer, get_canonical_order
from panoweave.composite.pixel_format import PixelFormat, select_pixel_format
from panoweave.composite.seams.coarse import SeamSettings, find_seams
from panoweave.model.alignment import Alignment
from panoweave.record import Record
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import StageName


class ExposureSettings(Record):
    """The options that a composition depends on."""

    exposure: str = "auto"  # "off" disables gains and vignetting correction
    depth: str = "auto"  # of the output; "float" also merges brackets to linear radiance
    moving_objects: str = "auto"  # "all" keeps every instance


class Composition(Record, eq=False):
    """Layers with gain maps and seam masks. They are in photo coordinates, so they are valid for any canvas."""

    layers: Sequence[Layer]  # bottom layer first
    pixel_format: PixelFormat
    planar: bool
    is_exact: bool = False  # the layers agree pixel for pixel, so they need no blending

    @cached_property
    def native_focals(self) -> dict[int, float]:
        """The canvas focal length at which each layer has scale 1, by photo index."""
        return {layer.photo_index: compute_native_focal(layer.camera, self.planar) for layer in self.layers}


def create_layers(alignment: Alignment, depth: str) -> list[Layer]:
    """Return one layer for each photo of `alignment`, with each bracket fused into a single layer."""
    layers = {
        index: Layer(index, alignment.photos[index], alignment.cameras[index])
        for index in get_canonical_order(alignment.photos)
    }
    for bracket in alignment.brackets:
        from panoweave.composite.exposure.fusion import fuse_bracket

        fused_layer = fuse_bracket([layers[index] for index in bracket], linear=depth == "float")
        layers[fused_layer.photo_index] = fused_layer
        for index in set(bracket) - {fused_layer.photo_index}:
            del layers[index]
    return list(layers.values())


def compute_composition(
    alignment: Alignment, settings: ExposureSettings, executor: Executor, solve_seam_warps: bool = False
) -> Composition:
    """Return the composition of `alignment`: compensate exposure, then find seams.

    With `solve_seam_warps`, the cameras of the layers get new seam warps. Gains do not depend on seam warps.
    """
    planar = alignment.is_planar
    if alignment.is_exact:
        pixel_format = select_pixel_format(alignment.photos, planar, settings.depth, executor)
        return Composition(create_layers(alignment, settings.depth), pixel_format, planar, is_exact=True)
    layers, pixel_format, neighbor_lists = _compensate_alignment(alignment, settings, executor)
    if not solve_seam_warps:
        layers = [replace(layer, camera=alignment.cameras[layer.photo_index]) for layer in layers]
    seam_settings = SeamSettings(settings.moving_objects == "all", solve_seam_warps)
    with executor.job.enter_stage(StageName.SEAMS):
        layers = find_seams(layers, neighbor_lists, pixel_format, alignment.inferred_indices, executor, seam_settings)
    return Composition(layers, pixel_format, planar)


def convert_composition_depth(
    composition: Composition, alignment: Alignment, settings: ExposureSettings, executor: Executor
) -> Composition:
    """Return `composition` at the depth of `settings`: the same seams, with the gains of that pixel format."""
    layers, pixel_format, _ = _compensate_alignment(alignment, settings, executor)
    layers_by_index = {layer.photo_index: layer for layer in layers}
    layers = [
        replace(layers_by_index[layer.photo_index], camera=layer.camera, seam_mask=layer.seam_mask)
        for layer in composition.layers
    ]
    return Composition(layers, pixel_format, composition.planar)


def create_plane_composition(
    composition: Composition, plane_index: int, settings: ExposureSettings, executor: Executor
) -> Composition:
    """Return `composition` for one plane or channel of its photos: the same seams, with its own flat field."""
    layers = [
        replace(layer, photo=replace(layer.photo, source=layer.photo.planes[plane_index], planes=()), gain_map=None)
        for layer in composition.layers
    ]
    layers, pixel_format, _ = _compensate_layers(layers, composition.planar, settings, executor)
    return Composition(layers, pixel_format, composition.planar)


def _compensate_alignment(
    alignment: Alignment, settings: ExposureSettings, executor: Executor
) -> tuple[list[Layer], PixelFormat, list[list[int]]]:
    """Call `_compensate_layers` on the layers of `alignment`, without their seam warps."""
    layers = create_layers(alignment, settings.depth)
    layers = [replace(layer, camera=layer.camera.remove_seam_warp()) for layer in layers]
    return _compensate_layers(layers, alignment.is_planar, settings, executor)


def _compensate_layers(
    layers: list[Layer], planar: bool, settings: ExposureSettings, executor: Executor
) -> tuple[list[Layer], PixelFormat, list[list[int]]]:
    """Return the layers with their gain maps, the pixel format and the neighbor indices of each layer."""
    with executor.job.enter_stage(StageName.EXPOSURE_COMPENSATION):
        pixel_format = select_pixel_format([layer.photo for layer in layers], planar, settings.depth, executor)
        neighbor_lists = find_sphere_neighbors(compute_photo_spheres([layer.camera for layer in layers], planar))
        if settings.exposure != "off":
            layers = compensate_exposure(layers, neighbor_lists, pixel_format, planar, executor)
    return layers, pixel_format, neighbor_lists
