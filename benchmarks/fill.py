"""Mask borders and holes in complete panoramas, inpaint them and compare with the original pixels.

    python benchmarks/fill.py PANORAMA... [--methods inpaint fast neural] [--keep DIRECTORY]

PSNR is computed over the masked pixels. Texture error, in stops, is the mean |log2 ratio| of filled to
true band-pass RMS amplitude, over the masked pixels and four octaves, in 33-pixel windows.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from panoweave.fill.filling import fill_array
from panoweave.options import Options

METHODS = {
    "inpaint": lambda pixels, valid_mask: cv2.inpaint(pixels, (~valid_mask).view(np.uint8), 3, cv2.INPAINT_TELEA),
    "fast": lambda pixels, valid_mask: fill_array(pixels, valid_mask, Options(fill="fast")),
    "neural": lambda pixels, valid_mask: fill_array(pixels, valid_mask, Options(fill="neural")),
}


def make_valid_mask(height, width):
    """Return a mask like a hand-held row's coverage: wavy top and bottom, slanted ends and three holes."""
    y, x = np.ogrid[:height, :width]
    u, v, min_side = x / width, y / height, min(height, width)
    top, bottom = 0.16 - 0.12 * np.abs(np.sin(5 * np.pi * u)), 0.84 + 0.12 * np.abs(np.sin(4 * np.pi * u + 1))
    valid_mask = (v > top) & (v < bottom)
    valid_mask &= (x > min_side * (0.03 + 0.08 * v)) & (x < width - min_side * (0.11 - 0.08 * v))
    for center_u, center_v in ((0.25, 0.35), (0.5, 0.65), (0.75, 0.5)):
        valid_mask &= np.hypot(x - center_u * width, y - center_v * height) > 0.07 * min_side
    return valid_mask


def compute_psnr(image, expected, hole_mask):
    return 10 * np.log10(255**2 / np.mean((image[hole_mask].astype(float) - expected[hole_mask]) ** 2))


def compute_texture_error(image, expected, hole_mask):
    def compute_band_amplitudes(pixels):
        weight, finer = hole_mask.astype(np.float32), cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
        for sigma in (1, 2, 4, 8):
            coarser = cv2.GaussianBlur(finer, (0, 0), sigma)
            weighted_power = cv2.blur((finer - coarser) ** 2 * weight, (33, 33))
            power = weighted_power[hole_mask] / cv2.blur(weight, (33, 33))[hole_mask]
            yield np.sqrt(power + 0.1)  # noise floor of 8-bit quantization
            finer = coarser

    amplitude_pairs = zip(compute_band_amplitudes(image), compute_band_amplitudes(expected), strict=True)
    return np.mean([np.abs(np.log2(filled / original)).mean() for filled, original in amplitude_pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("panoramas", nargs="+", type=Path, help="images with no uncovered pixel")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--keep", type=Path, help="output directory for the inpainted images")
    arguments = parser.parse_args()

    def print_row(name, scores):
        print(f"| {name} | " + " | ".join(f"{db:.1f} / {error:.2f}" for db, error in scores) + " |", flush=True)

    print("| panorama: PSNR in dB / texture error | " + " | ".join(arguments.methods) + " |")
    print("|---" * (len(arguments.methods) + 1) + "|")
    table = []
    for path in arguments.panoramas:
        expected = np.asarray(Image.open(path).convert("RGB"))
        valid_mask = make_valid_mask(*expected.shape[:2])
        table.append([])
        for method in arguments.methods:
            image = METHODS[method](expected * valid_mask[..., None], valid_mask)
            table[-1].append(
                (compute_psnr(image, expected, ~valid_mask), compute_texture_error(image, expected, ~valid_mask))
            )
            if arguments.keep:
                arguments.keep.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(arguments.keep / f"{path.stem}-{method}.jpg", quality=92)
        print_row(path.stem, table[-1])
    print_row("mean", np.mean(table, 0))


if __name__ == "__main__":
    main()
