"""Stitch simulated slides, and print the time, the peak memory and the tile errors. Requires Linux or macOS.

    python benchmarks/microscopy.py DIRECTORY [--grid 4 10 30] [--tile-size 1024 1024] [--ashlar PYTHON] [-- OPTIONS]

The tiles are 16-bit, with 10% overlap, a stage error of ±4 px and one nucleus per 1,500 px². They are generated once
under DIRECTORY. PYTHON is the interpreter of an environment with ASHLAR, which requires Java. OPTIONS go to panoweave.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import panoweave
from panoweave.geometry.types import Points
from panoweave.simulation.slide import PIXEL_SIZE_MICROMETERS, SimulatedSlide

# Runs ASHLAR's command line, and saves the tile positions as it passes them to its mosaic writer.
ASHLAR_SCRIPT = """
import sys, numpy
from ashlar import reg
from ashlar.scripts import ashlar
run_aligner = reg.EdgeAligner.run
def run_and_save(aligner):
    run_aligner(aligner)
    numpy.save("ashlar.npy", aligner.positions[:, ::-1])
reg.EdgeAligner.run = run_and_save
sys.exit(ashlar.main(["ashlar", *sys.argv[1:]]))
"""


def run_measured(command: list[str], directory: Path) -> str:
    """Run `command` in `directory`, and return its CPU seconds, wall seconds and peak megabytes as table cells."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[:4]} failed with wait status {status}.")
    peak_megabytes = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {time.perf_counter() - start_time:.1f} | {peak_megabytes}"


def format_errors(origins: Points, true_positions: Points) -> str:
    differences = origins - true_positions
    errors = np.hypot(*(differences - differences.mean(0)).T)
    return f"{np.median(errors):.2f} / {errors.max():.2f}"


def run_panoweave(slide: SimulatedSlide, directory: Path, options: list[str]) -> str:
    outputs = ["-o", "panoweave.ome.tif", "--project", "project.json", "--force"]
    usage = run_measured([sys.executable, "-m", "panoweave", "stitch", "tiles", *outputs, *options], directory)
    panorama = panoweave.Panorama.load(directory / "project.json")
    origins = np.array([panorama.to_canvas(index, (0, 0)) for index in range(len(panorama.photos))])
    return f"{usage} | {format_errors(origins, slide.true_positions)}"


def run_ashlar(slide: SimulatedSlide, directory: Path, python: str) -> str:
    (column_count, row_count), overlap = slide.grid_size, 1 - slide.stage_positions[1, 0] / slide.tile_size[0]
    series = (
        f"fileseries|tiles|pattern=tile_{{series:3}}.tif|width={column_count}|height={row_count}"
        f"|overlap={overlap}|pixel_size={PIXEL_SIZE_MICROMETERS}"
    )
    usage = run_measured([python, "-c", ASHLAR_SCRIPT, series, "-o", "ashlar.ome.tif", "-q"], directory)
    return f"{usage} | {format_errors(np.load(directory / 'ashlar.npy'), slide.true_positions)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--grid", type=int, nargs="+", default=[10], help="tiles per side")
    parser.add_argument("--tile-size", type=int, nargs=2, default=[1024, 1024])
    parser.add_argument("--overlap", type=float, default=0.1)
    parser.add_argument("--positions", nargs="+", choices=["with", "without"], default=["with", "without"])
    parser.add_argument("--ashlar", metavar="PYTHON")
    separator_index = [*sys.argv, "--"].index("--")
    arguments, options = parser.parse_args(sys.argv[1:separator_index]), sys.argv[separator_index + 1 :]
    print("| tiles | program | CPU s | wall s | peak MB | tile error, median / worst |\n" + "|---" * 6 + "|")
    for side_count in arguments.grid:
        width, height = arguments.tile_size
        slide = SimulatedSlide((side_count, side_count), (width, height), arguments.overlap, area_per_nucleus=1500)
        directory = arguments.directory / f"{side_count}-{width}x{height}-{arguments.overlap}"
        if not (directory / "tiles/TileConfiguration.txt").exists():
            slide.write_tile_files(directory / "tiles")
        for mode in arguments.positions:
            position_options = ["--positions", "tiles/TileConfiguration.txt"] if mode == "with" else []
            result = run_panoweave(slide, directory, position_options + options)
            print(f"| {side_count} × {side_count} | panoweave {mode} positions | {result} |", flush=True)
        if arguments.ashlar:
            print(f"| {side_count} × {side_count} | ASHLAR | {run_ashlar(slide, directory, arguments.ashlar)} |")


if __name__ == "__main__":
    main()
