"""The layout of the shared index, from which a local client reads with no round trip.

It is an array of uint64 stamps, and then as many cells. A name lies in one of `WAYS` cells, from
the one that its CRC-32 gives. A cell is `HEAD`, the name, and its form: a TensorInfo with all else.
In a form, `lod_omitted` says that there is a LoD, and `ttl_seconds` that the name expires.

A stamp is 0 while its cell does not hold, and otherwise a number that no cell has had before. The
server clears it before the name, the bytes or their address change. So what a client has copied is
whole and current if the stamp is the same afterwards, and the server still lives.

One more uint64 follows the stamps. It rises when tokens change, and a client must then ask whether
it may still read every name before it goes on.
"""

import platform
import struct

BUCKETS, WAYS = 1 << 16, 8
CELLS = BUCKETS + WAYS
EPOCH = CELLS
CELL_BYTES = 256
CELLS_AT = 8 * CELLS + -8 * CELLS % 4096
INDEX_BYTES = CELLS_AT + CELLS * CELL_BYTES
# The lengths of the name and of the form, the holder's offset, the revision and the holder's id.
HEAD = struct.Struct("<HHQQQ")

# Python has no memory fences, so the processor must keep stores in order, and loads too.
IS_ORDERED = platform.machine() == "x86_64"
