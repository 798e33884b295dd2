"""The JSON values that the client reads: the setup and the document."""

from pathlib import Path
from typing import Any

import numpy as np

from panoweave.geometry.canvas import Canvas
from panoweave.inputs.discovery import VIDEO_SUFFIXES
from panoweave.inputs.masks import get_mask_polygons
from panoweave.interchange.control_points import MIN_CONTROL_POINT_COUNT
from panoweave.web.controls import describe_controls, translate_option_names
from panoweave.web.editing.anchoring import locate_canvas
from panoweave.web.editing.document import Document
from panoweave.web.editing.gestures import compute_drag_preview_box
from panoweave.web.editing.identifiers import compute_file_id, compute_input_id
from panoweave.web.editing.item import PanoramaItem
from panoweave.web.exports import EXPORT_FORMATS
from panoweave.web.preview.tiles import VIEWER_TILE_SIZE, get_face_canvas
from panoweave.web.storage.file_store import (
    ACCEPTED_SUFFIXES,
    MAX_FILE_BYTES,
    MAX_TOTAL_UPLOAD_BYTES,
    MAX_UPLOAD_COUNT,
    FileStore,
)


def serialize_setup(file_store: FileStore) -> dict[str, Any]:
    """Return the configuration that is constant while the server runs."""
    return {
        "directory": file_store.served_path and sanitize_text(file_store.served_path.name, file_store),
        "controls": list(describe_controls().values()),
        "formats": {name: (spec.title, spec.description) for name, spec in EXPORT_FORMATS.items()},
        "suffixes": ACCEPTED_SUFFIXES,
        "videoSuffixes": sorted(VIDEO_SUFFIXES),
        "limits": {"fileCount": MAX_UPLOAD_COUNT, "fileBytes": MAX_FILE_BYTES, "totalBytes": MAX_TOTAL_UPLOAD_BYTES},
        "tileSize": VIEWER_TILE_SIZE,
        "minControlPointCount": MIN_CONTROL_POINT_COUNT,
    }


def serialize_document(document: Document, file_store: FileStore) -> dict[str, Any]:
    unusable_files = [(excluded.photo, excluded.reason) for excluded in document.unusable_files]
    assigned_ids = {photo_id for definition in document.panoramas for photo_id in definition.input_ids}
    photos = []
    for photo_id, photo in document.displayed_photos.items():
        unassigned = None if photo_id in assigned_ids else document.unassigned_photos.get(photo_id)
        if unassigned and not unassigned.is_usable:
            unusable_files.append((str(photo.path), unassigned.reason))
            continue
        photos.append(
            {
                "id": photo_id,
                "name": sanitize_text(photo.name, file_store),
                "fileIds": list(map(compute_file_id, photo.source_paths)),
                "fingerprint": photo.fingerprint,
                "size": photo.size,
                "maskPolygons": get_mask_polygons(document.get_masked_photo(photo_id)),
                "isLens": compute_input_id(photo) != photo_id,
                "isExcluded": photo_id in document.excluded_ids,
                "reason": format_message(unassigned.reason, file_store) if unassigned else "",
            }
        )
    return {
        "photos": photos,
        "items": [_serialize_item(item, document, file_store) for item in document.items],
        "controlPoints": [{"photos": pair, "points": rows.tolist()} for pair, rows in document.control_points.items()],
        "unusableFiles": [
            {
                "name": sanitize_text(name, file_store),
                "fileIds": [compute_file_id(Path(name))],
                "reason": format_message(reason, file_store),
            }
            for name, reason in unusable_files
        ],
        "removedFileIds": sorted(document.removed_ids),
        "notes": [format_message(note, file_store) for note in document.notes],
        "options": document.options.get_group_values("alignment"),
    }


def sanitize_text(text: str, file_store: FileStore) -> str:
    """Strip root directories from `text` and replace invalid UTF-8, which file names allow but JSON does not."""
    return file_store.strip_roots(text).encode(errors="replace").decode()


def format_message(message: str, file_store: FileStore) -> str:
    return translate_option_names(sanitize_text(message, file_store))


def _serialize_item(item: PanoramaItem, document: Document, file_store: FileStore) -> dict[str, Any]:
    definition, canvas, uncropped = item.definition, item.plan.canvas, item.uncropped_canvas
    nadir = definition.options.nadir
    faces = {face: get_face_canvas(item, face) for face in ("image", "uncropped", "f")}
    return {
        "id": definition.id,
        "name": sanitize_text(definition.name, file_store),
        "cacheKey": item.cache_key,
        "isDraft": item.is_draft,
        "photos": definition.photo_ids,
        "options": definition.options.get_group_values("view", "image") | {"nadir": nadir and compute_file_id(nadir)},
        "projection": canvas.projection,
        "isPlanar": definition.alignment.is_planar,
        "wrapsHorizontally": canvas.wraps_horizontally,
        "exportSize": item.panorama.size,
        "faces": {
            name: {"size": face.size, "origin": face.center, "focal": face.focal} for name, face in faces.items()
        },
        "dragPreviewBox": compute_drag_preview_box(uncropped),
        "crop": locate_canvas(canvas, uncropped).round().astype(int).tolist(),
        "pitchRange": _compute_pitch_range(canvas) if canvas.wraps_horizontally else None,
        "hasManualCrop": bool(definition.crop),
        "warningCount": len(definition.alignment.warnings),
        "corners": _locate_corners(item, document),
        "sourceId": definition.rectification and definition.rectification.source_id,
    }


def _locate_corners(item: PanoramaItem, document: Document) -> Any:
    """Return the corners of a rectified item in its photo, or on the uncropped canvas of its panorama."""
    if not (rectification := item.definition.rectification):
        return None
    if not rectification.source_id:
        return rectification.corners.tolist()
    source = document.find_item(rectification.source_id)
    return np.nan_to_num(source.uncropped_canvas.project_rays(rectification.corners)).tolist() if source else []


def _compute_pitch_range(canvas: Canvas) -> Any:
    """Return the pitch of the bottom and top edges of `canvas`, in degrees."""
    edge_rows = np.array([canvas.size[1] - 0.5, -0.5])
    rays = canvas.unproject_pixels(np.array(canvas.center[0]), edge_rows) @ canvas.world_from_view
    return np.degrees(np.arctan2(-rays[:, 1], rays[:, 2])).tolist()
