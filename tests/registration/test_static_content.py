"""Tests of scrolling screen captures and other frame-fixed content."""

from functools import cache

import cv2
import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from panoweave.inputs.decoders.registry import open_array
from panoweave.inputs.static_mask import detect_static_content

WIDTH, HEIGHT, HEADER_HEIGHT, FOOTER_HEIGHT, SCROLL_BAR_WIDTH = 300, 500, 60, 40, 8
get_map_image = cache(sim.generate_map_image)


def draw_text(image, text, origin, color=(20, 20, 20), scale=0.5):
    cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, color, 1, cv2.LINE_AA)


def make_page(seed, is_list=False):
    """Return a page of random words, or a list whose items differ only in a number."""
    rng, page = np.random.default_rng(seed), np.full((2000, WIDTH, 3), 250, np.uint8)
    for row_index, y in enumerate(range(20, len(page), 25)):
        words = "".join(rng.choice(list("abcdefghiklmnoprstuw   "), rng.integers(8, 28)))
        list_text = "Delivered to the customer" if row_index % 2 else f"Order {1000 + 37 * row_index}"
        draw_text(page, list_text if is_list else words, (20, y))
    return page


def capture_page(page, offsets):
    """Return the screen captures of `page` at `offsets`, and their exact join."""

    def add_toolbars(image, clock):
        image[:HEADER_HEIGHT], image[-FOOTER_HEIGHT:] = (90, 30, 120), (50, 50, 50)
        draw_text(image, f"9:{clock:02}", (20, 18), (255, 255, 255))
        draw_text(image, "Title of the page", (20, 45), (255, 255, 255))
        draw_text(image, "Back    Search    Share", (20, len(image) - 15), (255, 255, 255))
        return image

    captures = [add_toolbars(page[offset : offset + HEIGHT].copy(), offset // 200) for offset in offsets]
    for capture, offset in zip(captures, offsets, strict=True):
        capture[HEADER_HEIGHT + offset // 5 :, -SCROLL_BAR_WIDTH:][:80] = 120
    return captures, add_toolbars(page[: max(offsets) + HEIGHT].copy(), 0)


@pytest.mark.parametrize("is_horizontal", [False, True])
@pytest.mark.parametrize("is_list", [False, True])
def test_scrolling_captures_are_joined_exactly(is_list, is_horizontal):
    captures, expected = capture_page(make_page(1, is_list), [617, 0, 910, 300, 41])
    axes = (1, 0, 2) if is_horizontal else (0, 1, 2)
    image = panoweave.stitch([capture.transpose(axes).copy() for capture in captures]).transpose(axes)
    assert np.array_equal(image[:, :-SCROLL_BAR_WIDTH], expected[:, :-SCROLL_BAR_WIDTH])


def test_floating_button_appears_once():
    captures, expected = capture_page(make_page(2), [0, 210, 430])
    for image in (*captures, expected):
        cv2.circle(image, (240, len(image) - 80), 25, (230, 60, 20), -1)
    image = panoweave.stitch(captures)
    assert np.array_equal(image[:, :-SCROLL_BAR_WIDTH], expected[:, :-SCROLL_BAR_WIDTH])


def test_compressed_captures_keep_integer_offsets_in_saved_project(tmp_path):
    offsets = [0, 283, 590, 871]
    for index, capture in enumerate(capture_page(make_page(3), offsets)[0]):
        sim.save_jpeg(tmp_path / f"{index}.jpg", capture, quality=75)
    (panorama,) = panoweave.align(tmp_path).panoramas
    panorama.save(tmp_path / "project.json")
    loaded = panoweave.Panorama.load(tmp_path / "project.json")
    assert [loaded.to_canvas(index, [[0, 0]])[0, 1] for index in range(4)] == pytest.approx(offsets)
    assert np.array_equal(loaded.render(), panorama.render())


def test_pages_with_equal_toolbars_stay_separate():
    first, second = capture_page(make_page(4), [0, 250, 500])[0], capture_page(make_page(5), [0, 270])[0]
    assert [panorama.size[1] for panorama in panoweave.align(first + second).panoramas] == [1000, 770]


def test_subject_on_static_background_gives_strip():
    subject, rng = cv2.GaussianBlur(get_map_image()[300:400], (0, 0), 1), np.random.default_rng(0)
    frames = [get_map_image()[700:1060, 200:600].copy() for _ in range(4)]
    for index, frame in enumerate(frames):
        frame[130:230] = subject[:, 270 * index : 270 * index + 400]
    (panorama,) = panoweave.align(
        [cv2.add(frame, rng.integers(0, 6, frame.shape, np.uint8)) for frame in frames]
    ).panoramas
    assert panorama.size[0] == pytest.approx(1210, abs=1) and 100 <= panorama.size[1] < 130
    top = round(panorama.to_canvas(0, [[0, 130]])[0, 1])
    assert np.abs(panorama.render()[top : top + 100, :1200] - subject[:, :1200].astype(float)).mean() < 5


@pytest.mark.parametrize("has_stripes", [False, True])
def test_strip_with_featureless_overlap_is_reported(has_stripes):
    subject, rng = (
        cv2.GaussianBlur(np.hstack([get_map_image()[300:400], get_map_image()[500:600]]), (0, 0), 1),
        np.random.default_rng(0),
    )
    subject[:, 800:1000] = np.where(np.arange(100) // 9 % 2 * has_stripes, 60, 150)[:, None, None]
    frames = [get_map_image()[700:1060, 200:600] // 2 + 100 for _ in range(6)]
    for frame, offset in zip(frames, (0, 270, 540, 830, 1100, 1370), strict=True):
        frame[130:230] = subject[:, offset : offset + 400]
    (panorama,) = panoweave.align(
        [cv2.add(frame, rng.integers(0, 6, frame.shape, np.uint8)) for frame in frames]
    ).panoramas
    (warning,) = panorama.warnings
    assert warning.kind == "unverified" and warning.photos[0] in ("array 2", "array 3")


@pytest.mark.parametrize(("step", "expected_count"), [(320, 3), (200, 1)])
def test_caption_is_complete_or_absent(step, expected_count):
    tiles = [get_map_image()[200:500, step * index : step * index + 400] // 2 for index in range(3)]
    for tile in tiles:
        draw_text(tile, "100 um  x250", (262, 280), (255, 255, 255), 0.6)
    caption_area = np.count_nonzero(tiles[0].min(2) > 190)
    assert np.count_nonzero(panoweave.stitch(tiles).min(2) > 190) == pytest.approx(
        expected_count * caption_area, rel=0.05
    )


def test_horizon_and_single_view_are_not_static_content(executor):
    pan = [get_map_image()[:300, x : x + 400].copy() for x in (0, 250, 500)]
    for image in pan:
        image[:120] = 235
    single_view = [cv2.add(pan[0], (level,) * 4) for level in (0, 5, 10)]
    for images in (pan, single_view):
        assert detect_static_content([open_array(image, index) for index, image in enumerate(images)], executor) is None
