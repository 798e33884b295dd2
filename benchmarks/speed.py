"""Time panoweave, in total and per stage, against the I/O lower bound and other stitchers.

    python benchmarks/speed.py DIRECTORY... [--peers NAME... --peer-python PYTHON] [-- OPTION...]

Each program writes an uncropped, full-resolution JPEG. Runs are interleaved and the fastest is reported.
The baseline is the fastest peer (stitching, opencv or hugin) that used as many photos as panoweave.
Options after `--` are passed to `panoweave stitch`. Measuring peak memory requires Linux.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent


class ProcessMeasurement(NamedTuple):
    """Wall time, peak resident memory and output of one process."""

    seconds: float
    megabytes: int
    output: str  # stdout; empty if the process failed


def time_command(*command: object) -> ProcessMeasurement:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    return ProcessMeasurement(time.perf_counter() - start, usage.ru_maxrss // 1024, "" if status else output)


def run_all_stitchers(
    photo_directory: Path, arguments: argparse.Namespace, options: list[str]
) -> dict[str, ProcessMeasurement]:
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, f"out{arguments.suffix}")
        panoweave_run = time_command(
            sys.executable,
            "-m",
            "panoweave",
            "stitch",
            photo_directory,
            "-o",
            output_path,
            "--crop=none",
            "--json",
            *options,
        )
        if not panoweave_run.output:
            sys.exit(f"panoweave failed on {photo_directory}.")
        size = json.loads(panoweave_run.output)["panoramas"][0]["size"]
        runs = {
            "panoweave": panoweave_run,
            "floor": time_command(sys.executable, BENCHMARK_DIRECTORY / "floor.py", photo_directory, *size),
        }
        for peer in arguments.peers:
            runs[peer] = time_command(
                arguments.peer_python,
                BENCHMARK_DIRECTORY / "peers.py",
                peer,
                photo_directory,
                Path(output_directory, "peer.jpg"),
            )
        return runs


def compare_stitchers(photo_directory: Path, arguments: argparse.Namespace, options: list[str]) -> str:
    repetitions = [run_all_stitchers(photo_directory, arguments, options) for _ in range(arguments.runs)]
    best_runs = {
        name: min((runs[name] for runs in repetitions), key=lambda run: (not run.output, run))
        for name in repetitions[0]
    }
    panoweave_run, result = best_runs["panoweave"], json.loads(best_runs["panoweave"].output)
    registered_count = len(result["panoramas"][0]["photos"])
    cells = [
        photo_directory.name,
        registered_count,
        f"{panoweave_run.seconds:.2f} s, {panoweave_run.megabytes} MB",
        f"{panoweave_run.seconds / best_runs['floor'].seconds:.1f}",
    ]
    if successful_peers := [peer for peer in arguments.peers if best_runs[peer].output]:
        name = min(
            [peer for peer in successful_peers if int(best_runs[peer].output) >= registered_count] or successful_peers,
            key=best_runs.get,
        )
        peer_run = best_runs[name]
        cells += [f"{name}: {peer_run.seconds:.2f} s, {peer_run.megabytes} MB, {int(peer_run.output)} photos"]
        cells += [
            f"{peer_run.seconds / panoweave_run.seconds:.1f}",
            f"{panoweave_run.megabytes / peer_run.megabytes:.2f}",
        ]
    else:
        cells += ["-"] * 3
    cells.append(", ".join(f"{stage} {seconds:.2f}" for stage, seconds in result["seconds"].items()))
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--peers", nargs="*", default=[], choices=["opencv", "stitching", "hugin"])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--suffix", default=".jpg", help="of panoweave's output")
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:separator_index])
    compileall.compile_dir(find_spec("panoweave").submodule_search_locations[0], quiet=1)
    print("| set | photos | panoweave | × floor | rival | speedup | memory share | stages, s |\n" + "|---" * 8 + "|")
    for directory in arguments.folders:
        print(compare_stitchers(directory, arguments, sys.argv[separator_index + 1 :]), flush=True)


if __name__ == "__main__":
    main()
