"""Tests of the page's alignment: its draft, its equality with the command's, and its memory limit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from panoweave import simulation as sim
from panoweave.cli.main import main
from support.panoramas import LENS, save_photos
from support.web_client import open_client

# isort: split
from panoweave.web.editing import registration


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    captures = sim.simulate_captures(sim.generate_row_angles(3, 22), LENS)
    return save_photos(tmp_path_factory.mktemp("photos"), captures)[0].parent


@pytest.fixture
def seam_event(monkeypatch):
    """An event that blocks the seams, which keep reporting progress, until it is set."""
    event, align_seams = threading.Event(), registration.align_seams

    def wait_then_align(state, executor):
        while not event.wait(0.02):
            executor.job.report_progress()
        return align_seams(state, executor)

    monkeypatch.setattr(registration, "align_seams", wait_then_align)
    return event


def wait_for_draft(client):
    status = client.get("api/status").json()
    while not status["document"]["items"]:
        status = client.get("api/status", params={"revision": status["revision"]}).json()
    return status["document"]["items"][0]


def test_draft_is_displayed_before_the_seams_and_never_exported(seam_event, directory, tmp_path):
    with open_client(directory) as client, ThreadPoolExecutor() as pool:
        draft = wait_for_draft(client)
        assert draft["isDraft"] and client.fetch_image(f"api/items/{draft['cacheKey']}/card/200/200").std() > 10
        export = pool.submit(client.download_export, [draft], "png")
        renaming = pool.submit(client.post_edit, "RenameItem", itemId=draft["id"], name="Harbor")
        seam_event.set()
        (item,) = renaming.result()["items"]
        assert (item["name"], item["isDraft"], item["exportSize"]) == ("Harbor", False, draft["exportSize"])
        assert main(["stitch", str(directory), "-o", str(tmp_path / "a.png")]) == 0
        assert export.result() == (tmp_path / "a.png").read_bytes()
        assert not client.post("api/undo").json()["document"]["items"][0]["isDraft"]


def test_cancelled_draft_leaves_no_card(seam_event, directory):
    with open_client(directory) as client:
        wait_for_draft(client)
        client.post("api/cancel")
        assert not client.get_document()["items"] and client.get("api/status").json()["needsDetection"]


def test_alignment_beyond_the_memory_limit_is_refused_with_the_remedy(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (8000, 6000)).save(tmp_path / name)
    with open_client(tmp_path, memory="256M") as client:
        message = client.post("api/edit", json={"kind": "DetectPanoramas"}).json()["errors"]["edit"]
    assert "Restart the server with a memory limit of" in message


def test_memory_limit_reduces_the_threads_of_alignment(directory, monkeypatch):
    def record_worker_count(function):
        def call(*arguments):
            worker_counts.extend(value.worker_count for value in arguments if hasattr(value, "worker_count"))
            return function(*arguments)

        return call

    worker_counts = []
    for name in ("find_alignments", "align_seams"):
        monkeypatch.setattr(registration, name, record_worker_count(getattr(registration, name)))
    with open_client(directory, memory="320M", jobs=32) as client:
        assert client.get_document()["items"]
    assert len(worker_counts) == 2 and max(worker_counts) < 32
