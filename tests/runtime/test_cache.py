"""Tests of the pixel cache's memory budget and eviction policy."""

import threading
import weakref

import numpy as np

from panoweave.runtime.cache import CacheKey, PixelCache

MEGABYTE = 1 << 20


class Owner:
    pass


def allocate_megabyte():
    return np.empty(MEGABYTE, np.uint8)


def test_deleting_owner_releases_recomputed_entries():
    cache, owner = PixelCache(10 * MEGABYTE), Owner()
    for index in list(range(20)) * 2:
        cache.get_or_create(owner, CacheKey("block", index), allocate_megabyte)
    assert cache.used_bytes == 9 * MEGABYTE
    del owner
    assert cache.used_bytes == 0


def test_oversized_traversal_preserves_persistent_entries():
    cache, owners = PixelCache(100 * MEGABYTE), [Owner() for _ in range(50)]
    with cache.limit_transient_entries(200 * MEGABYTE):
        persistent_entries = [cache.get_or_create(owner, CacheKey("thumbnail"), allocate_megabyte) for owner in owners]
        for owner in owners:
            for index in range(3):
                cache.get_or_create(owner, CacheKey("block", index, transient=True), allocate_megabyte)
        assert cache.used_bytes <= 70 * MEGABYTE
    assert cache.used_bytes == 50 * MEGABYTE
    assert all(
        cache.get_or_create(owner, CacheKey("thumbnail"), allocate_megabyte) is entry
        for owner, entry in zip(owners, persistent_entries, strict=True)
    )


def test_live_owner_does_not_keep_cache_alive():
    cache, owner = PixelCache(), Owner()
    entry = weakref.ref(cache.get_or_create(owner, CacheKey("block"), allocate_megabyte))
    del cache
    assert entry() is None


def test_reservations_evict_entries_and_wait_for_each_other():
    cache, owner, is_entered = PixelCache(10_000_000), threading.Event(), threading.Event()
    for index in range(9):
        cache.get_or_create(owner, CacheKey("array", index), lambda: np.zeros(1_000_000, np.uint8))

    def enter_reservation():
        with cache.reserve_bytes(20_000_000):
            is_entered.set()

    with cache.reserve_bytes(4_500_000):
        assert cache.used_bytes == 5_000_000
        threading.Thread(target=enter_reservation).start()
        assert not is_entered.wait(0.05)
    assert is_entered.wait(60)
