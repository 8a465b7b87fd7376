"""Allocator settings. They apply to the whole process and cannot be read back."""

import ctypes
import platform


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again.

    That costs a fifth to a third of a step on a CPU.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for setting, size in [(trim_threshold, 1 << 30), (mmap_threshold, 1 << 27)]:
            ctypes.CDLL(None).mallopt(setting, size)
