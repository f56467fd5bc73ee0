"""The calls that change a tensor's meta or holder, and those that bind aliases and results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import pyarrow as pa

from tensord.errors import AlreadyExists, Conflict, InvalidArgument
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import copy_range, zero
from tensord_server.ops import cards
from tensord_server.ops.program import Evaluation, Program
from tensord_server.ops.registry import operation
from tensord_server.ops.string_batches import text_bytes
from tensord_server.ops.workspace import Workspace
from tensord_server.store.catalog import Entry, Status, check_revision
from tensord_server.store.feeds import declaration
from tensord_server.store.names import check_name, check_prefix
from tensord_server.store.reads import operands
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.lod import carried, charged, check_lod
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor, zeros

_PADDING_STRINGS = 1 << 16  # Empty strings added at a time.
_Edit = Callable[[Scope, Tensor | Blank], Tensor | Blank]


@packs_if_need_be
def _edit(
    store: Store, name: str, edit: _Edit, *, alone: bool = False, read: bool = True
) -> Status:
    """Rebinds a name to what `edit` makes of its tensor, again if the name changed meanwhile."""
    catalog = store.catalog
    while True:
        with Scope(store.pool) as scope:
            entry = store.claim_names(scope, (name,), name if alone else None, read=read)[name]
            tensor = edit(scope, entry.tensor)
            with catalog.lock:
                if tensor is entry.tensor:
                    return Status(name, entry, entry.revision)
                if catalog.entries.get(name) is entry:
                    return catalog.bind(name, _successor(entry, tensor))


def _successor(entry: Entry, tensor: Tensor | Blank) -> Entry:
    """A change of meta that breaks a declaration is deliberate, so it replaces the declaration."""
    declared = entry.declared
    if declared is not None and not declared.admits(tensor.dtype, tensor.shape):
        declared = replace(declared, dtype=tensor.dtype, shape=tensor.shape)
    return Entry(tensor, declared, entry.expires)


def _check_unmapped(name: str, tensor: Tensor, change: str) -> None:
    if tensor.holder.mappings:
        raise Conflict(f"{name!r} cannot {change} while mutable_data() maps it; drop that array")


def resize(store: Store, name: str, dims: Sequence[int]) -> Status:
    def edit(scope: Scope, old: Tensor | Blank) -> Tensor | Blank:
        itemsize = old.dtype.itemsize
        shape = geometry.check_shape(dims, itemsize, free=isinstance(old, Blank))
        lod = carried(old.lod, shape)
        if shape == old.shape:
            return old
        if isinstance(old, Blank):
            return replace(old, shape=shape, lod=lod)
        if not old.is_row_major:
            raise InvalidArgument(f"{name!r} is a strided view; save a copy() to resize it")
        new = replace(
            old, geometry=geometry.row_major(shape, itemsize, old.geometry.offset), lod=lod
        )
        if old.geometry.offset + new.size * itemsize <= old.room:
            return new
        _check_unmapped(name, old, "outgrow its holder")
        work = Workspace(scope, old.place)
        grown: Tensor = cards.run(work, lambda on, given: _grown(on, given[0], new), [old])
        return replace(grown, layout=old.layout, lod=lod)

    return _edit(store, name, edit)


def _grown(work: Workspace, old: Tensor, new: Tensor) -> Tensor:
    """A tensor of the new shape: the old elements, and then zeros or empty strings."""
    if isinstance(old, DenseTensor):
        grown = work.empty(new.shape, old.dtype)
        copy_range(grown.holder.block, 0, old.holder.block, old.geometry.offset, old.nbytes)
        zero(grown.holder.block, old.nbytes, grown.nbytes - old.nbytes)
        return grown
    assert isinstance(old, StringTensor)
    source, added = work.strings_of(old), new.size - old.size
    empty = pa.repeat(pa.scalar("", source.type), min(added, _PADDING_STRINGS))
    padding = (empty[: added - start] for start in range(0, added, len(empty)))
    return work.store_strings(chain([source], padding), text_bytes(source), old.dtype, new.shape)


def allocate(store: Store, name: str, place: str) -> Status:
    wanted = store.pool.place(place).name if place else ""

    def edit(scope: Scope, old: Tensor | Blank) -> Tensor:
        if isinstance(old, Blank):
            if -1 in old.shape:
                raise InvalidArgument(f"{name!r} has the free shape {old.shape}; resize() it first")
            return zeros(scope, replace(old, place=wanted or old.place))
        if wanted and wanted != old.place:
            _check_unmapped(name, old, f"move to {wanted}")
            scope.relocate(old.holder, wanted)
            with store.catalog.lock:
                store.catalog.touch(old.holder)
        return old

    return _edit(store, name, edit, alone=True)


def set_lod(store: Store, name: str, levels: Sequence[Sequence[int]]) -> Status:
    def edit(scope: Scope, old: Tensor | Blank) -> Tensor | Blank:
        return replace(old, lod=charged(store.pool, check_lod(levels, old.dtype, old.shape)))

    return _edit(store, name, edit, read=False)


def clear(store: Store, name: str) -> Status:
    def edit(scope: Scope, old: Tensor | Blank) -> Blank:
        if isinstance(old, Blank):
            return old
        return Blank(old.dtype, old.shape, old.place, old.layout, old.lod)

    return _edit(store, name, edit, read=False)


def share_data(store: Store, name: str, source: str) -> Status:
    catalog = store.catalog
    with catalog.lock:
        entry, shared = catalog.get(name), catalog.get(source).allocated(source)
        lod = () if shared.dtype.is_string else carried(entry.tensor.lod, shared.shape)
        return catalog.bind(name, _successor(entry, replace(shared, lod=lod)))


def rename(store: Store, name: str, new_name: str, *, overwrite: bool) -> Status:
    catalog = store.catalog
    with catalog.lock:
        entry = replace(catalog.get(name))
        if check_name(new_name) == name:
            return catalog.status(name)
        if new_name in catalog.entries and not overwrite:
            raise AlreadyExists(f"{new_name!r} already exists; delete it, or pass replace=True")
        return Status(new_name, entry, catalog.commit({new_name: entry}, (name,)))


def split(
    store: Store, name: str, into: str, axis: int, lengths: Callable[[int], Sequence[int]]
) -> list[Status]:
    """Binds the parts. `lengths` turns the length of the axis into theirs."""
    catalog, into = store.catalog, check_prefix(into)
    with catalog.lock:
        tensor = catalog.get(name).allocated(name)
        axis = geometry.check_axis(axis, len(tensor.shape))
        bind: dict[str, Entry] = {}
        for view in geometry.split(tensor.geometry, axis, lengths(tensor.shape[axis])):
            part = check_name(f"{into}/{len(bind)}")
            bind[part] = Entry(
                tensor.viewed(view), declaration(catalog, part, tensor.dtype, view.shape)
            )
        stale: list[str] = []
        while (part := f"{into}/{len(bind) + len(stale)}") in catalog.entries:
            stale.append(part)
        revision = catalog.commit(bind, stale)
        return [Status(part, entry, revision) for part, entry in bind.items()]


@packs_if_need_be
def save(
    store: Store,
    name: str,
    program: Program,
    if_revision: int | None,
    is_wanted: Callable[[], bool],
) -> Status:
    catalog = store.catalog
    with catalog.lock:
        check_revision(check_name(name), catalog.name_revision(name), if_revision)
    with Scope(store.pool, is_wanted, overflow=True) as scope:
        evaluation = Evaluation(program, scope, operands(store.claim_names(scope, program.names())))
        evaluation.run()
        tensor, *others = evaluation.results()
        if others:
            raise InvalidArgument(f"only one result can be saved as {name!r}")
        if tensor.holder in scope.made and not tensor.is_whole:  # Keep no more than was asked for.
            tensor = cards.run(Workspace(scope, tensor.place), operation.find("copy"), [tensor])
        with catalog.lock:
            check_revision(name, catalog.name_revision(name), if_revision)
            declared = declaration(catalog, name, tensor.dtype, tensor.shape)
            return catalog.bind(name, Entry(tensor, declared))
