"""Measure the frame rate and memory of the rig renderer on four simulated cameras.

python benchmarks/rig.py [--calls 200] [--height 1080] [--backend cuda]
"""

import argparse
import time
from pathlib import Path

import panoweave
from panoweave import simulation as sim


def get_resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--height", type=int, default=1080, help="of the 16:9 frames")
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    call_count, frame_size, scene = (
        arguments.calls,
        (arguments.height * 16 // 9, arguments.height),
        sim.build_town_square(),
    )
    angles, lens = sim.generate_row_angles(4, 50), sim.create_pinhole_lens(frame_size, 70)
    captures = sim.simulate_captures(angles, lens, angle_jitter=1, exposure_jitter=0.3, vignetting=0.2, noise=1)
    frames = [sim.render_photo(scene, capture) for capture in captures]
    panorama = panoweave.align(frames, backend=arguments.backend).panoramas[0]
    print("| options | size | frames per second | MB after 10 calls | MB at the end |\n" + "|---" * 5 + "|")
    for options in ({}, {"interpolation": "linear"}):
        renderer = panorama.changed(**options).prepare()
        for _ in range(10):
            renderer(frames)
        warm_megabytes, start = get_resident_megabytes(), time.perf_counter()
        for _ in range(call_count):
            renderer(frames)
        frame_rate = call_count / (time.perf_counter() - start)
        size = "{} × {}".format(*panorama.size)
        print(f"| {options or 'default'} | {size} | {frame_rate:.1f} | {warm_megabytes} | {get_resident_megabytes()} |")


if __name__ == "__main__":
    main()
