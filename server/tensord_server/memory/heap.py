"""The process's own heap, which keeps freed memory until it is told to give it back."""

import pyarrow as pa

from tensord._common.mapping import libc


def trim_heap() -> None:
    pa.default_memory_pool().release_unused()
    if trim := getattr(libc, "malloc_trim", None):
        trim(0)
