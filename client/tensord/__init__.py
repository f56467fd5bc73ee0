"""The tensord client: named tensors in a server's memory, shared between processes and hosts."""

from tensord import aio
from tensord._convert.payloads import Ragged
from tensord._convert.ragged import ragged
from tensord._convert.sequences import padded, unragged
from tensord.credentials import Tls
from tensord.drafts import Draft, Shard
from tensord.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    NotAllocated,
    NotFound,
    OutOfMemory,
    PermissionDenied,
    TensordError,
    Timeout,
    Unavailable,
)
from tensord.expressions import concat, stack, where
from tensord.following import Follower, follow
from tensord.handles import DenseTensor, Expression, StringTensor, Tensor
from tensord.modules import attach, meta_parameters
from tensord.queues import Batch, Queue
from tensord.results import (
    ClusterInfo,
    ClusterSet,
    CompactResult,
    DraftInfo,
    PageMap,
    PinInfo,
    PlaceStats,
    QueueStats,
    ReleaseResult,
    SnapshotResult,
    SpaceInfo,
    TensorInfo,
    TensorSet,
    Usage,
    VersionInfo,
)
from tensord.statuses import FollowerInfo, SetStatus
from tensord.store import Store, connect
from tensord.versions import Version

__version__ = "0.1.0"

__all__ = [
    "AlreadyExists",
    "Batch",
    "ClusterInfo",
    "ClusterSet",
    "CompactResult",
    "Conflict",
    "DenseTensor",
    "Draft",
    "DraftInfo",
    "Expression",
    "Follower",
    "FollowerInfo",
    "InvalidArgument",
    "NotAllocated",
    "NotFound",
    "OutOfMemory",
    "PageMap",
    "PermissionDenied",
    "PinInfo",
    "PlaceStats",
    "Queue",
    "QueueStats",
    "Ragged",
    "ReleaseResult",
    "SetStatus",
    "Shard",
    "SnapshotResult",
    "SpaceInfo",
    "Store",
    "StringTensor",
    "Tensor",
    "TensorInfo",
    "TensorSet",
    "TensordError",
    "Timeout",
    "Tls",
    "Unavailable",
    "Usage",
    "Version",
    "VersionInfo",
    "aio",
    "attach",
    "concat",
    "connect",
    "follow",
    "meta_parameters",
    "padded",
    "ragged",
    "stack",
    "unragged",
    "where",
]
