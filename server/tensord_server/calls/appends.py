"""The call that adds rows to several tensors at one revision."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from tensord.errors import InvalidArgument, NotFound, TensordError
from tensord_server.calls.feeds import Feed
from tensord_server.catalog import Binding, Entry, Status
from tensord_server.catalog.entries import check_declared
from tensord_server.crash_points import reach
from tensord_server.memory import growth
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import UNCHARGED_SCRATCH_BYTES, Scope
from tensord_server.ops.appends import added_bytes, check_rows, lengthened
from tensord_server.ops.workspace import Workspace
from tensord_server.store.copies import detach_versions
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors import lod
from tensord_server.tensors.incoming import Incoming, Receiver, receive
from tensord_server.tensors.tensor import Blank, Tensor, on_holder, zeros


class Appended(NamedTuple):
    first_row: int
    status: Status


def append(
    store: Store, parts: Sequence[Feed], receiver: Receiver, is_wanted: Wanted
) -> list[Appended]:
    catalog, names = store.catalog, [part.name for part in parts]
    if len(set(names)) < len(names):
        raise InvalidArgument("an append has one name twice")
    present = [_target(store, part) for part in parts]
    with store.request(uses=names, overflow=True) as upload:
        upload.expect(
            (part.name, x.place, _peak_bytes(store, x, part.value))
            for part, x in zip(parts, present, strict=True)
        )
        # Reserve room after the tables first, or the upload may be allocated there.
        if _is_tight(store, present):
            upload.enter(_reserving(store, parts, is_wanted))
        elif any(map(_need, present, parts)):
            _make_way(store, parts, is_wanted)
        # The rows arrive before anything is claimed, so that a slow client holds up nobody.
        upload.uncharged_bytes = UNCHARGED_SCRATCH_BYTES
        values, places = [part.value for part in parts], [x.place for x in present]
        holders = receive(upload, values, places, receiver, names if catalog.spaces else ())
        given = zip(parts, holders, strict=True)
        rows = {p.name: on_holder(p.value.dtype, p.value.shape, h, lod=p.lod) for p, h in given}
        while (done := _try_append(store, rows, is_wanted)) is None:
            continue
        return done


def _is_retained(store: Store, holder: Holder) -> bool:
    """Says whether an older version shares a holder. Mere readers never see the added rows."""
    return any(version.is_retained for version in store.catalog.versions.having(holder))


def _peak_bytes(store: Store, x: Tensor | Blank, rows: Incoming) -> int:
    """Returns the least that an append takes: the upload, the longer table, and any copy of it."""
    upload = rows.nbytes * (rows.nbytes > UNCHARGED_SCRATCH_BYTES)
    if isinstance(x, Blank):
        return upload + rows.nbytes
    if in_place := added_bytes(x, rows):
        return upload + in_place + x.holder.nbytes * _is_retained(store, x.holder)
    return upload + x.nbytes + rows.nbytes if rows.nbytes else 0


def _is_tight(store: Store, tables: Sequence[Tensor | Blank]) -> bool:
    counts = Counter(x.place for x in tables)
    return any(growth.is_tight(store.pool.place(place), n) for place, n in counts.items())


@contextmanager
def _reserving(store: Store, parts: Sequence[Feed], is_wanted: Wanted) -> Iterator[None]:
    """Gets each table its memory by itself, since Compact cannot move what a call has claimed."""
    try:
        for part in parts:
            _reserve(store, part.name, part.value, is_wanted)
        yield
    finally:
        for part in parts:
            with suppress(TensordError):
                _reserve(store, part.name, None, lambda: True)


@retry_after_compact
def _reserve(store: Store, name: str, rows: Incoming | None, is_wanted: Wanted) -> None:
    """Reserves a table's memory for some rows, or with none gives back what was not used."""
    with Scope(store.pool, is_wanted, name=name) as scope:
        if isinstance(x := store.claim_names(scope, [name], alone=[name])[name].tensor, Tensor):
            growth.reserve(scope, x.holder, added_bytes(x, rows) if rows else 0)


def _target(store: Store, part: Feed) -> Tensor | Blank:
    store.catalog.check_changeable(part.name)
    try:
        entry = store.catalog.get(part.name)
    except NotFound as error:
        shape = (0, *part.value.shape[1:])
        raise NotFound(f"{error}. To start a table, create() it with shape {shape}") from None
    check_rows(part.name, entry.tensor, part.value)
    return entry.tensor


