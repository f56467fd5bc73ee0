"""The calls that change a tensor's meta or holder, and those that bind aliases and results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from tensord.errors import AlreadyExists, Conflict, InvalidArgument, NotFound
from tensord_server.calls.feeds import check_target
from tensord_server.calls.reads import operands
from tensord_server.catalog import (
    Binding,
    Entry,
    Merge,
    Names,
    Renewal,
    Status,
    Version,
    check_revision,
)
from tensord_server.catalog.entries import check_declared
from tensord_server.catalog.names import check_name, check_prefix, covers
from tensord_server.defaults import QUEUES
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import copy_range, zero
from tensord_server.ops import gpus
from tensord_server.ops.program import Evaluation, Program
from tensord_server.ops.registry import operation
from tensord_server.ops.string_batches import empties, text_bytes
from tensord_server.ops.workspace import Workspace
from tensord_server.store.expiry import check_ttl, deadline
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors import geometry
from tensord_server.tensors.lod import carried, charged, check_lod
from tensord_server.tensors.tensor import Blank, DenseTensor, StringTensor, Tensor, zeros

_Edit = Callable[[Scope, Tensor | Blank], Tensor | Blank]


@retry_after_compact
def _edit(
    store: Store, name: str, edit: _Edit, *, alone: bool = False, read: bool = True
) -> Status:
    """Rebinds a name to what `edit` makes of its tensor, again if the name changed meanwhile."""
    catalog = store.catalog
    catalog.check_changeable(name)
    while True:
        with store.request(name) as scope:
            entry = store.claim_names(scope, (name,), [name] * alone, read=read)[name]
            tensor = edit(scope, entry.tensor)
            with catalog.transaction() as transaction:
                if tensor is entry.tensor:
                    return Status(name, entry, entry.revision)
                if catalog.still_has(name, entry):
                    return transaction.bind(name, _successor(entry, tensor))


def _successor(entry: Entry, tensor: Tensor | Blank) -> Entry:
    """Returns a name's next entry. New meta that breaks its declaration replaces that."""
    declared = entry.declared
    if declared is not None and not declared.admits(tensor.dtype, tensor.shape):
        declared = replace(declared, dtype=tensor.dtype, shape=tensor.shape)
    return Entry(tensor, declared, Binding(entry.expires))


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
        room = old.used_slots() * itemsize if isinstance(old, StringTensor) else old.room
        if old.geometry.offset + new.size * itemsize <= room:
            return new
        _check_unmapped(name, old, "outgrow its holder")
        work = Workspace(scope, old.place)
        grown: Tensor = gpus.run(work, lambda on, given: _grown(on, given[0], new), [old])
        return replace(grown, layout=old.layout, lod=lod)

    return _edit(store, name, edit)


def _grown(work: Workspace, old: Tensor, new: Tensor) -> Tensor:
    """Returns a tensor of the new shape: the old elements, and then zeros or empty strings."""
    if isinstance(old, DenseTensor):
        grown = work.empty(new.shape, old.dtype)
        copy_range(grown.holder.block, 0, old.holder.block, old.geometry.offset, old.nbytes)
        zero(grown.holder.block, old.nbytes, grown.nbytes - old.nbytes)
        return grown
    assert isinstance(old, StringTensor)
    source, added = work.strings_of(old), new.size - old.size
    parts = chain([source], empties(source.type, added))
    return work.store_strings(parts, text_bytes(source), old.dtype, new.shape)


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
            with store.catalog.transaction() as transaction:
                transaction.touch(old.holder, name)
        return old

    return _edit(store, name, edit, alone=True)


def set_lod(store: Store, name: str, levels: Sequence[Sequence[int]]) -> Status:
    def edit(scope: Scope, old: Tensor | Blank) -> Tensor | Blank:
        return replace(old, lod=charged(store.pool, check_lod(levels, old.dtype, old.shape), name))

    return _edit(store, name, edit, read=False)


def clear(store: Store, name: str) -> Status:
    def edit(scope: Scope, old: Tensor | Blank) -> Blank:
        if isinstance(old, Blank):
            return old
        return Blank(old.dtype, old.shape, old.place, old.layout, old.lod)

    return _edit(store, name, edit, read=False)


def share_data(store: Store, name: str, source: str, is_wanted: Wanted) -> Status:
    catalog = store.catalog
    catalog.check_changeable(name)
    with store.request(uses=[name, source]), store.resolver.holding([source], is_wanted):
        catalog.get(name)
        store.charges.admit(name, catalog.get(source).holder)
        with catalog.transaction() as transaction:
            entry, shared = catalog.get(name), catalog.get(source).allocated(source)
            lod = () if shared.dtype.is_string else carried(entry.tensor.lod, shared.shape)
            successor = _successor(entry, replace(shared, lod=lod))
            return transaction.bind(name, successor, sources=[source])


