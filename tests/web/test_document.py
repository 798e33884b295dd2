"""Tests that edits are independent of each other, are saved, and travel in projects."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from panoweave import Panorama
from panoweave import simulation as sim
from support.fisheye import render_dual_fisheye_frame
from support.panoramas import LENS, save_photos
from support.web_client import open_client

CROP = [200, 90, 560, 220]
CORNERS = [[150, 90], [600, 80], [610, 230], [140, 220]]


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"), sim.simulate_captures(sim.generate_row_angles(4, 22), LENS))


@pytest.fixture
def directory(photo_paths, tmp_path):
    return shutil.copytree(photo_paths[0].parent, tmp_path / "served")


def edit_panorama(client):
    """Apply one edit of each kind to the first panorama, and return its item."""
    photo_ids = client.get_document()["items"][0]["photos"]
    client.post_edit("RenameItem", itemId=1, name="Harbor")
    client.post_edit("SetOptions", itemId=1, options={"roll": 1, "blend": "feather", "projection": "cylindrical"})
    client.post_edit("SetCrop", itemId=1, box=CROP)
    return client.post_edit("PaintMask", photoId=photo_ids[1], mode="drop", path=[[90, 150]], radius=20)["items"][0]


def remove_cache_keys(document):
    return document | {"items": [item | {"cacheKey": None} for item in document["items"]]}


def test_restart_restores_every_edit_and_writes_nothing_in_the_served_directory(directory):
    names = sorted(directory.iterdir())
    with open_client(directory) as client:
        photo_ids = edit_panorama(client)["photos"]
        client.post_edit("ExcludePhoto", photoId=photo_ids[3])
        client.post_edit("RectifyPhoto", photoId=photo_ids[0], corners=[[50, 40], [250, 40], [250, 140], [50, 140]])
        document = client.post_edit("RectifyPanorama", sourceId=1, corners=CORNERS)
        images = list(map(client.fetch_item_image, document["items"]))
    with open_client(directory) as client:
        restored = client.get_document()
        assert remove_cache_keys(restored) == remove_cache_keys(document)
        assert all(map(np.array_equal, map(client.fetch_item_image, restored["items"]), images))
    assert sorted(directory.iterdir()) == names


def test_edits_outlast_a_session_without_their_photos(directory, tmp_path):
    with open_client(directory) as client:
        edit_panorama(client)
    directory.rename(tmp_path / "away")
    directory.mkdir()
    with open_client(directory) as client:
        assert client.get_document()["items"] == []
    shutil.copytree(tmp_path / "away", directory, dirs_exist_ok=True)
    with open_client(directory) as client:
        document = client.get_document()
        assert [(item["name"], item["crop"]) for item in document["items"]] == [("Harbor", CROP)]
        assert document["photos"][1]["maskPolygons"]


@pytest.mark.parametrize(("text", "reason"), [("{", "damaged"), ('{"version": 99}', "later panoweave")])
def test_unreadable_saved_document_is_left_untouched(directory, data_directory, text, reason):
    with open_client(directory) as client:
        client.get_document()
    (path,) = data_directory.rglob("document.json")
    path.write_text(text)
    with open_client(directory) as client:
        assert client.get_document()["items"] and reason in client.get("api/status").json()["notes"][0]
    assert path.read_text() == text


def test_concurrent_servers_keep_separate_work(photo_paths):
    with open_client() as first:
        first.drop_files(photo_paths[:2])
        with open_client() as second:
            (session,) = second.get("api/sessions").json()
            assert session["fileCount"] == 2 and not second.get_document()["photos"]
            assert "another server" in second.delete(f"api/sessions/{session['id']}").json()["error"]
    with open_client(photo_paths[0].parent) as client:
        assert client.delete(f"api/sessions/{session['id']}").json() == []


def test_added_photos_leave_other_cards_untouched(photo_paths, tmp_path):
    image = sim.generate_map_image((640, 300))
    other_paths = [sim.save_jpeg(tmp_path / f"map{x}.jpg", image[:, x : x + 400]) for x in (0, 240)]
    with open_client() as client:
        client.drop_files(photo_paths[:3])
        item = edit_panorama(client)
        assert client.drop_files(photo_paths[:3], "again/")["items"] == [item]
        assert client.get("api/status").json()["undo"] == "Painting a mask"
        first, second = client.drop_files(other_paths)["items"]
        assert first == item
        first, unchanged = client.drop_files(photo_paths[3:])["items"]
        assert (first["name"], len(first["photos"]), unchanged) == ("Harbor", 4, second)


def test_crop_and_settings_carry_over_other_edits(directory):
    with open_client(directory) as client:
        item = edit_panorama(client)
        image, photo_ids = client.fetch_item_image(item), item["photos"]
        for edit in [
            {"kind": "DetectPanoramas", "options": {"motion": "homography"}},
            {"kind": "DetectPanoramas", "options": {"motion": "auto"}},
            {"kind": "ExcludePhoto", "photoId": photo_ids[3]},
            {"kind": "IncludePhoto", "photoId": photo_ids[3]},
            {"kind": "SetOptions", "itemId": 1, "options": {"roll": 2}},
            {"kind": "SetOptions", "itemId": 1, "options": {"boundary_warp": 0.5}},
            {"kind": "SetOptions", "itemId": 1, "options": {"roll": 1, "boundary_warp": None}},
        ]:
            (item,) = client.post_edit(**edit)["items"]
            assert item["hasManualCrop"] and item["options"]["blend"] == "feather"
            assert item["exportSize"] == pytest.approx([360, 130], rel=0.3), edit
        assert item["crop"] == CROP and np.abs(client.fetch_item_image(item) - image).mean() < 0.5
        width, height = client.post_edit("SetOptions", itemId=1, options={"aspect": 2})["items"][0]["exportSize"]
        assert (width, height) == (260, 130)


def test_edits_return_with_a_panorama_that_fell_apart(photo_paths):
    with open_client() as client:
        client.drop_files(photo_paths[:2])
        photo_id = edit_panorama(client)["photos"][0]
        crop = client.get_document()["items"][0]["crop"]
        assert not client.post_edit("ExcludePhoto", photoId=photo_id)["items"]
        (item,) = client.post_edit("IncludePhoto", photoId=photo_id)["items"]
        assert (item["name"], item["crop"]) == ("Harbor", crop)
        assert not client.post_edit("RemoveFiles", fileIds=[photo_id])["items"]
        assert client.drop_files(photo_paths[:1])["items"][0]["crop"] == crop


def test_rectified_panorama_keeps_its_crop_and_omits_excluded_photos(directory):
    with open_client(directory) as client:
        photo_ids = client.get_document()["items"][0]["photos"]
        client.post_edit("RectifyPanorama", sourceId=1, corners=CORNERS)
        client.post_edit("SetCrop", itemId=2, box=[20, 20, 300, 120])
        moved_corners = [[153, 92], *CORNERS[1:]]
        item = client.post_edit("RectifyPanorama", sourceId=1, corners=moved_corners, itemId=2)["items"][1]
        assert item["crop"] == pytest.approx([20, 20, 300, 120], abs=6) and photo_ids[0] in item["photos"]
        assert np.array(item["corners"]) == pytest.approx(np.array(moved_corners))
        assert (client.fetch_item_image(item).max(2) > 0).all()
        assert photo_ids[0] not in client.post_edit("ExcludePhoto", photoId=photo_ids[0])["items"][1]["photos"]


@pytest.mark.parametrize("format_name", ["zip", "json", "pto"])
def test_exported_project_opens_with_its_edits(directory, photo_paths, tmp_path, format_name):
    with open_client(directory) as client:
        image = client.fetch_item_image(item := edit_panorama(client))
        (path := tmp_path / f"Harbor.{format_name}").write_bytes(client.download_export([item], format_name))

    def check_document(client, document):
        (opened,) = document["items"]
        assert opened["name"] == "Harbor" and opened["hasManualCrop"] and document["photos"][1]["maskPolygons"]
        assert np.abs(client.fetch_item_image(opened) - image).mean() < (4 if format_name == "pto" else 0.1)

    with open_client() as client:
        if format_name != "zip":
            assert "photo1.jpg" in client.drop_files([path])["unusableFiles"][0]["reason"]
            client.drop_files(photo_paths, "day 1/")
        check_document(client, client.drop_files([path]))
    if format_name != "zip":
        with open_client(shutil.copy(path, directory / path.name)) as client:
            check_document(client, client.get_document())


def test_project_selects_no_outside_file_and_no_model(directory, photo_paths, tmp_path):
    outside_path = shutil.copy(photo_paths[0], tmp_path / "outside.jpg")
    with open_client(directory) as client:
        items = client.get_document()["items"]
        project, pto_text = json.loads(client.download_export(items, "json")), client.download_export(items, "pto")
        for number, fields in enumerate(
            [
                {"path": str(outside_path), "fingerprint": ""},
                {"path": "../outside.jpg", "fingerprint": ""},
                {"masks": [str(outside_path)]},
                {"flat_field": str(outside_path)},
                {"channels": {"red": str(outside_path)}},
            ]
        ):
            photos = [project["photos"][0] | fields, *project["photos"][1:]]
            client.upload_file(f"{number}.json", json.dumps(project | {"photos": photos}))
        client.upload_file("5.pto", pto_text.replace(b"photo1.jpg", bytes(outside_path)))
        client.upload_file("6.json", json.dumps(project | {"options": {"fill": "neural", "fill_model": "model"}}))
        document = client.post_edit("DetectPanoramas")
    assert ["outside.jpg, which is not among" in file["reason"] for file in document["unusableFiles"]] == [True] * 6
    assert [item["options"]["fill"] for item in document["items"]] == ["none", "fast"]
    assert document["items"][1]["options"]["fill_model"] is None


def test_archive_entry_cannot_leave_its_directory(photo_paths, data_directory, tmp_path):
    with open_client() as client:
        for name in ("../../escaped.jpg", str(tmp_path / "escaped.jpg")):
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                archive.writestr(name, photo_paths[0].read_bytes())
            assert client.upload_file("a.zip", buffer.getvalue()).status_code == 400
        assert "cannot be unpacked" in client.upload_file("b.zip", b"no archive").json()["error"]
        assert not [*data_directory.rglob("*.jpg"), *tmp_path.iterdir()]


def test_dual_fisheye_frame_keeps_its_mask_and_nadir_patch_across_a_restart(tmp_path):
    frame_path = sim.save_jpeg(tmp_path / "frame.jpg", render_dual_fisheye_frame())
    logo_path = sim.save_jpeg(tmp_path / "logo.jpg", np.full((60, 80, 3), (255, 0, 0), np.uint8))
    with open_client() as client:
        document = client.drop_files([frame_path, logo_path])
        photo_ids = {photo["name"]: photo["id"] for photo in document["photos"]}
        client.post_edit("PaintMask", photoId=photo_ids["frame.jpg#left"], mode="drop", path=[[20, 150]], radius=9)
        document = client.post_edit("SetNadir", itemId=1, photoId=photo_ids["logo.jpg"])
    with open_client() as client:
        restored = client.get_document()
        assert remove_cache_keys(restored) == remove_cache_keys(document)
        face = client.fetch_image(f"api/items/{restored['items'][0]['cacheKey']}/d/0/0/0")
        assert face[len(face) // 2, len(face) // 2] == pytest.approx((255, 0, 0), abs=8)
        assert not client.post_edit("ExcludePhoto", photoId=photo_ids["frame.jpg#right"])["items"]


@pytest.mark.parametrize("name", ["rotational.json", "row.json", "hugin.pto"])
def test_released_project_is_served_as_it_renders(name):
    path = Path(__file__).parents[1] / "contracts/fixtures" / name
    with open_client(path) as client:
        document = client.get_document()
        assert len(document["items"]) == 1, document["unusableFiles"]
        exported = Image.open(io.BytesIO(client.download_export(document["items"], "png")))
    assert np.array_equal(np.atleast_3d(exported)[..., 0], np.atleast_3d(Panorama.load(path).render())[..., 0])
