"""Stitch hard cases and compare each result with its ground truth.

    python benchmarks/cases.py CASES_DIRECTORY [NAME ...] [--output-directory DIRECTORY]

`CASES_DIRECTORY` contains `photos/`, the synthetic cases, and `real/`, whose READMEs define the metrics and limits.
To add a case, add a row to `CASES`. The exit status is 1 if a case fails.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import panoweave
from panoweave.geometry.transforms import fit_planar_transform, is_inside_image, transform_points
from panoweave.geometry.types import Array, Image, Points, Size


class Measurement(NamedTuple):
    """A value with its inclusive limits."""

    name: str
    value: float
    minimum: float = -math.inf
    maximum: float = math.inf

    @property
    def is_valid(self) -> bool:
        return self.minimum <= self.value <= self.maximum


@dataclass
class CaseResult:
    directory: Path
    panorama: panoweave.Panorama
    image: Image

    @cached_property
    def truth(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / "truth.json").read_text()))

    @cached_property
    def photo_truths(self) -> list[dict[str, Any]]:
        return [self.truth["photos"][Path(photo.name).name] for photo in self.panorama.photos]

    def sample_subject_points(self, index: int) -> tuple[Points, Points]:
        """Return points of photo `index` that show the planar subject, and their true positions on its plane."""
        truth = self.photo_truths[index]
        points = np.array(truth.get("points", sample_grid(self.panorama.photos[index].size)))
        plane_points = transform_points(np.array(truth["plane_from_photo"]), points)
        box = np.reshape(self.truth.get("plane_box", [-np.inf, -np.inf, np.inf, np.inf]), (2, 2))
        inside = ((plane_points >= box[0]) & (plane_points <= box[1])).all(1)
        return points[inside], plane_points[inside]


@dataclass(frozen=True)
class Case:
    directory: str  # relative to the cases directory
    measure_result: Callable[[CaseResult], list[Measurement]]
    inputs: tuple[str, ...] = ("input",)  # relative to `directory`
    options: dict[str, Any] = field(default_factory=dict)


def read_image(path: Path | str) -> Image:
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


def sample_grid(size: Size, count: int = 40) -> Points:
    return np.stack(np.meshgrid(*(np.linspace(4, side - 5, count) for side in size)), -1).reshape(-1, 2)


def measure_plane_errors(result: CaseResult) -> tuple[Array, float]:
    """Return the residuals, in plane pixels, and the scale of a similarity from the true plane to the output."""
    samples = [result.sample_subject_points(index) for index in range(len(result.photo_truths))]
    plane_points = np.concatenate([plane_points for _, plane_points in samples])
    canvas_points = np.concatenate([result.panorama.to_canvas(i, points) for i, (points, _) in enumerate(samples)])
    similarity = fit_planar_transform("similarity", plane_points, canvas_points)
    scale = math.hypot(*similarity[:2, 0])
    return np.linalg.norm(transform_points(similarity, plane_points) - canvas_points, axis=1) / scale, scale


def measure_correlation(result: CaseResult) -> float:
    """Return the lowest correlation between a photo's view of the subject and the output at the mapped points."""

    def sample_gray(image: Image, points: Points) -> Array:
        gray = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32), (0, 0), 1.5)
        return cv2.remap(gray, points[None].astype(np.float32), None, cv2.INTER_LINEAR)[0]

    correlations = []
    for index, photo in enumerate(result.panorama.photos):
        points, _ = result.sample_subject_points(index)
        output_values = sample_gray(result.image, result.panorama.to_canvas(index, points))
        correlations.append(np.corrcoef(sample_gray(read_image(photo.name), points), output_values)[0, 1])
    return float(min(correlations))


def measure_pair_error(result: CaseResult) -> float:
    """Return the largest median transfer error of a pair of photos from a rotating camera, in photo pixels."""
    lens, panorama = result.truth["lens"], result.panorama
    points, center = sample_grid(lens["size"]), (np.array(lens["size"]) - 1) / 2
    normalized = (points - center) / lens["focal"]
    rays = np.column_stack([normalized, 1 + lens["k1"] * (normalized**2).sum(1)])  # division model
    errors = []
    for a, b in permutations(range(len(panorama.photos)), 2):
        pose_a, pose_b = (np.array(result.photo_truths[index]["world_from_camera"]) for index in (a, b))
        rays_b = rays @ pose_a.T @ pose_b
        tangents = rays_b[:, :2] / rays_b[:, 2:]
        squared_radii = (tangents**2).sum(1, keepdims=True)
        expected = center + 2 * lens["focal"] * tangents / (1 + np.sqrt(1 - 4 * lens["k1"] * squared_radii))
        visible = is_inside_image(expected, lens["size"]) & (rays_b[:, 2] > 0)
        if visible.sum() > 20:
            actual = panorama.to_photo(b, panorama.to_canvas(a, points[visible]))
            errors.append(np.median(np.linalg.norm(actual - expected[visible], axis=1)))
    return float(max(errors))


