"""A client of the HTTP API of a local test server."""

import io
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from panoweave import Panorama
from support.server import run_server

httpx = pytest.importorskip("httpx")


class ApiClient(httpx.Client):
    def post_edit(self, kind, **fields):
        """Post an edit of type `kind` and return the resulting document."""
        response = self.post("api/edit", json={"kind": kind, **fields})
        assert response.status_code == 200, response.json().get("errors", response.text)
        return response.json()["document"]

    def upload_file(self, name, content):
        return self.put("api/upload", params={"name": name}, content=content)

    def get_document(self):
        """Return the document once the queued edits, such as the initial scan, are applied."""
        return self.post("api/redo").json()["document"]

    def drop_files(self, paths, prefix=""):
        responses = [self.upload_file(prefix + path.name, path.read_bytes()).raise_for_status() for path in paths]
        file_ids = [file_id for response in responses for file_id in response.json()["fileIds"]]
        return self.post_edit("DetectPanoramas", restoredFileIds=file_ids)

    def fetch_item_image(self, item):
        return self.fetch_image(f"api/items/{item['cacheKey']}/image/0/0/0")

    def fetch_image(self, path):
        return np.asarray(Image.open(io.BytesIO(self.get(path).raise_for_status().content))).astype(float)

    def download_export(self, items, export_format):
        response = self.post("api/export", json={"itemIds": [item["id"] for item in items], "format": export_format})
        assert response.status_code == 200, response.json()["errors"]
        return self.get(f"api/downloads/{response.json()['download']['id']}").content

    def download_project(self, item, output_directory):
        zipfile.ZipFile(io.BytesIO(self.download_export([item], "zip"))).extractall(output_directory)
        return Panorama.load(output_directory / "panorama.json")


@contextmanager
def open_client(photo_directory=None, **options):
    with run_server(photo_directory, **options) as url, ApiClient(base_url=url, timeout=120, trust_env=False) as client:
        yield client
