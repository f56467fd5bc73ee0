"""The calls that change a holder's bytes in place, which all of its aliases see."""

from collections.abc import Callable
from dataclasses import replace

from tensord.errors import InvalidArgument
from tensord_server.calls import edits
from tensord_server.calls.reads import operands
from tensord_server.catalog import Status, check_revision
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import UNCHARGED_SCRATCH_BYTES, Scope
from tensord_server.ops.program import Evaluation, Program, Stored
from tensord_server.ops.registry import Operation
from tensord_server.store.copies import detach_versions
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import NOTHING
from tensord_server.store.store import Store
from tensord_server.tensors.incoming import Incoming, Receiver, receive
from tensord_server.tensors.tensor import Blank, on_holder


def write(
    store: Store,
    name: str,
    operation: Operation,
    program: Program,
    receiver: Receiver,
    if_revision: int | None,
    is_wanted: Callable[[], bool],
) -> Status:
    """Applies a write to the tensor, with the program's results as its operands."""
    store.catalog.check_changeable(name)
    _, entry, revision = store.catalog.status(name)
    check_revision(name, revision, if_revision)
    place = entry.allocated(name).place
    # The operands arrive before anything is claimed, so that a slow client holds up nobody.
    with store.request(name, uses=[name, *program.names()], overflow=True) as upload:
        upload.uncharged_bytes = UNCHARGED_SCRATCH_BYTES
        values = [array for array in program.arrays if isinstance(array, Incoming)]
        x, sizes = entry.allocated(name), [value.nbytes for value in values]
        needs_copy = x.holder.read_only_refs or not store.pool.ledger.has_only_own_pins(
            x.holder.block
        )
        if needs_copy and not x.holder.mappings and sum(sizes) > UNCHARGED_SCRATCH_BYTES:
            upload.expect((name, place, nbytes) for nbytes in [*sizes, x.holder.nbytes])
        holders = receive(upload, values, [place] * len(values), receiver)
        arrays = [on_holder(v.dtype, v.shape, h) for v, h in zip(values, holders, strict=True)]
        program = replace(program, arrays=arrays)
        while True:
            if status := _try_write(store, name, operation, program, if_revision, is_wanted):
                return status


@retry_after_compact
def _try_write(
    store: Store,
    name: str,
    operation: Operation,
    program: Program,
    if_revision: int | None,
    is_wanted: Callable[[], bool],
) -> Status | None:
    """Writes, or changes nothing and returns None if the name has changed meanwhile."""
    catalog = store.catalog
    with Scope(store.pool, is_wanted, overflow=True, name=name) as scope:
        entries = store.claim_names(scope, [name, *program.names()], alone=(name,))
        entry, holder = entries[name], entries[name].allocated(name).holder
        check_revision(name, entry.revision, if_revision)
        evaluation = Evaluation(program, scope, operands(entries))
        scratch_bytes = 0 if entry.tensor.dtype.is_string else UNCHARGED_SCRATCH_BYTES
        scope.uncharged_bytes = scratch_bytes
        evaluation.run()
        prepared = evaluation.call(operation, [Stored(name), *program.results])
        scope.uncharged_bytes = 0
        detach_versions(store, scope, holder)
        if not isinstance(prepared, Holder):
            scope.copy_if_pinned(holder)
        scope.uncharged_bytes = scratch_bytes
        # The write happens here, as far as anyone can tell: its readers wait for the claim.
        with catalog.recorder.logged(scope, holder, prepared) if catalog.recorder else NOTHING:
            with catalog.transaction() as transaction:
                if holder.read_only_refs or not catalog.still_has(name, entry):
                    return None
                transaction.touch(holder, name, resizes=isinstance(prepared, Holder))
                status = catalog.status(name)
            if isinstance(prepared, Holder):
                store.pool.ledger.swap(holder, prepared)
            else:
                prepared()
        return status


@retry_after_compact
def map_mutable(store: Store, owner: Owner, name: str) -> Readings:
    """Pins a dense tensor's block for a client to write to, giving it zeros first if need be."""
    store.catalog.check_changeable(name)
    while True:
        with store.request(name) as scope:
            entry = store.claim_names(scope, (name,), alone=(name,))[name]
            tensor = entry.tensor
            if tensor.dtype.is_string:
                raise InvalidArgument(f"{name!r} holds {tensor.dtype}, which cannot be mapped")
            if store.pool.place(tensor.place).allocator.backing.fd is None:
                raise InvalidArgument(
                    f"{name!r} is on {tensor.place}, which mutable_data() cannot map; "
                    "write with t[index] = value"
                )
            if not isinstance(tensor, Blank):
                detach_versions(store, scope, tensor.holder)
                scope.copy_if_pinned(tensor.holder)
                if tensor.holder.is_spilled:
                    scope.relocate(tensor.holder, tensor.place)
                with store.catalog.transaction() as transaction:
                    if tensor.holder.read_only_refs:
                        continue
                    pin = store.pool.ledger.pin(tensor.holder, owner, name, mutable=True)
                    transaction.touch(tensor.holder, name)
                reading = Reading(tensor, nbytes=tensor.nbytes, pin=pin)
                return Readings(store, owner, [reading], [pin], Status(name, entry, entry.revision))
        edits.allocate(store, name, "")
