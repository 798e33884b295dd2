"""Compare `to_canvas` with Hugin's pano_trafo on an existing .pto or on one exported from photos.

python benchmarks/hugin.py PROJECT_OR_DIRECTORY...
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import panoweave
from panoweave.geometry.orientation import Orientation


def compute_mapping_errors(panorama, project_path):
    """Yield the error, in pixels, at each point of a per-photo grid that projects inside the canvas."""
    crop = re.search(r"^p .* S(\d+),\d+,(\d+)", project_path.read_text(), re.MULTILINE)
    for index, photo in enumerate(panorama.photos):
        points = panorama.alignment.cameras[index].lens.sample_grid(15).reshape(-1, 2)
        text = "".join(f"{x} {y}\n" for x, y in Orientation.from_exif(photo.orientation).to_stored(points, photo.size))
        process = subprocess.run(
            ["pano_trafo", project_path, str(index)], input=text, capture_output=True, text=True, check=True
        )
        expected = np.loadtxt(process.stdout.splitlines()) - (np.array(crop.groups(), float) if crop else 0)
        actual = panorama.to_canvas(index, points)
        yield from np.hypot(*(actual - expected)[((actual > 0) & (actual < np.subtract(panorama.size, 1))).all(1)].T)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path)
    print("| input | direction | motion | median, px | max, px |\n|---|---|---|---|---|")
    for path in parser.parse_args().inputs:
        with tempfile.TemporaryDirectory() as directory:
            if path.is_dir():
                panorama = panoweave.align(path, parallax="off").panoramas[0]
                project_path = Path(directory, "export.pto")
                panorama.save(project_path)
            else:
                panorama, project_path = panoweave.Panorama.load(path), path
            errors = list(compute_mapping_errors(panorama, project_path))
        direction = "export" if path.is_dir() else "import"
        error_columns = f"{np.median(errors):.3f} | {max(errors):.3f}"
        print(f"| {path.name} | {direction} | {panorama.motion} | {error_columns} |", flush=True)


if __name__ == "__main__":
    main()
