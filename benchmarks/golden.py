"""Compares the outputs of two checkouts byte for byte. Exits with status 1 on a difference.

    python benchmarks/golden.py BASELINE [CANDIDATE] --work-directory DIRECTORY [--photos DIRECTORY] [--only NAME...]

Each case runs `python -m panoweave` with `PYTHONPATH=<checkout>/src`. The comparison covers the exit status, every
written file, and `--json` without timings and message text. The package version is masked. Of an HTML page, only the
embedded images are compared. Outputs depend on the processor and the OpenCV build, so no digest is committed:
the work directory caches the simulated inputs and the baseline's outputs.
"""

import argparse
import fnmatch
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import tifffile
from PIL.ExifTags import IFD, Base

INPUTS_VERSION = 1  # increment after a change to `generate_inputs`
IGNORED_JSON_KEYS = {"seconds", "reason", "notes", "error"}
EXECUTION_RECORD = "execution.record"  # exit status and JSON of each command in a case
MAX_REPORTED_DIFFERENCES = 8  # per case
PHOTO_SIZE = (480, 360)

# A case is a list of commands that share an output directory. `@` stands for the directory of simulated inputs.
SIMULATED_CASES = {
    "row": ["stitch @/row -o out.jpg --project out.json --layers layers --report report.html"],
    "ring": ["stitch @/ring -o out.jpg --project out.json", "render out.json -o tour.html"],
    "fisheye": ["stitch @/fisheye -o out.jpg --project out.json", "render out.json -o out.cube.json --project out.pto"],
    "parallax": ["stitch @/parallax -o out.png --project out.json --parallax 8 --crop none"],
    "brackets": ["stitch @/brackets -o out.png --project out.json", "render out.json -o out.tif --depth float"],
    "tiles": [
        "stitch @/tiles --positions @/TileConfiguration.txt -o out.ome.tif --project out.json",
        "render out.json -o out.jpg --project TileConfiguration.txt",
    ],
    "tiles-raw": ["stitch @/tiles -o out.png --exposure off --blend none --interpolation nearest --motion translation"],
    "channels": ["stitch @/channels -o out.ome.tif --project out.json"],
    "planar": ["stitch @/planar -o out.png --project out.pto --motion homography --reference 1.jpg"],
    "masks": ["stitch @/row -o out.png --project out.json --mask @/drop.png --mask 2.jpg=@/keep.png --crop none"],
    "fill": ["stitch @/row -o out.png --fill fast --width 500"],
    "mixed": ["stitch @/row @/planar @/noise.png @/truncated.jpg -o out.jpg --project out.json"],
    "degraded": ["stitch @/degraded -o out.jpg --project out.json"],
    "video": ["stitch @/pan.avi -o out.jpg --project out.json"],
    "points-lens": ["align @/ring/00.jpg @/ring/01.jpg -o out.json --points @/points.csv --lens @/lens.json"],
    "detectors": [
        "align @/row -o sift.json --detector sift --estimator ransac --tuner off",
        "align @/row -o orb.json --detector orb --estimator ces",
        "align @/row -o mops.json --detector mops --estimator incremental",
    ],
    "estimators": [
        "align @/planar -o hough.json --estimator hough --motion similarity",
        "align @/planar -o hashing.json --estimator hashing --motion affine",
    ],
    "hugin": ["align @/row -o out.pto --parallax off", "render out.pto -o out.png --project out.json"],
    "blend": [
        "render @/row.json -o two-band.png --blend two-band --interpolation linear",
        "render @/row.json -o feather.png --blend feather --exposure off --depth 16",
    ],
    "projections": [
        f"render @/row.json -o {projection}.jpg --projection {projection} --width 400 --yaw 4 --pitch -3 --roll 2"
        for projection in (
            "rectilinear",
            "cylindrical",
            "mercator",
            "equirectangular",
            "transverse",
            "transverse-mercator",
            "stereographic",
            "fisheye",
            "panini",
        )
    ],
    "formats": [
        f"render @/row.json -o out.{suffix} --crop none --scale 0.7"
        for suffix in ("tif", "ptif", "ome.tif", "webp", "avif", "dzi")
    ],
    "substitution": ["render @/row.json --photos @/row-dark -o out.jpg --quality 70 --strip-metadata --jobs 1"],
    "rectify": ["rectify @/row/1.jpg --corners 60,40 620,70 660,480 30,450 -o out.png"],
    "failure": ["stitch @/row/0.jpg @/noise.png -o out.jpg"],
}


