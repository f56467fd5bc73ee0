from tensord.v1 import expression_pb2 as _expression_pb2
from tensord.v1 import tensor_pb2 as _tensor_pb2
from tensord.v1 import tensor_service_pb2 as _tensor_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LeaseRequest(_message.Message):
    __slots__ = ("id", "seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    seconds: float
    def __init__(self, id: _Optional[bytes] = ..., seconds: _Optional[float] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("id", "is_held")
    ID_FIELD_NUMBER: _ClassVar[int]
    IS_HELD_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    is_held: bool
    def __init__(self, id: _Optional[bytes] = ..., is_held: bool = ...) -> None: ...

class RenewLeaseRequest(_message.Message):
    __slots__ = ("lease", "seconds", "hold", "serial")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    seconds: float
    hold: bool
    serial: int
    def __init__(self, lease: _Optional[bytes] = ..., seconds: _Optional[float] = ..., hold: bool = ..., serial: _Optional[int] = ...) -> None: ...

class EndLeaseRequest(_message.Message):
    __slots__ = ("lease", "cause")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    cause: str
    def __init__(self, lease: _Optional[bytes] = ..., cause: _Optional[str] = ...) -> None: ...

class LeaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BeginDraftRequest(_message.Message):
    __slots__ = ("set", "tag", "writers", "rank", "timeout_seconds", "dtype", "lease", "process_age_seconds", "client_age_seconds")
    SET_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PROCESS_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    set: _tensor_service_pb2.PublishRequest
    tag: str
    writers: int
    rank: int
    timeout_seconds: float
    dtype: _tensor_pb2.DType
    lease: LeaseRequest
    process_age_seconds: float
    client_age_seconds: float
    def __init__(self, set: _Optional[_Union[_tensor_service_pb2.PublishRequest, _Mapping]] = ..., tag: _Optional[str] = ..., writers: _Optional[int] = ..., rank: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., lease: _Optional[_Union[LeaseRequest, _Mapping]] = ..., process_age_seconds: _Optional[float] = ..., client_age_seconds: _Optional[float] = ...) -> None: ...

class PutDraftRequest(_message.Message):
    __slots__ = ("lease", "parts", "coming_bytes")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COMING_BYTES_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    parts: _containers.RepeatedCompositeFieldContainer[DraftPart]
    coming_bytes: int
    def __init__(self, lease: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[DraftPart, _Mapping]]] = ..., coming_bytes: _Optional[int] = ...) -> None: ...

class DraftPart(_message.Message):
    __slots__ = ("key", "value", "shape", "offset", "same_as", "like", "lod")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_FIELD_NUMBER: _ClassVar[int]
    LIKE_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: _tensor_pb2.Value
    shape: _containers.RepeatedScalarFieldContainer[int]
    offset: _containers.RepeatedScalarFieldContainer[int]
    same_as: str
    like: str
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Value, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., offset: _Optional[_Iterable[int]] = ..., same_as: _Optional[str] = ..., like: _Optional[str] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ...) -> None: ...

class PutDraftStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: PutDraftRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[PutDraftRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class PutDraftResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FinishDraftRequest(_message.Message):
    __slots__ = ("lease", "no_wait", "attrs")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NO_WAIT_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    no_wait: bool
    attrs: _containers.ScalarMap[str, str]
    def __init__(self, lease: _Optional[bytes] = ..., no_wait: bool = ..., attrs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class DraftsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DraftsResponse(_message.Message):
    __slots__ = ("drafts",)
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    drafts: _containers.RepeatedCompositeFieldContainer[DraftInfo]
    def __init__(self, drafts: _Optional[_Iterable[_Union[DraftInfo, _Mapping]]] = ...) -> None: ...

class DraftInfo(_message.Message):
    __slots__ = ("prefix", "tag", "writers", "joined", "finished", "tensors", "nbytes", "age_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    tag: str
    writers: int
    joined: int
    finished: int
    tensors: int
    nbytes: int
    age_seconds: float
    def __init__(self, prefix: _Optional[str] = ..., tag: _Optional[str] = ..., writers: _Optional[int] = ..., joined: _Optional[int] = ..., finished: _Optional[int] = ..., tensors: _Optional[int] = ..., nbytes: _Optional[int] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class OpenVersionRequest(_message.Message):
    __slots__ = ("prefix", "revision", "lease", "whole", "stale")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    lease: LeaseRequest
    whole: bool
    stale: bool
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., lease: _Optional[_Union[LeaseRequest, _Mapping]] = ..., whole: bool = ..., stale: bool = ...) -> None: ...

class OpenVersionResponse(_message.Message):
    __slots__ = ("lease", "revision", "attrs", "page")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    revision: int
    attrs: _containers.ScalarMap[str, str]
    page: _tensor_service_pb2.ListResponse
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., revision: _Optional[int] = ..., attrs: _Optional[_Mapping[str, str]] = ..., page: _Optional[_Union[_tensor_service_pb2.ListResponse, _Mapping]] = ...) -> None: ...

class ListVersionRequest(_message.Message):
    __slots__ = ("lease", "page_token")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    page_token: str
    def __init__(self, lease: _Optional[bytes] = ..., page_token: _Optional[str] = ...) -> None: ...

class ReadVersionRequest(_message.Message):
    __slots__ = ("lease", "parts")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    parts: _containers.RepeatedCompositeFieldContainer[ReadPart]
    def __init__(self, lease: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[ReadPart, _Mapping]]] = ...) -> None: ...

class ReadPart(_message.Message):
    __slots__ = ("key", "index")
    KEY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    key: str
    index: _containers.RepeatedCompositeFieldContainer[_expression_pb2.Argument]
    def __init__(self, key: _Optional[str] = ..., index: _Optional[_Iterable[_Union[_expression_pb2.Argument, _Mapping]]] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("prefix", "page_token")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_token: int
    def __init__(self, prefix: _Optional[str] = ..., page_token: _Optional[int] = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("versions", "next_page_token")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionInfo]
    next_page_token: int
    def __init__(self, versions: _Optional[_Iterable[_Union[VersionInfo, _Mapping]]] = ..., next_page_token: _Optional[int] = ...) -> None: ...

class VersionInfo(_message.Message):
    __slots__ = ("prefix", "revision", "attrs", "tensors", "nbytes")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    attrs: _containers.ScalarMap[str, str]
    tensors: int
    nbytes: int
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., attrs: _Optional[_Mapping[str, str]] = ..., tensors: _Optional[int] = ..., nbytes: _Optional[int] = ...) -> None: ...

class RetainedRequest(_message.Message):
    __slots__ = ("page_token",)
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    def __init__(self, page_token: _Optional[str] = ...) -> None: ...

class RetainedResponse(_message.Message):
    __slots__ = ("versions", "next_page_token")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionInfo]
    next_page_token: str
    def __init__(self, versions: _Optional[_Iterable[_Union[VersionInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("prefix", "revision", "if_revision")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    if_revision: int
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., if_revision: _Optional[int] = ...) -> None: ...
