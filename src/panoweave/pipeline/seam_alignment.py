"""The last stage of alignment: local warps along the seams that have no clean path."""

from collections.abc import Sequence

from msgspec.structs import replace

from panoweave.composite.composition import ExposureSettings, compute_composition
from panoweave.inputs.preview import prefetch_photos, read_cached_raster
from panoweave.model.photo import Photo
from panoweave.pipeline.state import PanoramaState, StageMemo
from panoweave.runtime.executor import Executor


def align_seams(state: PanoramaState, executor: Executor, render_sources: Sequence[Photo] = ()) -> PanoramaState:
    """Return `state` with seam warps in its cameras. Only photos with parallax, which have a mesh, get one.

    The warps are solved with the default settings, so that they do not depend on image options. The composition
    that results is memoized: it equals the one that `compute_composition` returns for the new cameras.
    Meanwhile, idle cores decode `render_sources` at full resolution.
    """
    alignment, settings, memo = state.alignment, ExposureSettings(), StageMemo()
    if alignment.brackets or alignment.is_stage_scan or not any(camera.mesh for camera in alignment.cameras):
        return state
    with prefetch_photos(render_sources, read_cached_raster, executor):
        composition = memo.get_or_compute(
            settings, lambda: compute_composition(alignment, settings, executor, solve_seam_warps=True)
        )
    layer_cameras = {layer.photo_index: layer.camera for layer in composition.layers}
    cameras = [layer_cameras.get(index, camera) for index, camera in enumerate(alignment.cameras)]
    return replace(state, alignment=replace(alignment, cameras=cameras), memo=memo)
