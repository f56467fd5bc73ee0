"""A queue that brings samples from many producers to many consumers. `Store.queue` gives one."""

from __future__ import annotations

import json
import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from types import TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from tensord import _items
from tensord._common import lods
from tensord._common.dtypes import Array
from tensord._convert import values
from tensord._convert.payloads import Ragged
from tensord._requests import build
from tensord._transport.base import Delivery
from tensord._transport.leases import Lease, cause_of
from tensord._transport.link import Link
from tensord.errors import InvalidArgument, Timeout
from tensord.results import QueueStats
from tensord.v1 import queue_service_pb2 as pb
from tensord.v1.version_service_pb2 import Lease as Grant
from tensord.v1.version_service_pb2 import LeaseRequest

__all__ = ["Batch", "Queue"]

_HOPS = 3  # A queue may move while it is looked for.


def open_queue(link: Link, name: str, capacity: int | None, producer: str | None) -> Queue:
    request = build(pb.OpenQueueRequest, name=name, capacity=capacity)
    link, reply = _at_home(link, "OpenQueue", request)
    return Queue(link, name.removesuffix("/"), reply.capacity, producer)


def delete_queue(link: Link, name: str) -> None:
    _at_home(link, "DeleteQueue", build(pb.DeleteQueueRequest, name=name))


def stats_of(link: Link, name: str = "") -> list[QueueStats]:
    names = [field.name for field in fields(QueueStats)][:-1]
    return [
        QueueStats(
            *(getattr(found, name) for name in names),
            producers=dict(sorted(found.producers.items(), key=lambda pair: pair[1])),  # type: ignore[misc]
        )
        for found in link.call("Queues", pb.QueuesRequest(name=name)).queues
    ]


def _at_home(own: Link, method: str, request: Any) -> tuple[Link, Any]:
    """Makes a call on the server that has the queue. Returns the link to that, and the reply."""
    link = own
    for _ in range(_HOPS):
        if not (reply := link.call(method, request)).home:
            return link, reply
        link = own.beside(reply.home)
    raise InvalidArgument(f"the servers disagree on which has the queue {request.name!r}")


