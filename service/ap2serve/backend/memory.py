"""Giving freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Opening a graph copies its weights several times, and glibc would keep all of that for reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
