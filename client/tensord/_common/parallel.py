"""Spreads large copies and page faults over a few threads: one core does not fill the bus."""

import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from tensord._common import kernels
from tensord._common.dtypes import Array
from tensord._common.mapping import MADV_POPULATE_WRITE, libc
from tensord._common.threads import ElasticThreads

_MAX_THREADS = 4
_MAX_CODING_THREADS = 8  # Past so many, they mostly wait for the GIL.
_THREAD_BYTES = 4 << 20  # A thread must have this much to do to be worth waking.
_STREAM_BYTES = 16 << 20  # So much would not stay in the cache anyway.

_threads = ElasticThreads("tensord-copy")
os.register_at_fork(after_in_child=_threads.forget)


def threads_for(nbytes: int, most: int = _MAX_THREADS) -> int:
    if nbytes < 2 * _THREAD_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(most, cores or 1, nbytes // _THREAD_BYTES)


def threads_for_coding(nbytes: int) -> int:
    """Returns how many threads suit work that the cores limit, and not the memory bus."""
    return threads_for(nbytes, _MAX_CODING_THREADS)


def copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies each pair's second array to its first, which has the same shape."""
    nbytes = sum([target.nbytes for target, _ in pairs])
    count, jobs = threads_for(nbytes), list[Callable[[], object]]()
    others = pairs  # The jobs have bare addresses, so `pairs` must keep their arrays alive.
    if kernels.best and nbytes >= _STREAM_BYTES:
        others, jobs = _streamed(pairs)
    for target, source in others:
        parts = min(threads_for(target.nbytes), len(target)) if target.ndim and count > 1 else 1
        if parts < 2:
            jobs.append(partial(np.copyto, target, source))
        else:
            halves = zip(np.array_split(target, parts), np.array_split(source, parts), strict=True)
            jobs += (partial(np.copyto, *half) for half in halves)
    run_all(jobs, count)


def _streamed(
    pairs: Sequence[tuple[Array, Array]],
) -> tuple[list[tuple[Array, Array]], list[Callable[[], object]]]:
    """Returns the pairs that need NumPy, and jobs of equal size that copy the others' bytes.

    Those pass the cache by, which the C library does only for far larger arrays than most tensors.
    """
    others, batches, room = [], list[list[tuple[int, int, int]]](), 0
    for target, source in pairs:
        is_packed = target.ndim and target.flags.carray and source.flags.c_contiguous
        if not is_packed or (target.dtype, target.shape) != (source.dtype, source.shape):
            others.append((target, source))
            continue
        to, start, left = kernels.address_of(target), kernels.address_of(source), target.nbytes
        if abs(to - start) < left:  # They overlap.
            others.append((target, source))
            continue
        while left:
            if not room:
                batches.append([])
            length = min(left, room := room or _THREAD_BYTES)
            batches[-1].append((to, start, length))
            to, start, left, room = to + length, start + length, left - length, room - length
    return others, [partial(kernels.copy, batch) for batch in batches]


@contextmanager
def faulting_in(buffers: Sequence[Array]) -> Iterator[None]:
    """Has another thread get the pages of new flat arrays, ahead of the one that will fill them."""
    buffers = [buffer for buffer in buffers if buffer.nbytes >= _THREAD_BYTES]
    is_over = False

    def populate() -> None:
        for buffer in buffers:
            start = buffer.ctypes.data
            for at in range(start - start % mmap.PAGESIZE, start + buffer.nbytes, _THREAD_BYTES):
                if is_over:
                    return
                length = min(_THREAD_BYTES, start + buffer.nbytes - at)
                libc.madvise(at, length, MADV_POPULATE_WRITE)  # It changes no byte, and may fail.

    if threads_for(sum(buffer.nbytes for buffer in buffers)) > 1:
        with suppress(RuntimeError):
            _threads.submit(populate)
    try:
        yield
    finally:
        is_over = True


def run_all(jobs: Sequence[Callable[[], object]], threads: int) -> None:
    """Runs the jobs on so many threads, this one among them.

    However it ends, Ctrl-C included, no job runs afterwards: its memory may be freed next.
    """
    if threads < 2:
        for job in jobs:
            job()
        return
    waiting = list(reversed(jobs))
    busy = [threading.Lock() for _ in range(threads - 1)]
    errors: list[BaseException] = []

    def work() -> None:
        for job in _drain(waiting):
            job()

    def help_out(lock: threading.Lock) -> None:
        with lock:
            try:
                work()
            except BaseException as error:
                errors.append(error)

    try:
        with suppress(RuntimeError):  # With no thread to be had, this one does it all.
            for lock in busy:
                _threads.submit(help_out, lock)
        work()
    finally:
        while busy:
            try:
                waiting.clear()  # A helper that has yet to start will find nothing to do.
                with busy[-1]:
                    busy.pop()
            except BaseException as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _drain(waiting: list[Callable[[], object]]) -> Iterator[Callable[[], object]]:
    while True:
        try:
            yield waiting.pop()
        except IndexError:
            return
