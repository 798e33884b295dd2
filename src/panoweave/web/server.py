"""The local HTTP server. It rejects requests from other origins and from other users of the machine."""

import asyncio
import os
import secrets
import socket
import threading
from pathlib import Path
from secrets import compare_digest

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from panoweave.errors import PanoweaveError
from panoweave.options import Options
from panoweave.runtime.native_threads import NATIVE_THREAD_LIMITER
from panoweave.web.routes import Routes
from panoweave.web.storage.file_store import PROJECT_SUFFIXES
from panoweave.web.storage.sessions import open_session
from panoweave.web.workspace import Workspace

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
LOOPBACK_HOST = "127.0.0.1"


class AuthMiddleware:
    """ASGI middleware that checks the host, the origin and the access token.

    The token is the first path segment, because a cookie would also be sent to other local servers.
    """

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token = app, token.encode()
        self._allowed_hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _SECURITY_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        rejection_reason = self._find_rejection_reason(scope)
        app = PlainTextResponse(rejection_reason, 403) if rejection_reason else self._app
        await app(scope, receive, send_with_headers)

    def _find_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if (host := headers.get("host")) not in self._allowed_hosts:
            return "Invalid Host header. Use the URL that `panoweave serve` printed."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "Cross-origin requests are not allowed."
        if not compare_digest(scope["path"].removeprefix("/").partition("/")[0].encode(), self._token):
            return "Invalid access token. Use the full URL that `panoweave serve` printed; it changes on each start."
        return None


class WebServer:
    """A server that listens once constructed, so `url` can be opened before `run`. Port 0 selects a free port."""

    def __init__(self, path: Path | None, port: int, options: Options) -> None:
        if path and not path.exists():
            raise PanoweaveError(f"{path} does not exist.")
        if path and not path.is_dir() and not (path.is_file() and path.suffix.lower() in PROJECT_SUFFIXES):
            raise PanoweaveError(f"{path} is not a directory, and not a .json or .pto project.")
        try:
            self._socket = socket.create_server((LOOPBACK_HOST, port))
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            raise PanoweaveError(f"Cannot listen on port {port}: {cause}. Change or omit --port.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._path, self._options = path and path.resolve(), options
        self._port, self._token = self._socket.getsockname()[1], secrets.token_hex(16)
        self._stop_event = threading.Event()
        self.url = f"http://{LOOPBACK_HOST}:{self._port}/{self._token}/"

    def stop(self) -> None:
        """Request shutdown. Thread-safe."""
        self._stop_event.set()

    def run(self) -> None:
        """Serve until `stop` is called or the process is interrupted. Uploads and edits stay saved."""
        # Limit native threads once for the whole session; setting the limit per tile is too slow.
        with open_session(self._path, self._options) as session, NATIVE_THREAD_LIMITER.limit_threads():
            asyncio.run(self._serve_workspace(Workspace(self._path, self._options, session)))

    async def _serve_workspace(self, workspace: Workspace) -> None:
        app = AuthMiddleware(Routes(workspace).create_app(self._token), self._token, self._port)
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=5)
        try:
            await _UvicornServer(config, workspace, self._stop_event).serve([self._socket])
        finally:
            workspace.close()


class _UvicornServer(uvicorn.Server):
    """A uvicorn server that ends long polls and requests waiting for a job, which would delay shutdown."""

    def __init__(self, config: uvicorn.Config, workspace: Workspace, stop_event: threading.Event) -> None:
        super().__init__(config)
        self._workspace, self._stop_event = workspace, stop_event

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop_event.is_set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for queue in self._workspace.queues.values():
            queue.cancel_all()
        self._workspace.notify_change()
        await super().shutdown(sockets)
