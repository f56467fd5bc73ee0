from tensord.v1 import tensor_pb2 as _tensor_pb2
from tensord.v1 import tensor_service_pb2 as _tensor_service_pb2
from tensord.v1 import version_service_pb2 as _version_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpenQueueRequest(_message.Message):
    __slots__ = ("name", "capacity")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    name: str
    capacity: int
    def __init__(self, name: _Optional[str] = ..., capacity: _Optional[int] = ...) -> None: ...

class OpenQueueResponse(_message.Message):
    __slots__ = ("home", "capacity")
    HOME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    home: str
    capacity: int
    def __init__(self, home: _Optional[str] = ..., capacity: _Optional[int] = ...) -> None: ...

class ItemLabels(_message.Message):
    __slots__ = ("ids", "steps", "attrs", "lengths")
    IDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    steps: _containers.RepeatedScalarFieldContainer[int]
    attrs: _containers.RepeatedScalarFieldContainer[str]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., steps: _Optional[_Iterable[int]] = ..., attrs: _Optional[_Iterable[str]] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class PutItemsRequest(_message.Message):
    __slots__ = ("name", "labels", "members", "scalars", "producer")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    name: str
    labels: ItemLabels
    members: _containers.RepeatedCompositeFieldContainer[_tensor_service_pb2.Member]
    scalars: _containers.RepeatedScalarFieldContainer[str]
    producer: str
    def __init__(self, name: _Optional[str] = ..., labels: _Optional[_Union[ItemLabels, _Mapping]] = ..., members: _Optional[_Iterable[_Union[_tensor_service_pb2.Member, _Mapping]]] = ..., scalars: _Optional[_Iterable[str]] = ..., producer: _Optional[str] = ...) -> None: ...

class PutItemsStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: PutItemsRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[PutItemsRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class PutItemsResponse(_message.Message):
    __slots__ = ("added", "known", "room")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    added: bool
    known: _containers.RepeatedScalarFieldContainer[int]
    room: int
    def __init__(self, added: bool = ..., known: _Optional[_Iterable[int]] = ..., room: _Optional[int] = ...) -> None: ...

class TakeItemsRequest(_message.Message):
    __slots__ = ("name", "count", "min_step", "aside", "lease")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_STEP_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    min_step: int
    aside: bool
    lease: _version_service_pb2.LeaseRequest
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., min_step: _Optional[int] = ..., aside: bool = ..., lease: _Optional[_Union[_version_service_pb2.LeaseRequest, _Mapping]] = ...) -> None: ...

class TakenItems(_message.Message):
    __slots__ = ("lease", "runs", "keys", "scalars")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    lease: _version_service_pb2.Lease
    runs: _containers.RepeatedCompositeFieldContainer[ItemLabels]
    keys: _containers.RepeatedScalarFieldContainer[str]
    scalars: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lease: _Optional[_Union[_version_service_pb2.Lease, _Mapping]] = ..., runs: _Optional[_Iterable[_Union[ItemLabels, _Mapping]]] = ..., keys: _Optional[_Iterable[str]] = ..., scalars: _Optional[_Iterable[str]] = ...) -> None: ...

class AckItemsRequest(_message.Message):
    __slots__ = ("name", "batch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    batch: bytes
    def __init__(self, name: _Optional[str] = ..., batch: _Optional[bytes] = ...) -> None: ...

class AckItemsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WaitQueueRequest(_message.Message):
    __slots__ = ("name", "count", "aside", "timeout_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    aside: bool
    timeout_seconds: float
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., aside: bool = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class WaitQueueResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class QueuesRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class QueuesResponse(_message.Message):
    __slots__ = ("queues",)
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    queues: _containers.RepeatedCompositeFieldContainer[QueueStats]
    def __init__(self, queues: _Optional[_Iterable[_Union[QueueStats, _Mapping]]] = ...) -> None: ...

class QueueStats(_message.Message):
    __slots__ = ("name", "capacity", "put", "waiting", "taken", "set_aside", "acknowledged", "stale", "nbytes", "producers")
    class ProducersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    capacity: int
    put: int
    waiting: int
    taken: int
    set_aside: int
    acknowledged: int
    stale: int
    nbytes: int
    producers: _containers.ScalarMap[str, float]
    def __init__(self, name: _Optional[str] = ..., capacity: _Optional[int] = ..., put: _Optional[int] = ..., waiting: _Optional[int] = ..., taken: _Optional[int] = ..., set_aside: _Optional[int] = ..., acknowledged: _Optional[int] = ..., stale: _Optional[int] = ..., nbytes: _Optional[int] = ..., producers: _Optional[_Mapping[str, float]] = ...) -> None: ...

class DeleteQueueRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteQueueResponse(_message.Message):
    __slots__ = ("home",)
    HOME_FIELD_NUMBER: _ClassVar[int]
    home: str
    def __init__(self, home: _Optional[str] = ...) -> None: ...
