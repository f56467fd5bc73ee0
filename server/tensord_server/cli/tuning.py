"""Settings of the whole process, which `serve` may choose and an embedded server may not."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def before_boot() -> None:
    # By default glibc maps and unmaps each 2 MiB chunk's buffers, and they fault in every time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 1)  # Each thread's own arena would keep its peak for good.
    # Each local connection is a descriptor, and so is each page of a GPU while it is exported.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A call waits this long for the GIL, several times over, while another thread is busy.
    sys.setswitchinterval(0.001)
    gc.disable()  # A restore makes millions of objects and no garbage.


def after_boot() -> None:
    gc.freeze()  # Later collections pass over what exists now. A holder is freed by its count.
    gc.enable()
