"""Decides when glibc keeps freed memory for the next batch, and when it gives it back."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT = 32 * 2**20  # the most that glibc would choose by itself


def keep_freed_memory() -> None:
    """By default glibc frees an image's buffers to the kernel, and the next faults them in."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)


def release_freed_memory() -> None:
    with suppress(AttributeError):  # only glibc has malloc_trim, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)


def use_one_heap() -> None:
    """By default glibc gives each thread a heap, and each would keep its own freed buffers."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
