"""The public `Panorama`: aligned photos and a canvas, with point mapping, rendering and file output."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from panoweave.composite.canvas.crop import resize_canvas
from panoweave.errors import PanoweaveError, UsageError
from panoweave.geometry.box import Box
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Array, Image, Points, Size
from panoweave.inputs.loading import Inputs, PathLike, load_replacement_photos
from panoweave.model.photo import Photo
from panoweave.model.warning import CanvasWarning, project_warnings
from panoweave.options import InterpolationMode, get_option_names
from panoweave.pipeline import rendering
from panoweave.pipeline.export import export_image, export_project, open_export_executor
from panoweave.pipeline.state import PanoramaState
from panoweave.render.labels import render_source_labels
from panoweave.runtime.context import open_executor
from panoweave.runtime.executor import Executor
from panoweave.runtime.job import Job

if TYPE_CHECKING:
    from panoweave.interchange.opencv import CameraParameters
    from panoweave.keywords import RenderKeywords
    from panoweave.render.rig import RigRenderer


class Panorama(PanoramaState):
    """An immutable panorama from `align` or `load`. Options passed to a method apply to that call; see `changed`."""

    def __repr__(self) -> str:
        return f"<Panorama of {len(self.photos)} photos, {self.motion}>"

    @property
    def photos(self) -> Sequence[Photo]:
        return self.alignment.photos

    @property
    def motion(self) -> str:
        return self.alignment.motion

    @property
    def projection(self) -> str:
        return self.canvas.projection

    @property
    def size(self) -> Size:
        """The (width, height) of the output image, in pixels."""
        return self.canvas.size

    @property
    def canvas(self) -> Canvas:
        return resize_canvas(self.get_full_canvas(), scale=self.options.scale, width=self.options.width)

    @property
    def warnings(self) -> list[CanvasWarning]:
        """The unverified overlaps and the holes, each with its photos and its position in output pixels."""
        return project_warnings(self.alignment.warnings, self.photos, self.canvas)

    @property
    def cameras(self) -> list["CameraParameters"]:
        """The intrinsics, distortion and pose of each photo, in OpenCV's conventions."""
        from panoweave.interchange.opencv import export_camera

        return [export_camera(camera, self.canvas, self.alignment.is_planar) for camera in self.alignment.cameras]

    def to_canvas(self, index: int, xy: ArrayLike) -> Points:
        """Map `xy`, shape (n, 2), from photo `index` to output pixels; NaN where the projection is undefined."""
        return self.canvas.project_rays(self.alignment.cameras[index].unproject_points(_validate_points(xy)))

    def to_photo(self, index: int, xy: ArrayLike) -> Points:
        """Map `xy`, shape (n, 2), from output pixels to photo `index`; NaN outside the lens model's domain."""
        rays = self.canvas.unproject_pixels(*np.moveaxis(_validate_points(xy), -1, 0))
        return self.alignment.cameras[index].project_rays(rays)

    def changed(self, **options: "Unpack[RenderKeywords]") -> Self:
        """Return a panorama with the same alignment and new `options`. View changes keep gains and seams."""
        new_options = self.options.replace_values(**options)
        changed_names = {name for name in options if getattr(new_options, name) != getattr(self.options, name)}
        if alignment_names := changed_names.intersection(get_option_names("alignment")):
            raise UsageError(f"{min(alignment_names)} is an alignment option; pass it to `align` or `stitch`.")
        rendering.validate_render_options(new_options)
        fixed_canvas = self.fixed_canvas if changed_names.isdisjoint(rendering.CANVAS_OPTION_NAMES) else None
        return replace(self, options=new_options, fixed_canvas=fixed_canvas) if changed_names else self

    def with_photos(self, new: Inputs, *, job: Job | None = None) -> Self:
        """Return a panorama with the same alignment and canvas, and one `new` photo per entry of `photos`."""
        with self._open_executor(job) as executor:
            input_set = load_replacement_photos(self.photos, self.input_photo_count, new, executor)
            return self.replace_photos(input_set, rendering.get_full_canvas(self, executor))

    def render(
        self, box: Sequence[int] | None = None, *, job: Job | None = None, **options: "Unpack[RenderKeywords]"
    ) -> Image:
        """Render the image, or its region `box` = (left, top, right, bottom). Multiple planes stack on axis 0."""
        panorama = self.changed(**options)
        with panorama._open_executor(job) as executor:
            canvas_size = rendering.get_output_canvas(panorama, executor).size
            return rendering.render_array(panorama, None if box is None else _validate_box(box, canvas_size), executor)

    def write(self, path: PathLike, *, job: Job | None = None, **options: "Unpack[RenderKeywords]") -> None:
        """Stream the image to `path`, in the format given by its suffix. Overwriting requires `force=True`."""
        panorama = self.changed(**options)
        with open_export_executor(panorama, Path(path), job) as executor:
            export_image(panorama, Path(path), executor)

    def owners(self, *, job: Job | None = None) -> Array:
        """Return the index of the source photo of each output pixel; -1 where no photo covers it."""
        with self._open_executor(job) as executor:
            return render_source_labels(rendering.create_render_plan(self, executor), executor)

    def warp(
        self,
        index: int,
        array: ArrayLike,
        *,
        interpolation: InterpolationMode | None = None,
        fill_value: float = 0,
        job: Job | None = None,
    ) -> Array:
        """Resample `array`, shape (height, width, ...) like photo `index`, to the output image, with no gain.

        The default `interpolation` is linear for floats and nearest otherwise, so labels keep their values.
        """
        from panoweave.pipeline.workflows.arrays import warp_array

        with self._open_executor(job) as executor:
            return warp_array(self, index, np.asarray(array), interpolation, fill_value, executor)

    def prepare(self, *, job: Job | None = None) -> "RigRenderer":
        """Return a rig renderer: a callable from one frame per photo to the image, with fixed seams and gains."""
        with self._open_executor(job) as executor:
            return rendering.create_rig_renderer(self, executor)

    def save(self, path: PathLike, force: bool | None = None) -> list[str]:
        """Save a native (.json), Hugin (.pto) or Fiji (.txt) project. Return notes on what the format omits."""
        return export_project(self, self.get_full_canvas(), Path(path), self.options.force if force is None else force)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load a native or Hugin project. A native project requires its photo files only for rendering."""
        from panoweave.interchange.project import load_project

        project, notes = load_project(Path(path))
        return cls(
            project.alignment, project.options, project.canvas, input_photo_count=project.input_photo_count, notes=notes
        )

    def get_full_canvas(self) -> Canvas:
        """Return the full-resolution canvas, before `scale` or `width` is applied. It is computed on first use."""
        if canvas := rendering.find_full_canvas(self):
            return canvas
        with self._open_executor(None) as executor:
            return rendering.get_full_canvas(self, executor)

    def _repr_jpeg_(self) -> bytes | None:
        """Return a preview for Jupyter, or None if the photos of a loaded project are unavailable."""
        from PIL.Image import fromarray

        from panoweave.pipeline.workflows.arrays import render_preview

        with suppress(PanoweaveError), self._open_executor(None) as executor:
            fromarray(render_preview(self, executor)).save(buffer := io.BytesIO(), "JPEG", quality=88)
            return buffer.getvalue()
        return None

    def _open_executor(self, job: Job | None) -> AbstractContextManager[Executor]:
        return open_executor(job, self.options, self.cache)


def _validate_points(xy: ArrayLike) -> Points:
    points = np.asarray(xy, float)
    if points.shape[-1:] != (2,):
        raise UsageError(f"xy must have the shape (n, 2), not {points.shape}.")
    return points


def _validate_box(box: Sequence[int], canvas_size: Size) -> Box:
    if len(box) != 4:
        raise UsageError(f"box must be (left, top, right, bottom), not {tuple(box)}.")
    region = Box(*map(int, box))
    if not region.area or region.intersect_box(Box.from_size(canvas_size)) != region:
        raise UsageError(f"box {tuple(region)} is not within the image of {canvas_size[0]} × {canvas_size[1]} pixels.")
    return region
