"""Division of the memory limit between the pixel cache and the worker threads, from estimates of their needs."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from msgspec.structs import replace

from panoweave.errors import PanoweaveError
from panoweave.geometry.types import Size
from panoweave.inputs.preview import MAX_PREVIEW_PIXEL_COUNT, estimate_preview_bytes, get_thumbnail
from panoweave.model.alignment import Alignment
from panoweave.model.photo import Photo
from panoweave.options import Options
from panoweave.record import Record
from panoweave.runtime.context import CACHE_FRACTION, MAX_RETAINED_BYTES, restrict_executor
from panoweave.runtime.executor import Executor

logger = logging.getLogger(__name__)

MIB = 1 << 20
PROGRAM_BYTES = 110 * MIB  # the interpreter, the libraries and the alignment
_MAX_WORKERS_PER_DECODE = 4  # further threads would wait for photos
_MAX_TIGHT_LIMIT = 2048 * MIB  # from here on, the margins of the estimates cover what the allocator retains
ROW_BUFFER_FRACTION = 0.1  # of the limit: the tile rows of a scanline format, and those that are being encoded
_REGISTRATION_WORKER_BYTES, _MIN_REGISTRATION_CACHE_BYTES = 30 * MIB, 100 * MIB  # SIFT borrows from the cache
_MIN_RENDERING_CACHE_BYTES = 24 * MIB
_PENDING_PIXEL_COUNT = 10e6  # per worker: rendered tiles, strips and the encoder's copies
_FILL_BYTES, _FILL_FRACTION = 150 * MIB, 1 / 8
_SAMPLE_BYTES_BY_DEPTH = {"8": 1, "16": 2, "float": 4}
_MAX_SAMPLE_BYTES = 4  # assumed while it limits nothing, which avoids decoding a photo to find its depth
_SCHEDULE_BYTES_PER_PIXEL = 0.005  # for the list of tiles and their layers


class MemoryDemand(Record):
    """The estimated memory of a stage, in bytes."""

    worker_bytes: float  # for each thread
    min_cache_bytes: float
    decoder_bytes: float = 0  # for each concurrent decode: its temporary arrays
    photo_bytes: float = 0  # and its result, which displaces decoded photos from the cache, but not previews
    preview_bytes: float = 0
    fixed_bytes: float = PROGRAM_BYTES
    buffer_fraction: float = 0.0  # of the limit

    @property
    def required_bytes(self) -> float:
        """The smallest limit, at which one thread runs."""
        return self.estimate_peak_bytes(1, 1, self.min_cache_bytes) / (1 - self.buffer_fraction)

    def estimate_peak_bytes(self, worker_count: int, decode_count: int, cache_bytes: float) -> float:
        retained_bytes = min(
            cache_bytes, self.preview_bytes + cache_bytes / 2
        )  # also prefetched photos and seam images
        pixel_bytes = max(cache_bytes, retained_bytes + decode_count * self.photo_bytes)
        return self.fixed_bytes + worker_count * self.worker_bytes + decode_count * self.decoder_bytes + pixel_bytes


def check_photo_sizes(photos: Sequence[Photo], options: Options) -> None:
    """Raise `PanoweaveError` if `photos` cannot be registered and rendered within the limit. Decodes at most one."""

    def compute_required_bytes(sample_bytes: int) -> float:
        demands = _estimate_registration(photo, sample_bytes), _estimate_rendering(photos, sample_bytes, options)
        return max(demand.required_bytes for demand in demands)

    if not photos:
        return
    photo = _find_largest_photo(photos)
    if not _is_default_limit(options) and compute_required_bytes(_MAX_SAMPLE_BYTES) > options.memory_bytes:
        can_decode = _estimate_registration(photo, 1).required_bytes <= options.memory_bytes
        _check_limit(compute_required_bytes(_read_sample_bytes(photo) if can_decode else 1), options)


@contextmanager
def limit_registration(photos: Sequence[Photo], options: Options, executor: Executor) -> Iterator[Executor]:
    """Yield an executor that registers `photos` within the limit."""
    if not photos:
        yield executor
        return
    photo = _find_largest_photo(photos)
    demand = _estimate_registration(photo, _MAX_SAMPLE_BYTES)
    if (
        demand.estimate_peak_bytes(executor.worker_count, 0, CACHE_FRACTION * options.memory_bytes)
        > options.memory_bytes
    ):
        demand = _estimate_registration(photo, _read_sample_bytes(photo))
    with (
        _apply_limit(demand, options, executor) as limited_executor,
        executor.cache.limit_transient_entries(sum(map(estimate_preview_bytes, photos))),
    ):
        yield limited_executor


def limit_composition(
    photos: Sequence[Photo], options: Options, executor: Executor
) -> AbstractContextManager[Executor]:
    """Return a context with an executor that solves the gains and seams of `photos` within the limit."""
    demand = _estimate_rendering(photos, _read_sample_bytes(_find_largest_photo(photos)), options)
    return _apply_limit(demand, options, executor)


def limit_rendering(
    alignment: Alignment, size: Size, encoder_bytes_per_pixel: int, options: Options, executor: Executor
) -> AbstractContextManager[Executor]:
    """Return a context with an executor that writes an image of `size` within the limit, or raise `PanoweaveError`."""
    sample_bytes = _read_sample_bytes(_find_largest_photo(alignment.photos))
    exposure_count = max(map(len, alignment.brackets), default=0)
    demand = _estimate_rendering(alignment.photos, sample_bytes, options, size[0], exposure_count)
    image_bytes = math.prod(size) * (encoder_bytes_per_pixel + _SCHEDULE_BYTES_PER_PIXEL)
    demand = replace(demand, fixed_bytes=demand.fixed_bytes + image_bytes)
    remedy = ", reduce --width, or write a .jpg or .tif file, which is streamed" if encoder_bytes_per_pixel else ""
    if not _is_default_limit(options) or image_bytes > options.memory_bytes:
        _check_limit(demand.required_bytes, options, remedy)
    elif demand.required_bytes > options.memory_bytes:
        logger.warning(
            "This job exceeds the default --memory: it needs %d MiB on one thread.", demand.required_bytes / MIB
        )
    return _apply_limit(demand, options, executor)


def _is_default_limit(options: Options) -> bool:
    """Return whether the limit has its default value, which large photos exceed with a warning instead of an error."""
    return options.memory == Options().memory


def _check_limit(required_bytes: float, options: Options, remedy: str = "") -> None:
    if required_bytes > options.memory_bytes:
        required_mib = 32 * math.ceil(required_bytes / (32 * MIB))
        raise PanoweaveError(
            f"This job requires {required_mib:,} MiB of memory, and the limit is {options.memory_bytes >> 20:,} MiB. "
            f"Use --memory {required_mib}M{remedy}."
        )


def _apply_limit(demand: MemoryDemand, options: Options, executor: Executor) -> AbstractContextManager[Executor]:
    """Give the cache its usual share, or what one thread leaves, and run as many threads as fit beside it."""
    available_bytes = options.memory_bytes * (1 - demand.buffer_fraction)
    cache_bytes = max(CACHE_FRACTION * options.memory_bytes, demand.min_cache_bytes)
    while cache_bytes > demand.min_cache_bytes and demand.estimate_peak_bytes(1, 1, cache_bytes) > available_bytes:
        cache_bytes = max(0.9 * cache_bytes, demand.min_cache_bytes)

    def compute_spare_bytes(worker_count: int, decode_count: int) -> float:
        return available_bytes - demand.estimate_peak_bytes(worker_count, decode_count, cache_bytes)

    counts = range(executor.worker_count, 0, -1)
    worker_count = next((n for n in counts if compute_spare_bytes(n, math.ceil(n / _MAX_WORKERS_PER_DECODE)) >= 0), 1)
    decode_count = next((n for n in range(worker_count, 0, -1) if compute_spare_bytes(worker_count, n) >= 0), 1)
    spare_bytes = compute_spare_bytes(worker_count, decode_count)
    is_tight = (
        spare_bytes < (executor.worker_count + 1) * MAX_RETAINED_BYTES and options.memory_bytes < _MAX_TIGHT_LIMIT
    )
    logger.debug(
        "worker_count=%d decode_count=%d cache_bytes=%d is_tight=%s demand=%s",
        worker_count,
        decode_count,
        cache_bytes,
        is_tight,
        demand,
    )
    return restrict_executor(executor, worker_count, decode_count, int(cache_bytes), is_tight)


def _estimate_registration(photo: Photo, sample_bytes: int) -> MemoryDemand:
    # A JPEG is decoded at a reduced scale once its preview is at most a quarter of its width.
    pixel_count = min(math.prod(photo.size), 4 * MAX_PREVIEW_PIXEL_COUNT if _is_jpeg(photo) else math.inf)
    decoding_bytes = pixel_count * _count_channels(photo) * sample_bytes * (1 + _count_decoder_copies(photo))
    return MemoryDemand(max(_REGISTRATION_WORKER_BYTES, decoding_bytes), _MIN_REGISTRATION_CACHE_BYTES)


def _estimate_rendering(
    photos: Sequence[Photo], stored_sample_bytes: int, options: Options, width: int = 0, exposure_count: int = 0
) -> MemoryDemand:
    """`exposure_count` is the size of the largest bracket, whose photos are decoded together."""
    photo = _find_largest_photo(photos)
    channel_count = _count_channels(photo)
    sample_bytes = _SAMPLE_BYTES_BY_DEPTH.get(options.depth, stored_sample_bytes)
    sample_count = math.prod(photo.size) * channel_count
    copy_count = _count_decoder_copies(photo) + max(exposure_count, sample_bytes != stored_sample_bytes)
    # A strip has at least 16 rows, so it grows with the width of a very wide image.
    pending_bytes = _PENDING_PIXEL_COUNT * max(1, width / 65536) * channel_count * sample_bytes
    is_filled = options.fill != "none"
    return MemoryDemand(
        worker_bytes=pending_bytes,
        decoder_bytes=copy_count * sample_count * stored_sample_bytes,
        min_cache_bytes=_MIN_RENDERING_CACHE_BYTES,
        photo_bytes=sample_count * sample_bytes,
        preview_bytes=len(photos) * estimate_preview_bytes(photo),
        fixed_bytes=PROGRAM_BYTES + _FILL_BYTES * is_filled,
        buffer_fraction=ROW_BUFFER_FRACTION + _FILL_FRACTION * is_filled,
    )


def _find_largest_photo(photos: Sequence[Photo]) -> Photo:
    return max(photos, key=lambda photo: math.prod(photo.size))


def _is_jpeg(photo: Photo) -> bool:
    return photo.path is not None and photo.path.suffix.lower() in (".jpg", ".jpeg")


def _count_decoder_copies(photo: Photo) -> int:
    """Return the size of a decoder's temporary arrays, as a multiple of the decoded photo."""
    return 3 if photo.white_balance else 1 if _is_jpeg(photo) or not photo.path else 2


def _count_channels(photo: Photo) -> int:
    return 1 if photo.is_gray else 3


def _read_sample_bytes(photo: Photo) -> int:
    if not _is_jpeg(photo):
        with suppress(PanoweaveError):  # raised again when the photo is used
            return get_thumbnail(photo).pixels.itemsize
    return 1
