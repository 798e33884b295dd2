"""Stitch a directory with another stitcher at default settings and print the number of photos used.

    PEER_PYTHON benchmarks/peers.py opencv|stitching|hugin DIRECTORY OUT.jpg

The output is uncropped and at full resolution. Install the stitchers outside panoweave's environment:
`pip install stitching-headless`, `apt-get install hugin-tools enblend`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

JPEG_QUALITY = 92


def list_photo_paths(directory: Path) -> list[str]:
    suffixes = {".jpg", ".jpeg", ".png", ".tif", ".tiff"}
    return sorted(str(path.resolve()) for path in directory.iterdir() if path.suffix.lower() in suffixes)


def run_opencv(photo_paths: list[str], output_path: Path) -> int:
    import cv2

    stitcher = cv2.Stitcher_create()
    status, image = stitcher.stitch([cv2.imread(path) for path in photo_paths])
    if status:
        sys.exit(f"OpenCV gave status {status}.")
    cv2.imwrite(str(output_path), image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return len(stitcher.component())


def run_stitching_package(photo_paths: list[str], output_path: Path) -> int:
    import cv2
    from stitching import Stitcher

    stitcher = Stitcher(crop=False)
    cv2.imwrite(str(output_path), stitcher.stitch(photo_paths), [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return len(stitcher.images.names)


def run_hugin(photo_paths: list[str], output_path: Path) -> int:
    steps = [
        "cpfind --multirow",
        "cpclean",
        "autooptimiser -a -m -l -s",
        "pano_modify --projection=2 --fov=AUTO --canvas=AUTO --crop=0,100,0,100%",
    ]
    with tempfile.TemporaryDirectory() as working_directory:

        def run_command(*arguments: object) -> None:
            subprocess.run(list(map(str, arguments)), cwd=working_directory, check=True, capture_output=True)

        run_command("pto_gen", "-o", "p.pto", *photo_paths)
        for step in steps:
            run_command(*step.split(), "-o", "p.pto", "p.pto")
        run_command("nona", "-m", "TIFF_m", "-z", "NONE", "-o", "layer", "p.pto")
        layers = sorted(Path(working_directory).glob("layer*.tif"))
        run_command("enblend", f"--compression={JPEG_QUALITY}", "-o", output_path.resolve(), *layers)
        return len(layers)


if __name__ == "__main__":
    peer, photo_directory, output_path = sys.argv[1:]
    print(
        {"opencv": run_opencv, "stitching": run_stitching_package, "hugin": run_hugin}[peer](
            list_photo_paths(Path(photo_directory)), Path(output_path)
        )
    )
