"""Solved cameras in OpenCV's conventions."""

import numpy as np
from msgspec.structs import asdict

from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.opencv import OpenCvIntrinsics, fit_opencv_intrinsics
from panoweave.geometry.types import Matrix


class CameraParameters(OpenCvIntrinsics):
    """The global model of one photo, without its local warp. Axes are x right, y down and z forward."""

    rotation: Matrix | None  # camera from world, as in `cv2.projectPoints`; None in a planar mosaic
    homography: Matrix | None  # output pixels from undistorted photo pixels; None unless rectilinear and unwarped


def export_camera(camera: Camera, canvas: Canvas, is_planar: bool) -> CameraParameters:
    intrinsics, photo_from_lens = fit_opencv_intrinsics(camera.lens)
    world_from_photo, homography = camera.world_from_camera @ photo_from_lens.T, None
    if canvas.projection == "rectilinear" and not canvas.boundary_warp:
        (x, y), focal = canvas.center, canvas.focal
        canvas_from_world = np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]]) @ canvas.world_from_view.T
        homography = canvas_from_world @ world_from_photo @ np.linalg.inv(intrinsics.camera_matrix)
        homography /= homography[2, 2]
    rotation = None if is_planar else np.linalg.inv(world_from_photo)
    return CameraParameters(**asdict(intrinsics), rotation=rotation, homography=homography)