def _need(x: Tensor | Blank, part: Feed) -> int:
    """Returns the size for which its holder lacks a room, or 0."""
    if isinstance(x, Blank) or not (more := added_bytes(x, part.value)):
        return 0
    return x.holder.nbytes + more if growth.lacks_room(x.holder, x.holder.nbytes + more) else 0


@retry_after_compact
def _make_way(store: Store, parts: Sequence[Feed], is_wanted: Wanted) -> None:
    names = [part.name for part in parts]
    with Scope(store.pool, is_wanted) as scope:
        entries = store.claim_names(scope, names, alone=names)
        own = {entry.holder for entry in entries.values() if entry.holder}
        for part in parts:
            if nbytes := _need(x := entries[part.name].tensor, part):
                assert isinstance(x, Tensor)
                scope.name = part.name
                growth.make_way(scope, x.holder, nbytes, own)
        scope.name = None


@retry_after_compact
def _try_append(store: Store, rows: dict[str, Tensor], is_wanted: Wanted) -> list[Appended] | None:
    """Appends, or changes nothing and returns None if a name has changed meanwhile."""
    catalog = store.catalog
    with Scope(store.pool, is_wanted) as scope, ExitStack() as stack:
        entries = store.claim_names(scope, rows, alone=rows)
        firsts = {n: 0 if e.holder is None else e.tensor.shape[0] for n, e in entries.items()}
        for name, entry in entries.items():
            if (
                entry.holder
                and _is_retained(store, entry.holder)
                and (rows[name].shape[0] or rows[name].lod)
            ):
                scope.name = name
                detach_versions(store, scope, entry.holder)
        new: dict[str, Entry] = {}
        growths: dict[Holder, Callable[[], None]] = {}
        for name, added in rows.items():
            scope.name, entry = name, entries[name]
            check_rows(name, entry.tensor, added)
            if added.shape == (0,) and added.lod:
                added = _no_rows(name, entry.tensor, added)
            if added.shape[0] or added.lod:  # It may add only empty sequences.
                x = _allocated(scope, entry.tensor, added)
                levels = _joined_lod(scope, name, x, added)
                work, may_grow = Workspace(scope, x.place), x.holder not in growths
                tensor, finish = lengthened(work, stack, x, added, may_grow and x is entry.tensor)
                check_declared(name, entry.declared, tensor)
                tensor = replace(tensor, lod=levels)
                new[name] = Entry(tensor, entry.declared, Binding(entry.expires))
                if finish is not None:
                    growths[tensor.holder] = finish
        scope.name = None
        reach("append.filled")
        with catalog.transaction() as transaction:
            if not all(catalog.still_has(name, entry) for name, entry in entries.items()):
                return None
            if any(_is_retained(store, holder) for holder in growths):
                return None
            if new:
                transaction.bind_grown(new, growths)
            return [Appended(firsts[name], catalog.status(name)) for name in rows]


def _no_rows(name: str, x: Tensor | Blank, rows: Tensor) -> Tensor:
    """Gives an empty list of rows the table's dtype and width."""
    if x.dtype.is_string:
        raise InvalidArgument(f"{name!r} holds {x.dtype}, and only a dense tensor can have a LoD")
    if -1 in x.shape[1:]:
        raise InvalidArgument(f"{name!r} has no width yet, so give an empty array that has one")
    return on_holder(x.dtype, (0, *x.shape[1:]), rows.holder, lod=rows.lod)


def _allocated(scope: Scope, x: Tensor | Blank, rows: Tensor) -> Tensor:
    """Returns the table, or one with no rows if it has no memory yet."""
    return (
        x if isinstance(x, Tensor) else zeros(scope, replace(x, shape=(0, *rows.shape[1:]), lod=()))
    )


def _joined_lod(scope: Scope, name: str, x: Tensor, rows: Tensor) -> lod.Lod:
    if not (x.lod or x.shape[0]):
        return lod.charged(scope.pool, lod.check_lod(rows.lod, rows.dtype, rows.shape), name)
    if len(x.lod) != len(rows.lod):
        raise InvalidArgument(
            f"{name!r} has a LoD of {len(x.lod)} levels, and the rows one of {len(rows.lod)}; "
            + ("give lod= for the new rows" if x.lod else "give it one with set_lod() first")
        )
    return lod.appended(scope.pool, name, x.lod, rows.lod)
