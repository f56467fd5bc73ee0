"""Revisions in shared memory, by which a local client sees that a value it has is still current.

The table is uint64s. Slot 0 has the revision of the last write in place, to any tensor. Each of the
others has the revision of the last binding or removal among the names that hash to it. The server
writes a slot before anyone can learn of the change in any other way.

One more slot follows those. It rises before the server gives back any page of a GPU.
"""

import zlib

SLOTS = 8192
WRITES = 0
GPU_RELEASES = SLOTS
TABLE_BYTES = 8 * (SLOTS + 1)


def slot_of(name: str) -> int:
    return 1 + zlib.crc32(name.encode(errors="replace")) % (SLOTS - 1)
