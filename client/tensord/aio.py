"""The client for asyncio: the same API, with `await` on every call that reaches the server.

Each call runs the blocking client's own code on a thread, so the copies of large payloads stay off
the event loop too. Cancelling a task interrupts its call, and the server then frees whatever the
call held. A cancelled change may or may not have happened.
"""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterator,
    KeysView,
    Mapping,
)
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from typing_extensions import Self

from tensord import drafts, following, handles, queues, store, versions
from tensord._common.threads import ElasticThreads
from tensord._requests import Lod, Pairs, pairs_of
from tensord._transport.cancel import Cancellation, cancellation
from tensord.expressions import Name, Node, Operations
from tensord.results import TensorInfo, TensorSet
from tensord.v1 import tensor_pb2

__all__ = [
    "DenseTensor",
    "Draft",
    "Expression",
    "Store",
    "StringTensor",
    "Tensor",
    "Version",
    "connect",
    "follow",
]

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B")
C = TypeVar("C", "Store", "Version", "Batch")

_threads = ElasticThreads("tensord-aio")
os.register_at_fork(after_in_child=_threads.forget)


async def _run(call: Callable[[], R]) -> R:
    token, context = Cancellation(), Context()
    context.run(cancellation.set, token)
    try:
        return await asyncio.wrap_future(_threads.submit(context.run, call))
    except BaseException:
        token.cancel()
        raise


class _Twin(Generic[B]):
    """Wraps an object of the blocking client, which does all the work."""

    blocking: B


