"""The way out for a block that is half moved when the system refuses its next page.

It can neither go on nor go back, as another program has taken the pages behind it. So its bytes go
to anonymous memory, outside the capacity. Its holder then counts as spilled, and so returns to its
place when it is next used.
"""

import logging
from collections.abc import Callable
from functools import partial

from tensord._common.sizes import format_size
from tensord_server.memory.accounts import Accounts
from tensord_server.memory.allocator import Allocator
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.host import HostBacking
from tensord_server.memory.ranges import Range
from tensord_server.memory.transfer import copy_range

log = logging.getLogger(__name__)


def prepare_rescue(holder: Holder, accounts: Accounts) -> Callable[[list[Range]], None]:
    """Takes the addresses, which is all that can be refused, while the block is still whole."""
    size = holder.block.size
    backing = HostBacking(size + -size % HostBacking.page_bytes, factor=1)
    return partial(_rescue, holder, accounts, backing)


def _rescue(holder: Holder, accounts: Accounts, backing: HostBacking, pieces: list[Range]) -> None:
    """The caller has the holder alone, and frees its old block."""
    old = holder.block
    block = Allocator("heap", backing, backing.span_bytes).allocate(old.size)
    assert block is not None
    done = 0
    for start, end in pieces:
        copy_range(block, done, Block(old.allocator, start, end - start), 0, end - start)
        done += end - start
    holder.block, block.holder, old.holder = block, holder, None
    accounts.transfer(old, block)
    log.warning("%s: a block of %s waits on the heap", holder.place, format_size(old.size))
