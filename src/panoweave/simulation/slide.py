"""A slide of fluorescent nuclei, scanned in tiles by an imperfect stage."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from panoweave.geometry.types import Image, Points, Size
from panoweave.record import Record

CHANNEL_NAMES = ("DAPI", "Actin")
PIXEL_SIZE_MICROMETERS = 0.65
BACKGROUND_LEVEL = 300  # in photons, which are also counts
_PATCH_RADIUS = 14  # in pixels; covers the largest cell


class SimulatedSlide(Record):
    """A raster scan of `grid_size` = (columns, rows) tiles. Equal `seed`s give the same specimen."""

    grid_size: Size = (4, 3)
    tile_size: Size = (256, 192)
    overlap: float = 0.1
    stage_error: float = 4.0  # bound per tile and axis, in pixels
    area_per_nucleus: float = 400.0  # in pixels
    vignetting: float = 0.0  # relative loss of illumination in the darkest corner
    seed: int = 0
    cycle_index: int = 0  # selects the stage errors and the noise
    slide_shift: tuple[float, float] = (0.0, 0.0)  # added to every true position

    @cached_property
    def stage_positions(self) -> Points:
        """The reported origin of each tile, in pixels, in row-major order."""
        rows, columns = np.divmod(np.arange(self.grid_size[0] * self.grid_size[1]), self.grid_size[0])
        return np.asarray(np.column_stack([columns, rows]) * np.rint(np.array(self.tile_size) * (1 - self.overlap)))

    @cached_property
    def true_positions(self) -> Points:
        rng = np.random.default_rng((self.seed, self.cycle_index))
        errors = rng.uniform(-self.stage_error, self.stage_error, self.stage_positions.shape)
        return np.asarray(self.stage_positions + errors + self.slide_shift)

    @cached_property
    def flat_field(self) -> Image:
        x, y = (np.linspace(-0.8, 1.2, length) for length in self.tile_size)
        return np.asarray(1 - self.vignetting * (x**2 + y[:, None] ** 2) / 2.88, np.float32)

    @cached_property
    def _nuclei(self) -> Points:
        """The x, y, radius and brightness of each nucleus, by increasing y."""
        rng, extent = np.random.default_rng(self.seed), self.stage_positions[-1] + self.tile_size + 50
        count = round(float(np.prod(extent + 50)) / self.area_per_nucleus)
        nuclei = rng.uniform((-50, -50, 3.5, 600), (*extent, 6.5, 3000), (count, 4))
        return nuclei[np.argsort(nuclei[:, 1])]

    def render_tile(self, index: int, channel_index: int = 0) -> Image:
        """Return a 16-bit tile with shot noise: nuclei for channel 0, and rings around them for channel 1."""
        origin, margin = self.true_positions[index], 2 * _PATCH_RADIUS
        width, height = self.tile_size
        start, stop = np.searchsorted(
            self._nuclei[:, 1], origin[1] + (-_PATCH_RADIUS + np.array([1, height + margin - 2]))
        )
        nuclei = self._nuclei[start:stop] - (*origin, 0, 0)
        nuclei = nuclei[np.abs(nuclei[:, 0] - width / 2) < width / 2 + _PATCH_RADIUS - 1]
        x, y, radius, brightness = nuclei.T[..., None, None]
        offsets = np.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1)
        columns, rows = np.rint(x).astype(int) + offsets, np.rint(y).astype(int) + offsets[:, None]
        distances = np.hypot(columns - x, rows - y) - radius
        profiles = 0.4 * np.exp(-((distances - 3) ** 2) / 3) if channel_index else 1 / (1 + np.exp(1.5 * distances))
        shape = (height + 2 * margin, width + 2 * margin)
        flat_indices = (rows + margin) * shape[1] + columns + margin
        signal = np.bincount(flat_indices.ravel(), (brightness * profiles).ravel(), shape[0] * shape[1]).reshape(shape)
        mean = (signal[margin:-margin, margin:-margin].astype(np.float32) + BACKGROUND_LEVEL) * self.flat_field
        rng = np.random.default_rng((self.seed, self.cycle_index, index, channel_index + 1))
        return np.asarray(mean + np.sqrt(mean) * rng.standard_normal(mean.shape, np.float32) + 0.5, np.uint16)

    def render_tiles(self) -> Iterator[Image]:
        return map(self.render_tile, range(len(self.stage_positions)))

    def write_tile_files(self, directory: Path) -> Path:
        """Write one plain TIFF per tile into `directory`, and return the path of their Fiji tile configuration."""
        import tifffile

        directory.mkdir(parents=True, exist_ok=True)
        names = [f"tile_{index + 1:03}.tif" for index in range(len(self.stage_positions))]
        for name, tile in zip(names, self.render_tiles(), strict=True):
            tifffile.imwrite(directory / name, tile)
        lines = [f"{name}; ; ({x}, {y})\n" for name, (x, y) in zip(names, self.stage_positions.tolist(), strict=True)]
        (configuration_path := directory / "TileConfiguration.txt").write_text("".join(["dim = 2\n", *lines]))
        return configuration_path

    def write_ome_tiff(self, path: Path) -> None:
        """Write one series per tile, with both channels and the stage position."""
        import tifffile

        with tifffile.TiffWriter(path, ome=True) as writer:
            for index, (x, y) in enumerate((self.stage_positions * PIXEL_SIZE_MICROMETERS).tolist()):
                plane = {"PositionX": x, "PositionY": y, "PositionXUnit": "µm", "PositionYUnit": "µm"}
                metadata = {
                    "axes": "CYX",
                    "UUID": f"urn:uuid:00000000-0000-4000-8000-{self.seed:06}{self.cycle_index:06}",
                    "PhysicalSizeX": PIXEL_SIZE_MICROMETERS,
                    "PhysicalSizeY": PIXEL_SIZE_MICROMETERS,
                    "Channel": {"Name": list(CHANNEL_NAMES)},
                    "Plane": {name: [value] * len(CHANNEL_NAMES) for name, value in plane.items()},
                }
                channels = [self.render_tile(index, channel_index) for channel_index in range(len(CHANNEL_NAMES))]
                writer.write(np.stack(channels), photometric="minisblack", metadata=metadata)
