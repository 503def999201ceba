"""Tuning glibc's malloc: the server returns freed memory to the OS, and training retains it."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # mallopt's parameters
MIN_MMAP_BYTES = 2 << 20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def enable_malloc_trimming() -> None:
    """Release free heap memory to the OS, and allocate large blocks with mmap from now on.

    Otherwise concurrent upload buffers fragment the heap, and resident memory keeps growing.
    """
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, MIN_MMAP_BYTES)
        # Setting M_MMAP_THRESHOLD disables dynamic adjustment, which would leave this at 128 KiB.
        _glibc.mallopt(M_TRIM_THRESHOLD, 16 * MIN_MMAP_BYTES)
        _glibc.malloc_trim(0)


def disable_malloc_trimming() -> None:
    """Retain freed memory, so that each training step's large tensors cause no new page faults."""
    if _glibc:
        _glibc.mallopt(M_MMAP_MAX, 0)
        _glibc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
