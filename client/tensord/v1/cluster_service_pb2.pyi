from tensord.v1 import fleet_service_pb2 as _fleet_service_pb2
from tensord.v1 import tensor_service_pb2 as _tensor_service_pb2
from tensord.v1 import version_service_pb2 as _version_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClusterResponse(_message.Message):
    __slots__ = ("servers", "sets", "traffic", "pulls")
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    servers: _containers.RepeatedScalarFieldContainer[str]
    sets: _containers.RepeatedCompositeFieldContainer[ClusterSet]
    traffic: Traffic
    pulls: _containers.RepeatedCompositeFieldContainer[_fleet_service_pb2.PullInfo]
    def __init__(self, servers: _Optional[_Iterable[str]] = ..., sets: _Optional[_Iterable[_Union[ClusterSet, _Mapping]]] = ..., traffic: _Optional[_Union[Traffic, _Mapping]] = ..., pulls: _Optional[_Iterable[_Union[_fleet_service_pb2.PullInfo, _Mapping]]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("undo",)
    UNDO_FIELD_NUMBER: _ClassVar[int]
    undo: bool
    def __init__(self, undo: bool = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("handed", "left")
    HANDED_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    handed: _containers.RepeatedScalarFieldContainer[str]
    left: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handed: _Optional[_Iterable[str]] = ..., left: _Optional[_Iterable[str]] = ...) -> None: ...

class RelayRequest(_message.Message):
    __slots__ = ("operation", "arguments")
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    operation: str
    arguments: bytes
    def __init__(self, operation: _Optional[str] = ..., arguments: _Optional[bytes] = ...) -> None: ...

class RelayResponse(_message.Message):
    __slots__ = ("result", "failure", "is_refused", "is_compacted")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    IS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    IS_COMPACTED_FIELD_NUMBER: _ClassVar[int]
    result: bytes
    failure: str
    is_refused: bool
    is_compacted: bool
    def __init__(self, result: _Optional[bytes] = ..., failure: _Optional[str] = ..., is_refused: bool = ..., is_compacted: bool = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("sent_bytes", "sent_for_bytes", "received_bytes", "received_for_bytes")
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_FOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FOR_BYTES_FIELD_NUMBER: _ClassVar[int]
    sent_bytes: int
    sent_for_bytes: int
    received_bytes: int
    received_for_bytes: int
    def __init__(self, sent_bytes: _Optional[int] = ..., sent_for_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ..., received_for_bytes: _Optional[int] = ...) -> None: ...

class ClusterSet(_message.Message):
    __slots__ = ("prefix", "revision", "replicas", "tensors", "nbytes", "holders", "state", "shards", "held_bytes")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    replicas: int
    tensors: int
    nbytes: int
    holders: _containers.RepeatedScalarFieldContainer[str]
    state: str
    shards: int
    held_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., replicas: _Optional[int] = ..., tensors: _Optional[int] = ..., nbytes: _Optional[int] = ..., holders: _Optional[_Iterable[str]] = ..., state: _Optional[str] = ..., shards: _Optional[int] = ..., held_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class VersionRequest(_message.Message):
    __slots__ = ("prefix", "version", "known_since")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KNOWN_SINCE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    version: str
    known_since: int
    def __init__(self, prefix: _Optional[str] = ..., version: _Optional[str] = ..., known_since: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ("version", "shard")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    version: VersionRequest
    shard: int
    def __init__(self, version: _Optional[_Union[VersionRequest, _Mapping]] = ..., shard: _Optional[int] = ...) -> None: ...

class HoldResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("damaged",)
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    damaged: bool
    def __init__(self, damaged: bool = ...) -> None: ...

class DropReplicaRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class DropReplicaResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Copies(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class ReferRequest(_message.Message):
    __slots__ = ("copy", "puller")
    COPY_FIELD_NUMBER: _ClassVar[int]
    PULLER_FIELD_NUMBER: _ClassVar[int]
    copy: str
    puller: str
    def __init__(self, copy: _Optional[str] = ..., puller: _Optional[str] = ...) -> None: ...

class Referral(_message.Message):
    __slots__ = ("position", "parents")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    position: int
    parents: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, position: _Optional[int] = ..., parents: _Optional[_Iterable[str]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("version", "attrs_only")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ATTRS_ONLY_FIELD_NUMBER: _ClassVar[int]
    version: VersionRequest
    attrs_only: bool
    def __init__(self, version: _Optional[_Union[VersionRequest, _Mapping]] = ..., attrs_only: bool = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("description",)
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    description: bytes
    def __init__(self, description: _Optional[bytes] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("manifest", "manifest_bytes", "attrs")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    manifest: bytes
    manifest_bytes: int
    attrs: _containers.ScalarMap[str, str]
    def __init__(self, manifest: _Optional[bytes] = ..., manifest_bytes: _Optional[int] = ..., attrs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("set", "is_sharded", "tiles")
    SET_FIELD_NUMBER: _ClassVar[int]
    IS_SHARDED_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    set: _tensor_service_pb2.PublishRequest
    is_sharded: bool
    tiles: _containers.RepeatedCompositeFieldContainer[Tile]
    def __init__(self, set: _Optional[_Union[_tensor_service_pb2.PublishRequest, _Mapping]] = ..., is_sharded: bool = ..., tiles: _Optional[_Iterable[_Union[Tile, _Mapping]]] = ...) -> None: ...

class Tile(_message.Message):
    __slots__ = ("members", "shard", "start", "shape")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedScalarFieldContainer[int]
    shard: int
    start: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, members: _Optional[_Iterable[int]] = ..., shard: _Optional[int] = ..., start: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("version", "tiles", "bounds", "copy", "position", "base")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    version: VersionRequest
    tiles: _containers.RepeatedScalarFieldContainer[int]
    bounds: _containers.RepeatedScalarFieldContainer[int]
    copy: str
    position: int
    base: str
    def __init__(self, version: _Optional[_Union[VersionRequest, _Mapping]] = ..., tiles: _Optional[_Iterable[int]] = ..., bounds: _Optional[_Iterable[int]] = ..., copy: _Optional[str] = ..., position: _Optional[int] = ..., base: _Optional[str] = ...) -> None: ...

class DigestsResponse(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: bytes
    def __init__(self, digests: _Optional[bytes] = ...) -> None: ...

class JoinDraftRequest(_message.Message):
    __slots__ = ("writer", "server")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    writer: _version_service_pb2.BeginDraftRequest
    server: str
    def __init__(self, writer: _Optional[_Union[_version_service_pb2.BeginDraftRequest, _Mapping]] = ..., server: _Optional[str] = ...) -> None: ...

class JoinDraftResponse(_message.Message):
    __slots__ = ("draft",)
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    draft: str
    def __init__(self, draft: _Optional[str] = ...) -> None: ...

class DraftReport(_message.Message):
    __slots__ = ("draft", "rank", "parts", "attrs", "outcome")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    draft: str
    rank: int
    parts: _containers.RepeatedCompositeFieldContainer[_version_service_pb2.DraftPart]
    attrs: _containers.ScalarMap[str, str]
    outcome: DraftOutcome
    def __init__(self, draft: _Optional[str] = ..., rank: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[_version_service_pb2.DraftPart, _Mapping]]] = ..., attrs: _Optional[_Mapping[str, str]] = ..., outcome: _Optional[_Union[DraftOutcome, _Mapping]] = ...) -> None: ...

class AwaitDraftRequest(_message.Message):
    __slots__ = ("draft", "server")
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    draft: str
    server: str
    def __init__(self, draft: _Optional[str] = ..., server: _Optional[str] = ...) -> None: ...

class DraftOutcome(_message.Message):
    __slots__ = ("revision", "reason", "message")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    revision: int
    reason: str
    message: str
    def __init__(self, revision: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class SealShardRequest(_message.Message):
    __slots__ = ("draft", "version", "description", "shard", "servers")
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    draft: str
    version: VersionRequest
    description: bytes
    shard: int
    servers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, draft: _Optional[str] = ..., version: _Optional[_Union[VersionRequest, _Mapping]] = ..., description: _Optional[bytes] = ..., shard: _Optional[int] = ..., servers: _Optional[_Iterable[str]] = ...) -> None: ...
