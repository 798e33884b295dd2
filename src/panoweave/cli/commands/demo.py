"""Render sample inputs into DIRECTORY/photos and stitch them: a town square, a microscope slide or a drone survey."""

import filecmp
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from panoweave import simulation
from panoweave.cli.arguments import DEFAULT_OUTPUT_PATH, add_option_arguments, get_option_overrides
from panoweave.cli.commands.stitch import align_and_write_outputs
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError
from panoweave.options import Options, get_option_names
from panoweave.pipeline.output_paths import OutputPaths
from panoweave.runtime.context import open_executor
from panoweave.runtime.executor import Executor
from panoweave.runtime.files import write_atomically
from panoweave.runtime.job import Job, StageName
from panoweave.simulation.slide import SimulatedSlide
from panoweave.simulation.survey import save_geotagged_jpeg, simulate_survey

SampleFiles: TypeAlias = Iterator[tuple[str, Callable[[Path], object]]]  # the name and the writer of each file


class DemoKind(NamedTuple):
    generate_files: Callable[[Executor], SampleFiles]
    output_name: str | Path
    options: dict[str, Any]


def _generate_square(executor: Executor) -> SampleFiles:
    captures, scene = simulation.create_demo_captures(), simulation.build_town_square()
    images = executor.stream_tasks(simulation.render_photo, [(scene, capture) for capture in captures])
    for index, (capture, image) in enumerate(zip(captures, images, strict=True)):
        write_file = partial(simulation.save_jpeg, image=image, capture=capture, elapsed_seconds=2 * index)
        yield f"square-{index + 1}.jpg", write_file


def _generate_slide(executor: Executor) -> SampleFiles:
    slide = SimulatedSlide((4, 3), (384, 320), area_per_nucleus=1200, vignetting=0.3)
    yield "cycle-1.ome.tif", slide.write_ome_tiff
    yield "cycle-2.ome.tif", replace(slide, cycle_index=1, slide_shift=(11, -7)).write_ome_tiff


def _generate_survey(executor: Executor) -> SampleFiles:
    for index, (image, position) in enumerate(simulate_survey()):
        yield f"survey-{index + 1}.jpg", partial(save_geotagged_jpeg, image=image, position=position)


DEMO_KINDS = {
    "panorama": DemoKind(_generate_square, DEFAULT_OUTPUT_PATH, {}),
    "slide": DemoKind(_generate_slide, "slide.ome.tif", {"cycles": True}),
    "survey": DemoKind(_generate_survey, "map.tif", {"georeference": True}),
}


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="created if it does not exist")
    parser.add_argument("--kind", choices=list(DEMO_KINDS), default="panorama", help="subject (default: panorama)")
    for group in ("view", "run"):
        add_option_arguments(parser, get_option_names(group), group)


def run_command(arguments: Namespace, job: Job, summary: CommandSummary) -> None:
    kind, directory = DEMO_KINDS[arguments.kind], arguments.directory
    overrides = get_option_overrides(arguments) | kind.options
    options = Options().replace_values(**overrides)
    outputs = OutputPaths({"output": directory / kind.output_name}, frozenset(["output"]), needs_metrics=arguments.json)
    try:
        (directory / "photos").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PanoweaveError(f"Cannot create the directory {directory / 'photos'}: {error.strerror}.") from None
    outputs.check_writable([], options.force)
    paths = []
    with open_executor(job, options) as executor, job.enter_stage(StageName.SIMULATION):
        for name, write_file in kind.generate_files(executor):
            paths.append(path := directory / "photos" / name)
            with write_atomically(path) as temporary_path:
                write_file(temporary_path)
                if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
                    raise PanoweaveError(f"{path} exists and is not a demo photo. Choose another directory.")
    align_and_write_outputs(paths, overrides, outputs, job, summary)
