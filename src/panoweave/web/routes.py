"""HTTP endpoints of the web client."""

import asyncio
import mimetypes
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from panoweave.errors import PanoweaveError
from panoweave.geometry.projection import ProjectionName
from panoweave.runtime.context import open_executor
from panoweave.runtime.job import Job
from panoweave.web.editing.edits import AnyEdit, PointPair, RotateView
from panoweave.web.editing.gestures import compute_drag_preview_box, rotate_view_by_drag
from panoweave.web.editing.identifiers import compute_file_id
from panoweave.web.editing.item import PanoramaItem
from panoweave.web.preview import inspection, tiles
from panoweave.web.serialization import format_message, serialize_setup
from panoweave.web.storage.file_store import LimitExceededError
from panoweave.web.workspace import Workspace

MAX_REQUEST_BYTES = 1 << 20  # does not apply to uploads
LONG_POLL_TIMEOUT_SECONDS = 25
MAX_CONCURRENT_RENDERS = 2  # each render uses all cores
_IMMUTABLE_HEADERS = {"Cache-Control": "private, max-age=31536000, immutable"}


class ExportRequest(msgspec.Struct, rename="camel"):
    item_ids: list[int]
    format: str


class ResidualQuery(msgspec.Struct, rename="camel"):
    photo_ids: tuple[str, str]
    points: Annotated[list[PointPair], msgspec.Meta(min_length=3)]


