"""`stitch` and `render` with a video as the output."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from panoweave.cli.arguments import get_output_paths
from panoweave.cli.summary import CommandSummary
from panoweave.errors import PanoweaveError, UsageError, format_missing_extra_message
from panoweave.options import Options
from panoweave.output.paths import check_output_path
from panoweave.pipeline.state import PanoramaState
from panoweave.runtime.context import open_executor
from panoweave.runtime.job import Job

VIDEO_SUFFIXES = (".mp4", ".mov")


def add_video_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sync-offsets",
        type=_parse_offsets,
        metavar="SECONDS,...",
        help="for a video output: the time of one instant in each video (default: from their sound)",
    )


def has_video_output(arguments: Namespace) -> bool:
    is_video = str(arguments.output).lower().endswith(VIDEO_SUFFIXES)
    if arguments.sync_offsets and not is_video:
        raise UsageError(f"--sync-offsets requires a video output: -o FILE{' or '.join(VIDEO_SUFFIXES)}.")
    return is_video


def write_video_output(
    arguments: Namespace,
    paths: Sequence[Path],
    options: Options,
    rig: PanoramaState | None,
    job: Job,
    summary: CommandSummary,
) -> None:
    """Stitch the videos at `paths`, with the alignment of `rig` if it is given."""
    if not find_spec("av"):
        raise PanoweaveError(format_missing_extra_message("Video output", "video"))
    from panoweave.cli.outputs import begin_summary, summarize_panorama
    from panoweave.pipeline.export import export_project
    from panoweave.pipeline.outputs import WrittenPanorama
    from panoweave.pipeline.rendering import get_full_canvas
    from panoweave.pipeline.workflows import video

    if arguments.layers or arguments.report or not paths:
        raise UsageError("A video output requires the input videos, and takes neither --layers nor --report.")
    if options.fill != "none" or options.nadir or options.depth not in ("auto", "8"):
        raise UsageError("A video is written with depth=8, and without fill or nadir.")
    written_paths = get_output_paths(arguments).paths
    for path in written_paths.values():
        check_output_path(path, input_paths=paths, force=options.force, is_derived=False)
    with open_executor(job, options) as executor:
        videos = video.synchronize_videos(paths, arguments.sync_offsets)
        state, images = (
            video.substitute_frames(rig, videos, executor) if rig else video.align_videos(videos, options, executor)
        )
        notes = list(videos.notes)
        if arguments.project:
            notes += export_project(state, get_full_canvas(state, executor), arguments.project, options.force)
        canvas, frame_count = video.write_video(state, images, videos, written_paths["output"], executor)
    photos = [replace(photo, path=paths[index % len(paths)]) for index, photo in enumerate(state.alignment.photos)]
    state = replace(state, alignment=replace(state.alignment, photos=photos))
    offsets_text = ", ".join(f"{time:.3f}" for time in videos.start_times)
    notes.append(f"{frame_count:,} frames, starting at {offsets_text} s of the inputs.")
    begin_summary(summary, ())
    summarize_panorama(summary, WrittenPanorama(state, canvas, written_paths, notes))
    summary.json_fields["panoramas"][0] |= {"frames": frame_count, "sync_offsets": list(videos.start_times)}


def _parse_offsets(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"expected seconds such as 0,1.25, not {text!r}") from None
