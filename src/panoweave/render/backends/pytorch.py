"""The render backend that runs PyTorch kernels, on a GPU or, in tests, on the CPU."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from panoweave.geometry.box import Box
from panoweave.geometry.types import Array, Image, Size
from panoweave.imaging.grid import INVALID_COORDINATE
from panoweave.imaging.pyramid import OPENCV_PYRAMID, PyramidKernels
from panoweave.imaging.raster import Raster, get_white_level
from panoweave.options import InterpolationMode
from panoweave.render.backends.band_blending import BandLayer, BandPlan, compute_band_gains, scale_by_gains
from panoweave.render.backends.base import (
    PlaneFormat,
    RigCompositor,
    RigPlan,
    TaskMapper,
    TilePlan,
    WarpRegion,
    composite_regions,
    locate_source_region,
)

# Images have the axes (row, column, channel), like their NumPy counterparts, but are stored channel by channel.
_SAMPLING_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
_LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]


class DeviceRaster(NamedTuple):
    raster: Raster  # for its geometry
    pixels: Tensor


class _DeviceRegion(NamedTuple):
    """The per-pixel arrays of a `WarpRegion`."""

    source_box: Box
    sampling_grid: Tensor
    background_weight: Tensor | None  # normalized, over the overlap box


class TorchBackend(NamedTuple):
    """A `RenderBackend` on the PyTorch `device`."""

    device: str
    is_accelerator: bool = True

    def upload_source(self, raster: Raster) -> DeviceRaster:
        return DeviceRaster(raster, torch.tensor(np.atleast_3d(raster.pixels), device=self.device))

    def composite_tile(self, plan: TilePlan, sources: Mapping[int, DeviceRaster]) -> list[Image]:
        regions = [
            _upload_region(plan, region, sources[region.photo_index].raster, self.device) for region in plan.regions
        ]
        gain_nodes = {index: _upload_image(nodes, self.device) for index, nodes in plan.gain_nodes.items()}
        pixels = {index: source.pixels for index, source in sources.items()}
        tile = _composite_pixels(plan, regions, pixels, gain_nodes, _upload_alpha(plan, self.device), self.device)
        planes = [_store_image(_extract_plane(tile, plane), plan.dtype) for plane in plan.planes]
        return [plane.squeeze(2).cpu().numpy() for plane in planes]

    def create_rig_compositor(self, plan: RigPlan) -> RigCompositor:
        return _TorchRigCompositor(plan, self.device)


class _TorchRigCompositor:
    """Keeps the maps and weights of a rig on the device. On a GPU, it replays its kernels as one CUDA graph."""

    def __init__(self, plan: RigPlan, device: str) -> None:
        (((self._tile_plan,), band_plan),) = plan.blocks
        rasters, self._device, self._lock = plan.sources, device, threading.Lock()
        self._is_cuda = device != "cpu"
        self._source_scales = [(index, raster.scale) for index, raster in rasters.items()]
        self._frames = {
            index: torch.tensor(np.atleast_3d(raster.pixels), device=device) for index, raster in rasters.items()
        }
        self._host_frames = {index: self._allocate_host_tensor(frame) for index, frame in self._frames.items()}
        self._gains = torch.ones((plan.frame_count, self._tile_plan.planes[0].channel_count), device=device)
        self._has_unit_gains = True
        self._regions = [
            _upload_region(self._tile_plan, region, rasters[region.photo_index], device)
            for region in self._tile_plan.regions
        ]
        self._alpha = _upload_alpha(self._tile_plan, device)
        self._gain_nodes = {index: _upload_image(nodes, device) for index, nodes in self._tile_plan.gain_nodes.items()}
        self._band_plan = band_plan and _upload_band_plan(band_plan, rasters, device)
        self._image = self._composite_frames()  # also initializes the libraries, which a graph cannot record
        if self._is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._image = self._composite_frames()

    def __call__(self, frames: Sequence[Image], gains: Array | None, map_tasks: TaskMapper) -> Image:
        def upload_frame(index: int, scale: float) -> None:
            pixels = np.atleast_3d(Raster(frames[index]).resize_to_scale(scale).pixels)
            np.copyto(self._host_frames[index].numpy(), pixels)
            self._frames[index].copy_(self._host_frames[index], non_blocking=True)

        with self._lock:
            if gains is not None or not self._has_unit_gains:
                self._gains[:] = 1 if gains is None else torch.from_numpy(gains)
                self._has_unit_gains = gains is None
            map_tasks(upload_frame, self._source_scales)
            if self._is_cuda:
                self._graph.replay()
            else:
                self._image = self._composite_frames()
            return self._allocate_host_tensor(self._image).copy_(self._image).squeeze(2).numpy()

    def _allocate_host_tensor(self, template: Tensor) -> Tensor:
        return torch.empty(template.shape, dtype=template.dtype, pin_memory=self._is_cuda)

    def _composite_frames(self) -> Tensor:
        plan, gain_nodes = self._tile_plan, self._gain_nodes
        sources = {index: _convert_to_float(frame, plan.dtype) for index, frame in self._frames.items()}
        if self._band_plan:
            samples = [
                _sample_low_band(sources[layer.photo_index], round(1 / layer.scale), layer.coordinate_map)
                * self._gains[layer.photo_index]
                for layer in self._band_plan.layers
            ]
            gain_nodes = compute_band_gains(self._band_plan, samples, _TORCH_PYRAMID)
        gain_nodes = scale_by_gains(gain_nodes, self._gains)
        tile = _composite_pixels(plan, self._regions, sources, gain_nodes, self._alpha, self._device)
        return _store_image(tile, plan.dtype)


def _composite_pixels(
    plan: TilePlan,
    regions: Sequence[_DeviceRegion],
    sources: Mapping[int, Tensor],
    gain_nodes: Mapping[int, Any],
    alpha: Tensor | None,
    device: str,
) -> Tensor:
    """Return the tile as floats, with all channels at full resolution."""

    def draw_region(index: int, out: Tensor) -> None:
        region, (source_box, sampling_grid, _) = plan.regions[index], regions[index]
        source = _convert_to_float(sources[region.photo_index][source_box.slices], plan.dtype)
        pixels = _sample_image(source, sampling_grid, plan.planes[0].interpolation)
        if region.photo_index in gain_nodes:
            nodes = plan.crop_gain_nodes(gain_nodes[region.photo_index], region)
            pixels *= _upsample_nodes(nodes, region.canvas_box, plan.gain_spacing)
        if plan.dtype.kind == "f":
            out.copy_(pixels)
        else:
            torch.clamp(pixels, 0, get_white_level(plan.dtype), out=out)

    def blend_region(index: int, foreground: Tensor, background: Tensor) -> None:
        weight = regions[index].background_weight
        assert weight is not None
        foreground.lerp_(background, weight)

    shape = max(plane.channel_count for plane in plan.planes), *plan.box.size[::-1]
    tile = torch.zeros(shape, dtype=_select_float_type(plan.dtype), device=device).permute(1, 2, 0)
    composite_regions(plan, tile, draw_region, blend_region, copy_array=torch.clone)
    return tile if alpha is None else tile.mul_(alpha)


def _upload_region(plan: TilePlan, region: WarpRegion, source: Raster, device: str) -> _DeviceRegion:
    source_box, map_nodes = locate_source_region(source, region)
    float_type = _select_float_type(plan.dtype)
    coordinate_map = _upsample_nodes(_upload_image(map_nodes, device).double(), region.canvas_box, region.node_spacing)
    weight = None
    if region.overlap:
        background, foreground = (_upload_image(weight, device) for weight in region.overlap[1:])
        weight = background >= foreground if plan.hard_seams else background / (background + foreground).clamp(1e-20)
        weight = weight.to(float_type)
    return _DeviceRegion(source_box, _create_sampling_grid(coordinate_map, source_box.size).to(float_type), weight)


def _upload_alpha(plan: TilePlan, device: str) -> Tensor | None:
    return None if plan.alpha is None else _upload_image(plan.alpha, device) > 0


def _upload_band_plan(plan: BandPlan, sources: Mapping[int, Raster], device: str) -> BandPlan:
    """Return `plan` in tensors. Each `scale` is then relative to the source, and each map is a sampling grid."""

    def upload_array(array: Array | None) -> Any:
        return None if array is None else _upload_image(array, device)

    layers = []
    for layer in plan.layers:
        source = sources[layer.photo_index]
        factor = min(max(1, round(source.scale / layer.scale)), *source.size)
        coordinate_map = Raster(source.pixels, source.scale / factor).from_photo(layer.coordinate_map)
        low_band_size = source.size[0] // factor, source.size[1] // factor
        sampling_grid: Any = _create_sampling_grid(upload_array(coordinate_map), low_band_size)
        arrays = map(upload_array, (layer.gain, layer.valid_mask))
        layers.append(BandLayer(layer.photo_index, 1 / factor, sampling_grid, *arrays))
    seam_level, *blend_levels = (
        level._replace(weights=list(map(upload_array, level.weights)))
        for level in (plan.seam_level, *plan.blend_levels)
    )
    return plan._replace(layers=layers, seam_level=seam_level, blend_levels=blend_levels)


def _upload_image(image: Array, device: str) -> Tensor:
    return torch.tensor(np.atleast_3d(image), device=device).permute(2, 0, 1).contiguous().permute(1, 2, 0)


def _select_float_type(dtype: np.dtype[Any]) -> torch.dtype:
    """The normalized coordinates of `grid_sample` are accurate enough in float32 only for 8-bit pixels."""
    return torch.float32 if dtype == np.uint8 else torch.float64


def _convert_to_float(image: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if image.dtype == _select_float_type(dtype):
        return image
    return image.permute(2, 0, 1).to(_select_float_type(dtype), memory_format=torch.contiguous_format).permute(1, 2, 0)


def _store_image(image: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Return the float `image`, which is overwritten, rounded to `dtype` and with interleaved channels."""
    rounded_image = image if dtype.kind == "f" else image.round_()
    return rounded_image.to(getattr(torch, dtype.name), memory_format=torch.contiguous_format)