class Routes:
    """The request handlers of a workspace. Must be constructed on the event loop."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._change_event = asyncio.Event()
        self._render_semaphore = asyncio.Semaphore(MAX_CONCURRENT_RENDERS)
        workspace.on_change = partial(asyncio.get_running_loop().call_soon_threadsafe, self._notify_waiters)

    def create_app(self, token: str) -> Starlette:
        mimetypes.add_type("text/javascript", ".js")  # Windows may map another type, which breaks modules
        tile_pattern = "{level:int}/{column:int}/{row:int}"
        routes = [
            Route("/api/setup", self.get_setup),
            Route("/api/status", self.get_status),
            Route("/api/upload", self.upload_file, methods=["PUT"]),
            Route("/api/edit", self.apply_edit, methods=["POST"]),
            Route("/api/undo", self.undo_edit, methods=["POST"]),
            Route("/api/redo", self.redo_edit, methods=["POST"]),
            Route("/api/export", self.run_export, methods=["POST"]),
            Route("/api/cancel", self.cancel_tasks, methods=["POST"]),
            Route("/api/discard", self.discard_work, methods=["POST"]),
            Route("/api/sessions", self.list_sessions),
            Route("/api/sessions/{id}", self.delete_session, methods=["DELETE"]),
            Route("/api/downloads/{id}", self.download_export),
            Route("/api/residuals", self.get_residuals),
            Route("/api/items/{key:int}/card/{width:int}/{height:int}", self.get_card_image),
            Route("/api/items/{key:int}/projections/{projection}", self.get_projection_thumbnail),
            Route("/api/items/{key:int}/sole-coverage/{id}", self.get_sole_coverage),
            Route("/api/items/{key:int}/sole-coverage", self.get_sole_coverage),
            Route("/api/items/{key:int}/spots", self.get_spots),
            Route("/api/items/{key:int}/{face}/from/{source_key:int}/{source_face}", self.get_converted_point),
            Route("/api/drag-preview", self.get_drag_preview),
            Route("/api/items/{key:int}/weak-pairs", self.get_weak_pairs),
            Route("/api/items/{key:int}/{face}/outlines", self.get_outlines),
            Route("/api/items/{key:int}/{face}/" + tile_pattern, self.get_panorama_tile),
            Route("/api/photos/{id}/thumbnail", self.get_thumbnail),
            Route("/api/photos/{id}/" + tile_pattern, self.get_photo_tile),
            Mount("/viewer", StaticFiles(packages=[("panoweave.output.web_tiles", "viewer")])),
            Mount("/", StaticFiles(packages=[("panoweave.web", "static")], html=True)),
        ]
        error_handlers = dict.fromkeys([PanoweaveError, msgspec.MsgspecError, ClientDisconnect], self._handle_error)
        return Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=error_handlers)

    async def get_setup(self, request: Request) -> Response:
        return _create_json_response(serialize_setup(self._workspace.file_store))

    async def get_status(self, request: Request) -> Response:
        """Return the status. If the query's `revision` is the current revision, first wait for a state change."""
        if _get_int_parameter(request, "revision") == self._workspace.revision:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._change_event.wait(), LONG_POLL_TIMEOUT_SECONDS)
        return self._create_status_response(request)

    async def upload_file(self, request: Request) -> Response:
        name = request.query_params.get("name", "")
        paths = await self._workspace.file_store.receive_upload(name, _get_content_length(request), request.stream())
        self._workspace.notify_change()
        return _create_json_response({"fileIds": list(map(compute_file_id, paths))})

    async def apply_edit(self, request: Request) -> Response:
        return await self._await_task(request, self._workspace.submit_edit(await _decode_body(request, AnyEdit)))

    async def undo_edit(self, request: Request) -> Response:
        return await self._await_task(request, self._workspace.submit_undo())

    async def redo_edit(self, request: Request) -> Response:
        return await self._await_task(request, self._workspace.submit_redo())

    async def run_export(self, request: Request) -> Response:
        body = await _decode_body(request, ExportRequest)
        await asyncio.to_thread(self._workspace.wait_until_complete)
        return await self._await_task(request, self._workspace.submit_export(body.item_ids, body.format))

    async def cancel_tasks(self, request: Request) -> Response:
        for name, queue in self._workspace.queues.items():
            if request.query_params.get("queue", name) == name:
                queue.cancel_all()
        return Response(status_code=204)

    async def download_export(self, request: Request) -> Response:
        if not (path := self._workspace.downloads.get(request.path_params["id"])):
            raise PanoweaveError("That export is no longer stored. Export it again.")
        return FileResponse(path, filename=path.name)

    async def discard_work(self, request: Request) -> Response:
        return await self._await_task(request, self._workspace.submit_discard())

    async def list_sessions(self, request: Request) -> Response:
        return _create_json_response(await asyncio.to_thread(self._workspace.session.list_others))

    async def delete_session(self, request: Request) -> Response:
        await asyncio.to_thread(self._workspace.session.delete_other, request.path_params["id"])
        return await self.list_sessions(request)

    async def get_residuals(self, request: Request) -> Response:
        query = msgspec.json.decode(request.query_params.get("query", ""), type=ResidualQuery)
        size_a, size_b = (
            self._workspace.displayed_entry.document.get_photo(photo_id).size for photo_id in query.photo_ids
        )
        return await self._render_response(
            request, lambda executor: inspection.compute_point_residuals(np.array(query.points), size_a, size_b)
        )

    async def get_card_image(self, request: Request) -> Response:
        _, width, height = request.path_params.values()
        item = self._get_item(request)
        return await self._render_response(request, partial(tiles.render_card_image, item, width, height))

    async def get_projection_thumbnail(self, request: Request) -> Response:
        item, projection = self._get_item(request), msgspec.convert(request.path_params["projection"], ProjectionName)
        return await self._render_response(request, partial(tiles.render_projection_thumbnail, item, projection))

    async def get_sole_coverage(self, request: Request) -> Response:
        item, photo_id = self._get_item(request), request.path_params.get("id")
        return await self._render_response(request, lambda executor: inspection.find_sole_coverage(item, photo_id))

    async def get_spots(self, request: Request) -> Response:
        return await self._render_response(request, partial(inspection.list_spots, self._get_item(request)))

    async def get_converted_point(self, request: Request) -> Response:
        """Return the pixel of a face that shows the query's `point` of an earlier version of the item."""
        _, face, source_key, source_face = request.path_params.values()
        source = tiles.get_face_canvas(self._workspace.get_item_by_cache_key(source_key), source_face)
        target = tiles.get_face_canvas(self._get_item(request), face)
        point = msgspec.json.decode(request.query_params.get("point", ""), type=tuple[float, float])
        return _create_json_response(inspection.convert_point(source, target, *point))

    async def get_drag_preview(self, request: Request) -> Response:
        """Return a low-resolution preview of a `RotateView` edit without applying it."""
        drag = msgspec.json.decode(request.query_params.get("drag", ""), type=RotateView)
        item = self._workspace.displayed_entry.document.get_item(drag.item_id)
        canvas = rotate_view_by_drag(item.uncropped_canvas, drag.start, drag.end, drag.is_roll)
        preview_canvas = canvas.crop_to_box(compute_drag_preview_box(canvas))
        return await self._render_response(request, partial(tiles.render_drag_preview, item, preview_canvas), {})

    async def get_weak_pairs(self, request: Request) -> Response:
        item = self._get_item(request)
        return await self._render_response(request, partial(inspection.find_weak_pairs, item))

    async def get_outlines(self, request: Request) -> Response:
        cache_key, face = request.path_params.values()
        item = self._workspace.get_item_by_cache_key(cache_key)
        return await self._render_response(request, lambda executor: inspection.compute_photo_outlines(item, face))

    async def get_panorama_tile(self, request: Request) -> Response:
        cache_key, face, level, column, row = request.path_params.values()
        item, show_seams = self._workspace.get_item_by_cache_key(cache_key), "seams" in request.query_params
        return await self._render_response(
            request, partial(tiles.render_panorama_tile, item, face, level, column, row, show_seams)
        )

    async def get_thumbnail(self, request: Request) -> Response:
        photo = self._workspace.displayed_entry.document.get_photo(request.path_params["id"])
        return await self._render_response(request, partial(tiles.render_photo_thumbnail, photo))

    async def get_photo_tile(self, request: Request) -> Response:
        photo_id, *tile_address = request.path_params.values()
        photo = self._workspace.displayed_entry.document.get_photo(photo_id)
        return await self._render_response(request, partial(tiles.render_photo_tile, photo, *tile_address))

    def _get_item(self, request: Request) -> PanoramaItem:
        return self._workspace.get_item_by_cache_key(request.path_params["key"])

    async def _render_response(
        self, request: Request, compute_result: Callable[..., Any], headers: dict[str, str] = _IMMUTABLE_HEADERS
    ) -> Response:
        """Run `compute_result(executor)` in a worker thread and respond with its JPEG bytes or JSON value.

        The call is skipped if the client disconnects while the request is queued.
        """

        def run_task() -> Any:
            with open_executor(Job(), self._workspace.options, self._workspace.cache) as executor:
                return compute_result(executor)

        async with self._render_semaphore:
            if await request.is_disconnected():
                raise ClientDisconnect
            result = await asyncio.to_thread(run_task)
        if isinstance(result, bytes):
            return Response(result, 200, headers, "image/jpeg")
        return _create_json_response(result, 200, headers)

    async def _await_task(self, request: Request, future: Future[str | None]) -> Response:
        error_message = await asyncio.shield(asyncio.wrap_future(future))
        return self._create_status_response(request, 422 if error_message else 200)

    def _create_status_response(self, request: Request, status_code: int = 200) -> Response:
        return _create_json_response(self._workspace.get_status(_get_int_parameter(request, "version")), status_code)

    def _notify_waiters(self) -> None:
        self._change_event.set()
        self._change_event = asyncio.Event()

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        status_code = 413 if isinstance(error, LimitExceededError) else 400
        return _create_json_response({"error": format_message(str(error), self._workspace.file_store)}, status_code)


def _create_json_response(value: Any, status_code: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        msgspec.json.encode(value, enc_hook=lambda scalar: scalar.item()), status_code, headers, "application/json"
    )


def _get_int_parameter(request: Request, name: str) -> int | None:
    value: int | None = msgspec.convert(request.query_params.get(name), int | None, strict=False)
    return value


def _get_content_length(request: Request) -> int:
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise PanoweaveError("The request requires a Content-Length header.")
    return int(request.headers["content-length"])


async def _decode_body(request: Request, body_type: Any) -> Any:
    if _get_content_length(request) > MAX_REQUEST_BYTES:
        raise LimitExceededError(f"A request is limited to {MAX_REQUEST_BYTES >> 20} MB.")
    return msgspec.json.decode(await request.body(), type=body_type)
