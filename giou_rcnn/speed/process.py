"""Settings that apply to the whole process."""

import ctypes
import platform

M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def tune_process() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor to the kernel, and the next one faults in page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MXFAST, 0)  # small freed blocks that never merge keep the large ones apart