def measure_size(result: CaseResult, expected_size: Size, tolerance: float = 0.0) -> list[Measurement]:
    sides = zip(("width", "height"), result.panorama.size, expected_size, strict=True)
    return [Measurement(name, side, (1 - tolerance) * goal, (1 + tolerance) * goal) for name, side, goal in sides]


def measure_displacements(result: CaseResult, index: int) -> Points:
    points = sample_grid(result.panorama.photos[index].size)
    return result.panorama.to_canvas(index, points) - points


def measure_flatness(result: CaseResult) -> Measurement:
    return Measurement("is_planar", result.panorama.motion != "rotation", 1)


def measure_strip(result: CaseResult) -> list[Measurement]:
    """Measure the height of a strip relative to its photos, and the largest tilt of a pose's vertical axis."""
    panorama = result.panorama
    height = panorama.photos[0].size[1]
    axes = [camera.world_from_camera[:2, 1] for camera in panorama.alignment.cameras]
    tilt = max(abs(math.degrees(math.atan2(*axis))) for axis in axes)
    relative_height = Measurement("relative_height", panorama.size[1] / height, 0.85, 1.25)
    return [measure_flatness(result), relative_height, Measurement("tilt_degrees", tilt, maximum=5)]


def check_translated_subject(result: CaseResult) -> list[Measurement]:
    errors, scale = measure_plane_errors(result)
    return [
        Measurement("plane_error_p95", np.percentile(errors, 95), maximum=3),
        Measurement("scale", scale, 0.98, 1.02),
        Measurement("correlation", measure_correlation(result), 0.9),
    ]


def check_screenshots(result: CaseResult) -> list[Measurement]:
    expected = read_image(result.directory / "expected.png")[:, : -result.truth["ignored_right_columns"]]
    actual = result.image[:, : expected.shape[1]]
    mismatch_count = (actual != expected).any(2).sum() if actual.shape == expected.shape else math.inf
    return [Measurement("wrong_pixel_count", mismatch_count, maximum=0)]


def check_scrolled_page(result: CaseResult, size: Size, offsets: list[int], header_height: int) -> list[Measurement]:
    """Count the output rows that equal no photo's row at its true offset, below the header of all but the first."""
    is_exact = np.zeros(size[1], bool)
    if result.panorama.size == size:
        for photo, offset in zip(result.panorama.photos, offsets, strict=True):
            first_row, pixels = header_height if offset else 0, read_image(photo.name)
            rows = slice(offset + first_row, offset + len(pixels))
            is_exact[rows] |= (result.image[rows] == pixels[first_row:]).all((1, 2))
    return [*measure_size(result, size), Measurement("wrong_row_count", (~is_exact).sum(), maximum=0)]


def check_single_bracket(result: CaseResult) -> list[Measurement]:
    displacement = max(np.abs(measure_displacements(result, i)).max() for i in range(len(result.photo_truths)))
    return [
        *measure_size(result, result.truth["size"]),
        Measurement("displacement", displacement, maximum=0.5),
        Measurement("correlation", measure_correlation(result), 0.7),
    ]


def check_receipt(result: CaseResult) -> list[Measurement]:
    error_percent = 100 * measure_plane_errors(result)[0].max() / result.truth["plane_box"][3]
    correlation = Measurement("correlation", measure_correlation(result), 0.8)
    return [Measurement("plane_error_percent", error_percent, maximum=1.5), correlation]


def check_reference(result: CaseResult) -> list[Measurement]:
    displacements = measure_displacements(result, list(result.truth["photos"]).index(result.truth["reference"]))
    return [
        Measurement("reference_warp", np.abs(displacements - displacements.mean(0)).max(), maximum=0.25),
        Measurement("pair_error", measure_pair_error(result), maximum=2),
    ]


def check_wall(result: CaseResult) -> list[Measurement]:
    errors, scale = measure_plane_errors(result)
    median, p90 = np.percentile(100 * errors / result.panorama.photos[0].size[0], [50, 90])
    return [
        Measurement("plane_error_median_percent", median, maximum=3),
        Measurement("plane_error_p90_percent", p90, maximum=6),
        Measurement("scale", scale, 0.8, 1.25),
    ]


