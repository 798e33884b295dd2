"""A viser browser view of the cameras and the point cloud of a scene."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np
import torch
import viser
from viser.transforms import SO3

from panoweave.generative.device import limit_torch_threads
from panoweave.imaging.raster import convert_pixels
from panoweave.runtime.executor import Executor, start_executor
from panoweave.scene.building import SceneResult

LOOPBACK_HOST, DEFAULT_PORT = "127.0.0.1", 8080
_POINT_BATCH_COUNT, _MAX_POINT_DEPTH = 256, 4
_THUMBNAIL_SIZE = 128
_TRAINING_COLOR, _HELD_OUT_COLOR = (90, 90, 90), (234, 88, 12)


@contextmanager
def serve_scene(scene: SceneResult, port: int = DEFAULT_PORT) -> Iterator[str]:
    """Serve `scene` on the loopback interface, at the first free port from `port`, and yield its URL."""
    with redirect_stdout(io.StringIO()):  # viser prints a banner even with verbose=False
        server = viser.ViserServer(LOOPBACK_HOST, port, "panoweave", verbose=False)
    try:
        server.gui.configure_theme(show_share_button=False, show_logo=False)
        with limit_torch_threads(), start_executor() as executor:
            _add_cameras(server, scene)
            _add_point_cloud(server, scene, executor)
        yield f"http://{LOOPBACK_HOST}:{server.get_port()}"
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def _add_cameras(server: viser.ViserServer, scene: SceneResult) -> None:
    server.initial_camera.position = 1.8 * scene.views[0].position + (0, 0, 0.4)
    for index, view in enumerate(scene.views):
        width, height = view.photo.size
        thumbnail = view.photo.read_raster(min(1, _THUMBNAIL_SIZE / max(width, height))).pixels
        server.scene.add_camera_frustum(
            f"/cameras/{index + 1}",
            view.vertical_fov,
            width / height,
            scale=0.05,
            thickness=0.003,
            color=_HELD_OUT_COLOR if view in scene.held_out_views else _TRAINING_COLOR,
            image=convert_pixels(thumbnail, np.uint8, 3),
            wxyz=SO3.from_matrix(view.world_from_camera[:3, :3]).wxyz,
            position=view.position,
        )


def _add_point_cloud(server: viser.ViserServer, scene: SceneResult, executor: Executor) -> None:
    """Add a point cloud of sampled training rays, each at its rendered depth and with its rendered color."""
    model, generator = scene.model, torch.Generator().manual_seed(0)
    ray_count = min(_POINT_BATCH_COUNT * model.batch_size, len(model.dataset.view_indices))
    origins, directions, _ = model.dataset.sample_rays(ray_count, generator, torch.device("cpu"))
    colors, depths = model.render_rays(origins, directions, executor)
    near_mask = depths < _MAX_POINT_DEPTH
    points = (origins + directions * depths).T[near_mask].numpy()
    server.scene.add_point_cloud(
        "/surfaces", points, colors.T[near_mask].numpy(), point_size=0.005, point_shading="flat"
    )
