"""Tests of the HTTP API of `panoweave serve`."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from panoweave import Panorama
from panoweave import simulation as sim
from support.panoramas import LENS, save_photos
from support.web_client import ApiClient, open_client

# isort: split
from panoweave.web import controls
from panoweave.web.editing.edits import AnyEdit
from panoweave.web.exports import EXPORT_FORMATS
from panoweave.web.storage import file_store

CAPTURES = sim.simulate_captures(sim.generate_row_angles(4, 22), LENS)


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"), CAPTURES)


@pytest.fixture
def client(photo_paths):
    with open_client(photo_paths[0].parent) as client:
        client.document = client.get_document()
        client.item = client.document["items"][0]
        yield client


def test_requests_require_valid_token_host_and_origin(client):
    base_url = client.base_url
    assert client.get("", headers={"Origin": f"http://127.0.0.1:{base_url.port}"}).status_code == 200
    assert client.get("", headers={"Host": f"localhost:{base_url.port}"}).status_code == 200
    for path in ("/", "/api/status", "/main.js", f"/{'0' * 32}/api/status", base_url.path[:-2] + "/", "/é/"):
        assert client.get(base_url.copy_with(path=path)).status_code == 403
    for headers in (
        {"Host": f"photos.example:{base_url.port}"},
        {"Origin": "http://photos.example"},
        {"Origin": "null"},
    ):
        assert client.post("api/undo", headers=headers).status_code == 403


def test_server_rejects_paths_outside_root_directory(photo_paths, tmp_path):
    for photo in photo_paths[:2]:
        shutil.copy(photo, tmp_path)
    try:
        (tmp_path / "linked.jpg").symlink_to(photo_paths[2])
        (tmp_path / "elsewhere").symlink_to(photo_paths[2].parent)
    except OSError:
        pytest.skip("needs symbolic links")
    with open_client(tmp_path) as client:
        document = client.post_edit("DetectPanoramas")
        assert [photo["name"] for photo in document["photos"]] == ["photo1.jpg", "photo2.jpg"]
        assert [(file["name"], file["reason"]) for file in document["unusableFiles"]] == [
            ("linked.jpg", "it is a link to a file outside the directory")
        ]
        for edit in (
            {"kind": "DetectPanoramas", "options": {"mask": str(photo_paths[2])}},
            {"kind": "SetOptions", "itemId": document["items"][0]["id"], "options": {"fill_model": str(tmp_path)}},
        ):
            assert "not an option" in client.post("api/edit", json=edit).json()["errors"]["edit"]


def test_uploads_enforce_path_and_size_limits(photo_paths, monkeypatch):
    first, second = (photo.read_bytes() for photo in photo_paths[:2])
    with open_client() as client:
        for name in ("../a.jpg", "/a.jpg", "", "notes.txt", "a" * 300 + ".jpg"):
            assert client.upload_file(name, first).status_code == 400
        for name, content in [("a.jpg", first), ("a.jpg", first), ("a.jpg", second), ("x/bad.jpg", b"no photo")]:
            assert client.upload_file(name, content).status_code == 200
        document = client.post_edit("DetectPanoramas")
        assert {photo["name"] for photo in document["photos"]} == {"a.jpg", "a (2).jpg"}
        assert [item["name"] for item in document["unusableFiles"]] == ["x/bad.jpg"]
        for limit, value in [("MAX_UPLOAD_COUNT", 3), ("MAX_FILE_BYTES", 100), ("MAX_TOTAL_UPLOAD_BYTES", len(first))]:
            with monkeypatch.context() as patch:
                patch.setattr(file_store, limit, value)
                assert client.upload_file("more.jpg", second).status_code == 413
        assert client.get("api/status").json()["uploadCount"] == 3


def test_rejected_edit_reports_reason_and_preserves_document(client):
    item_id, (a, b) = client.item["id"], client.item["photos"][:2]
    for edit, message in [
        ({"kind": "SetOptions", "itemId": item_id, "options": {"projection": "round"}}, "Choose from"),
        ({"kind": "SetCrop", "itemId": item_id, "box": [9, 9, 10, 10]}, "at least 8 pixels"),
        ({"kind": "ExcludePhoto", "photoId": "gone"}, "no longer exists"),
        (
            {"kind": "SetControlPoints", "photoIds": [a, b], "points": [[n, n, n, n] for n in range(0, 200, 50)]},
            "collinear",
        ),
        ({"kind": "RectifyPhoto", "photoId": a, "corners": [[0, 0], [99, 99], [99, 0], [0, 99]]}, "two sides cross"),
    ]:
        response = client.post("api/edit", json=edit)
        assert response.status_code == 422 and message in response.json()["errors"]["edit"]
        assert response.json()["document"] == client.document and not response.json()["undo"]
    assert client.post("api/edit", content=b"{").status_code == 400
    for tile_path in ("image/0/9/0", "image/99/0/0", "other/0/0/0"):
        assert client.get(f"api/items/{client.item['cacheKey']}/{tile_path}").status_code == 400


def test_edits_persist_in_project_and_undo_reverts_them(client, tmp_path):
    item_id, photo_ids = client.item["id"], client.item["photos"]
    client.post_edit("RotateView", itemId=item_id, start=[600, 150], end=[590, 170])
    client.post_edit("SetCrop", itemId=item_id, box=[100, 60, 500, 240])
    client.post_edit("PaintMask", photoId=photo_ids[1], mode="drop", path=[[150, 100], [250, 200]], radius=20)
    item = client.post_edit("SetOptions", itemId=item_id, options={"blend": "feather"})["items"][0]
    assert item["crop"] == [100, 60, 500, 240]
    previous_tile = client.fetch_image(f"api/items/{item['cacheKey']}/image/0/0/0")

    item = client.post_edit("ExcludePhoto", photoId=photo_ids[3])["items"][0]
    tile = client.fetch_image(f"api/items/{item['cacheKey']}/image/0/0/0")
    assert (item["id"], item["photos"]) == (item_id, photo_ids[:3])
    assert np.abs(tile[:178, :398] - previous_tile[:178, :398]).mean() < 5  # the view is unchanged
    project = client.download_project(item, tmp_path)
    assert project.photos[1].masks and project.options.roll
    assert np.abs(project.render() - tile).mean() < 4  # JPEG compression error
    assert np.array_equal(
        project.render(), np.asarray(Image.open(io.BytesIO(client.download_export([item], "png"))))[..., :3]
    )

    assert client.post_edit("IncludePhoto", photoId=photo_ids[3])["items"][0]["photos"] == photo_ids
    assert client.post_edit("SetOptions", itemId=item_id, options={"crop": "auto"})["items"][0]["exportSize"][0] > 600
    assert [client.post("api/undo").json()["document"] for _ in range(7)][-1] == client.document
    assert client.post("api/redo").json()["document"]["items"][0]["options"]["roll"] == project.options.roll


def test_exported_project_loads_from_photo_directory(client, photo_paths, tmp_path):
    shutil.copytree(photo_paths[0].parent, tmp_path / "moved")
    (tmp_path / "moved/panorama.json").write_bytes(text := client.download_export([client.item], "json"))
    assert [photo["path"] for photo in json.loads(text)["photos"]] == [photo.name for photo in photo_paths]
    assert list(Panorama.load(tmp_path / "moved/panorama.json").render().shape[1::-1]) == client.item["exportSize"]


def test_control_points_register_unmatched_photo(photo_paths, tmp_path):
    shutil.copytree(photo_paths[0].parent, tmp_path / "in", ignore=shutil.ignore_patterns(photo_paths[3].name))
    sim.save_jpeg(tmp_path / "in/unmatched.jpg", sim.generate_map_image((400, 300)))
    unmatched_points = np.array([[20.0, 40], [180, 50], [170, 260], [30, 250], [100, 150]])
    neighbor_points = CAPTURES[2].camera.project_rays(CAPTURES[3].camera.unproject_points(unmatched_points))
    with open_client(tmp_path / "in") as client:
        *_, neighbor, unmatched = client.post_edit("DetectPanoramas")["photos"]
        assert unmatched["reason"]
        points = np.hstack([unmatched_points, neighbor_points]).tolist()
        document = client.post_edit("SetControlPoints", photoIds=[unmatched["id"], neighbor["id"]], points=points)
        assert not document["photos"][3]["reason"]
        project = client.download_project(document["items"][0], tmp_path)
    assert np.abs(project.to_canvas(3, unmatched_points) - project.to_canvas(2, neighbor_points)).max() < 2


def test_export_for_sharing_has_no_location(photo_paths, tmp_path):
    for path in photo_paths[:2]:
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (1.0, 2.0, 3.0)}
        Image.open(path).save(tmp_path / path.name, exif=exif)
    with open_client(tmp_path) as client:
        items = client.post_edit("DetectPanoramas")["items"]
        images = [Image.open(io.BytesIO(client.download_export(items, name))) for name in ("jpg", "png")]
    assert [ExifTags.IFD.GPSInfo in image.getexif() for image in images] == [False, True]


def test_export_includes_rectified_image(client, tmp_path):
    corners = [[49.5, 39.5], [249.5, 39.5], [249.5, 139.5], [49.5, 139.5]]
    item_id = client.post_edit("RectifyPhoto", photoId=client.item["photos"][0], corners=corners)["items"][1]["id"]
    items = client.post_edit("SetOptions", itemId=item_id, options={"fill": "fast"})["items"]
    archive = zipfile.ZipFile(io.BytesIO(client.download_export(items, "png")))
    assert archive.namelist() == ["Panorama 1.png", "Rectified 1.png"]
    expected = client.fetch_image(f"api/photos/{client.item['photos'][0]}/0/0/0")[40:140, 50:250]
    assert np.abs(np.asarray(Image.open(archive.open("Rectified 1.png")))[..., :3] - expected).mean() < 4
    assert np.abs(client.download_project(items[1], tmp_path).render() - expected).mean() < 4
    assert len(client.post_edit("RemoveItem", itemId=item_id)["items"]) == 1


@pytest.mark.parametrize(
    "path",
    [
        "items/{key}/image/0/0/0?seams",
        "items/{key}/uncropped/1/0/0",
        "items/{key}/f/1/0/0",
        "items/{key}/card/600/400",
        "items/{key}/projections/stereographic",
        "photos/{photo_id}/thumbnail",
        "drag-preview?drag={drag}",
    ],
)
def test_image_routes_return_pixels(client, path):
    drag = json.dumps({"kind": "RotateView", "itemId": client.item["id"], "start": [300, 99], "end": [290, 99]})
    path = path.format(key=client.item["cacheKey"], photo_id=client.item["photos"][0], drag=drag)
    assert client.fetch_image(f"api/{path}").std() > 10


def test_overlay_routes_describe_every_photo(client):
    outlines = client.get(f"api/items/{client.item['cacheKey']}/image/outlines").json()
    assert [outline["photo"] for outline in outlines] == client.item["photos"]
    assert np.diff([outline["center"][0] for outline in outlines]).min() > 100
    assert client.get(f"api/items/{client.item['cacheKey']}/weak-pairs").json() == []


def test_client_submits_exactly_the_edit_kinds_of_the_server():
    scripts = "".join(path.read_text("utf-8") for path in Path(file_store.__file__).parents[1].glob("static/**/*.js"))
    expected_kinds = {edit_type.__struct_config__.tag for edit_type in get_args(AnyEdit)}
    assert set(re.findall(r'submitEdit\("(\w+)"', scripts)) == expected_kinds


@pytest.mark.skipif(os.name == "nt", reason="needs signals and file modes")
def test_serve_command_saves_work_privately_across_a_kill(photo_paths, data_directory):
    command = [sys.executable, "-m", "panoweave", "serve", "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with ApiClient(base_url=process.stdout.readline().strip(), timeout=120, trust_env=False) as client:
                assert client.base_url.host == "127.0.0.1"
                client.drop_files(photo_paths[:2])
                client.post_edit("RenameItem", itemId=1, name="Harbor")
                second_process = subprocess.run(
                    [*command, "--port", str(client.base_url.port)], capture_output=True, text=True
                )
                assert second_process.returncode == 1 and "in use" in second_process.stderr
        finally:
            process.kill()
    assert {path.stat().st_mode & 0o777 for path in data_directory.rglob("*") if path.is_dir()} == {0o700}
    with open_client() as client:
        assert client.get_document()["items"][0]["name"] == "Harbor"
        assert client.post("api/discard").json()["document"]["photos"] == []
    assert not [path for path in data_directory.rglob("*") if path.suffix in (".jpg", ".json")]


def test_export_of_several_items_names_the_failed_one(photo_paths, tmp_path):
    shutil.copytree(photo_paths[0].parent, tmp_path / "in")
    with open_client(tmp_path / "in") as client:
        photo_id, corners = client.get_document()["photos"][0]["id"], [[50, 40], [250, 40], [250, 140], [50, 140]]
        client.post_edit("RectifyPhoto", photoId=photo_id, corners=corners)
        client.post_edit("RenameItem", itemId=2, name="Page 1/2")
        first_id = client.post("api/export", json={"itemIds": [1], "format": "jpg"}).json()["download"]["id"]
        (tmp_path / "in" / photo_paths[3].name).unlink()
        status = client.post("api/export", json={"itemIds": [1, 2], "format": "png"}).json()
        assert status["errors"]["export"].startswith("Panorama 1 was not exported: photo4.jpg is missing.")
        assert status["download"]["name"] == "Page 1_2.png"
        assert client.fetch_image(f"api/downloads/{first_id}").std() > 10


@pytest.mark.parametrize("format_name", EXPORT_FORMATS)
def test_every_format_exports(client, format_name):
    item = client.post_edit("SetOptions", itemId=1, options={"width": 200})["items"][0]
    assert len(client.download_export([item], format_name)) > 1000


def test_errors_name_controls_instead_of_flags(client):
    client.post_edit("SetOptions", itemId=1, options={"width": 20_000})
    message = client.post("api/export", json={"itemIds": [1], "format": "webp"}).json()["errors"]["export"]
    assert "“Width” 16383" in message and "--" not in message


def test_option_names_are_translated_outside_file_names():
    message = "focal_length.jpg fails at yaw=30. Reduce max_shift, or use --motion rotation."
    expected = "focal_length.jpg fails at “Yaw” 30. Reduce “Max shift”, or use “Motion” rotation."
    assert controls.translate_option_names(message) == expected


def test_neural_fill_is_disabled_without_its_extra(monkeypatch):
    monkeypatch.setattr(controls, "find_spec", lambda name: None)
    assert "`neural` extra" in controls.describe_controls.__wrapped__()["fill"]["disabledChoices"]["neural"]


def test_unusable_files_are_named_with_the_reason(client, photo_paths):
    client.upload_file("earlier.jpg", client.download_export([client.item], "jpg"))
    client.upload_file("truncated.jpg", (content := photo_paths[0].read_bytes())[: len(content) // 3])
    client.upload_file("copy.jpg", content)
    document = client.post_edit("DetectPanoramas")
    reasons = {file["name"]: file["reason"] for file in document["unusableFiles"]}
    assert reasons.keys() == {"earlier.jpg", "truncated.jpg", "copy.jpg"}
    assert "earlier output" in reasons["earlier.jpg"] and "copy of photo1.jpg" in reasons["copy.jpg"]
    assert document["items"] == client.document["items"] and len(document["photos"]) == 4


def test_panorama_stroke_selects_the_source_of_a_spot(client, tmp_path):
    spot = client.get(f"api/items/{client.item['cacheKey']}/spots").json()[0]
    x, y = map(round, spot["position"])
    assert len(spot["photos"]) == 2 and set(spot["photos"]) <= set(spot["sources"])
    for photo_id in spot["photos"]:
        stroke = {"mode": "keep", "path": [spot["position"]], "radius": 25, "photoId": photo_id}
        item = client.post_edit("PaintPanorama", itemId=1, **stroke)["items"][0]
        assert item["photos"][client.download_project(item, tmp_path).owners()[y, x]] == photo_id


def test_drop_without_other_coverage_keeps_framing_and_can_be_filled(client):
    coverage = client.get(f"api/items/{client.item['cacheKey']}/sole-coverage").json()
    assert not coverage["hasHole"]
    assert any(cv2.pointPolygonTest(np.float32(polygon), (50, 120), False) > 0 for polygon in coverage["polygons"])
    item = client.post_edit("PaintPanorama", itemId=1, mode="drop", path=[[50, 120]], radius=20)["items"][0]
    assert client.get(f"api/items/{item['cacheKey']}/sole-coverage").json()["hasHole"]
    assert client.fetch_item_image(item)[115:125, 45:55].max() < 10
    item = client.post_edit("SetOptions", itemId=1, options={"fill": "fast"}, keepsFraming=True)["items"][0]
    assert item["crop"] == client.item["crop"] and client.fetch_item_image(item)[115:125, 45:55].mean() > 30


def test_residuals_identify_the_wrong_control_point(client):
    points = np.array([[220.0, 40], [380, 50], [370, 260], [230, 250], [300, 150]])
    rows = np.hstack([points, CAPTURES[1].camera.project_rays(CAPTURES[0].camera.unproject_points(points))])

    def fetch_residuals():
        query = json.dumps({"photoIds": client.item["photos"][:2], "points": rows.tolist()})
        return client.get("api/residuals", params={"query": query}).json()

    assert max(fetch_residuals()) < 1
    rows[2, 3] += 20
    assert np.argmax(fetch_residuals()) == 2
