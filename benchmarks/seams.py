"""Measure how much the two source photos disagree along the seams of each photo set.

    python benchmarks/seams.py DIRECTORY... [--crops OUTPUT_DIRECTORY]

At every sixth seam pixel, an 11 × 11 patch is resampled from both photos. The seam error is the RMS of their
difference in 8-bit levels after gain and offset are matched, so misalignment and motion count and exposure does not.
A sample above 20 levels is broken. With --crops, the worst locations are written at 100% on one sheet per set.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import panoweave

SAMPLE_STRIDE, PATCH_SIZE = 6, 11
MAX_UNBROKEN_ERROR = 20.0
CROP_SIZE, SHEET_SHAPE = 270, (2, 4)


def find_seam_samples(labels):
    """Return rows of (x, y, first photo index, second photo index)."""
    samples = []
    for first, second in ((labels[:, :-1], labels[:, 1:]), (labels[:-1], labels[1:])):
        y, x = np.nonzero((first != second) & (first >= 0) & (second >= 0))
        samples.append(np.column_stack([x, y, first[y, x], second[y, x]]))
    return np.random.default_rng(0).permutation(np.vstack(samples))[::SAMPLE_STRIDE]


def sample_patches(panorama, samples):
    """Return gray patches of shape (2, sample_count, PATCH_SIZE²)."""
    offsets = np.mgrid[:PATCH_SIZE, :PATCH_SIZE].reshape(2, -1).T[:, ::-1] - PATCH_SIZE // 2
    patches = np.zeros((2, len(samples), len(offsets)), np.float32)
    for index, photo in enumerate(panorama.photos):
        gray = cv2.GaussianBlur(cv2.imread(str(photo.path), cv2.IMREAD_GRAYSCALE), (0, 0), 0.8)
        for side in (0, 1):
            if len(rows := np.flatnonzero(samples[:, 2 + side] == index)):
                points = np.nan_to_num(panorama.to_photo(index, (samples[rows, None, :2] + offsets).reshape(-1, 2)))
                coordinate_map = points.reshape(len(rows), -1, 2).astype(np.float32)
                patches[side, rows] = cv2.remap(
                    gray, coordinate_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
                )
    return patches


def compute_seam_errors(patches):
    means = patches.mean(2, keepdims=True) + 8
    normalized = (patches + 8 - means) * np.clip(means.mean(0) / means, 2 / 3, 3 / 2)
    return np.sqrt(np.mean((normalized[0] - normalized[1]) ** 2, 1))


def render_worst_crops(panorama, samples, errors):
    """Return an RGB sheet of the locations with the largest `errors`, at least `CROP_SIZE` pixels apart."""
    (row_count, column_count), centers = SHEET_SHAPE, []
    for point in samples[np.argsort(-errors), :2]:
        if len(centers) < row_count * column_count and all(abs(point - other).max() > CROP_SIZE for other in centers):
            centers.append(point)
    image, sheet = panorama.render(), np.zeros((row_count * CROP_SIZE, column_count * CROP_SIZE, 3), np.uint8)
    for index, center in enumerate(centers):
        top, left = (CROP_SIZE * position for position in divmod(index, column_count))
        x, y = np.maximum(np.minimum(center - CROP_SIZE // 2, np.array(panorama.size) - CROP_SIZE), 0)
        crop = np.atleast_3d(image[y : y + CROP_SIZE - 3, x : x + CROP_SIZE - 3])
        sheet[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
    return sheet


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--crops", type=Path, metavar="OUTPUT_DIRECTORY")
    arguments = parser.parse_args()
    print("| set | broken px | seam px | mean error | p99 error |\n|---|---|---|---|---|")
    for directory in arguments.directories:
        panorama = panoweave.align(directory, jobs=1).panoramas[0]
        samples = find_seam_samples(panorama.owners())
        errors = compute_seam_errors(sample_patches(panorama, samples))
        lengths = [f"{SAMPLE_STRIDE * count:,}" for count in ((errors > MAX_UNBROKEN_ERROR).sum(), len(errors))]
        cells = [directory.name, *lengths, f"{errors.mean():.2f}", f"{np.percentile(errors, 99):.1f}"]
        print("|", " | ".join(cells), "|", flush=True)
        if arguments.crops:
            arguments.crops.mkdir(parents=True, exist_ok=True)
            sheet = render_worst_crops(panorama, samples, errors)
            cv2.imwrite(str(arguments.crops / f"{directory.name}.png"), sheet[..., ::-1])


if __name__ == "__main__":
    main()
