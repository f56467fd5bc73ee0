from tensord.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Greeting(_message.Message):
    __slots__ = ("instance", "protocol")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    instance: str
    protocol: int
    def __init__(self, instance: _Optional[str] = ..., protocol: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("session", "inherit", "token", "index", "protocol")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    INHERIT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    inherit: _containers.RepeatedScalarFieldContainer[int]
    token: str
    index: bool
    protocol: int
    def __init__(self, session: _Optional[bytes] = ..., inherit: _Optional[_Iterable[int]] = ..., token: _Optional[str] = ..., index: bool = ..., protocol: _Optional[int] = ...) -> None: ...

class Joined(_message.Message):
    __slots__ = ("session", "regions", "gpus", "outlives_server", "index_region", "is_limited", "index_epoch")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    OUTLIVES_SERVER_FIELD_NUMBER: _ClassVar[int]
    INDEX_REGION_FIELD_NUMBER: _ClassVar[int]
    IS_LIMITED_FIELD_NUMBER: _ClassVar[int]
    INDEX_EPOCH_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    gpus: _containers.RepeatedCompositeFieldContainer[GpuRegion]
    outlives_server: bool
    index_region: int
    is_limited: bool
    index_epoch: int
    def __init__(self, session: _Optional[bytes] = ..., regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., gpus: _Optional[_Iterable[_Union[GpuRegion, _Mapping]]] = ..., outlives_server: bool = ..., index_region: _Optional[int] = ..., is_limited: bool = ..., index_epoch: _Optional[int] = ...) -> None: ...

class GpuRegion(_message.Message):
    __slots__ = ("place", "uuid", "nbytes", "page_bytes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    place: str
    uuid: bytes
    nbytes: int
    page_bytes: int
    def __init__(self, place: _Optional[str] = ..., uuid: _Optional[bytes] = ..., nbytes: _Optional[int] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class ExportPagesRequest(_message.Message):
    __slots__ = ("gpu", "pages")
    GPU_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    gpu: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, gpu: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("place", "nbytes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    place: str
    nbytes: int
    def __init__(self, place: _Optional[str] = ..., nbytes: _Optional[int] = ...) -> None: ...

class LocalRequest(_message.Message):
    __slots__ = ("method", "body", "call", "unpin", "abandon", "gpus", "reads", "read_cells", "touched_freed_page")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    UNPIN_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    READ_CELLS_FIELD_NUMBER: _ClassVar[int]
    TOUCHED_FREED_PAGE_FIELD_NUMBER: _ClassVar[int]
    method: str
    body: bytes
    call: int
    unpin: _containers.RepeatedScalarFieldContainer[int]
    abandon: _containers.RepeatedScalarFieldContainer[int]
    gpus: _containers.RepeatedScalarFieldContainer[int]
    reads: int
    read_cells: _containers.RepeatedScalarFieldContainer[int]
    touched_freed_page: bool
    def __init__(self, method: _Optional[str] = ..., body: _Optional[bytes] = ..., call: _Optional[int] = ..., unpin: _Optional[_Iterable[int]] = ..., abandon: _Optional[_Iterable[int]] = ..., gpus: _Optional[_Iterable[int]] = ..., reads: _Optional[int] = ..., read_cells: _Optional[_Iterable[int]] = ..., touched_freed_page: bool = ...) -> None: ...

class LocalReply(_message.Message):
    __slots__ = ("body", "error", "reservation", "more", "may_read_all")
    BODY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESERVATION_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    MAY_READ_ALL_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    error: Error
    reservation: Reservation
    more: bool
    may_read_all: bool
    def __init__(self, body: _Optional[bytes] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., reservation: _Optional[_Union[Reservation, _Mapping]] = ..., more: bool = ..., may_read_all: bool = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: _tensor_pb2.Reason
    message: str
    def __init__(self, reason: _Optional[_Union[_tensor_pb2.Reason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Reservation(_message.Message):
    __slots__ = ("slots",)
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("region", "offset", "gpu", "strides", "skip")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    region: int
    offset: int
    gpu: int
    strides: _containers.RepeatedScalarFieldContainer[int]
    skip: bool
    def __init__(self, region: _Optional[int] = ..., offset: _Optional[int] = ..., gpu: _Optional[int] = ..., strides: _Optional[_Iterable[int]] = ..., skip: bool = ...) -> None: ...

class MutableDataRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class MapDraftRequest(_message.Message):
    __slots__ = ("lease", "key", "dtype", "shape")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    key: str
    dtype: _tensor_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[bytes] = ..., key: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