def _extract_plane(tile: Tensor, plane: PlaneFormat) -> Tensor:
    if plane.channel_count < tile.shape[2]:
        tile = tile @ tile.new_tensor(_LUMA_WEIGHTS)
    return functional.avg_pool2d(tile.permute(2, 0, 1), plane.subsampling, ceil_mode=True).permute(1, 2, 0)


def _create_sampling_grid(coordinate_map: Tensor, source_size: Size) -> Tensor:
    """Return the normalized coordinates for `grid_sample` of the pixel coordinates in `coordinate_map`."""
    size = torch.tensor(source_size).to(coordinate_map)
    return ((2 * coordinate_map.nan_to_num(INVALID_COORDINATE) + 1) / size - 1).contiguous()[None]


def _sample_image(image: Tensor, sampling_grid: Tensor, interpolation: InterpolationMode) -> Tensor:
    planes = image.permute(2, 0, 1)[None]
    samples = functional.grid_sample(planes, sampling_grid, _SAMPLING_MODES[interpolation], "border", False)
    return samples[0].permute(1, 2, 0)


def _sample_low_band(source: Tensor, factor: int, sampling_grid: Any) -> Tensor:
    low_band = functional.avg_pool2d(source.permute(2, 0, 1), factor).permute(1, 2, 0)
    return _sample_image(low_band.float(), sampling_grid, "linear")


