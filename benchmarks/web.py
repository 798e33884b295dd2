"""Measure the web page's latency to the first preview and after a change of projection.

    python benchmarks/web.py PHOTO_DIRECTORY

Each run starts a new `panoweave serve` and uploads the photos from Chromium in a 1360 × 820 viewport.
Times are measured in the page and end at the animation frame that displays the image.
"""

import os
import shutil
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright

PROJECTIONS = ("equirectangular", "panini", "cylindrical", "mercator", "stereographic")

_WAIT_UNTIL_SCRIPT = """window.waitUntil = async (predicate) => {
    while (!predicate()) await new Promise(requestAnimationFrame);
    return performance.now();
}"""
_FIRST_PREVIEW_SCRIPT = """async () => {
    const hasImage = (selector) => document.querySelector(selector)?.naturalWidth > 0;
    const draftTime = await waitUntil(() => hasImage(".card img"));
    const finalTime = await waitUntil(() => hasImage(".card:not(:has(.draft)) img[src*='/image/']"));
    const uploads = performance.getEntriesByType("resource").filter(({ name }) => name.includes("api/upload"));
    return [draftTime, finalTime].map((time) => time - Math.max(...uploads.map(({ responseEnd }) => responseEnd)));
}"""
_SET_OPTION_SCRIPT = """async ([name, value]) => {
    const [field, { dataset }] = [`option-${name}`, "image"].map((id) => document.getElementById(id));
    await waitUntil(() => dataset.state === "sharp");
    const [previousScene, start] = [dataset.scene, performance.now()];
    Object.assign(field, { value }).dispatchEvent(new Event("change"));
    const displayTime = await waitUntil(() => dataset.scene !== previousScene);
    return [displayTime - start, (await waitUntil(() => dataset.state === "sharp")) - start];
}"""


def measure_latencies(browser: Browser, photo_paths: list[Path], latencies: dict[str, list[float]]) -> None:
    command = [sys.executable, "-m", "panoweave", "serve", "--no-open"]
    with (
        TemporaryDirectory() as data_directory,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PANOWEAVE_DATA_DIR": data_directory}
        ) as server,
    ):
        try:
            page = browser.new_page(viewport={"width": 1360, "height": 820})
            page.add_init_script(_WAIT_UNTIL_SCRIPT)
            page.goto(server.stdout.readline().strip())
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Choose photos").click()
            chooser.value.set_files(photo_paths)
            draft_ms, final_ms = page.evaluate(_FIRST_PREVIEW_SCRIPT)
            latencies["last photo uploaded → first preview"].append(draft_ms)
            latencies["last photo uploaded → preview with gains and seams"].append(final_ms)
            page.locator(".card").first.click()
            page.wait_for_selector("#image[data-state=sharp]")
            for projection in PROJECTIONS:
                preview_ms, full_resolution_ms = page.evaluate(_SET_OPTION_SCRIPT, ["projection", projection])
                latencies["change of projection → new view"].append(preview_ms)
                latencies["change of projection → sharp at the window's size"].append(full_resolution_ms)
            page.close()
        finally:
            server.terminate()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("photo_directory", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments, latencies = parser.parse_args(), defaultdict(list)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(arguments.runs):
            measure_latencies(browser, sorted(arguments.photo_directory.iterdir()), latencies)
    print("| step | median | slowest |\n|---|---|---|")
    for step, samples in latencies.items():
        print(f"| {step} | {statistics.median(samples):.0f} ms | {max(samples):.0f} ms |")


if __name__ == "__main__":
    main()
