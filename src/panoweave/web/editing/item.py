"""One card of the page: the values that define it, and the rendering state that is derived from them."""

from collections.abc import Mapping
from functools import cached_property
from itertools import count
from typing import Any, Self

from msgspec import field
from msgspec.structs import replace

from panoweave.composite.canvas.crop import shrink_to_aspect
from panoweave.composite.canvas.selection import CanvasSettings, select_canvas
from panoweave.composite.composition import Composition, ExposureSettings, create_layers
from panoweave.composite.pixel_format import select_pixel_format
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.types import Image
from panoweave.model.alignment import Alignment
from panoweave.model.photo import PixelSource
from panoweave.options import Options
from panoweave.panorama import Panorama
from panoweave.pipeline.rendering import CANVAS_OPTION_NAMES, create_render_plan, get_full_canvas
from panoweave.pipeline.settings import select_settings
from panoweave.pipeline.state import PanoramaState, StageMemo
from panoweave.record import Record
from panoweave.render.plan import RenderPlan
from panoweave.runtime.executor import Executor
from panoweave.web.editing.anchoring import CropRegion, adopt_world_frame, transfer_rays
from panoweave.web.editing.identifiers import compute_input_id, compute_photo_id
from panoweave.web.editing.rectification import Rectification, rectify_panorama

MAX_FILL_PREVIEW_SIZE = 1400  # longer side of the inpainted preview, in pixels
_CACHE_KEYS = count(1)