@dataclass(frozen=True)
class Checkout:
    directory: Path
    version: str

    def run_command(self, arguments: list[str], working_directory: Path) -> subprocess.CompletedProcess[str]:
        return run_python(self.directory, ["-m", "panoweave", *arguments], working_directory)


def run_python(checkout: Path, arguments: list[str], working_directory: Path) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)


def load_checkout(directory: Path) -> Checkout:
    """Return the checkout in `directory`, after verifying that it shadows any installed package."""
    directory = directory.resolve()
    script = "import panoweave; print(panoweave.__file__); print(panoweave.__version__)"
    result = run_python(directory, ["-c", script], directory)
    if result.returncode or not result.stdout.startswith(str(directory / "src")):
        sys.exit(f"Cannot import panoweave from {directory / 'src'}: {result.stdout}{result.stderr}")
    return Checkout(directory, result.stdout.splitlines()[1])


def compute_cache_key(checkout: Checkout) -> str:
    """Return a digest of the checkout's source and of the library versions that affect its output."""
    digest = hashlib.sha256(f"{cv2.__version__} {np.__version__} {PIL.__version__} {INPUTS_VERSION}".encode())
    for path in sorted((checkout.directory / "src" / "panoweave").rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def save_photo(path: Path, image: np.ndarray, exif_tags: dict | None = None) -> None:
    path.parent.mkdir(exist_ok=True)
    exif = PIL.Image.Exif()
    exif.get_ifd(IFD.Exif).update(exif_tags or {})
    PIL.Image.fromarray(image).save(path, quality=92, exif=exif)


def apply_gain(image: np.ndarray, gain: float) -> np.ndarray:
    """Return the 8-bit `image` with its linear intensity multiplied by `gain`."""
    return (image * gain ** (1 / 2.2)).clip(0, 255).astype(np.uint8)


def create_sphere_texture(panorama: np.ndarray) -> np.ndarray:
    """Return an equirectangular image: `panorama` and its mirror image, with random polygons to break the symmetry."""
    texture = cv2.resize(np.hstack([panorama, panorama[:, ::-1]]), (2400, 1200), interpolation=cv2.INTER_AREA)
    generator = np.random.default_rng(0)
    for center in generator.uniform((0, 0), (2400, 1200), (2500, 2)):
        vertices = (center + generator.uniform(-16, 16, (3, 2))).astype(np.int32)
        cv2.fillPoly(texture, [vertices], generator.integers(20, 235, 3).tolist(), cv2.LINE_AA)
    return texture


def render_view(texture: np.ndarray, yaw: float, pitch: float, *, is_fisheye: bool = False) -> np.ndarray:
    """Return a 70° pinhole view or a 180° circular fisheye view of `texture`. Angles are in degrees."""
    width, height = (600, 600) if is_fisheye else PHOTO_SIZE
    x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
    radius = np.hypot(x, y)
    z = radius / np.tan(radius / 290 * np.pi / 2) if is_fisheye else np.full_like(x, 343)
    world_from_camera = cv2.Rodrigues(np.radians([0.0, yaw, 0]))[0] @ cv2.Rodrigues(np.radians([pitch, 0.0, 0]))[0]
    rays = np.stack([x, y, z], axis=-1) @ world_from_camera.T
    longitude = np.arctan2(rays[..., 0], rays[..., 2])
    latitude = np.arctan2(rays[..., 1], np.hypot(rays[..., 0], rays[..., 2]))
    map_x = ((longitude / (2 * np.pi) + 0.5) * texture.shape[1]).astype(np.float32)
    map_y = ((latitude / np.pi + 0.5) * (texture.shape[0] - 1)).astype(np.float32)
    view = cv2.remap(texture, map_x, map_y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
    if is_fisheye:
        view[radius > 290] = 0
    return view


def generate_rotational_sets(directory: Path, demo_photos: list[np.ndarray], texture: np.ndarray) -> None:
    for index, photo in enumerate(demo_photos[1:5]):
        tags = {Base.FocalLengthIn35mmFilm: 26, Base.DateTimeOriginal: f"2024:06:01 10:10:0{index}"}
        save_photo(directory / "row" / f"{index}.jpg", photo, tags)
        save_photo(directory / "row-dark" / f"{index}.jpg", apply_gain(photo, 0.4 + 0.1 * index), tags)
    for index, photo in enumerate(demo_photos[2:5]):
        x, y = np.meshgrid(np.arange(700, dtype=np.float32), np.arange(525, dtype=np.float32))
        disparity = (index - 1) * 12 * np.clip(y / 525 - 0.4, 0, 1) ** 2 / 0.36  # the ground is closer to the camera
        displaced = cv2.remap(photo, x + disparity, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
        cv2.circle(displaced, (350, 300), 18, (255, 0, 255), -1)  # a moving object
        save_photo(directory / "parallax" / f"{index}.jpg", displaced)
        degraded = apply_gain(cv2.GaussianBlur(photo, (0, 0), 4), 0.05) if index == 2 else photo
        save_photo(directory / "degraded" / f"{index}.jpg", degraded)
        for exposure_index, gain in enumerate((0.25, 1, 4)):
            tags = {Base.FocalLengthIn35mmFilm: 26, Base.ExposureTime: gain / 250}
            save_photo(directory / "brackets" / f"{index}-{exposure_index}.jpg", apply_gain(photo, gain), tags)
    for index in range(9):
        view = render_view(texture, 40 * index, 3 + index % 2)
        save_photo(directory / "ring" / f"{index:02}.jpg", apply_gain(view, 0.8 + 0.1 * (index % 3)))
    for index, (yaw, pitch) in enumerate([(10, 8), (82, 8), (154, 8), (226, 8), (298, 8), (30, 60), (200, -60)]):
        save_photo(directory / "fisheye" / f"{index}.jpg", render_view(texture, yaw, pitch, is_fisheye=True))
    video = cv2.VideoWriter(str(directory / "pan.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, PHOTO_SIZE)
    for index in range(20):
        video.write(render_view(texture, 4 * index, 0))
    video.release()


def generate_planar_sets(directory: Path, texture: np.ndarray) -> None:
    for name in ("tiles", "channels"):
        (directory / name).mkdir()
    positions = ["dim = 2"]
    for index in range(6):
        left, top = 230 * (index % 3), 170 * (index // 3)
        tile = texture[500 + top + index :, 300 + left + 2 * index :][:240, :320].astype(np.uint16) * 40 + 500
        tifffile.imwrite(directory / "tiles" / f"tile_{index}.tif", tile[..., 1])
        positions.append(f"tile_{index}.tif; ; ({left}.0, {top}.0)")
        for channel in range(2 if index < 3 else 0):
            tifffile.imwrite(directory / "channels" / f"tile_{index}_ch{channel}.tif", tile[..., channel])
    (directory / "TileConfiguration.txt").write_text("\n".join(positions) + "\n")
    for index in range(3):
        photo_from_texture = cv2.getRotationMatrix2D((0, 0), 2 * index, 1)
        photo = cv2.warpAffine(texture[::-1, 1200 + 240 * index :][100:], photo_from_texture, PHOTO_SIZE)
        save_photo(directory / "planar" / f"{index}.jpg", photo[:320, :440].copy())


def generate_auxiliary_files(directory: Path) -> None:
    drop_mask, keep_mask = np.full((2, 105, 140, 3), 255, np.uint8)
    drop_mask[90:, 100:] = 0
    keep_mask[30:70, 5:40] = (0, 255, 0)
    save_photo(directory / "drop.png", drop_mask)
    save_photo(directory / "keep.png", keep_mask)
    save_photo(directory / "noise.png", np.random.default_rng(1).integers(0, 256, (240, 320, 3), np.uint8))
    (directory / "truncated.jpg").write_bytes((directory / "row" / "0.jpg").read_bytes()[:5000])
    lens = {"format": "panoweave lens", "version": 1, "size": PHOTO_SIZE, "focal": 343}
    (directory / "lens.json").write_text(json.dumps({**lens, "distortion": [0, 0, 0], "shift": [0, 0]}))
    intrinsics = np.array([[343, 0, 239.5], [0, 343, 179.5], [0, 0, 1]])
    rotations = [cv2.Rodrigues(np.radians(vector))[0] for vector in ([-4.0, 0, 0], [0, -40.0, 0], [3.0, 0, 0])]
    homography = intrinsics @ rotations[0] @ rotations[1] @ rotations[2] @ np.linalg.inv(intrinsics)
    points_a = np.array([[(330.0, 60), (460, 50), (450, 300), (340, 290), (400, 180)]])
    points_b = cv2.perspectiveTransform(points_a, homography)
    rows = [f"00.jpg,{a[0]},{a[1]},01.jpg,{b[0]:.1f},{b[1]:.1f}" for a, b in zip(points_a[0], points_b[0], strict=True)]
    (directory / "points.csv").write_text("\n".join(rows) + "\n")


def generate_inputs(baseline: Checkout, directory: Path) -> None:
    """Derive the simulated inputs from the baseline's demo, unless `directory` already holds them."""
    marker = directory / f"version-{INPUTS_VERSION}"
    if marker.exists():
        return
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    baseline.run_command(["demo", "demo"], directory).check_returncode()
    demo_photos = [np.array(PIL.Image.open(path).reduce(2)) for path in sorted(directory.glob("demo/photos/*.jpg"))]
    texture = create_sphere_texture(np.array(PIL.Image.open(directory / "demo" / "panorama.jpg")))
    generate_rotational_sets(directory, demo_photos, texture)
    generate_planar_sets(directory, texture)
    generate_auxiliary_files(directory)
    baseline.run_command(["align", "row", "-o", "row.json"], directory).check_returncode()
    marker.touch()


def remove_ignored_keys(value: object) -> object:
    if isinstance(value, dict):
        return {key: remove_ignored_keys(item) for key, item in value.items() if key not in IGNORED_JSON_KEYS}
    return [remove_ignored_keys(item) for item in value] if isinstance(value, list) else value


def run_case(checkout: Checkout, commands: list[list[str]], output_directory: Path) -> None:
    """Run `commands` in an empty `output_directory`, and write the execution record there."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    records = []
    for arguments in commands:
        result = checkout.run_command([*arguments, "--json"], output_directory)
        try:
            summary = json.loads(result.stdout.replace(str(output_directory), "."))
        except json.JSONDecodeError:
            summary = {"stderr": result.stderr[-1000:]}
        records.append({"exit_status": result.returncode, "json": summary})
    (output_directory / EXECUTION_RECORD).write_text(json.dumps(records, indent=1))


def read_comparable_bytes(path: Path, version: str) -> bytes:
    content = path.read_bytes()
    if path.suffix == ".html":  # markup, scripts and timings are not released
        return b"\n".join(re.findall(rb"data:image/(?:jpeg|png);base64,[\w+/=]+", content))
    return re.sub(rb"(?<=panoweave[ /])" + re.escape(version.encode()), b"VERSION", content)


def find_json_differences(expected: object, actual: object, key_path: str = "") -> list[str]:
    if isinstance(expected, dict) and isinstance(actual, dict):
        children = [(key, expected.get(key, "<absent>"), actual.get(key, "<absent>")) for key in expected | actual]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        children = list(zip(range(len(expected)), expected, actual, strict=True))
    else:
        return [] if expected == actual else [f"{key_path}: {expected!r:.100} != {actual!r:.300}"]
    return [line for key, *values in children for line in find_json_differences(*values, f"{key_path}/{key}")]


def decode_image(path: Path) -> np.ndarray | None:
    try:
        if path.suffix in (".tif", ".ptif"):
            return tifffile.imread(path)
    except (ValueError, ImportError):  # tifffile lacks the codec
        pass
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def describe_difference(expected_path: Path, actual_path: Path) -> str:
    if expected_path.suffix == ".json":
        differences = find_json_differences(*(json.loads(path.read_bytes()) for path in (expected_path, actual_path)))
        return f"{len(differences)} values differ, first {differences[0]}" if differences else "formatting differs"
    expected, actual = decode_image(expected_path), decode_image(actual_path)
    if expected is None or actual is None:
        return "bytes differ"
    if expected.shape != actual.shape:
        return f"shape {expected.shape} != {actual.shape}"
    difference = np.abs(expected.astype(np.float32) - actual)
    return f"pixel difference: maximum {difference.max():g}, mean {difference.mean(dtype=np.float64):.3g}"


def compare_outputs(expected_directory: Path, actual_directory: Path, versions: tuple[str, str]) -> list[str]:
    """Return one line for each difference between two output directories of a case."""
    directories = (expected_directory, actual_directory)
    records = [remove_ignored_keys(json.loads((directory / EXECUTION_RECORD).read_text())) for directory in directories]
    expected_files, actual_files = (
        {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()} for directory in directories
    )
    differences = [f"{name}: missing" for name in sorted(expected_files - actual_files)]
    differences += [f"{name}: unexpected" for name in sorted(actual_files - expected_files)]
    for name in sorted(expected_files & actual_files - {Path(EXECUTION_RECORD)}):
        expected_path, actual_path = expected_directory / name, actual_directory / name
        if read_comparable_bytes(expected_path, versions[0]) != read_comparable_bytes(actual_path, versions[1]):
            differences.append(f"{name}: {describe_difference(expected_path, actual_path)}")
    return differences + find_json_differences(*records, "command")


def collect_cases(photos_directory: Path | None, patterns: list[str] | None) -> dict[str, list[list[str]]]:
    cases = {
        name: [command.replace("@", "../../inputs").split() for command in commands]
        for name, commands in SIMULATED_CASES.items()
    }
    for path in sorted(photos_directory.resolve().iterdir()) if photos_directory else []:
        if path.is_dir():
            cases[f"real-{path.name}"] = [["stitch", str(path), "-o", "out.jpg", "--project", "out.json"]]
    for pattern in patterns or []:
        if not fnmatch.filter(cases, pattern):
            sys.exit(f"--only {pattern!r} matches none of: {' '.join(cases)}")
    return {name: cases[name] for name in cases if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="the checkout whose outputs are expected")
    parser.add_argument("candidate", type=Path, nargs="?", default=Path(__file__).parents[1], help="default: this one")
    parser.add_argument("--work-directory", type=Path, required=True, help="caches inputs and baseline outputs")
    parser.add_argument("--photos", type=Path, metavar="DIRECTORY", help="adds a case real-NAME for each subdirectory")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="case names or glob patterns")
    parser.add_argument("--processes", type=int, default=2, help="cases to run concurrently (default: 2)")
    parser.add_argument("--baseline-only", action="store_true", help="fill the cache and compare nothing")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    cases = collect_cases(arguments.photos, arguments.only)
    baseline = load_checkout(arguments.baseline)
    candidate = baseline if arguments.baseline_only else load_checkout(arguments.candidate)
    work_directory = arguments.work_directory.resolve()
    generate_inputs(baseline, work_directory / "inputs")
    cache_key = compute_cache_key(baseline)
    # Both output trees have the same depth, so projects store the same relative paths.
    candidate_directory = Path(tempfile.mkdtemp(prefix="candidate-", dir=work_directory))

    def check_case(name: str) -> list[str]:
        expected_directory = work_directory / "baseline" / name
        key_path, case_key = expected_directory.with_name(f"{name}.key"), f"{cache_key} {cases[name]}"
        if not key_path.exists() or key_path.read_text() != case_key:
            key_path.unlink(missing_ok=True)
            run_case(baseline, cases[name], expected_directory)
            key_path.write_text(case_key)
        if arguments.baseline_only:
            return []
        run_case(candidate, cases[name], candidate_directory / name)
        return compare_outputs(expected_directory, candidate_directory / name, (baseline.version, candidate.version))

    start_time, failure_count = time.monotonic(), 0
    with ThreadPoolExecutor(arguments.processes) as executor:
        for name, differences in zip(cases, executor.map(check_case, cases), strict=True):
            status = "cached" if arguments.baseline_only else "DIFFERENT" if differences else "identical"
            print(f"{name}: {status}", *differences[:MAX_REPORTED_DIFFERENCES], sep="\n    ", flush=True)
            failure_count += bool(differences)
    print(f"{failure_count} of {len(cases)} cases differ ({time.monotonic() - start_time:.0f} s)")
    if failure_count:
        print(f"Candidate outputs are in {candidate_directory}")
        return 1
    shutil.rmtree(candidate_directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
