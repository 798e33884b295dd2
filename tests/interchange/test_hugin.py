"""Tests of reading and writing Hugin projects, verified with `pano_trafo` if it is installed."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

from panoweave.errors import PanoweaveError
from panoweave.geometry.camera import Camera
from panoweave.geometry.canvas import Canvas
from panoweave.geometry.lenses.division import Lens
from panoweave.geometry.mesh import Mesh
from panoweave.geometry.orientation import Orientation
from panoweave.geometry.rotation import build_rotation
from panoweave.inputs.masks import MASK_EXCLUDE, MASK_INCLUDE, MASK_NEUTRAL
from panoweave.inputs.preview import get_preview
from panoweave.inputs.unresolved import UnresolvedSource, resolve_photos
from panoweave.interchange.hugin.reader import read_pto
from panoweave.interchange.hugin.writer import write_pto
from panoweave.model.alignment import Alignment
from panoweave.model.matches import TiePoints
from panoweave.model.photo import Photo
from panoweave.runtime.executor import start_executor

SAMPLE_DIRECTORY = Path(__file__).parents[3] / "shared" / "samples"
requires_hugin = pytest.mark.skipif(not shutil.which("pano_trafo"), reason="needs hugin-tools")

PANORAMA_LINE = "p f2 w3600 h1800 v360"
IMAGE_LINE = 'i w600 h400 f0 v90 y30 p20 r10 n"a.jpg"'
VALID_PTO = f"""{PANORAMA_LINE}
{IMAGE_LINE}
i w600 h400 f0 v=0 y60 b-0.01 n"b c.jpg"
c n1 N0 x1 y2 X3 Y4 t0
k i0 t0 p"0 0 9 0 9 9"
"""


def write_pto_text(directory, text):
    (directory / "p.pto").write_bytes(text.encode() if isinstance(text, str) else text)
    return directory / "p.pto"


def run_pano_trafo(path, photo_index, points):
    """Map `points` to cropped panorama coordinates; `pano_trafo` itself returns uncropped coordinates."""
    text = "".join(f"{x} {y}\n" for x, y in points)
    process = subprocess.run(
        ["pano_trafo", path, str(photo_index)], input=text, capture_output=True, text=True, check=True
    )
    crop = re.search(r"^p .* S(\d+),\d+,(\d+)", path.read_text(), re.MULTILINE)
    return np.loadtxt(process.stdout.splitlines()) - (np.array(crop.groups(), float) if crop else 0)


def compute_max_hugin_error(path, alignment, canvas):
    errors = []
    for index, (photo, camera) in enumerate(zip(alignment.photos, alignment.cameras, strict=True)):
        points = camera.lens.sample_grid(7, margin_fraction=0.01).reshape(-1, 2)
        actual = canvas.project_rays(camera.unproject_points(points))
        visible = ((actual > 1) & (actual < np.array(canvas.size) - 2)).all(1)
        expected = run_pano_trafo(path, index, Orientation.from_exif(photo.orientation).to_stored(points, photo.size))
        errors += np.hypot(*(actual - expected)[visible].T).tolist()
    assert len(errors) > 10
    return max(errors)


def make_alignment(directory, cameras, motion="rotation", orientation=1):
    photos = [
        Photo(
            UnresolvedSource(""),
            directory / f"{index} é.jpg",
            camera.lens.size,
            "",
            input_index=index,
            orientation=orientation,
        )
        for index, camera in enumerate(cameras)
    ]
    return Alignment(photos, cameras, motion)


def test_pto_camera_projects_reference_point(tmp_path):
    alignment, canvas, notes = read_pto(write_pto_text(tmp_path, f"{PANORAMA_LINE}\n{IMAGE_LINE}"))
    projected = canvas.project_rays(alignment.cameras[0].unproject_points(np.array([500.0, 50.0])))
    assert projected == pytest.approx((2524.914, 577.310), abs=1e-3)
    assert canvas.wraps_horizontally and not notes


@requires_hugin
@pytest.mark.parametrize(
    "fields",
    [
        *(f"f{code} v100 a0.01 b-0.03 c0.02 d12 e-7" for code in (0, 1, 2, 3, 4, 8, 10, 20, 21)),
        "f0 v60 b-0.02 d12 e-7 g20 t-9",
        "f0 v60 TrX0.2 TrY-0.1 TrZ0.3",
        "f0 v60 TrX0.2 TrY-0.1 TrZ0.3 Tpy25 Tpp-10",
        "f2 v170 d5 S120,480,20,380",
    ],
)
def test_reader_matches_hugin_for_every_lens_type(tmp_path, fields):
    path = write_pto_text(tmp_path, f'{PANORAMA_LINE}\ni w600 h400 y30 p10 r-5 {fields} n"a.jpg"\n')
    alignment, canvas, _ = read_pto(path)
    assert compute_max_hugin_error(path, alignment, canvas) < 0.05
    camera = alignment.cameras[0]
    points = camera.lens.sample_grid(5, margin_fraction=0.1)
    assert camera.project_rays(camera.unproject_points(points)) == pytest.approx(points, abs=1e-3)


@requires_hugin
@pytest.mark.parametrize("fields", [*(f"f{code}" for code in (0, 1, 2, 3, 4, 5, 6)), 'f19 P"100 0 0"'])
def test_reader_matches_hugin_for_every_projection(tmp_path, fields):
    path = write_pto_text(tmp_path, f"p {fields} w2001 h1501 v140 S100,1900,50,1400\n{IMAGE_LINE}\n")
    alignment, canvas, notes = read_pto(path)
    assert compute_max_hugin_error(path, alignment, canvas) < 0.05
    assert canvas.size == (1800, 1350) and not notes


@requires_hugin
@pytest.mark.skipif(not SAMPLE_DIRECTORY.is_dir(), reason="needs the samples")
@pytest.mark.parametrize("name", ["rig", "eight-cameras", "flat"])
def test_reader_matches_hugin_for_real_projects(tmp_path, name):
    path = write_pto_text(tmp_path, (SAMPLE_DIRECTORY / f"{name}.pto").read_text())
    for filename in re.findall(r'n"(c0.*)"', path.read_text()):  # this project omits image sizes
        Image.new("RGB", (320, 240)).save(tmp_path / filename)
    assert compute_max_hugin_error(path, *read_pto(path)[:2]) < 0.05


@requires_hugin
@pytest.mark.parametrize(
    ("lens", "canvas", "orientation"),
    [
        (
            Lens((3000, 2000), 2600, (-0.05, 0.01, 0), (9, -14)),
            Canvas("cylindrical", 2600, (3100.3, 900.2), (7001, 2100)),
            1,
        ),
        (
            Lens((2000, 3000), 2600, (-0.03, 0, 0), (9, -14)),
            Canvas("equirectangular", 7001 / 2 / np.pi, (3500, 611.7), (7001, 1500), (40, 0, 0)),
            6,
        ),
        (Lens((800, 600), 900, (0.02, 0, 0)), Canvas("rectilinear", 900, (700.26, 420.74), (1800, 700), (5, 3, 2)), 3),
        (Lens((800, 600), 900), Canvas("panini", 900, (700.2, 420), (1800, 700)), 8),
        (Lens((800, 600), 900), Canvas("transverse-mercator", 900, (700.2, 420.3), (1800, 700)), 1),
        (
            Lens((1200, 1200), 380, circle_radius=580).to_fisheye(),
            Canvas("equirectangular", 400, (1000, 500), (2001, 1000)),
            1,
        ),
    ],
)
def test_writer_matches_hugin_for_rotational_cameras(tmp_path, lens, canvas, orientation):
    cameras = [Camera(lens, build_rotation(yaw, 4, -2)) for yaw in (-25, 0, 30)]
    alignment = make_alignment(tmp_path, cameras, orientation=orientation)
    assert write_pto(alignment, canvas, tmp_path / "p.pto") == []
    assert compute_max_hugin_error(tmp_path / "p.pto", alignment, canvas) < 0.4
    assert read_pto(tmp_path / "p.pto")[1].size == canvas.size


@requires_hugin
@pytest.mark.parametrize(
    ("motion", "perturbation", "distortion"),
    [
        ("translation", [[0, 0], [0, 0], [0, 0]], 0),
        ("similarity", [[0.02, -0.05], [0.05, 0.02], [0, 0]], -0.01),
        ("affine", [[0.02, 0.01], [0.03, -0.01], [0, 0]], 0),
        ("homography", [[0.01, 0.02], [-0.03, -0.01], [0.08, -0.05]], 0),
        ("homography", [[0.002, 0.02], [-0.023, -0.001], [0.03, 0.06]], -0.005),
    ],
)
def test_writer_matches_hugin_for_planar_mosaics(tmp_path, motion, perturbation, distortion):
    lens = Lens((1200, 900), 1500, (distortion, 0, 0))
    poses = [np.eye(3) + np.column_stack([np.multiply(perturbation, sign), (0.3 * sign, 0.1, 0)]) for sign in (-1, 1)]
    alignment = make_alignment(tmp_path, [Camera(lens, pose) for pose in poses], motion)
    canvas = Canvas("rectilinear", 1500, (1100.3, 350.6), (2300, 1100))
    assert write_pto(alignment, canvas, tmp_path / "p.pto") == []
    assert compute_max_hugin_error(tmp_path / "p.pto", alignment, canvas) < 0.5


def test_exif_orientation_and_tie_points_round_trip(tmp_path):
    lens = Lens((400, 600), 500, (-0.02, 0, 0), (6, -3))
    alignment = make_alignment(tmp_path, [Camera(lens, build_rotation(yaw)) for yaw in (-15, 15)], orientation=6)
    alignment = replace(alignment, tie_points={(0, 1): TiePoints(np.array([[300.0, 20.0]]), np.array([[40.0, 25.0]]))})
    exif = Image.Exif()
    exif[0x0112] = 6
    for photo in alignment.photos:
        Image.new("RGB", (600, 400)).save(photo.path, exif=exif)
    canvas = Canvas("cylindrical", 500, (349.5, 299.5), (700, 600))
    write_pto(alignment, canvas, tmp_path / "p.pto")
    loaded, loaded_canvas, _ = read_pto(tmp_path / "p.pto")
    points = lens.sample_grid(4)
    expected = canvas.project_rays(alignment.cameras[1].unproject_points(points))
    assert loaded_canvas.project_rays(loaded.cameras[1].unproject_points(points)) == pytest.approx(expected, abs=0.1)
    assert loaded.tie_points[0, 1].points_a.tolist() == [[300, 20]] and loaded.photos[0].size == (400, 600)


def test_masks_and_crops_round_trip(tmp_path):
    Image.new("RGB", (600, 400)).save(tmp_path / "a.jpg")
    mask_lines = 'k i0 t0 p"100 100 200 100 200 200 100 200"\nk i0 t1 p"300 100 400 100 400 200 300 200"'
    path = write_pto_text(tmp_path, f"{PANORAMA_LINE}\n{IMAGE_LINE} S50,600,0,400\n{mask_lines}\n")
    for _ in range(2):
        alignment, canvas, _ = read_pto(path)
        with start_executor(1) as executor:
            mask = get_preview(resolve_photos(alignment.photos, executor)[0]).mask.pixels
        expected_labels = [MASK_EXCLUDE, MASK_NEUTRAL, MASK_EXCLUDE, MASK_INCLUDE, MASK_NEUTRAL]
        assert mask[150, [20, 70, 150, 350, 500]].tolist() == expected_labels
        write_pto(alignment, canvas, path)


def test_unsupported_features_are_reported_in_notes(tmp_path):
    text = (
        f'p f10 w900 h400 v200\n{IMAGE_LINE} Vb-0.2\n#-hugin disabled\ni w60 h40 n"off.jpg"\nc n0 N0 x1 y1 X1 Y9 t1\n'
    )
    alignment, canvas, notes = read_pto(write_pto_text(tmp_path, text))
    for keyword in ("f10", "vignetting", "off.jpg", "line control"):
        assert any(keyword in note for note in notes)
    mesh_camera = replace(alignment.cameras[0], mesh=Mesh((600, 400), np.ones((4, 4), complex)))
    raw_photo = replace(alignment.photos[0], path=tmp_path / "a.dng")
    notes = write_pto(replace(alignment, cameras=[mesh_camera], photos=[raw_photo]), canvas, tmp_path / "out.pto")
    assert len(notes) == 2 and "parallax" in notes[0] and "a.dng" in notes[1]


@pytest.mark.parametrize(
    "text", ["\ufeff" + VALID_PTO, VALID_PTO.replace("\n", "\r\n"), "My pano\n\n" + VALID_PTO.replace(" f", "\tf")]
)
def test_reader_accepts_format_variants(tmp_path, text):
    expected, actual = read_pto(write_pto_text(tmp_path, VALID_PTO)), read_pto(write_pto_text(tmp_path, text))
    assert actual[1] == expected[1] and actual[0].cameras[1].lens == expected[0].cameras[1].lens
    assert actual[0].photos[1].path == tmp_path / "b c.jpg" and actual[0].tie_points[0, 1].points_a.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no panorama line"),
        (VALID_PTO.encode("utf-16"), "UTF-8"),
        (VALID_PTO.replace("y30", "y30,5"), "Line 2 .* point for decimals"),
        (VALID_PTO.replace("v=0", "v=1"), "Line 3 .* earlier image"),
        (VALID_PTO.replace("v90", "v200"), "v200 is invalid"),
        (VALID_PTO.replace("n1 N0", "n7 N0"), "Line 4 .* not among"),
        (VALID_PTO.replace("w600", "w600000"), "32,766"),
        (VALID_PTO[: VALID_PTO.index("c.jpg")], "truncated"),
        (f'{PANORAMA_LINE}\ni f0 n"missing.jpg"', "no size"),
    ],
)
def test_reader_reports_cause_of_invalid_file(tmp_path, text, message):
    with pytest.raises(PanoweaveError, match=message):
        read_pto(write_pto_text(tmp_path, text))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, len(VALID_PTO)), st.integers(0, 4), st.text('0159-.,=e "\nSvfwabgtTrZ', max_size=6)),
        max_size=3,
    )
)
def test_fuzzed_project_loads_or_raises_panoweave_error(tmp_path_factory, edits):
    text = VALID_PTO
    for offset, deleted_count, inserted_text in edits:
        text = text[:offset] + inserted_text + text[offset + deleted_count :]
    try:
        alignment, canvas, _ = read_pto(write_pto_text(tmp_path_factory.getbasetemp(), text))
    except PanoweaveError as error:
        assert "p.pto" in str(error)
    else:
        assert 0 < canvas.focal < np.inf and min(canvas.size) > 0
        assert all(
            np.isfinite(camera.unproject_points(camera.lens.sample_grid(2))).all() for camera in alignment.cameras
        )
