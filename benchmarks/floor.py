"""Lower bound on stitching time in Python: start up, decode each photo once and encode the output.

python benchmarks/floor.py DIRECTORY WIDTH HEIGHT
"""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from peers import JPEG_QUALITY, list_photo_paths


def transcode_photo(path: str, pixel_count: float) -> int:
    """Decode `path`, encode `pixel_count` of its pixels as JPEG and return the encoded byte count."""
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    row_count = math.ceil(pixel_count / image.shape[1])
    strips = [image[: row_count - start_row] for start_row in range(0, row_count, len(image))]
    return sum(len(cv2.imencode(".jpg", strip, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]) for strip in strips)


if __name__ == "__main__":
    photo_paths, output_pixel_count = list_photo_paths(Path(sys.argv[1])), int(sys.argv[2]) * int(sys.argv[3])
    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        print(sum(pool.map(transcode_photo, photo_paths, [output_pixel_count / len(photo_paths)] * len(photo_paths))))
