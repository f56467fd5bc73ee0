from tensord.v1 import tensor_service_pb2 as _tensor_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClusterResponse(_message.Message):
    __slots__ = ("servers", "sets", "traffic")
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    servers: _containers.RepeatedScalarFieldContainer[str]
    sets: _containers.RepeatedCompositeFieldContainer[ClusterSet]
    traffic: Traffic
    def __init__(self, servers: _Optional[_Iterable[str]] = ..., sets: _Optional[_Iterable[_Union[ClusterSet, _Mapping]]] = ..., traffic: _Optional[_Union[Traffic, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("prefix", "revision", "replicas", "tensors", "nbytes", "holders", "state")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    replicas: int
    tensors: int
    nbytes: int
    holders: _containers.RepeatedScalarFieldContainer[str]
    state: str
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., replicas: _Optional[int] = ..., tensors: _Optional[int] = ..., nbytes: _Optional[int] = ..., holders: _Optional[_Iterable[str]] = ..., state: _Optional[str] = ...) -> None: ...

class VersionRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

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

class Manifest(_message.Message):
    __slots__ = ("set", "digests")
    SET_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    set: _tensor_service_pb2.PublishRequest
    digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, set: _Optional[_Union[_tensor_service_pb2.PublishRequest, _Mapping]] = ..., digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("version", "keys", "puller")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PULLER_FIELD_NUMBER: _ClassVar[int]
    version: str
    keys: _containers.RepeatedScalarFieldContainer[str]
    puller: str
    def __init__(self, version: _Optional[str] = ..., keys: _Optional[_Iterable[str]] = ..., puller: _Optional[str] = ...) -> None: ...