def _upsample_nodes(nodes: Tensor, box: Box, node_spacing: int) -> Tensor:
    covered_box = box.get_node_range(node_spacing).scale_coordinates(node_spacing)
    planes: Tensor = functional.interpolate(nodes.permute(2, 0, 1)[None], covered_box.size[::-1], mode="bilinear")
    return planes[0].permute(1, 2, 0)[box.get_relative_slices(covered_box)]


def _resample_level(image: Tensor, size: Size) -> Tensor:
    """Return the adjacent pyramid level of `image` that has `size`."""
    row_matrix = _get_level_matrix(image.shape[0], size[1], image.device)
    column_matrix = _get_level_matrix(image.shape[1], size[0], image.device)
    return (row_matrix @ (image.permute(2, 0, 1) @ column_matrix.T)).permute(1, 2, 0)


@cache
def _get_level_matrix(length: int, new_length: int, device: torch.device) -> Tensor:
    """Return the matrix of OpenCV's pyramid step along one axis, from its impulse responses.

    It is never evicted, because a CUDA graph holds only its address.
    """
    impulses = np.eye(length, dtype=np.float32)[..., None].repeat(2, axis=2)
    responses = [
        OPENCV_PYRAMID.reduce_image(impulse)
        if new_length < length
        else OPENCV_PYRAMID.expand_image(impulse, (4, new_length))
        for impulse in impulses
    ]
    return torch.tensor(np.stack([response[:, 0] for response in responses], 1), device=device)


_TORCH_PYRAMID = PyramidKernels(
    lambda image: _resample_level(image, (-(-image.shape[1] // 2), -(-image.shape[0] // 2))),
    _resample_level,
    lambda image, size: image.new_zeros((image.shape[2], size[1], size[0])).permute(1, 2, 0),
)