def _twin(
    method: Callable[Concatenate[Any, P], Any], returns: Callable[[Any], R]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    """A blocking method as a coroutine method. `returns` turns its result into this module's."""

    @functools.wraps(method)
    async def run(self: _Twin[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        result = await _run(lambda: method(self.blocking, *args, **kwargs))
        if result is self.blocking and isinstance(self, Tensor):
            return self._renewed()
        return returns(result)

    return run


def _plain(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    return _twin(method, lambda result: result)


def _tensor(blocking: handles.Tensor) -> Tensor:
    return Tensor(blocking)


def _tensors(blocking: list[handles.Tensor]) -> list[Tensor]:
    return [Tensor(part) for part in blocking]


class Expression(_Twin[Any], Operations["Expression"]):
    """As `tensord.Expression`. Building one takes no `await`; `fetch` and `save` do."""

    def __init__(self, blocking: handles.Expression) -> None:
        self.blocking = blocking
        self.link = blocking.link

    @property
    def source(self) -> Node | Name:
        source: Node | Name = self.blocking.source
        return source

    def derive(self, source: Node) -> Expression:
        return Expression(handles.Expression(self.link, source))

    def __repr__(self) -> str:
        return repr(self.blocking).replace("tensord.", "tensord.aio.", 1)

    def __array__(self, *_: object, **__: object) -> Any:
        self._not_fetched()

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> TopK:
        return TopK(*self._topk(k, axis, largest))

    fetch = _plain(handles.Expression.fetch)
    save = _twin(handles.Expression.save, _tensor)


class TopK(NamedTuple):
    values: Expression
    indices: Expression

    async def fetch(self, *, copy: bool = False, framework: str = "numpy") -> tuple[Any, Any]:
        blocking = handles.TopK(self.values.blocking, self.indices.blocking)
        return await _run(lambda: blocking.fetch(copy=copy, framework=framework))


class Tensor(handles.Described, Expression):
    """As `tensord.Tensor`, but for `t[index] = value`, which is `await t.assign(index, value)`."""

    def __init__(self, blocking: handles.Tensor) -> None:
        super().__init__(blocking)
        self._renewed()

    def _renewed(self) -> Self:
        is_string = isinstance(self.blocking, handles.StringTensor)
        self.__class__ = StringTensor if is_string else DenseTensor  # type: ignore[assignment]
        return self

    @property
    def message(self) -> tensor_pb2.TensorInfo:  # type: ignore[override]
        message: tensor_pb2.TensorInfo = self.blocking.message
        return message

    @property
    def lod(self) -> list[list[int]] | None:
        """The LoD. A large one is None until `await t.fetch_lod()`."""
        return self.info.lod

    async def fetch_lod(self) -> list[list[int]]:
        return await _run(lambda: list(self.blocking.lod))

    fetch = _plain(handles.Tensor.fetch)
    append = _plain(handles.Tensor.append)
    mutable_data = _plain(handles.Tensor.mutable_data)
    is_shared_with = _plain(handles.Tensor.is_shared_with)
    refresh = _twin(handles.Tensor.refresh, _tensor)
    assign = _twin(handles.Tensor.assign, _tensor)
    fill = _twin(handles.Tensor.fill, _tensor)
    scatter_add = _twin(handles.Tensor.scatter_add, _tensor)
    resize = _twin(handles.Tensor.resize, _tensor)
    allocate = _twin(handles.Tensor.allocate, _tensor)
    share_data_with = _twin(handles.Tensor.share_data_with, _tensor)
    view = _twin(handles.Tensor.view, _tensor)
    split = _twin(handles.Tensor.split, _tensors)
    chunk = _twin(handles.Tensor.chunk, _tensors)
    set_lod = _twin(handles.Tensor.set_lod, _tensor)
    clear = _twin(handles.Tensor.clear, _tensor)
    rename = _twin(handles.Tensor.rename, _tensor)


class DenseTensor(Tensor):
    """A handle on numbers."""


class StringTensor(Tensor):
    """A handle on strings or bytes."""


def _putting(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def run(self: Draft, /, *args: P.args, **kwargs: P.kwargs) -> R:
        async with self._failing():
            return await _run(lambda: method(self.blocking, *args, **kwargs))

    return run


class Draft(_Twin[drafts.Draft]):
    """As `tensord.Draft`, for `async with`."""

    def __init__(self, blocking: drafts.Draft) -> None:
        self.blocking = blocking
        self.prefix, self.attrs = blocking.prefix, blocking.attrs

    @property
    def revision(self) -> int | None:
        return self.blocking.revision

    async def __aenter__(self) -> Self:
        await _run(self.blocking.begin)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        await _run(lambda: self.blocking.__exit__(kind, error, None))

    async def put_all(self, pairs: Pairs | AsyncIterable[tuple[str, Any]]) -> None:
        """As `tensord.Draft.put_all`, and for an asynchronous iterable too."""
        async with self._failing():
            if isinstance(pairs, AsyncIterable):
                async for pair in pairs:
                    await self.put(*next(pairs_of([pair])))
            else:
                await _run(lambda: self.blocking.put_all(pairs))

    @asynccontextmanager
    async def _failing(self) -> AsyncIterator[None]:
        """An iterable's error, or a cancellation, may never reach the blocking draft by itself."""
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            cause = self.blocking.note_failure(error)
            await _run(lambda: self.blocking.abort(cause))
            raise

    begin = __aenter__
    put = _putting(drafts.Draft.put)
    empty = _putting(drafts.Draft.empty)
    finish = _plain(drafts.Draft.finish)
    abort = _plain(drafts.Draft.abort)


class Version(_Twin[versions.Version]):
    """As `tensord.Version`, with `async for` over `items`."""

    def __init__(self, blocking: versions.Version) -> None:
        self.blocking = blocking
        self.prefix, self.revision, self.attrs = blocking.prefix, blocking.revision, blocking.attrs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __len__(self) -> int:
        return len(self.blocking)

    def __iter__(self) -> Iterator[str]:
        return iter(self.blocking)

    def __contains__(self, key: object) -> bool:
        return key in self.blocking

    def keys(self) -> KeysView[str]:
        return self.blocking.keys()

    def info(self, key: str) -> TensorInfo:
        return self.blocking.info(key)

    async def items(
        self, *, copy: bool = False, framework: str = "numpy"
    ) -> AsyncIterator[tuple[str, Any]]:
        for key in self:
            yield key, await self.fetch(key, copy=copy, framework=framework)

    close = _plain(versions.Version.close)
    fetch = _plain(versions.Version.fetch)
    fetch_many = _plain(versions.Version.fetch_many)
    fetch_into = _plain(versions.Version.fetch_into)


class Opening(Generic[C]):
    """The result of `connect` or `open`: await it, or enter it with `async with`."""

    def __init__(self, open: Callable[[], C]) -> None:
        self._open: Callable[[], C] = open

    def __await__(self) -> Generator[Any, None, C]:
        return _run(self._open).__await__()

    async def __aenter__(self) -> C:
        self._opened: C = await self
        return self._opened

    async def __aexit__(self, *details: Any) -> None:
        await self._opened.__aexit__(*details)


class Batch(_Twin[queues.Batch]):
    """As `tensord.Batch`, for `async with`."""

    def __init__(self, blocking: queues.Batch) -> None:
        self.blocking = blocking

    def __getattr__(self, name: str) -> Any:
        """Gives what makes no call: ids, steps, attrs, lod, keys, offsets and items."""
        return getattr(self.blocking, name)

    def __getitem__(self, key: str) -> Any:
        return self.blocking[key]

    def __len__(self) -> int:
        return len(self.blocking)

    def __contains__(self, key: object) -> bool:
        return key in self.blocking

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        await _run(lambda: self.blocking.__exit__(kind, error, None))

    __iter__ = None
    ack = _plain(queues.Batch.ack)
    release = _plain(queues.Batch.release)


class Queue(_Twin[queues.Queue]):
    """As `tensord.Queue`."""

    def __init__(self, blocking: queues.Queue) -> None:
        self.blocking, self.name = blocking, blocking.name

    def take(self, count: int, **options: Any) -> Opening[Batch]:
        """As `tensord.Queue.take`. Await it, or enter it with `async with`."""
        return Opening(lambda: Batch(self.blocking.take(count, **options)))

    put = _plain(queues.Queue.put)
    put_many = _plain(queues.Queue.put_many)
    stats = _plain(queues.Queue.stats)
    delete = _plain(queues.Queue.delete)


def _drafting(
    method: Callable[Concatenate[Any, P], drafts.Draft],
) -> Callable[Concatenate[Any, P], Draft]:
    @functools.wraps(method)
    def draft(self: Store, /, *args: P.args, **kwargs: P.kwargs) -> Draft:
        return Draft(method(self.blocking, *args, **kwargs))

    return draft


class Store(_Twin[store.Store]):
    """As `tensord.Store`, with `await store[name]` and `await store.contains(name)`."""

    def __init__(self, blocking: store.Store, transport: str) -> None:
        self.blocking = blocking
        self.address = blocking.address
        self.transport = transport  # As of the connection.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await _run(lambda: self.blocking.__exit__(*details))

    @property
    def closed(self) -> bool:
        return self.blocking.closed

    def __repr__(self) -> str:
        return f"<tensord.aio.Store at {self.address}>"

    def __contains__(self, name: object) -> bool:
        raise TypeError("`in` cannot wait; use `await store.contains(name)`")

    def open(
        self, prefix: str, *, revision: int | None = None, whole: bool = False, stale: bool = False
    ) -> Opening[Version]:
        return Opening(
            lambda: Version(self.blocking.open(prefix, revision=revision, whole=whole, stale=stale))
        )

    async def publish(
        self,
        prefix: str,
        mapping: Pairs | AsyncIterable[tuple[str, Any]],
        place: str | None = None,
        *,
        replace: bool = True,
        attrs: Mapping[str, str] | None = None,
        lod: Mapping[str, Lod] | None = None,
        ttl: float | None = None,
        if_revision: int | None = None,
        replicas: int | None = None,
        keep: int | None = None,
        dtype: object = None,
    ) -> int:
        """As `tensord.Store.publish`. It takes an asynchronous iterable too."""
        options: dict[str, Any] = {"replace": replace, "attrs": attrs, "lod": lod, "ttl": ttl}
        options.update(if_revision=if_revision, replicas=replicas, keep=keep, dtype=dtype)
        if not isinstance(mapping, AsyncIterable):
            return await _run(lambda: self.blocking.publish(prefix, mapping, place, **options))
        async with self.draft(prefix, place, timeout=None, **options) as draft:
            await draft.put_all(mapping)
        return draft.revision or 0

    __iter__ = None
    __getitem__ = _twin(store.Store.__getitem__, _tensor)
    contains = _plain(store.Store.__contains__)
    close = _plain(store.Store.close)
    create = _twin(store.Store.create, _tensor)
    declare = _twin(store.Store.declare, _tensor)
    feed = _twin(store.Store.feed, _tensor)
    fetch = _plain(store.Store.fetch)
    append = _plain(store.Store.append)
    evaluate = _plain(store.Store.evaluate)
    feed_many = _plain(store.Store.feed_many)
    fetch_many = _plain(store.Store.fetch_many)
    list = _plain(store.Store.list)
    delete = _plain(store.Store.delete)
    delete_all = _plain(store.Store.delete_all)
    draft = _drafting(store.Store.draft)
    drafts = _plain(store.Store.drafts)
    publish_tree = _plain(store.Store.publish_tree)
    fetch_tree = _plain(store.Store.fetch_tree)
    fetch_into = _plain(store.Store.fetch_into)
    history = _plain(store.Store.history)
    retained = _plain(store.Store.retained)
    rollback = _plain(store.Store.rollback)
    fetch_all = _plain(store.Store.fetch_all)
    wait = _plain(store.Store.wait)
    queue = _twin(store.Store.queue, Queue)
    queues = _plain(store.Store.queues)
    delete_queue = _plain(store.Store.delete_queue)
    touch = _plain(store.Store.touch)
    usage = _plain(store.Store.usage)
    spaces = _plain(store.Store.spaces)
    set_space = _plain(store.Store.set_space)
    remove_space = _plain(store.Store.remove_space)
    set_capacity = _plain(store.Store.set_capacity)
    places = _plain(store.Store.places)
    stats = _plain(store.Store.stats)
    pins = _plain(store.Store.pins)
    page_map = _plain(store.Store.page_map)
    release = _plain(store.Store.release)
    compact = _plain(store.Store.compact)
    snapshot = _plain(store.Store.snapshot)
    cluster = _plain(store.Store.cluster)
    drop_replica = _plain(store.Store.drop_replica)
    drain = _plain(store.Store.drain)
    status = _plain(store.Store.status)
    followers = _plain(store.Store.followers)
    wait_for_followers = _plain(store.Store.wait_for_followers)


def _connecting(blocking: Callable[P, store.Store]) -> Callable[P, Opening[Store]]:
    @functools.wraps(blocking)
    def connect(*args: P.args, **kwargs: P.kwargs) -> Opening[Store]:
        def open() -> Store:
            client = blocking(*args, **kwargs)
            return Store(client, client.transport)

        return Opening(open)

    return connect


connect = _connecting(store.connect)


async def follow(client: Store, prefix: str, **options: Any) -> AsyncIterator[TensorSet]:
    """As `tensord.follow`, for `async for`."""
    with following.follow(client.blocking, prefix, **options) as follower:
        while True:
            yield await _run(follower.__next__)
