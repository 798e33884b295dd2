"""A session of edits in Firefox, driven through Marionette with real pointer and keyboard events."""

import shutil
import socket

import pytest

from panoweave import simulation as sim
from support.panoramas import LENS, save_photos
from support.web_client import open_client

marionette_driver = pytest.importorskip("marionette_driver")

from marionette_driver.errors import NoSuchElementException, StaleElementException
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette


class FirefoxPage:
    def __init__(self, driver):
        self.driver = driver

    def wait_until(self, predicate):
        ignored_exceptions = (NoSuchElementException, StaleElementException)
        return marionette_driver.Wait(self.driver, 60, ignored_exceptions=ignored_exceptions).until(
            lambda driver: predicate()
        )

    def find_element(self, selector):
        return self.wait_until(lambda: self.driver.find_element("css selector", selector))

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.find_element("body").text)

    def get_point(self, selector, x=0.5, y=0.5):
        """Return the viewport coordinates of (`x`, `y`), given as fractions of the element at `selector`."""
        box = self.wait_until(lambda: self.find_element(selector).rect)
        return round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"])

    def start_drag(self, start, end):
        self._create_mouse_actions().pointer_move(*start).pointer_down().pointer_move(*end, duration=50).perform()

    def release_mouse(self):
        self._create_mouse_actions().pointer_up().perform()

    def click_point(self, point):
        self._create_mouse_actions().pointer_move(*point).pointer_down().pointer_up().perform()

    def press_keys(self, text, modifier=None):
        actions = self.driver.actions.sequence("key", "keyboard")
        if modifier:
            actions.key_down(modifier).send_keys(text).key_up(modifier).perform()
        else:
            actions.send_keys(text).perform()

    def _create_mouse_actions(self):
        return self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})


@pytest.fixture
def page(tmp_path):
    if not (executable_path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    driver = Marionette(port=port, bin=executable_path, headless=True, gecko_log=str(tmp_path / "gecko.log"))
    try:
        driver.start_session()
        yield FirefoxPage(driver)
    finally:
        driver.cleanup()


def test_crop_level_mask_and_points_reach_the_document(page, tmp_path):
    save_photos(tmp_path / "photos", sim.simulate_captures(sim.generate_row_angles(3, 22), LENS))
    uncropped_image, pane_image = (
        "#image[data-state=sharp] img[src*=uncropped]",
        "#panes > [data-state=sharp]:first-child img",
    )
    with open_client(tmp_path / "photos") as client:
        client.get_document()  # waits until the draft is replaced
        page.driver.navigate(str(client.base_url))
        page.click_point(page.get_point(".card"))
        page.click_point(page.get_point("#tool-crop"))
        page.find_element(uncropped_image)
        page.click_point(page.get_point("label[for=crop-left]"))
        page.press_keys("a", Keys.CONTROL)
        page.press_keys("".join(text + Keys.TAB for text in ("150", "60", "500", "240")))
        page.wait_for_text("350 × 180 pixels")

        page.start_drag(page.get_point(uncropped_image, 0.05, 0.1), page.get_point(uncropped_image))
        page.press_keys(Keys.ESCAPE)
        page.release_mouse()
        assert client.get_document()["items"][0]["crop"] == [150, 60, 500, 240]

        page.press_keys("l")
        page.wait_for_text("Center and level")
        x, y = page.get_point(uncropped_image, 0.9, 0.5)
        page.start_drag((x, y), (x, y - 20))
        page.release_mouse()
        page.wait_until(lambda: client.get_document()["items"][0]["options"]["roll"] > 2)

        page.press_keys("m")
        page.start_drag(page.get_point(pane_image, 0.3, 0.4), page.get_point(pane_image, 0.3, 0.6))
        page.release_mouse()
        page.wait_until(lambda: client.get_document()["photos"][0]["maskPolygons"])

        page.press_keys("j")
        page.wait_for_text("0 pairs")
        page.click_point(page.get_point(pane_image))
        page.wait_for_text("Now click point 1")
        page.press_keys("z", Keys.CONTROL)
        page.wait_until(lambda: "Now click" not in page.find_element("#panel").text)
        assert client.get_document()["photos"][0]["maskPolygons"]
