"""The bounds that client and server agree on. docs/limits.md explains them to users."""

from tensord.errors import InvalidArgument

MAX_NAME_BYTES = 1024
MAX_LAYOUT_CHARS = 32
MAX_RANK = 32
MAX_MESSAGE_BYTES = 64 << 20  # A gRPC request, or a frame on the local lane.
MAX_TENSORS = 10_000_000  # The default of the server's option.
MAX_SET_MEMBERS = 200_000
MAX_REPLICAS = 64
MAX_ATTRS_BYTES = 1 << 20
MAX_TREE_DEPTH = 100
MAX_KEEP = 1024  # The versions of one set.
MAX_WRITERS = 1024  # Of one draft.
MAX_TAG_BYTES = 256
MAX_FOLLOWER_NAME_BYTES = 200
MAX_DRAFT_BOXES = 2_000_000
MAX_TENSOR_BOXES = 16_384
MAX_LEASES = 2048  # Writers, open versions and taken batches. On gRPC each may park two threads.
MAX_LEASE_S = 86_400
MAX_LOD_OFFSETS = 8_000_000  # So many still fit one message.
MAX_INFOS = 10_000  # The parts of a split or of a ReadVersion, or the names of a Stat.
MAX_BATCH = 10_000  # Names in one `feed_many` or `fetch_many`.
MAX_APPENDS = 256  # The tensors of one append, which it claims all at once.
MAX_QUEUES = 256
MAX_QUEUE_ITEMS = 1_000_000  # A queue's capacity.
MAX_PUT_ITEMS = 1024  # In one call. The Python client makes as many as it needs.
MAX_TAKE_ITEMS = 8192
MAX_ITEM_KEYS = 256
MAX_ITEM_ID_BYTES = 200
MAX_ITEM_ATTRS_BYTES = 4096
MAX_SPACES = 1024
MAX_CHILDREN = 2000  # In one reply to `usage`, which then fits a stock gRPC client's 4 MiB.
MAX_OPERATIONS = 1024  # In one expression, which bounds its depth too.
MAX_ARGUMENTS = 65_536
MAX_OPERAND_BYTES = 32 << 20  # An array inside an expression, which travels in one message.

# A smaller payload rides in the message: a copy of it costs less than a pin or a reservation.
INLINE_BYTES = 64 << 10
# Half of the 4 MiB that a stock gRPC client accepts.
CHUNK_BYTES = 2 << 20


def check_lod_size(levels: int, offsets: int) -> None:
    if levels > MAX_RANK or offsets > MAX_LOD_OFFSETS:
        raise InvalidArgument(
            f"a LoD of {levels} levels and {offsets} offsets is over the limit of "
            f"{MAX_RANK} levels and {MAX_LOD_OFFSETS} offsets"
        )
