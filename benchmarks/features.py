"""Time each product feature through the CLI and the Python API.

    python benchmarks/features.py DIRECTORY... [--only NAME...]

The Python time excludes start-up. A feature much slower than `default` is a candidate for optimization.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from speed import time_command

import panoweave
from panoweave.geometry.projection import PROJECTIONS

OUTPUT_SUFFIXES = ["png", "tif", "ptif", "webp", "avif", "dzi", "html"]
FEATURES = {
    "default": ("jpg", {}),
    **{name: ("jpg", {"projection": name}) for name in PROJECTIONS},
    **{suffix: (suffix, {}) for suffix in OUTPUT_SUFFIXES},
    "16-bit": ("tif", {"depth": "16"}),
    "float": ("tif", {"depth": "float"}),
    "feather": ("jpg", {"blend": "feather"}),
    "linear": ("jpg", {"interpolation": "linear"}),
    "preview": ("jpg", {"width": 1500}),
    "fill": ("jpg", {"fill": "fast"}),
    "report": ("jpg", {"report": "report.html"}),
}


def time_feature(photo_directory: Path, suffix: str, options: dict[str, object]) -> str:
    with tempfile.TemporaryDirectory() as output_directory:
        flags = [
            f"--{name}={Path(output_directory, value) if name == 'report' else value}"
            for name, value in options.items()
        ]
        command = [sys.executable, "-m", "panoweave", "stitch", photo_directory, "--json", *flags]
        run = time_command(*command, "-o", f"{output_directory}/a.{suffix}")
        if not run.output:
            return "failed | -"
        cli_cell = f"{run.seconds:.2f} s"
        if "report" in options:  # only the CLI writes reports
            return f"{cli_cell} | -"
        start = time.perf_counter()
        for index, panorama in enumerate(panoweave.align(photo_directory, **options).panoramas):
            panorama.write(f"{output_directory}/b{index}.{suffix}")
        return f"{cli_cell} | {time.perf_counter() - start:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=FEATURES)
    arguments = parser.parse_args()
    headers = [
        f"{directory.name}: {interface}" for directory in arguments.directories for interface in ("command", "Python")
    ]
    print(f"| feature | {' | '.join(headers)} |\n" + "|---" * (1 + len(headers)) + "|")
    for name in arguments.only:
        cells = [time_feature(directory, *FEATURES[name]) for directory in arguments.directories]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
