"""Settings of the whole process, which `serve` may choose and an embedded server may not."""

import ctypes
import gc

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_process() -> None:
    """Call it once the server is up."""
    # By default glibc maps and unmaps each 2 MiB chunk's buffers, and they fault in every time.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
    gc.freeze()  # The modules live for good, so the collector need not walk them.
