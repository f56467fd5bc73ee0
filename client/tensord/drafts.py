"""One writer's part in building a version of a set. `Store.draft` makes one."""

from __future__ import annotations

import logging
import math
import mmap
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from tensord._common import dtypes
from tensord._common.dtypes import Array
from tensord._convert import ties
from tensord._convert.shards import Shard, is_dtensor
from tensord._parts import Batch, Batcher, least_bytes
from tensord._requests import Lod, Pairs, build, by_key, pairs_of
from tensord._shared.regions import stop_filling
from tensord._transport.leases import Lease, cause_of
from tensord._transport.lingering import linger
from tensord._transport.link import Link
from tensord.errors import Conflict, InvalidArgument, TensordError
from tensord.expressions import integers
from tensord.limits import INLINE_BYTES
from tensord.v1 import local_pb2
from tensord.v1 import version_service_pb2 as pb

__all__ = ["Draft", "Shard"]

log = logging.getLogger("tensord")


class Draft:
    """Use it in a `with` block, or call `begin` and then `finish` or `abort`.

    A call that fails ends the draft for every writer. Threads may put at the same time.
    """

    def __init__(
        self, link: Link, request: pb.BeginDraftRequest, lod: Mapping[str, Lod], *, wait: bool
    ) -> None:
        self.prefix = request.set.prefix.removesuffix("/")
        self.attrs = dict(request.set.attrs)  # More may be added until it is finished.
        self.wait = wait
        self.revision: int | None = None  # Once this writer knows it to be committed.
        self._link = link
        self._request = request
        self._lod = lod
        self._dtype = dtypes.from_code(request.dtype) if request.dtype else None
        self._lease: Lease | None = None
        self._failure: BaseException | None = None
        self._is_over = False
        self._keys: set[str] = set()  # Those of `lod` that have been put.
        self._mapped: list[Array] = []
        self._unsent: list[tuple[str, Array]] = []

    def __repr__(self) -> str:
        request = self._request
        return f"<tensord.Draft of {self.prefix!r}, rank {request.rank} of {request.writers}>"

    def __enter__(self) -> Self:
        return self.begin()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.abort(cause_of(error))
        elif self._failure is not None or not self._is_over:
            self.finish()

    def begin(self) -> Self:
        """Joins the draft, unless it has already."""
        if self._failure is not None:
            raise self._failure
        if self._is_over:
            raise InvalidArgument(f"this draft of {self.prefix!r} is over; begin another")
        if self._lease is None:
            self._lease = Lease(self._link)
            with self._failing():
                self._lease.obtain(self._join, lambda grant: grant)
        return self

    def _join(self, lease: pb.LeaseRequest) -> pb.Lease:
        self._request.lease.CopyFrom(lease)
        if self._request.writers > 1:
            self._request.process_age_seconds = _process_age_s()
        self._request.client_age_seconds = time.monotonic() - self._link.since
        grant: pb.Lease = self._link.call("BeginDraft", self._request)
        return grant

    def put(
        self,
        key: str,
        value: Any,
        *,
        offset: Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        lod: Lod | None = None,
    ) -> None:
        """Stores a tensor, this rank's part of a DTensor, or the box at `offset` in a `shape`.

        The value may be changed as soon as this returns.
        """
        with self._calling() as lease:
            if offset is not None or shape is not None:
                if offset is None or shape is None or is_dtensor(value):
                    raise InvalidArgument(
                        f"{key!r:.200}: a box needs both offset and shape, and a DTensor neither"
                    )
                value = Shard(value, offset, shape)
            self._put(lease, [(key, value)], self._lod if lod is None else {key: lod}, steady=False)

    def put_all(self, pairs: Pairs) -> None:
        """`put` for a mapping or for pairs, in far fewer calls. A box is a `Shard`.

        It is done with each value of an iterator before it asks for the next.
        """
        with self._calling() as lease:
            self._put(lease, pairs, self._lod, steady=ties.is_steady(pairs))

    def _put(self, lease: bytes, pairs: Pairs, lod: Mapping[str, Lod], *, steady: bool) -> None:
        batcher = Batcher(lease, self._request.rank, self._dtype, steady=steady)
        announces = self._request.writers == 1 and isinstance(pairs, dict | list | tuple)
        for key, value in pairs_of(pairs):
            for batch in batcher.add(key, value, lod.get(key)):
                if announces:
                    batch.request.coming_bytes = least_bytes(pairs_of(pairs), self._dtype)
                    announces = False
                self._send([batch])
            if key in self._lod:
                self._keys.add(key)
            del value  # A generator may free it to make the next.
        self._send(batcher.rest())

    def _send(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self._link.call("PutDraft", batch.request, batch.upload.streamed)

    def empty(
        self, key: str, shape: int | Sequence[int], dtype: object, *, framework: str = "numpy"
    ) -> Any:
        """Zeros to fill in place before the draft is finished. Later writes change nothing stored.

        On the server's host they lie in its memory, unless they are small or belong on a GPU.
        """
        with self._calling() as lease:
            kind, dims = dtypes.parse_dtype(dtype), integers(shape, "a dimension")
            if kind.is_string or min(dims, default=0) < 0 or framework not in ("numpy", "torch"):
                raise InvalidArgument(
                    f'{key!r:.200}: empty() makes numbers of a fixed shape, for "numpy" or "torch"'
                )
            request = build(local_pb2.MapDraftRequest, lease=lease, key=key, shape=dims)
            request.dtype = kind.code
            if (array := self._map(request, kind)) is not None:
                self._mapped.append(array)
            else:
                self._unsent.append((key, array := np.zeros(dims, kind.numpy)))
            if framework == "numpy":
                return array
            from tensord._convert import torch_arrays

            return torch_arrays.from_numpy(array)

    def _map(self, request: local_pb2.MapDraftRequest, dtype: dtypes.DType) -> Array | None:
        needs_more = request.key in self._lod or (
            dtype.kind == "f" and self._dtype not in (None, dtype)
        )
        nbytes = np.prod(request.shape, dtype=float) * dtype.itemsize
        if needs_more or nbytes < INLINE_BYTES or self._link.transport().name != "local":
            return None
        return next(iter(self._link.download("MapDraft", request, "fill").arrays), None)

    def finish(self) -> int | None:
        """Says that this writer is done. With `wait`, it returns the committed revision."""
        with self._calling() as lease:
            self._put(lease, self._unsent, self._lod, steady=True)
            if self._request.writers == 1 and (strays := self._lod.keys() - self._keys):
                raise InvalidArgument(f"lod has the key {min(strays)!r}, which the mapping lacks")
            self._stop_filling()
            attrs = by_key(self.attrs, "attrs")
            request = build(pb.FinishDraftRequest, lease=lease, no_wait=not self.wait, attrs=attrs)
            self.revision = self._link.call("FinishDraft", request).revision or None
        if self.revision is None:
            self._is_over, held, self._lease = True, self._lease, None
            assert held is not None
            linger(self._link, partial(_await_commit, self._link, held))
        self.abort("it has finished")
        return self.revision

    def abort(self, cause: str = "it has aborted") -> None:
        """Ends the draft for every writer, unless this one has finished. It never fails."""
        self._is_over = True
        try:
            self._stop_filling()
        finally:
            if self._lease is not None:
                self._lease.end(cause)

    def _stop_filling(self) -> None:
        for array in (*self._mapped, *(array for _, array in self._unsent)):
            if isinstance(array.base, mmap.mmap):
                stop_filling(array.base)
            array.setflags(write=False)
        self._mapped, self._unsent = [], []

    @contextmanager
    def _calling(self) -> Iterator[bytes]:
        self.begin()
        assert self._lease is not None
        with self._failing():
            yield self._lease.id

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(self.note_failure(error))
            raise

    def note_failure(self, error: BaseException) -> str:
        """Records an error, so that the draft is never committed. Returns its cause for `abort`."""
        if not self._is_over:
            self._failure = self._failure or _detached(error)
        return cause_of(error)


def _detached(error: BaseException) -> BaseException:
    """Copies an error without its traceback, which would keep the caller's values alive."""
    if isinstance(error, TensordError):
        return type(error)(str(error))
    return Conflict(f"the draft has ended, because {cause_of(error)}")


def _await_commit(link: Link, lease: Lease) -> None:
    try:
        link.call("FinishDraft", pb.FinishDraftRequest(lease=lease.id))
    except TensordError as error:
        log.warning("a draft that was left with wait=False has failed: %s", error)
    finally:
        lease.end("it has finished")


def _process_age_s() -> float:
    """Returns how long ago this process started, or infinity where the system does not say."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return math.inf
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
