"""Context managers for a local test server and a Chromium client."""

import shutil
import threading
from contextlib import contextmanager

import pytest

from panoweave.options import Options

for module_name in ("filelock", "platformdirs", "starlette", "uvicorn"):
    pytest.importorskip(module_name)


@contextmanager
def run_server(photo_directory=None, **options):
    """Run a server for `photo_directory` on a background thread and yield its URL."""
    from panoweave.web.server import WebServer

    server = WebServer(photo_directory, 0, Options(**options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable_path, args=["--disable-gpu"])


@contextmanager
def open_page(browser, viewport_size=(1000, 640)):
    """Yield a browser page. Fail the test on a script error or a request to a non-local URL."""
    page, errors = browser.new_page(viewport={"width": viewport_size[0], "height": viewport_size[1]}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", errors.append)
    page.on(
        "request", lambda request: request.url.startswith(("http://127.0.0.1:", "file:")) or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors
