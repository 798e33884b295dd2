"""Write a square grid of small 16-bit tiles, some of them textureless, as input for speed.py.

python benchmarks/tiles.py DIRECTORY [GRID_SIZE]
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from panoweave.simulation import extract_tiles
from panoweave.simulation.town.textures import generate_fractal_noise

TILE_SIZE = 256, 192
OVERLAP_FRACTION = 0.25


def main(output_directory: Path, grid_size: int) -> None:
    rng = np.random.default_rng(0)
    size = tuple(round(length * (grid_size * (1 - OVERLAP_FRACTION) + 1)) for length in TILE_SIZE)
    specimen = generate_fractal_noise(rng, size, 48, 4, 0.7)
    specimen *= (1.3 + generate_fractal_noise(rng, size, 900, 450)).clip(0, 1)  # creates textureless regions
    slide_image = (specimen * 1500 + 9000).astype(np.uint16)
    output_directory.mkdir(parents=True)
    tiles = extract_tiles(slide_image, grid_size, grid_size, TILE_SIZE, overlap=OVERLAP_FRACTION)
    for index, (tile, _) in enumerate(tiles):
        cv2.imwrite(str(output_directory / f"{index}.tif"), (tile + rng.normal(0, 40, tile.shape)).astype(np.uint16))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100)
