"""Estimates the time offset between two videos from their sound (GCC-PHAT, Knapp and Carter 1976)."""

import logging
from pathlib import Path

import av
import numpy as np

from panoweave.geometry.types import Array
from panoweave.inputs.streams.reader import open_video, read_video_info

logger = logging.getLogger(__name__)

SAMPLE_RATE = 8000
MAX_SECONDS = 120  # of each soundtrack
MIN_PEAK_RATIO = 1.5  # of the best offset's correlation to that of any other
_PEAK_RADIUS = SAMPLE_RATE // 20  # in samples; room echoes within it belong to the same peak


def read_soundtrack(path: Path) -> Array | None:
    """Return mono samples that start with the first video frame, or None if there is no sound."""
    with open_video(path) as container:
        if not container.streams.audio:
            return None
        resampler, chunks, start_time = av.AudioResampler("flt", "mono", SAMPLE_RATE), [], None
        for frame in container.decode(audio=0):
            time = frame.time or 0.0
            start_time = time if start_time is None else start_time
            chunks += [chunk.to_ndarray()[0] for chunk in resampler.resample(frame)]
            if time - start_time > MAX_SECONDS:
                break
    if start_time is None or not any(chunk.any() for chunk in chunks):
        return None
    delay = min(round((start_time - read_video_info(path).start_time) * SAMPLE_RATE), MAX_SECONDS * SAMPLE_RATE)
    return np.pad(np.concatenate(chunks)[max(0, -delay) :], (max(0, delay), 0))


def estimate_offset(reference: Array, other: Array) -> float | None:
    """Return the time in `other`, in seconds, of the start of `reference`; None if no offset is distinct."""
    length = 1 << (len(reference) + len(other)).bit_length()
    spectrum = np.fft.rfft(other, length) * np.fft.rfft(reference, length).conj()
    correlation = np.abs(np.fft.irfft(spectrum / (np.abs(spectrum) + 1e-3 * np.abs(spectrum).mean()), length))
    peak_index = int(correlation.argmax())
    runner_up = np.roll(correlation, _PEAK_RADIUS - peak_index)[2 * _PEAK_RADIUS :].max(initial=1e-20)
    offset = (peak_index if peak_index < len(other) else peak_index - length) / SAMPLE_RATE
    logger.debug("offset=%.4f peak_ratio=%.2f", offset, correlation[peak_index] / runner_up)
    return offset if correlation[peak_index] > MIN_PEAK_RATIO * runner_up else None
