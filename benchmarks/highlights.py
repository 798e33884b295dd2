"""Measure what exposure compensation does to the highlights and midtones of 8-bit photo sets.

    python benchmarks/highlights.py DIRECTORY...

Random pixels of the JPEG output are compared with the source pixels that supply them, after a 3 × 3 box filter.
A pixel is blown if its source has detail and the output is white, and dulled if its source is white and the output
is not. Both are percentages of the covered area. The midtone shift is the mean gain of the midtones, in stops.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np

import panoweave
from panoweave.imaging.raster import GAMMA

SAMPLE_COUNT = 200_000
MIN_WHITE_LEVEL, MAX_DETAIL_LEVEL = 250, 232  # of the smallest channel
MIDTONE_LEVELS = (60, 180)  # of the channel mean


def read_blurred_image(path):
    return cv2.blur(cv2.imread(str(path)), (3, 3))


def sample_colors(panorama, image_path):
    """Return the source and the output colors of random covered pixels, each of shape (sample_count, 3)."""
    points = np.random.default_rng(0).integers(0, panorama.size, (SAMPLE_COUNT, 2))
    labels = panorama.owners()[points[:, 1], points[:, 0]]
    source_colors = np.zeros((SAMPLE_COUNT, 3))
    for index, photo in enumerate(panorama.photos):
        source_points = np.nan_to_num(panorama.to_photo(index, points[labels == index]))
        x, y = np.clip(np.rint(source_points), 0, np.array(photo.size) - 1).astype(int).T
        source_colors[labels == index] = read_blurred_image(photo.path)[y, x]
    return source_colors[labels >= 0], read_blurred_image(image_path)[points[:, 1], points[:, 0]][labels >= 0]


def compute_highlight_errors(source_colors, output_colors):
    """Return the blown and the dulled percentage, and the midtone shift in stops."""
    source, output = source_colors.min(1), output_colors.min(1)
    is_blown = (source <= MAX_DETAIL_LEVEL) & (output >= MIN_WHITE_LEVEL)
    is_dulled = (source >= MIN_WHITE_LEVEL) & (output < MAX_DETAIL_LEVEL)
    source, output = source_colors.mean(1), output_colors.mean(1)
    is_midtone = (source > MIDTONE_LEVELS[0]) & (source < MIDTONE_LEVELS[1])
    midtone_shift = GAMMA * np.log2(np.maximum(output[is_midtone], 1) / source[is_midtone]).mean()
    return 100 * is_blown.mean(), 100 * is_dulled.mean(), midtone_shift


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    directories = parser.parse_args().directories
    print("| set | blown % | dulled % | midtone shift, stops |\n|---|---|---|---|")
    for directory in directories:
        panorama = panoweave.align(directory, jobs=1).panoramas[0]
        with tempfile.TemporaryDirectory() as output_directory:
            panorama.write(image_path := Path(output_directory, "panorama.jpg"))
            blown, dulled, midtone_shift = compute_highlight_errors(*sample_colors(panorama, image_path))
        print(f"| {directory.name} | {blown:.3f} | {dulled:.3f} | {midtone_shift:+.2f} |", flush=True)


if __name__ == "__main__":
    main()
