"""Lengthens a holder at a cost that follows the bytes added.

A small one moves to a larger block each time. A large one gets a room: the free addresses after it,
or those that its neighbours are moved off, or else a new site. That happens rarely, since a room
is large. Its readers see only the bytes that it had, so they need no copy.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import takewhile
from operator import attrgetter

from tensord.errors import Conflict, OutOfMemory
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.place import Fragmented, Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.memory.rooms import MIGRATION_PAGES
from tensord_server.memory.transfer import copy_block

SMALL_BYTES = 1 << 20  # A room would waste more than this, and a copy takes no longer than a call.


def lacks_room(holder: Holder, nbytes: int) -> bool:
    """Says whether `make_way` has work to do that later appends will be spared."""
    is_large = nbytes >= SMALL_BYTES or bool(holder.mappings)
    return (
        is_large and not holder.is_spilled and holder.block.allocator.reach(holder.block) < nbytes
    )


@contextmanager
def growing(scope: Scope, holder: Holder, nbytes: int) -> Iterator[Callable[[], None]]:
    """Gives a holder that the scope has alone memory up to `nbytes`, for a `with` block.

    It gives the step that makes those bytes the holder's, which cannot fail.
    """
    pool, place = scope.pool, _place_of(scope.pool, holder)
    make_way(scope, holder, nbytes)
    payer = pool.accounts.payer_of(holder.block)
    taken = nbytes - (
        pool.accounts.charge_of(holder.block, payer) if payer and payer is scope.account else 0
    )
    account = scope.take(place, taken)

    def finish() -> None:
        nonlocal taken
        pool.ledger.grow(holder, nbytes)
        if pool.accounts.is_used:
            pool.accounts.move(holder, account, taken)
        taken = 0

    try:
        place.commit_room(holder.block, nbytes)
        yield finish
    finally:
        scope.give_back(account, taken)
        if not place.allocator.room_lack(block := holder.block, block.size + SMALL_BYTES * 4):
            place.allocator.drop_room(block)  # Its append has failed, and has left pages there.


def is_tight(place: Place, tables: int) -> bool:
    """Says whether so many claimed tables' partly empty pages may be all that is free."""
    pages = 2 * tables + MIGRATION_PAGES
    return tables > 1 and place.free_bytes < pages * place.allocator.page_bytes


def reserve(scope: Scope, holder: Holder, more: int) -> None:
    """Makes its block just so much longer than a holder is. Compact can then pack the two."""
    place, nbytes = _place_of(scope.pool, holder), holder.nbytes + more
    if more:
        scope.give_back(scope.take(place, more), more)  # A quota refuses before anything moves.
        make_way(scope, holder, nbytes)
        place.commit_room(holder.block, nbytes)
    scope.pool.ledger.resize_block(holder, nbytes)


def make_way(scope: Scope, holder: Holder, nbytes: int, movable: Collection[Holder] = ()) -> None:
    """Finds the addresses. It may move the holder, and others that the scope has alone."""
    place, block = _place_of(scope.pool, holder), holder.block
    allocator, size = place.allocator, place.allocator.aligned(nbytes)
    place.check_fits(size)
    if block.allocator is allocator:
        if allocator.reach(block) >= size:
            return
        if (size >= SMALL_BYTES or holder.mappings) and block.size:
            if allocator.take_room(block) < size:
                _clear_way(scope, place, block, size, movable)
            if allocator.take_room(block) >= size:
                return
    if holder.mappings:
        raise Conflict("a table that mutable_data() maps cannot move to grow; drop that array")
    try:
        _move(scope, place, holder, size)
    except OutOfMemory as error:
        if block.pins:
            error.args = (
                "fetched arrays pin this table, and what lies after it cannot make way, so it "
                f"must be copied first; drop them, or make room: {error}",
            )
        raise


def _place_of(pool: Pool, holder: Holder) -> Place:
    """Returns the place in which a holder lies, unless it has been rescued to the heap."""
    return pool.places.get(holder.block.allocator.place) or pool.place(holder.place)


def _open_site(scope: Scope, place: Place, size: int) -> Holder:
    if (site := place.allocator.open_site(size)) is None:
        raise Fragmented(f"{place.name} has no addresses left for a table to grow into", place)
    scope.made.add(holder := scope.pool.ledger.adopt(site, 0))
    return holder


def _move(scope: Scope, place: Place, holder: Holder, size: int) -> None:
    block, lead = holder.block, MIGRATION_PAGES * place.allocator.page_bytes
    if size < SMALL_BYTES:
        scope.made.add(copy := place.allocate(size))
    else:
        copy = _open_site(scope, place, size)
        is_movable = block.allocator is place.allocator and not block.pins
        if (
            is_movable
            and lead < block.size > place.guaranteed_bytes - place.allocator.allocated_bytes
        ):
            return place.migrate(holder, copy.block)
        place.commit_room(copy.block, holder.nbytes)
        scope.pool.ledger.grow(copy, holder.nbytes)
        place.copied_bytes += holder.nbytes * bool(block.pins)
    copy.nbytes = holder.nbytes
    is_read = not scope.pool.ledger.has_only_own_pins(block)  # The old block then stays charged.
    if is_read and (account := scope.take(place, holder.nbytes)):
        scope.pool.accounts.assign(account, (copy,))
    return _exchange(scope, holder, copy)


def _exchange(scope: Scope, holder: Holder, copy: Holder) -> None:
    copy_block(copy.block, old := holder.block, holder.nbytes)
    scope.pool.ledger.swap(holder, copy)
    scope.pool.accounts.transfer(old, holder.block)
    scope.discard((copy,))


def _clear_way(
    scope: Scope, place: Place, block: Block, size: int, movable: Collection[Holder]
) -> None:
    """Moves the block's neighbours, if that is less work than to move it, or if it is pinned.

    It clears an eighth more than the block has, since finding them visits every block.
    """
    allocator, ledger = place.allocator, scope.pool.ledger
    end = block.offset + max(size, block.size * 9 // 8) + allocator.page_bytes
    near = (other for other in allocator.blocks() if block.offset < other.offset < end)
    ordered = sorted((other for other in near if other.size), key=attrgetter("offset"))
    neighbours = list(takewhile(lambda other: not other.pins, ordered))
    total = sum(sizes := [other.size for other in neighbours])
    if not 0 < total <= place.free_bytes - allocator.page_bytes:
        return
    if total > block.size and not block.pins:
        return
    site = _open_site(scope, place, total)
    place.commit_room(site.block, total)
    ledger.grow(site, total)
    allocator.drop_room(site.block)
    scope.made.remove(site)
    site.block.holder = None
    scope.made.update(copies := ledger.adopt_all(allocator.split(site.block, sizes), sizes))
    for other, copy in zip(neighbours, copies, strict=True):
        is_own = other.holder in movable and not other.pins
        if holder := other.holder if is_own else ledger.claim_to_move(other):
            try:
                if other.size == copy.block.size:  # It may have grown since.
                    copy.nbytes = holder.nbytes
                    _exchange(scope, holder, copy)
            finally:
                ledger.unclaim((), () if is_own else (holder,))
    scope.discard(copies)
