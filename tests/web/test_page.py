"""Browser tests of the web editor and the exported HTML viewer, run in Chromium."""

import io
import threading
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD

from panoweave import Panorama, align
from panoweave import simulation as sim
from panoweave.cli.main import main
from panoweave.geometry.camera import Camera
from panoweave.geometry.rotation import build_rotation
from panoweave.runtime.job import StageName
from panoweave.simulation.slide import SimulatedSlide
from support.panoramas import LENS, make_panorama, render_captures, save_photos
from support.server import launch_chromium, open_page, run_server

# isort: split
from panoweave.web.editing import registration

expect = pytest.importorskip("playwright.sync_api").expect

WAIT_FOR_FINAL_ITEMS_SCRIPT = """import("./store.js").then(async ({ store }) => {
    while (store.document?.items.some((item) => item.isDraft) ?? true) await new Promise(requestAnimationFrame);
})"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with run_server() as url, open_page(browser) as page:
        page.goto(url)
        yield page


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"), sim.simulate_captures(sim.generate_row_angles(3, 22), LENS))


@pytest.fixture
def search_event(monkeypatch):
    """An event that blocks registration, which keeps reporting progress, until it is set."""
    event, original_search = threading.Event(), registration.find_alignments

    def wait_then_search(photos, options, executor, *arguments):
        with executor.job.enter_stage(StageName.READING):
            while not event.wait(0.02):
                executor.job.report_progress(1, 3)
        return original_search(photos, options, executor, *arguments)

    monkeypatch.setattr(registration, "find_alignments", wait_then_search)
    return event


def upload_files(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose photos").click()
    chooser.value.set_files(files)


def drop_directory(page, directory):
    expect(page.get_by_text("Drop photos")).to_be_visible()
    cdp_session = page.context.new_cdp_session(page)
    drag_data = {"items": [], "files": [str(directory)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "dragOver", "drop"):
        cdp_session.send("Input.dispatchDragEvent", {"type": event_type, "x": 300, "y": 300, "data": drag_data})


def wait_until_rendered(page, selector="#image"):
    """Wait until the element at `selector` shows final full-resolution tiles, and return its locator."""
    expect(page.locator(selector)).to_be_attached()
    if page.url.startswith("http"):  # a tour has no drafts
        page.evaluate(WAIT_FOR_FINAL_ITEMS_SCRIPT)
    expect(page.locator(selector)).to_have_attribute("data-state", "sharp")
    return page.locator(selector)


def wait_until_idle(page):
    page.evaluate("import('./store.js').then(({ store }) => Promise.all(store.pendingEdits))")


def get_image_box(page):
    return page.locator("#image img").first.bounding_box()


def apply_and_wait(page, action):
    """Call `action` and wait until the view has changed and is fully rendered."""
    previous_scene = wait_until_rendered(page).get_attribute("data-scene")
    action()
    expect(page.locator("#image")).not_to_have_attribute("data-scene", previous_scene)
    wait_until_rendered(page)


def get_page_point(element, x, y):
    """Return the page coordinates of (`x`, `y`), given as fractions of the bounding box of `element`."""
    box = element.bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def download_export(page, format_label):
    page.locator("#export").click()
    page.get_by_role("radio", name=format_label).check()
    with page.expect_download() as download:
        page.locator("#start-export").click()
    return download.value.path()


def compute_screenshot_error(screenshot, expected):
    """Return the mean absolute error at 80 × 40, where resampling and JPEG artifacts are negligible."""
    images = np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")), np.asarray(expected)[..., :3]
    a, b = (cv2.resize(image, (80, 40), interpolation=cv2.INTER_AREA).astype(float) for image in images)
    return np.abs(a - b).mean()


def test_cli_render_of_exported_project_matches_page(page, tmp_path):
    upload_files(page, save_photos(tmp_path / "demo", sim.create_demo_captures()))
    page.get_by_role("link", name="7 photos").click()
    apply_and_wait(page, lambda: page.get_by_label("Projection", exact=True).select_option("cylindrical"))
    unmasked = Image.open(download_export(page, "PNG"))

    page.get_by_role("button", name="Mask").click()
    photo_element = wait_until_rendered(page, "#panes > :first-child").locator("img").first
    apply_and_wait(
        page, lambda: drag_mouse(page, get_page_point(photo_element, 0.2, 0.3), get_page_point(photo_element, 0.2, 0.6))
    )
    page.reload()
    page.get_by_role("button", name="View", exact=True).click()
    screenshot = page.screenshot(clip=wait_until_rendered(page).locator("img").first.bounding_box())
    export_path = download_export(page, "PNG")
    zipfile.ZipFile(download_export(page, "Project with photos")).extractall(tmp_path)

    assert main(["render", str(tmp_path / "panorama.json"), "-o", str(tmp_path / "rendered.png")]) == 0
    rendered, project = Image.open(tmp_path / "rendered.png"), Panorama.load(tmp_path / "panorama.json")
    assert (tmp_path / "rendered.png").read_bytes() == export_path.read_bytes()
    assert project.projection == "cylindrical"
    assert compute_screenshot_error(screenshot, rendered) < 3
    assert not np.array_equal(rendered, unmasked)
    mask = project.photos[0].masks[0].decode_raster(1.0).pixels
    assert not mask[470, 280].any() and mask[470, 560].all()


def test_job_can_be_cancelled_and_restarted(search_event, page, photo_paths):
    upload_files(page, photo_paths)
    expect(page.get_by_text("Reading · 1 of 3")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("have not been searched yet")).to_be_visible()
    expect(page.locator(".card, .notification")).to_have_count(0)
    search_event.set()
    page.get_by_role("button", name="Find panoramas").click()
    expect(page.locator(".item")).to_contain_text("3 photos")


def test_job_continues_after_page_reload(search_event, page, photo_paths):
    drop_directory(page, photo_paths[0].parent)
    expect(page.get_by_text("Reading · 1 of 3")).to_be_visible()
    page.reload()
    expect(page.get_by_text("Reading · 1 of 3")).to_be_visible()
    search_event.set()
    expect(page.locator(".item")).to_contain_text("3 photos")


def test_level_crop_exclude_undo_and_rectify_update_page(page, photo_paths):
    upload_files(page, photo_paths)
    page.locator(".card").click()
    apply_and_wait(page, lambda: page.keyboard.press("l"))
    start, end = (get_page_point(wait_until_rendered(page), x, 0.5) for x in (0.6, 0.5))
    apply_and_wait(page, lambda: drag_mouse(page, start, end))
    assert float(page.get_by_label("Yaw").input_value()) > 5

    page.keyboard.press("c")
    image_element = wait_until_rendered(page).locator("img").first
    apply_and_wait(
        page,
        lambda: drag_mouse(page, get_page_point(image_element, 0.75, -0.2), get_page_point(image_element, 0.25, 0.5)),
    )
    left, right = (int(page.get_by_label(side, exact=True).input_value()) for side in ("Left", "Right"))
    assert right / left == pytest.approx(3, abs=0.1)

    apply_and_wait(page, lambda: page.keyboard.press("v"))
    apply_and_wait(page, page.get_by_label("Exclude photo3.jpg").click)
    expect(page.locator(".photos li")).to_have_count(2)
    page.keyboard.press("Control+z")
    expect(page.locator(".photos li")).to_have_count(3)

    page.keyboard.press("r")
    photo_element = wait_until_rendered(page, "#panes > :first-child").locator("img").first
    for corner in [(0.2, 0.2), (0.8, 0.7), (0.7, 0.25), (0.25, 0.8)]:
        page.mouse.click(*get_page_point(photo_element, *corner))
    expect(page.get_by_role("heading", name="Rectified 1")).to_be_visible()


def test_crop_fields_take_typed_values_and_escape_cancels_a_drag(page, photo_paths):
    upload_files(page, photo_paths)
    page.locator(".card").click()
    apply_and_wait(page, lambda: page.keyboard.press("c"))
    page.get_by_label("Aspect ratio").focus()
    page.keyboard.press("Tab")
    for text in ("150", "60", "500", "240"):
        page.keyboard.type(text[0])
        wait_until_idle(page)  # the previous field's edit renders the panel in the middle of this value
        page.keyboard.type(text[1:])
        page.keyboard.press("Tab")
    expect(page.get_by_text("350 × 180 pixels")).to_be_visible()

    image_element = wait_until_rendered(page).locator("img").first
    page.mouse.move(*get_page_point(image_element, 0.05, 0.1))
    page.mouse.down()
    page.mouse.move(*get_page_point(image_element, 0.5, 0.5), steps=2)
    page.keyboard.press("Escape")
    page.mouse.up()
    page.get_by_label("Aspect ratio").select_option("1:1")
    expect(page.get_by_text("180 × 180 pixels")).to_be_visible()


def test_dragged_horizon_stays_under_the_pointer_and_zoom_survives_a_setting(page, photo_paths):
    upload_files(page, photo_paths)
    page.locator(".card").click()
    apply_and_wait(page, lambda: page.keyboard.press("l"))
    (x, y), left_edge = get_page_point(wait_until_rendered(page), 0.5, 0.5), get_image_box(page)["x"]
    apply_and_wait(page, lambda: drag_mouse(page, (x, y), (x + 80, y)))
    assert get_image_box(page)["x"] - left_edge == pytest.approx(80, abs=12)
    page.get_by_role("button", name="Draw a line").click()
    apply_and_wait(page, lambda: drag_mouse(page, (x - 100, y - 10), (x + 100, y + 10)))
    assert float(page.get_by_label("Roll").input_value()) == pytest.approx(5.7, abs=0.5)

    page.get_by_role("button", name="Check").click()
    expect(page.locator("#spot-0")).to_be_visible()
    wait_until_rendered(page)
    page.locator("#spot-0").click()
    expect(zoom_label := page.locator("#image .zoom button").nth(1)).to_have_text("400%")
    apply_and_wait(page, page.get_by_role("button", name="Use photo2.jpg").click)
    page.keyboard.press("v")
    apply_and_wait(page, lambda: page.get_by_label("Projection", exact=True).select_option("mercator"))
    assert int(zoom_label.inner_text().removesuffix("%")) > 350


def test_failed_requests_are_retried_and_rejected_files_are_named(page, photo_paths, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    page.route("**/api/upload?name=photo3.jpg", lambda route: route.abort())
    upload_files(page, [*photo_paths, tmp_path / "notes.txt"])
    expect(page.get_by_text("notes.txt: It is not a supported")).to_be_visible()
    expect(page.locator(".item")).to_contain_text("2 photos")
    page.unroute_all()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".item")).to_contain_text("3 photos")
    page.route("**/uncropped/0/0/0", lambda route: route.abort(), times=2)
    page.locator(".card").click()
    page.keyboard.press("c")
    expect(page.locator("#image img[src*=uncropped]")).to_be_visible()


def test_editor_hides_the_rejected_files_and_can_turn_off_the_automatic_warp(page, photo_paths, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    upload_files(page, [*photo_paths, tmp_path / "notes.txt"])
    expect(page.get_by_text("1 file not added")).to_be_visible()
    page.locator(".card").click()
    expect(page.get_by_text("1 file not added")).to_be_hidden()
    page.get_by_role("button", name="Crop", exact=True).click()
    page.get_by_role("button", name="No warp").click()
    expect(page.get_by_role("button", name="Automatic")).to_be_visible()


def test_removing_a_tile_keeps_the_other_tiles_of_its_file(page, tmp_path):
    SimulatedSlide((3, 2)).write_ome_tiff(tmp_path / "slide.ome.tif")
    upload_files(page, [tmp_path / "slide.ome.tif"])
    page.get_by_role("link", name="slide.ome.tif#0").hover()
    page.get_by_role("button", name="Remove slide.ome.tif#0").click()
    expect(page.get_by_role("link", name="5 photos")).to_be_visible()


def test_each_card_exports_under_its_own_name_and_width(page, photo_paths):
    upload_files(page, photo_paths)
    page.get_by_label("Name").click(click_count=3)
    page.keyboard.type("Old harbor\n")
    page.locator(".card").click()
    page.keyboard.press("r")
    page.get_by_role("button", name="The panorama").click()
    expect(page.locator("#panes .caption").first).to_have_text("Old harbor")
    pane = wait_until_rendered(page, "#panes > :first-child").locator("img").first
    for corner in [(0.2, 0.3), (0.8, 0.3), (0.8, 0.7), (0.2, 0.7)]:
        page.mouse.click(*get_page_point(pane, *corner))
    expect(page.get_by_role("heading", name="Rectified 1")).to_be_visible()
    page.locator("#export").click()
    page.get_by_label("Width").fill("120")
    with page.expect_download() as download:
        page.locator("#start-export").click()
    assert Image.open(download.value.path()).width == 120
    page.keyboard.press("Escape")
    page.locator(".card").first.click()
    page.locator("#export").click()
    with page.expect_download() as download:
        page.locator("#start-export").click()
    assert download.value.suggested_filename == "Old harbor.jpg" and Image.open(download.value.path()).width > 600


def test_drop_on_the_panorama_offers_fill_and_the_work_can_be_deleted(page, photo_paths, data_directory):
    upload_files(page, photo_paths)
    page.locator(".card").click()
    page.get_by_role("button", name="Mask").click()
    image_element = wait_until_rendered(page).locator("img").first
    apply_and_wait(page, lambda: drag_mouse(page, *(get_page_point(image_element, 0.1, y) for y in (0.4, 0.6))))
    expect(page.get_by_text("A mask leaves a hole")).to_be_visible()
    page.get_by_role("button", name="Fill holes").click()
    expect(page.get_by_text("is filled in")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Delete this work").click()
    page.get_by_role("button", name="Delete", exact=True).click()
    expect(page.get_by_text("Drop photos")).to_be_visible()
    expect(page.get_by_role("button", name="Delete this work")).to_have_count(0)
    assert not list(data_directory.rglob("*.jpg"))


def test_unmatched_photo_name_is_escaped_and_control_points_register_it(page, photo_paths, tmp_path):
    unmatched_path = sim.save_jpeg(tmp_path / "unmatched.jpg", sim.generate_map_image((400, 300)))
    paths_by_name = {**{photo.name: photo for photo in photo_paths}, "unmatched &amp; 'co'.jpg": unmatched_path}
    upload_files(
        page,
        [{"name": name, "mimeType": "image/jpeg", "buffer": path.read_bytes()} for name, path in paths_by_name.items()],
    )
    expect(page.locator(".excluded-photos h3")).to_have_text("unmatched &amp; 'co'.jpg")
    page.get_by_role("link", name="Control points…").click()
    panes = [
        wait_until_rendered(page, f"#panes > :{position}-child").locator("img").first for position in ("first", "last")
    ]
    for point in np.array([[30.0, 40], [180, 50], [170, 260], [30, 250]]):
        transferred = Camera(LENS, build_rotation(-22)).project_rays(LENS.unproject_points(point))
        for pane, pixel in zip(panes, (point, transferred), strict=True):
            page.mouse.click(*get_page_point(pane, *(pixel + 0.5) / LENS.size))
    page.mouse.click(*get_page_point(panes[0], 0.5, 0.5))
    expect(page.get_by_text("Now click point 5")).to_be_visible()
    page.keyboard.press("Control+z")
    expect(page.get_by_text("Residual: ")).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Join photos").click()
    expect(page.get_by_role("heading", name="Panorama 1")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".item")).to_contain_text("4 photos")


def test_planar_viewer_opens_from_disk_and_omits_private_data(browser, photo_paths, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(IFD.GPSInfo)[GPS.GPSMapDatum] = "my street"
    for photo_path in photo_paths:
        Image.open(photo_path).save(tmp_path / photo_path.name, exif=exif)
    (site_directory := tmp_path / "site").mkdir()
    panorama, path = align(tmp_path).panoramas[0], site_directory / "a &lt; 100%s #1.html"
    panorama.write(path)
    site_bytes = b"".join(file.read_bytes() for file in site_directory.rglob("*") if file.is_file())
    assert not any(
        private_text.encode() in site_bytes for private_text in (tmp_path.name, photo_paths[0].name, "my street")
    )
    width, height = panorama.size
    with open_page(browser, (width, height + 200)) as page:
        page.goto(path.as_uri())
        wait_until_rendered(page, "main")
        assert page.title() == path.stem
        screenshot = page.screenshot(clip={"x": 0, "y": 100, "width": width, "height": height})
    assert compute_screenshot_error(screenshot, panorama.render()) < 3


def test_spherical_viewer_matches_pinhole_render(browser, tmp_path):
    make_panorama(sim.simulate_captures(sim.generate_sphere_angles(60), sim.create_pinhole_lens((300, 300), 90))).write(
        tmp_path / "tour.html"
    )
    with open_page(browser, (400, 300)) as page:
        page.goto((tmp_path / "tour.html").as_uri())
        page.add_style_tag(content=".viewer .zoom { display: none }")
        wait_until_rendered(page, "main")
        drag_mouse(page, (300, 50), (100, 150))  # the focal length is 200 pixels
        page.evaluate("new Promise(requestAnimationFrame)")
        screenshot = wait_until_rendered(page, "main").screenshot()
    [expected] = render_captures(sim.simulate_captures([np.degrees((1, 0.5))], sim.create_pinhole_lens((400, 300), 90)))
    assert compute_screenshot_error(screenshot, expected) < 4
