"""Convert a photo set to each input format, stitch it and compare with the panorama from PNG inputs.

python benchmarks/input_forms.py DIRECTORY
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

import panoweave
from panoweave.imaging.raster import convert_pixels


def make_pillow_writer(suffix, mode="RGB", **options):
    return lambda path, pixels: Image.fromarray(pixels).convert(mode).save(path.with_suffix(suffix), **options)


def make_tiff_writer(dtype):
    return lambda path, pixels: tifffile.imwrite(
        path.with_suffix(".tif"), convert_pixels(pixels, dtype, 3), photometric="rgb"
    )


def write_with_exif_orientation(path, pixels):
    orientation_code, exif = 2 + (3 * int(path.name) + 4) % 7, Image.Exif()
    inverse_transposes = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
    }
    exif[0x0112] = orientation_code
    image = Image.fromarray(pixels).transpose(Image.Transpose[inverse_transposes.get(orientation_code, "ROTATE_270")])
    image.save(path.with_suffix(".png"), exif=exif, compress_level=1)


def write_heic(path, pixels):
    import pillow_heif

    pillow_heif.from_pillow(Image.fromarray(pixels)).save(path.with_suffix(".heic"), quality=80)


def write_mixed_format(path, pixels):
    FORMAT_WRITERS[("16-bit TIFF", "WebP", "progressive JPEG")[int(path.name) % 3]](path, pixels)


FORMAT_WRITERS = {
    "PNG": make_pillow_writer(".png", compress_level=1),
    "PNG with alpha": make_pillow_writer(".png", "RGBA", compress_level=1),
    "EXIF orientations": write_with_exif_orientation,
    "LZW TIFF": make_pillow_writer(".TIF", compression="tiff_lzw"),
    "16-bit TIFF": make_tiff_writer(np.uint16),
    "float TIFF": make_tiff_writer(np.float32),
    "CMYK TIFF": make_pillow_writer(".tif", "CMYK"),
    "progressive JPEG": make_pillow_writer(".jpg", progressive=True, quality=95),
    "WebP": make_pillow_writer(".webp", quality=95),
    "AVIF": make_pillow_writer(".avif", quality=90, speed=9),
    "HEIC": write_heic,
    "gray PNG": make_pillow_writer(".png", "L"),
    "mixed formats": write_mixed_format,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    photos = panoweave.align(parser.parse_args().directory).panoramas[0].photos
    images = [photo.read_raster().pixels for photo in photos]
    print("| format | photos aligned | max displacement, px | PSNR, dB |\n|---|---|---|---|")
    baseline = None
    for name, writer in FORMAT_WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            for index, pixels in enumerate(images):
                writer(Path(directory, str(index)), pixels)
            panorama = panoweave.align(directory, crop="none").panoramas[0]
            image = convert_pixels(panorama.render(), np.uint8, 1)
        centers = np.array(
            [panorama.to_canvas(index, np.divide(photo.size, 2)) for index, photo in enumerate(panorama.photos)]
        )
        baseline = baseline or (image, centers)
        expected = baseline[0] if image.ndim == baseline[0].ndim else cv2.cvtColor(baseline[0], cv2.COLOR_RGB2GRAY)
        offsets = centers - baseline[1] if len(centers) == len(images) else np.zeros((1, 2))
        baseline_from_image = np.column_stack([np.eye(2), -offsets.mean(0)])  # the canvas origin may differ
        image = cv2.warpAffine(image, baseline_from_image, expected.shape[1::-1], flags=cv2.INTER_CUBIC)
        coverage_mask = np.atleast_3d(image).any(2) & np.atleast_3d(expected).any(2)
        overlap_mask = cv2.erode(coverage_mask.view(np.uint8), None, iterations=4) > 0
        is_identical = np.array_equal(image, expected)
        psnr = "identical" if is_identical else f"{cv2.PSNR(image[overlap_mask], expected[overlap_mask]):.0f}"
        max_displacement = np.linalg.norm(offsets - offsets.mean(0), axis=1).max()
        print(f"| {name} | {len(centers)} of {len(images)} | {max_displacement:.2f} | {psnr} |", flush=True)


if __name__ == "__main__":
    main()