def check_park_pair(result: CaseResult) -> list[Measurement]:
    is_rectilinear = Measurement("is_rectilinear", result.panorama.projection == "rectilinear", 1)
    return [is_rectilinear, Measurement("width", result.panorama.size[0], 512)]


def check_train(result: CaseResult) -> list[Measurement]:
    width, height = result.panorama.size
    size = [Measurement("width", width, 0.85 * 1920, 1.15 * 1920), Measurement("height", height, maximum=600)]
    return size + measure_strip(result)


def check_zircon(result: CaseResult) -> list[Measurement]:
    """Also count the captions of which the output shows more than 5% and less than 95%."""
    truncated_count = 0
    for index, photo in enumerate(result.panorama.photos):
        rows, columns = np.nonzero(cv2.erode(read_image(photo.name)[940:, :, 0], np.ones((2, 2))) > 200)
        x, y = result.panorama.to_canvas(index, np.column_stack([columns, rows + 940])).round().astype(int).T
        visible_fraction = np.mean(np.atleast_3d(result.image)[y, x, 0] > 100)
        truncated_count += 0.05 < visible_fraction < 0.95
    return [
        Measurement("is_translation", result.panorama.motion == "translation", 1),
        *measure_size(result, (4522, 1126), 0.01),
        Measurement("truncated_caption_count", truncated_count, maximum=0),
    ]


CASES = {
    "conveyor": Case("photos/conveyor", check_translated_subject),
    "periodic": Case("photos/periodic", check_translated_subject),
    "curtains": Case("photos/curtains", lambda result: [Measurement("pair_error", measure_pair_error(result), 0, 2)]),
    "screenshots": Case("photos/screenshots", check_screenshots),
    "single-bracket": Case("photos/single-bracket", check_single_bracket),
    "receipt": Case("photos/receipt", check_receipt),
    "reference": Case("photos/reference", check_reference, options={"reference": "input/01.jpg"}),
    "wall": Case("photos/wall", check_wall),
    "bracket": Case("real/bracket", lambda result: measure_size(result, (484, 714), 0.02), (".",)),
    "mural": Case("real/mural", measure_strip, (".",)),
    "park-pair": Case("real/park-pair", check_park_pair, ("input1", "input2")),
    "scroll-header": Case(
        "real/scroll-header",
        lambda result: check_scrolled_page(result, (1284, 4844), [0, 215, 1063, 2066], 200),
        (".",),
    ),
    "scroll-list": Case(
        "real/scroll-list", lambda result: check_scrolled_page(result, (1170, 5592), [0, 1020, 2040, 3060], 370), (".",)
    ),
    "survey": Case("real/survey", lambda result: [measure_flatness(result)], (".",)),
    "train": Case("real/train", check_train, ("train.mp4",)),
    "zircon": Case("real/zircon", check_zircon, (".",)),
}


def run_case(case: Case, cases_directory: Path, output_path: Path | None) -> tuple[str, list[Measurement]]:
    """Return a description of the panorama of `case`, and its measurements."""
    directory = cases_directory / case.directory
    try:
        aligned = panoweave.align([directory / name for name in case.inputs], **case.options)
    except panoweave.PanoweaveError as error:
        return str(error), [Measurement("panorama_count", 0, 1)]
    panorama = aligned.panoramas[0]
    result = CaseResult(directory, panorama, panorama.render())
    if output_path:
        panorama.write(output_path, force=True)
    unplaced_count = len(aligned.left_out) + sum(len(other.photos) for other in aligned.panoramas[1:])
    description = "{}, {}, {} × {}".format(panorama.motion, panorama.projection, *panorama.size)
    return description, [Measurement("unplaced_count", unplaced_count, maximum=0), *case.measure_result(result)]


def main() -> int:
    parser = argparse.ArgumentParser(description="Stitch hard cases and compare each result with its ground truth.")
    parser.add_argument("cases_directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--output-directory", type=Path, help="existing directory that receives NAME.png")
    arguments = parser.parse_args()
    failure_count = 0
    for name in arguments.names or CASES:
        output_path, start = (
            arguments.output_directory and arguments.output_directory / f"{name}.png",
            time.process_time(),
        )
        description, measurements = run_case(CASES[name], arguments.cases_directory, output_path)
        is_valid = all(measurement.is_valid for measurement in measurements)
        failure_count += not is_valid
        values = [f"{item.name}={item.value:.4g}{'' if item.is_valid else ' (!)'}" for item in measurements]
        seconds = time.process_time() - start
        print(f"{'pass' if is_valid else 'FAIL'} {name}: {description}; {seconds:.1f} CPU s; {', '.join(values)}")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
