"""Fuzz the parsers that panoweave implements itself, with seeded mutations of valid files.

Each input must give a result or a `PanoweaveError`, within the limits on CPU time and memory. Requires Linux.

    python benchmarks/fuzz.py [--count N] [--seed N] [TARGET ...]
"""

import argparse
import io
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from panoweave import Panorama
from panoweave.errors import PanoweaveError
from panoweave.inputs.decoders.registry import read_header, validate_photo_size
from panoweave.inputs.unresolved import UnresolvedSource
from panoweave.inputs.video_track import read_video_track
from panoweave.interchange.control_points import read_control_points
from panoweave.interchange.fiji import read_tile_configuration
from panoweave.interchange.lens_file import read_lens
from panoweave.model.photo import Photo

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "tests" / "contracts" / "fixtures"
MAX_CPU_SECONDS = 5
MAX_DATA_BYTES = 3 << 30
MAX_DECODED_PIXEL_COUNT = 4_000_000  # larger images are valid, but slow
TOKEN_PATTERN = re.compile(rb'-?\d+\.?\d*|"[^"\n]{0,40}"|[A-Za-z_]+')
SPECIAL_TOKENS = [
    *b'0 -1 1 2 3 9 360 1e9 1e308 -1e308 1e-320 nan inf null true [] {} [[]] "" "." "/" ".." =0 1,000 \0 \xff'.split(),
    *(b"9" * 20, b"9" * 5000, b"[" * 5000, b"a/" * 3000, b"a" * 300, b'"\\u0000"', b'"\\ud800"', b" " * 900, b"\n"),
]
PHOTOS = [Photo(UnresolvedSource(name), Path(name), (400, 300), "") for name in ("a.png", "b.png")]
POINTS_CSV = b"photo_a,x_a,y_a,photo_b,x_b,y_b\n" + b"".join(
    b"a.png,%d.5,%d,b.png,%d,%d\n" % (x + 200, y, x, y) for x in (10, 90) for y in (20, 170)
)


class CpuTimeExceeded(BaseException):
    """Not an `Exception`, so that the decoders' error translation does not hide it."""


def render_project(path: Path) -> None:
    panorama = Panorama.load(path)
    panorama.to_canvas(0, [(0, 0)])
    panorama.render(width=64, jobs=1)


def decode_image(path: Path) -> None:
    header = read_header(path)
    validate_photo_size(path, header.source.size)
    if header.capture and np.prod(header.source.size) <= MAX_DECODED_PIXEL_COUNT:
        header.source.decode_raster(1.0)


def create_targets() -> dict[str, tuple[Callable[[Path], object], list[bytes]]]:
    """Return the parser and the valid samples for each file name."""

    def read_fixtures(*names: str) -> list[bytes]:
        return [(FIXTURE_DIRECTORY / name).read_bytes() for name in names]

    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8)
    tiff_files, jpeg_files = [io.BytesIO() for _ in range(3)], [io.BytesIO() for _ in range(2)]
    tifffile.imwrite(tiff_files[0], pixels, compression="lzw")
    tifffile.imwrite(tiff_files[1], pixels[..., :3], photometric="cielab")
    tifffile.imwrite(tiff_files[2], pixels.T.astype(np.float32), imagej=True)
    for index, file in enumerate(jpeg_files):
        Image.fromarray(pixels[..., :3]).save(file, "JPEG", progressive=index)
    stack_lines = b'i f8 v=0 Eev2 j=0 S0,300,0,300 n"row/0.jpg"\nk i0 t2 p"0 0 9 0 9 9"\n'
    pto_text = re.sub(rb"(?m)^(#|c n0 N2).*\n", b"", read_fixtures("hugin.pto")[0])
    return {
        "project.json": (
            render_project,
            read_fixtures("rotational.json", "planar.json", "hugin.json", "video.json"),
        ),
        "project.pto": (
            render_project,
            [pto_text, b'p f2 w90 h45 v360\ni v90 j0 n"row/1.jpg"\n' + stack_lines],
        ),
        "points.csv": (lambda path: read_control_points(path, PHOTOS), [POINTS_CSV]),
        "tiles.txt": (
            lambda path: read_tile_configuration(path, PHOTOS),
            [b"dim = 3\na.png; ; (0.0, 1.5, 0)\nb.png; ; (9,5, 2, 1)"],
        ),
        "calibration.json": (read_lens, read_fixtures("lens.json")),
        "image.tif": (decode_image, [file.getvalue() for file in tiff_files]),
        "image.jpg": (decode_image, [file.getvalue() for file in jpeg_files]),
        "video.mp4": (read_video_track, [data[data.index(b"moov") - 4 :] for data in read_fixtures("pan.mp4")]),
    }


def mutate_sample(sample: bytes, is_text: bool, rng: random.Random) -> bytes:
    data = bytearray(sample)
    for _ in range(rng.randint(1, 3)):
        if is_text and rng.random() < 0.8 and (tokens := list(TOKEN_PATTERN.finditer(bytes(data)))):
            # A line is selected first, so that long lists of numbers do not receive most mutations.
            line_start = rng.choice([0, *(match.end() for match in re.finditer(b"\n", data))])
            token = rng.choice([token for token in tokens if token.start() >= line_start][:60] or tokens)
            data[token.start() : token.end()] = rng.choice(SPECIAL_TOKENS)
        else:
            offset, length = rng.randrange(1 + min(len(data), rng.choice([300, 10**6]))), rng.choice([1, 1, 1, 4])
            data[offset : offset + length] = rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length, b""])
    return bytes(data)


def raise_cpu_time_exceeded(*_: object) -> None:
    raise CpuTimeExceeded


def main() -> int:
    targets = create_targets()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(targets), help=", ".join(targets))
    parser.add_argument("--count", type=int, default=1000, help="inputs per target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    signal.signal(signal.SIGPROF, raise_cpu_time_exceeded)
    warnings.simplefilter("ignore")
    directory, failure_locations = Path(tempfile.mkdtemp(prefix="panoweave-fuzz-")), set()
    shutil.copytree(FIXTURE_DIRECTORY, directory, dirs_exist_ok=True)  # the projects' photos
    for name in arguments.targets:
        (parse_file, samples), path = targets[name], directory / name
        rng, counts = random.Random(arguments.seed), dict.fromkeys(["accepted", "rejected", "failed"], 0)
        for index in range(arguments.count):
            path.write_bytes(mutate_sample(rng.choice(samples), path.suffix in (".json", ".pto", ".csv", ".txt"), rng))
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            try:
                parse_file(path)
                counts["accepted"] += 1
            except PanoweaveError:
                counts["rejected"] += 1
            except (Exception, CpuTimeExceeded) as error:
                counts["failed"] += 1
                frame = [
                    frame
                    for frame in traceback.extract_tb(error.__traceback__)
                    if "site-packages" not in frame.filename and sys.base_prefix not in frame.filename
                ][-1]
                if (location := f"{type(error).__name__} at {frame.filename}:{frame.lineno}") not in failure_locations:
                    failure_locations.add(location)
                    print(f"{path.rename(directory / f'{index}-{name}')}: {location}: {str(error)[:100]}")
            signal.setitimer(signal.ITIMER_PROF, 0)
        print(name, counts, flush=True)
    return bool(failure_locations)


if __name__ == "__main__":
    sys.exit(main())
