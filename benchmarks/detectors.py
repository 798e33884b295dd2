"""Compare feature detectors by photos matched in one exhaustive pass and by detection time.

    python benchmarks/detectors.py DIRECTORY...

Each DIRECTORY contains one set of photos.
"""

import argparse
import itertools
import time
from collections import Counter

from panoweave.errors import UsageError
from panoweave.features.detection import DETECTORS, DetectorSettings, detect_features
from panoweave.inputs.loading import load_inputs
from panoweave.inputs.preview import get_preview
from panoweave.matching.verification.two_view import MatcherSettings, match_photo_pair
from panoweave.runtime.executor import start_executor

MAX_PHOTO_COUNT = 12  # per set


def measure_detector(photos, detector):
    start = time.process_time()
    features = {photo: detect_features(photo, DetectorSettings(detector)) for photo in photos}
    seconds = time.process_time() - start
    pairs = itertools.combinations(photos, 2)
    matched_pairs = [(a, b) for a, b in pairs if match_photo_pair(a, b, features[a], features[b], MatcherSettings())]
    feature_count = sum(map(len, features.values()))
    return Counter(
        photos=len(photos),
        matched=len(set().union(*matched_pairs)),
        pairs=len(matched_pairs),
        features=feature_count,
        seconds=seconds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    totals = {name: Counter() for name in DETECTORS}
    with start_executor(1) as executor:
        for directory in parser.parse_args().directories:
            photos = load_inputs(directory, executor).photos[:MAX_PHOTO_COUNT]
            executor.map_tasks(get_preview, [(photo,) for photo in photos])
            for name in list(totals):
                try:
                    totals[name] += measure_detector(photos, name)
                except UsageError as error:
                    print(error)
                    del totals[name]
    print("| detector | photos matched | pairs matched | features a photo | ms a photo |\n" + "|---" * 5 + "|")
    for name, total in totals.items():
        per_photo_cells = f"{total['features'] / total['photos']:.0f} | {1000 * total['seconds'] / total['photos']:.1f}"
        print(f"| `{name}` | {total['matched']} of {total['photos']} | {total['pairs']} | {per_photo_cells} |")


if __name__ == "__main__":
    main()