class ItemDefinition(Record, eq=False):
    """The saved values of a panorama or a rectified image. Each edit has its own field, which no other edit resets."""

    id: int
    name: str
    alignment: Alignment
    options: Options
    crop: CropRegion | None = None
    rectification: Rectification | None = None
    anchor: Alignment | None = None  # on which the view, the crop or the corners were set; None means `alignment`
    pinned_canvas: Canvas | None = None  # replaces the derived canvas until an edit changes the framing

    @cached_property
    def photo_ids(self) -> list[str]:
        return list(map(compute_photo_id, self.alignment.photos))

    @cached_property
    def input_ids(self) -> frozenset[str]:
        return frozenset(map(compute_input_id, self.alignment.photos))

    def with_options(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the option `values`. Setting `crop` selects an automatic crop instead of a manual one."""
        return replace(
            self,
            options=self.options.replace_values(**values),
            crop=None if "crop" in values else self.crop,
            pinned_canvas=self.pinned_canvas if values.keys().isdisjoint(CANVAS_OPTION_NAMES) else None,
        )

    def with_crop(self, crop: CropRegion) -> Self:
        return replace(self, crop=crop, anchor=self.anchor if self.rectification else None, pinned_canvas=None)

    def with_masks(self, masks: Mapping[str, tuple[PixelSource, ...]]) -> Self:
        """Return a copy whose photos have `masks`, by photo ID. Unchanged photos keep their cached pixels."""
        photos = [
            photo if photo.masks == masks.get(photo_id, ()) else replace(photo, masks=masks.get(photo_id, ()))
            for photo_id, photo in zip(self.photo_ids, self.alignment.photos, strict=True)
        ]
        is_unchanged = photos == list(self.alignment.photos)
        return self if is_unchanged else replace(self, alignment=replace(self.alignment, photos=photos))

    def with_alignment(self, alignment: Alignment, alignment_options: Options) -> Self:
        """Return a copy on `alignment`, which `alignment_options` produced from mostly the same photos."""
        options = self.options.replace_values(**alignment_options.get_group_values("alignment"))
        is_framed = self.crop or options.yaw or options.pitch is not None or options.roll
        anchor = (self.anchor or self.alignment) if is_framed else None
        if anchor and not options.georeference:
            alignment = adopt_world_frame(alignment, anchor)
        return replace(self, alignment=alignment, options=options, anchor=anchor, pinned_canvas=None)

    def with_source(self, source: Alignment) -> Self:
        """Return a copy of a rectified panorama on `source`, the new alignment of the panorama."""
        assert self.rectification and self.anchor
        corner_rays = transfer_rays(self.rectification.corners, self.anchor, source)
        alignment, canvas = rectify_panorama(source, corner_rays)
        rectification = replace(self.rectification, corners=corner_rays, canvas=canvas)
        return replace(self, alignment=alignment, rectification=rectification, anchor=source, pinned_canvas=None)

    def derive_canvas(self, uncropped: Canvas) -> Canvas:
        """Return `uncropped` with the manual crop and the aspect ratio applied."""
        crop = self.crop or CropRegion.from_canvas(uncropped, uncropped)
        if self.rectification:
            box = crop.scale_to_canvas(uncropped)
        elif self.anchor:
            edge_rays = transfer_rays(crop.edge_rays, self.anchor, self.alignment)
            box = replace(crop, edge_rays=edge_rays).project_to_canvas(uncropped)
        else:
            box = crop.project_to_canvas(uncropped)
        aspect = self.options.aspect
        is_conforming = not aspect or abs(box.size[0] - aspect * box.size[1]) <= max(1, aspect)
        return uncropped.crop_to_box(box if is_conforming else shrink_to_aspect(box, aspect or 1))


class PanoramaItem(Record, eq=False):
    """A definition that is ready to render."""

    definition: ItemDefinition
    panorama: Panorama
    plan: RenderPlan  # at full resolution, regardless of the export size
    uncropped_canvas: Canvas
    fill_preview: Image | None  # low-resolution inpainted image; None without fill
    is_draft: bool = False  # without gains and seams, so it is only displayed
    cache_key: int = field(default_factory=lambda: next(_CACHE_KEYS))  # new per build; tiles are cached by it


def build_item(definition: ItemDefinition, executor: Executor, previous: PanoramaState | None = None) -> PanoramaItem:
    """Derive the canvas, gains and seams of `definition`. Those of `previous` are reused where they still apply."""
    alignment, options = definition.alignment, definition.options
    if alignment.is_planar:
        options = options.replace_values(nadir=None)
    memo = previous.memo if previous and previous.alignment is alignment else StageMemo()
    panorama = Panorama(alignment, options, definition.pinned_canvas, cache=executor.cache, memo=memo)
    if definition.rectification:
        uncropped = definition.rectification.canvas
        canvas = definition.derive_canvas(uncropped)
    else:
        canvas = get_full_canvas(panorama, executor)
        uncropped = select_uncropped_canvas(alignment, canvas)
        if definition.crop and not definition.pinned_canvas:
            canvas = definition.derive_canvas(uncropped)
    panorama = replace(panorama, fixed_canvas=canvas)
    plan, fill_preview = create_render_plan(panorama, executor).with_canvas(canvas), None
    if options.fill != "none":
        fill_preview = panorama.render(job=executor.job, scale=min(1, MAX_FILL_PREVIEW_SIZE / max(canvas.size)))
        if panorama.photos[0].planes:
            fill_preview = fill_preview.mean(0).astype(fill_preview.dtype)
    return PanoramaItem(definition, panorama, plan, uncropped, fill_preview)


def has_draft(alignment: Alignment) -> bool:
    """Return whether a draft of `alignment` is ready sooner than its item."""
    return not (alignment.is_stage_scan or alignment.is_exact or alignment.brackets)


def build_draft_item(definition: ItemDefinition, executor: Executor) -> PanoramaItem:
    """Return an item without gains and seams, which reads no more than the thumbnails of registration."""
    alignment, options = definition.alignment, definition.options
    pixel_format = select_pixel_format(alignment.photos, alignment.is_planar, options.depth, executor)
    composition = Composition(create_layers(alignment, options.depth), pixel_format, alignment.is_planar)
    state = PanoramaState(alignment, options)
    state.memo.get_or_compute(select_settings(options, ExposureSettings), lambda: composition)
    return replace(build_item(definition, executor, state), is_draft=True)


def select_uncropped_canvas(alignment: Alignment, canvas: Canvas) -> Canvas:
    """Return the canvas that has the projection, view and boundary warp of `canvas`, and contains every photo."""
    uncropped = select_canvas(alignment, CanvasSettings(canvas.projection, *canvas.view))
    return replace(uncropped, boundary_warp=canvas.boundary_warp)