class Queue:
    """It is thread-safe, can be pickled, and lasts as long as its store."""

    def __init__(self, link: Link, name: str, capacity: int, producer: str | None) -> None:
        if not isinstance(producer, str | None):
            raise InvalidArgument(f"producer must be a str, not {producer!r:.80}")
        self.name = name
        self._link = link
        self._capacity = capacity
        self._producer = producer

    def __repr__(self) -> str:
        return f"<tensord.Queue {self.name!r} on {self._link.options.address}>"

    def put(
        self,
        item: Mapping[str, Any],
        *,
        id: str | None = None,
        step: int | None = None,
        attrs: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Adds an item, after a wait if the queue is full. Returns False if its id is known.

        `step` is that of the policy which made it. The values may be changed once this returns.
        """
        given = _items.item_of(item, secrets.token_hex(16) if id is None else id, step, attrs)
        return bool(self._put([given], timeout))

    def put_many(
        self,
        items: Iterable[Mapping[str, Any]],
        *,
        ids: Sequence[str] | None = None,
        step: int | Sequence[int | None] | None = None,
        attrs: Mapping[str, str] | Sequence[Mapping[str, str] | None] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Does `put` for each item, in few calls. Returns how many had new ids.

        `step` and `attrs` are one for all items, or a list with one for each.
        """
        if isinstance(items, Mapping) or not isinstance(items, Iterable) or isinstance(ids, str):
            raise InvalidArgument("put_many takes a list of items, and a list of their ids")
        items, stem = list(items), secrets.token_hex(12)
        columns: list[Sequence[Any]] = [
            [f"{stem}-{number}" for number in range(len(items))] if ids is None else ids,
            step if isinstance(step, Sequence) or np.ndim(step) else [step] * len(items),  # type: ignore[arg-type, list-item]
            attrs if isinstance(attrs, list | tuple) else [attrs] * len(items),
        ]
        if any(len(column) != len(items) for column in columns):
            raise InvalidArgument(
                f"ids, steps and attrs need one entry for each of {len(items)} items"
            )
        given = list(map(_items.item_of, items, *columns))
        _items.check_alike(given)
        firsts = {item.id: item for item in reversed(given)}
        return self._put([item for item in given if firsts[item.id] is item], timeout)

    def _put(self, items: Sequence[_items.Item], timeout: float | None) -> int:
        deadline, added, count = _deadline(timeout), 0, len(items)
        producer, most = self._producer or f"{socket.gethostname()}:{os.getpid()}", self._capacity
        while items:
            request = build(pb.PutItemsRequest, name=self.name, producer=producer)
            some = _items.first_request(items, most)
            reply = self._link.call("PutItems", request, _items.add_items(request, some))
            if reply.added:
                items, added, most = items[len(some) :], added + len(some), self._capacity
            elif known := set(reply.known):
                items = [item for at, item in enumerate(items) if at not in known]
            elif reply.room:
                most = reply.room
            else:
                try:
                    self._wait(0, deadline)
                except Timeout as error:
                    done = f" The first {count - len(items)} of these are there." * (
                        len(items) < count
                    )
                    raise Timeout(f"{error}{done}") from None
        return added

    def take(
        self,
        count: int,
        *,
        min_step: int | None = None,
        timeout: float | None = None,
        framework: str = "numpy",
        aside: bool = False,
    ) -> Batch:
        """Waits for so many items, and leases the oldest to this consumer alone.

        The items with a step below `min_step` are dropped. With `aside`, it takes from those that
        have been set aside.
        """
        if framework not in ("numpy", "torch", "jax"):
            raise InvalidArgument(
                f"{framework!r} is no framework of a batch; use numpy, torch or jax"
            )
        request = build(pb.TakeItemsRequest, name=self.name, count=count, aside=aside)
        if min_step is not None:
            is_negative = isinstance(min_step, int | np.integer) and min_step < 0
            request.MergeFrom(build(pb.TakeItemsRequest, min_step=0 if is_negative else min_step))

        def ask(lease: LeaseRequest) -> tuple[Delivery, pb.TakenItems]:
            request.lease.CopyFrom(lease)
            delivery = self._link.download("TakeItems", request, "read")
            return delivery, pb.TakenItems.FromString(delivery.first.note)

        deadline = _deadline(timeout)
        while True:
            lease = Lease(self._link)
            delivery, taken = lease.obtain(
                ask, lambda x: x[1].lease if x[1].runs else Grant(is_held=True)
            )
            if taken.runs:
                return Batch(self._link, self.name, lease, delivery, taken, framework)
            lease.forget()
            self._wait(count, deadline, aside=aside)

    def _wait(self, count: int, deadline: float | None, *, aside: bool = False) -> None:
        left_s = None if deadline is None else max(0.0, deadline - time.monotonic())
        request = pb.WaitQueueRequest(
            name=self.name, count=count, aside=aside, timeout_seconds=left_s
        )
        self._link.call("WaitQueue", request)

    def stats(self) -> QueueStats:
        return stats_of(self._link, self.name)[0]

    def delete(self) -> None:
        """Deletes the queue with all of its items."""
        delete_queue(self._link, self.name)


def _deadline(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgument(f"timeout must be 0 or more seconds, not {timeout!r:.80}")
    return None if timeout is None else time.monotonic() + timeout


class Batch:
    """Some items of a queue. Use it in a `with` block, or call `ack` or `release`.

    `batch[key]` has all items' values, joined on the first axis. The values stay valid afterwards.
    """

    def __init__(
        self,
        link: Link,
        name: str,
        lease: Lease,
        delivery: Delivery,
        taken: pb.TakenItems,
        framework: str,
    ) -> None:
        self.ids = [id for run in taken.runs for id in run.ids[:]]
        self.steps = [None if n < 0 else n for run in taken.runs for n in run.steps[:]]
        self._link = link
        self._name = name
        self._lease: Lease | None = lease
        self._is_acknowledged = False
        self._delivery = delivery
        self._taken = taken
        self._framework = framework
        self._columns = {key: column for column, key in enumerate(taken.keys)}
        self._joined: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<tensord.Batch of {len(self)} items of {self._name!r}>"

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, key: object) -> bool:
        return key in self._columns

    __iter__ = None  # It could mean the keys or the items.

    def keys(self) -> KeysView[str]:
        return self._columns.keys()

    def __getitem__(self, key: str) -> Any:
        if key not in self._joined:
            parts = self._parts(key)
            array = parts[0] if len(parts) == 1 else np.concatenate(parts)
            self._joined[key] = self._converted(key, array)
        return self._joined[key]

    @cached_property
    def attrs(self) -> list[dict[str, str]]:
        return [json.loads(text or "{}") for run in self._taken.runs for text in run.attrs]

    @cached_property
    def lod(self) -> dict[str, list[list[int]]]:
        """For each ragged key, the offsets of all items' sequences in `batch[key]`."""
        joined = {key: lods.join(self._lods(key)) for key in self._columns}
        return {key: [level.tolist() for level in lod] for key, lod in joined.items() if lod}

    def offsets(self, key: str) -> list[int]:
        """Returns where each item begins in `batch[key]`, or among its sequences, and the end."""
        return [0, *np.cumsum([n for lengths in self._lengths(key) for n in lengths]).tolist()]

    def items(self) -> Iterator[dict[str, Any]]:
        """Yields each item as it was put. A ragged value is a `Ragged`."""
        columns = [self._each(key) for key in self._columns]
        return (dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True))

    def _each(self, key: str) -> Iterator[Any]:
        is_scalar = key in self._taken.scalars
        for array, lod, lengths in zip(
            self._parts(key), self._lods(key), self._lengths(key), strict=True
        ):
            end = 0
            for length in lengths:
                own, rows = lods.cut(lod, end, end := end + length)
                value = self._converted(key, array[rows].reshape(()) if is_scalar else array[rows])
                yield Ragged(value, own) if own else value

    def _parts(self, key: str) -> list[Array]:
        if key not in self._columns:
            raise KeyError(f"the items have no key {key!r}; they have {list(self._columns)}")
        which, delivery = slice(self._columns[key], None, len(self._columns)), self._delivery
        pairs = zip(delivery.items[which], delivery.arrays[which], strict=True)
        return [values.convert(item, array, "numpy", False) for item, array in pairs]  # type: ignore[arg-type]

    def _lods(self, key: str) -> list[list[Array]]:
        items = self._delivery.items[self._columns[key] :: len(self._columns)]
        return [[np.array(level.offsets[:], np.int64) for level in item.lod] for item in items]

    def _lengths(self, key: str) -> list[list[int]]:
        column, runs = self._columns[key], self._taken.runs
        return [x.lengths[column * len(x.ids) : (column + 1) * len(x.ids)] for x in runs]

    def _converted(self, key: str, array: Array) -> Any:
        if self._framework == "numpy" or array.dtype == object:
            array.setflags(write=False)
            return array
        return values.from_read_only(key, array, self._framework)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self.release(cause_of(error))
        elif self._lease is not None and not self._lease.is_inherited:
            self.ack()

    def ack(self) -> None:
        """Removes the items from the queue for good. It raises Conflict if they have gone back.

        After `Unavailable` the outcome is unknown, and another call finds it out.
        """
        if self._is_acknowledged:
            return
        if (lease := self._lease) is None:
            raise InvalidArgument("this batch has been released")
        self._link.call("AckItems", pb.AckItemsRequest(name=self._name, batch=lease.id))
        lease.forget()
        self._lease, self._is_acknowledged = None, True

    def release(self, cause: str = "it has released them") -> None:
        """Gives the items back to the queue, unless they have been acknowledged. It never fails."""
        if (lease := self._lease) is not None:
            self._lease = None
            lease.end(cause)