def rename(store: Store, name: str, new_name: str, *, overwrite: bool) -> Status:
    catalog = store.catalog
    catalog.check_changeable(name)

    def source() -> Entry:
        entry = catalog.get(name)
        if new_name in catalog and not overwrite:
            raise AlreadyExists(f"{new_name!r} already exists; delete it, or pass replace=True")
        return entry

    if check_name(new_name) == name:
        return catalog.status(name)
    with store.request(uses=[name], replaces=[new_name]):
        store.charges.admit(new_name, source().holder, is_rename=True)
        with catalog.transaction() as transaction:
            entry = source()
            entry = replace(entry, binding=Binding(entry.expires))
            with transaction.timing([new_name], entry.expires):
                return transaction.rename(name, new_name, entry)


def split(
    store: Store,
    name: str,
    into: str,
    axis: int,
    lengths: Callable[[int], Sequence[int]],
    is_wanted: Wanted,
) -> list[Status]:
    """Binds the parts, and drops an earlier split's. `lengths` turns the axis's into theirs."""
    catalog, into = store.catalog, check_prefix(into)
    catalog.check_changeable(f"{into}/0")
    while True:
        with store.request(None, is_wanted, uses=[name, into]) as scope:
            entry = store.claim_names(scope, (name,), read=False)[name]
            tensor, present = entry.allocated(name), catalog.under(into)
            store.charges.admit(into, tensor.holder)
            along = geometry.check_axis(axis, len(tensor.shape))
            declarations, binding = present.declarations(), Binding()
            parts: dict[str, Entry] = {}
            for view in geometry.split(tensor.geometry, along, lengths(tensor.shape[along])):
                part, viewed = check_name(f"{into}/{len(parts)}"), tensor.viewed(view)
                check_declared(part, declarations.get(part), viewed)
                parts[part] = Entry(viewed, declarations.get(part), binding).untracked()
            stale: list[str] = []
            while present.get(beyond := f"{into}/{len(parts) + len(stale)}"):
                stale.append(beyond)
            rows = ((part, parts[part], tensor.holder) for part in sorted(parts))
            version = Version(into, Names.of(rows, {tensor.holder}), {}, binding=binding)
            (merge := Merge(version, stale)).over(present)
            with catalog.transaction(version) as transaction:
                is_as_seen = catalog.still_has(name, entry) and beyond not in catalog
                if is_as_seen and catalog.under(into).declarations() == declarations:
                    revision = transaction.merge(merge, as_set=False, source=name)
                    return [Status(part, bound, revision) for part, bound in parts.items()]


@retry_after_compact
def save(
    store: Store,
    name: str,
    program: Program,
    if_revision: int | None,
    is_wanted: Callable[[], bool],
    may_alias: Callable[[str], bool],
) -> Status:
    """Binds an expression's result. A view of a name that it may not alias is copied."""
    catalog = store.catalog
    catalog.check_changeable(name)
    check_revision(check_name(name), catalog.name_revision(name), if_revision)
    with store.request(name, is_wanted, uses=[name, *program.names()], overflow=True) as scope:
        stored = operands(store.claim_names(scope, program.names()))
        evaluation = Evaluation(program, scope, stored)
        evaluation.run()
        tensor, *others = evaluation.results()
        if others:
            raise InvalidArgument(f"only one result can be saved as {name!r}")
        sources = [source for source, x in stored.items() if x.holder is tensor.holder]
        is_part = tensor.holder in scope.made and not tensor.is_whole  # Keep no more than that.
        if is_part or not all(map(may_alias, sources)):
            tensor = gpus.run(Workspace(scope, tensor.place), operation.find("copy"), [tensor])
            sources = []
        if sources:
            store.charges.admit(name, tensor.holder)
        with catalog.transaction() as transaction:
            old = check_target(catalog, name, tensor, if_revision)
            return transaction.bind(
                name, Entry(tensor, old.declared if old else None), sources=sources
            )


def touch(store: Store, prefix: str, ttl_s: float | None) -> int:
    """Counts as a use of all that a prefix covers, and returns how many names those are here."""
    catalog, prefix = store.catalog, check_prefix(prefix)
    check_ttl(ttl_s)
    names = catalog.covered(prefix)
    store.pool.ledger.note_uses(names.holders())
    if (expires := deadline(ttl_s)) is not None:
        if covers(QUEUES, prefix):
            catalog.check_unshared(prefix)
        (renewal := Renewal(prefix, expires)).over(names)
    with catalog.transaction() as transaction:
        if not (catalog.latest_revision(prefix) or catalog.shared_over(prefix)):
            raise NotFound(
                f"nothing is named {prefix!r} or lies under it; list the store to see its names"
            )
        with transaction.timing([] if catalog.record(prefix) else names, expires):
            return len(names) if expires is None else transaction.renew(renewal)
