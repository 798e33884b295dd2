"""A ray caster for synthetic scenes. It draws the sky, the ground and then the quads from far to near."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import normalize_rays
from panoweave.geometry.types import Array, Image, Rays
from panoweave.simulation.town.landscape import GROUND_DETAIL_WIDTH, GROUND_WIDTH
from panoweave.simulation.town.scene import SyntheticScene
from panoweave.simulation.town.textures import CAMERA_HEIGHT, TexturedQuad

_SUPERSAMPLING = 2  # samples per pixel along each axis
_NODE_SPACING = 4  # pixels between exact rays; the others are interpolated
_CULLING_SPACING = 8  # pixels between the rays used for visibility culling


def render_scene(scene: SyntheticScene, quads: Sequence[TexturedQuad], camera: Camera, position: Array) -> Image:
    """Return the gamma-encoded 8-bit RGB view of `camera` at `position`."""
    width, height = camera.lens.size
    # Upsampling is inaccurate within half a node of the border, so pad each side by `_CULLING_SPACING`.
    xs, ys = (
        np.arange(-_CULLING_SPACING, -(-side // _CULLING_SPACING) * _CULLING_SPACING + _CULLING_SPACING, _NODE_SPACING)
        + (_NODE_SPACING - 1) / 2
        for side in (width, height)
    )
    nodes = normalize_rays(camera.unproject_points(np.stack(np.meshgrid(xs, ys), -1))).astype(np.float32)
    rays = _upsample_bilinear(nodes, _NODE_SPACING * _SUPERSAMPLING)
    node_angles = [np.linalg.norm(np.gradient(nodes, axis=axis), axis=-1) for axis in (0, 1)]
    pixel_angles = np.maximum(*node_angles) / _NODE_SPACING

    sky_map = (nodes[..., ::2] / (1 + abs(nodes[..., 1:2])) + 1) * ((len(scene.sky) - 1) / 2)
    sky_map = _upsample_bilinear(sky_map, _NODE_SPACING)
    sky = cv2.remap(scene.sky, sky_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    image = _upsample_bilinear(cv2.cvtColor(sky, cv2.COLOR_RGB2RGBA), _SUPERSAMPLING)
    _draw_ground(image, scene, rays, nodes, pixel_angles, position)
    for quad, window, pixel_angle in _find_visible_quads(quads, nodes, pixel_angles, position):
        _draw_quad(image[window], quad, rays[window], pixel_angle, position)
    pixels = cv2.resize(image, None, fx=1 / _SUPERSAMPLING, fy=1 / _SUPERSAMPLING, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(pixels[_CULLING_SPACING:, _CULLING_SPACING:][:height, :width], cv2.COLOR_RGBA2RGB)


def _upsample_bilinear(values: Array, factor: int) -> Array:
    return cv2.resize(values, None, fx=factor, fy=factor, interpolation=cv2.INTER_LINEAR)


def _compute_bounding_slices(mask: Array, factor: int) -> tuple[slice, slice]:
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return slice(top * factor, (top + height) * factor), slice(left * factor, (left + width) * factor)


def _project_to_plane(rays: Rays, plane_from_ray: Array) -> Array:
    """Return the plane coordinates of `rays`, given the 3 × 3 homography `plane_from_ray`."""
    return cv2.perspectiveTransform(rays, np.column_stack([plane_from_ray, np.zeros(3)]))


def _draw_ground(
    image: Image, scene: SyntheticScene, rays: Rays, nodes: Rays, pixel_angles: Array, position: Array
) -> None:
    height, sin_depression = CAMERA_HEIGHT - position[1], np.maximum(nodes[..., 1], 1e-3)
    footprint = pixel_angles * height / sin_depression**1.7  # meters per pixel, partly foreshortened
    ground_mask = nodes[..., 1] > -pixel_angles * _NODE_SPACING
    if not ground_mask.any():
        return
    window = _compute_bounding_slices(ground_mask, _NODE_SPACING * _SUPERSAMPLING)
    node_window = _compute_bounding_slices(ground_mask, 1)
    footprint, ground_mask = footprint[node_window], ground_mask[node_window]
    points = _project_to_plane(rays[window], np.array([[height, position[0], 0], [0, position[2], height], [0, 1, 0]]))
    np.clip(points, 0.2 - GROUND_WIDTH / 2, GROUND_WIDTH / 2 - 0.2, out=points)  # extend the border to the horizon
    color = _sample_mipmaps(scene.ground_mipmaps, points, footprint, ground_mask, GROUND_WIDTH)
    detail = _sample_mipmaps(scene.detail_mipmaps, points, footprint, ground_mask, GROUND_DETAIL_WIDTH)
    pavement = cv2.multiply(color, cv2.cvtColor(detail, cv2.COLOR_GRAY2RGBA), scale=1 / 200)
    cv2.copyTo(pavement, (rays[window][..., 1] > 0).view(np.uint8), image[window])


def _sample_mipmaps(
    levels: Sequence[Image], points: Array, footprint: Array, target_mask: Array, width: float
) -> Image:
    """Sample a repeating texture, `width` meters wide, from the mipmap level that matches `footprint`."""
    level_indices = np.log2(footprint * len(levels[0]) / width).clip(0, len(levels) - 1).astype(np.uint8)
    sampled = np.zeros((*points.shape[:2], *levels[0].shape[2:]), np.uint8)
    for level_index in np.unique(level_indices[target_mask]).tolist():
        level, mask = levels[level_index], target_mask & (level_indices == level_index)
        window, density = _compute_bounding_slices(mask, _NODE_SPACING * _SUPERSAMPLING), len(level) / width
        texels = points[window] * np.float32(density) + np.float32(GROUND_WIDTH / 2 * density - 0.5)
        texels -= np.floor(texels * np.float32(1 / len(level))) * len(level)  # BORDER_WRAP alone is slow
        level_samples = cv2.remap(level, texels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        node_mask = mask[_compute_bounding_slices(mask, 1)].view(np.uint8)
        copy_mask = cv2.resize(node_mask, level_samples.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cv2.copyTo(level_samples, copy_mask, sampled[window])
    return sampled


def _find_visible_quads(
    quads: Sequence[TexturedQuad], nodes: Rays, pixel_angles: Array, position: Array
) -> Iterator[tuple[TexturedQuad, tuple[slice, slice], float]]:
    """Yield each front-facing quad in view, with its sample window and the mean pixel angle there."""
    step = _CULLING_SPACING // _NODE_SPACING
    test_rays, pixel_angles = nodes[::step, ::step], pixel_angles[::step, ::step]
    directions = np.ascontiguousarray(test_rays.reshape(-1, 3).T)
    tolerance = -1.5 * _CULLING_SPACING * pixel_angles.ravel()
    corners = np.array([quad.corners for quad in quads]) - position
    edge_normals, centers = normalize_rays(np.cross(corners, np.roll(corners, -1, 1))), normalize_rays(corners.mean(1))
    plane_normals = np.concatenate([edge_normals, centers[:, None]], 1).astype(np.float32)
    is_front_facing = np.einsum("ni,ni->n", edge_normals[:, 0], centers) > 1e-4
    is_candidate = (plane_normals @ directions[:, ::7] > 8 * tolerance[::7]).all(1).any(1)
    for index in np.flatnonzero(is_front_facing & is_candidate).tolist():
        visible_mask = (plane_normals[index] @ directions > tolerance).all(0).reshape(pixel_angles.shape)
        if visible_mask.any():
            window = _compute_bounding_slices(visible_mask, _CULLING_SPACING * _SUPERSAMPLING)
            yield quads[index], window, float(pixel_angles[visible_mask].mean())


def _draw_quad(image: Image, quad: TexturedQuad, rays: Rays, pixel_angle: float, position: Array) -> None:
    # Downsampling the texture to its projected size anti-aliases both its color and its alpha.
    corners = normalize_rays(quad.corners - position)
    projected_size = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1).reshape(2, 2).max(0) / pixel_angle
    width, height = np.minimum(np.ceil(1.4 * projected_size), quad.texture.shape[1::-1]).astype(int).tolist()
    texture = quad.texture
    while texture.shape[1] >= 2 * width and texture.shape[0] >= 2 * height:
        texture = cv2.resize(texture, (texture.shape[1] // 2, texture.shape[0] // 2))
    if texture.shape[1] > 1.3 * width or texture.shape[0] > 1.3 * height:
        texture = cv2.resize(texture, (width, height), interpolation=cv2.INTER_AREA)
    x_step, y_step = quad.top_edge / texture.shape[1], quad.left_edge / texture.shape[0]
    ray_from_texel = np.column_stack([x_step, y_step, quad.origin + (x_step + y_step) / 2 - position])
    layer = cv2.remap(texture, _project_to_plane(rays, np.linalg.inv(ray_from_texel)), None, cv2.INTER_LINEAR)
    transparency = cv2.cvtColor(cv2.bitwise_not(cv2.extractChannel(layer, 3)), cv2.COLOR_GRAY2RGBA)
    cv2.add(cv2.multiply(image, transparency, scale=1 / 255), layer, image)
