"""Reconstruct a 3D scene from photos taken around an object."""

import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from panoweave.cli.arguments import add_option_arguments, get_option_overrides
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError, format_missing_extra_message
from panoweave.options import Options
from panoweave.runtime.job import Job, StageName

if TYPE_CHECKING:
    from panoweave.scene.building import SceneResult


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("photos", nargs="+", metavar="PHOTOS", help="files or directories")
    parser.add_argument("-o", "--output", required=True, metavar="DIRECTORY", help="an existing scene is resumed")
    parser.add_argument("--minutes", type=float, metavar="N", help="training time of this run (default: 5)")
    parser.add_argument("--steps", type=int, metavar="N", help="training step count, for a reproducible result")
    parser.add_argument("--field", metavar="grid|mlp", help="`mlp` is the slow baseline (default: grid)")
    parser.add_argument("--view", action="store_true", help="then serve a 3D viewer until Ctrl-C")
    add_option_arguments(parser, ["lens", "jobs", "force"])


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    options = Options().replace_values(**get_option_overrides(arguments))
    if not all(map(find_spec, ("torch", "viser") if arguments.view else ("torch",))):
        raise PanoweaveError(format_missing_extra_message("`panoweave scene`", "neural"))
    from panoweave.scene.building import build_scene
    from panoweave.scene.poses.estimation import TooFewViewsError

    try:
        scene = build_scene(
            arguments.photos,
            arguments.output,
            minutes=arguments.minutes,
            steps=arguments.steps,
            field=arguments.field,
            lens=getattr(arguments, "lens", None),
            force=options.force,
            jobs=options.jobs,
            job=job,
        )
    except TooFewViewsError as error:
        summary.add_exclusion_lines(error.left_out)
        raise
    _summarize_scene(scene, summary)
    if arguments.view:
        summary.print_report(as_json=False)
        summary.lines.clear()
        with job.enter_stage(StageName.SCENE_VIEWER):
            _run_viewer(scene)


def _summarize_scene(scene: "SceneResult", summary: CommandSummary) -> None:
    directory, step_count = scene.directory, scene.model.trainer.step
    summary.json_fields |= {
        "output": str(directory.path),
        "checkpoint": str(directory.checkpoint_path),
        "orbit": str(directory.orbit_path),
        "psnr": round(scene.psnr, 3),
        "held_out": [
            {"photo": view.photo.name, "psnr": round(score, 3)}
            for view, score in zip(scene.held_out_views, scene.view_psnrs, strict=True)
        ],
        "curve": [psnr_sample.to_record() for psnr_sample in scene.psnr_history],
        "steps": step_count,
        "resumed_at": scene.start_step,
        "device": scene.model.device.type,
        "poses": scene.pose_source,
        "photos": [view.photo.name for view in scene.views],
    }
    summary.record_excluded_photos(scene.left_out)
    resume_note = f" (resumed at {scene.start_step:,})" if scene.start_step else ""
    summary.lines.append(
        f"{directory.path}: {len(scene.views)} photos posed by {scene.pose_source}, {step_count:,} steps{resume_note}, "
        f"{scene.psnr:.1f} dB PSNR on {len(scene.held_out_views)} held-out photos."
    )
    summary.add_exclusion_lines(scene.left_out)


def _run_viewer(scene: "SceneResult") -> None:
    from panoweave.scene.viewer import serve_scene

    with serve_scene(scene) as url, suppress(KeyboardInterrupt):
        print(f"Serving the scene at {url} until Ctrl-C.", file=sys.stderr, flush=True)
        while True:
            time.sleep(1)
