from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlacesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PlacesResponse(_message.Message):
    __slots__ = ("places",)
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[PlaceStats]
    def __init__(self, places: _Optional[_Iterable[_Union[PlaceStats, _Mapping]]] = ...) -> None: ...

class PlaceRequest(_message.Message):
    __slots__ = ("place",)
    PLACE_FIELD_NUMBER: _ClassVar[int]
    place: str
    def __init__(self, place: _Optional[str] = ...) -> None: ...

class PlaceStats(_message.Message):
    __slots__ = ("place", "capacity_bytes", "allocated_bytes", "reserved_bytes", "pinned_bytes", "releasable_bytes", "fragmented_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "page_bytes", "blocks", "moved_bytes", "copied_bytes", "spilled_bytes", "heap_bytes", "history_bytes", "draft_bytes", "index_bytes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELEASABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAP_BYTES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    place: str
    capacity_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    pinned_bytes: int
    releasable_bytes: int
    fragmented_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    page_bytes: int
    blocks: int
    moved_bytes: int
    copied_bytes: int
    spilled_bytes: int
    heap_bytes: int
    history_bytes: int
    draft_bytes: int
    index_bytes: int
    def __init__(self, place: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., allocated_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., releasable_bytes: _Optional[int] = ..., fragmented_bytes: _Optional[int] = ..., peak_allocated_bytes: _Optional[int] = ..., peak_reserved_bytes: _Optional[int] = ..., page_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., moved_bytes: _Optional[int] = ..., copied_bytes: _Optional[int] = ..., spilled_bytes: _Optional[int] = ..., heap_bytes: _Optional[int] = ..., history_bytes: _Optional[int] = ..., draft_bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ...) -> None: ...

class PinsRequest(_message.Message):
    __slots__ = ("place", "page_token")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    place: str
    page_token: int
    def __init__(self, place: _Optional[str] = ..., page_token: _Optional[int] = ...) -> None: ...

class PinsResponse(_message.Message):
    __slots__ = ("pins", "next_page_token")
    PINS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.RepeatedCompositeFieldContainer[PinInfo]
    next_page_token: int
    def __init__(self, pins: _Optional[_Iterable[_Union[PinInfo, _Mapping]]] = ..., next_page_token: _Optional[int] = ...) -> None: ...

class PinInfo(_message.Message):
    __slots__ = ("pid", "process", "name", "nbytes", "age_seconds", "mutable", "deleted")
    PID_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MUTABLE_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    pid: int
    process: str
    name: str
    nbytes: int
    age_seconds: float
    mutable: bool
    deleted: bool
    def __init__(self, pid: _Optional[int] = ..., process: _Optional[str] = ..., name: _Optional[str] = ..., nbytes: _Optional[int] = ..., age_seconds: _Optional[float] = ..., mutable: bool = ..., deleted: bool = ...) -> None: ...

class PageMap(_message.Message):
    __slots__ = ("stats", "pages", "live_bytes", "pinned_bytes")
    STATS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    stats: PlaceStats
    pages: _containers.RepeatedScalarFieldContainer[int]
    live_bytes: _containers.RepeatedScalarFieldContainer[int]
    pinned_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stats: _Optional[_Union[PlaceStats, _Mapping]] = ..., pages: _Optional[_Iterable[int]] = ..., live_bytes: _Optional[_Iterable[int]] = ..., pinned_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ("released_bytes",)
    RELEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
    released_bytes: int
    def __init__(self, released_bytes: _Optional[int] = ...) -> None: ...

class CompactRequest(_message.Message):
    __slots__ = ("place", "max_bytes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    place: str
    max_bytes: int
    def __init__(self, place: _Optional[str] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class CompactResponse(_message.Message):
    __slots__ = ("moved_bytes", "released_bytes", "pinned_bytes")
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    moved_bytes: int
    released_bytes: int
    pinned_bytes: int
    def __init__(self, moved_bytes: _Optional[int] = ..., released_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("revision", "tensors", "written_bytes", "total_bytes")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    revision: int
    tensors: int
    written_bytes: int
    total_bytes: int
    def __init__(self, revision: _Optional[int] = ..., tensors: _Optional[int] = ..., written_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class SetCapacityRequest(_message.Message):
    __slots__ = ("place", "capacity_bytes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    place: str
    capacity_bytes: int
    def __init__(self, place: _Optional[str] = ..., capacity_bytes: _Optional[int] = ...) -> None: ...

class UsageRequest(_message.Message):
    __slots__ = ("prefix", "max_children")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    MAX_CHILDREN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    max_children: int
    def __init__(self, prefix: _Optional[str] = ..., max_children: _Optional[int] = ...) -> None: ...

class UsageResponse(_message.Message):
    __slots__ = ("prefixes", "tensors", "held_bytes", "history_bytes", "draft_bytes", "deleted_bytes", "has_more")
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DELETED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    prefixes: _containers.RepeatedScalarFieldContainer[str]
    tensors: _containers.RepeatedScalarFieldContainer[int]
    held_bytes: _containers.RepeatedScalarFieldContainer[int]
    history_bytes: _containers.RepeatedScalarFieldContainer[int]
    draft_bytes: _containers.RepeatedScalarFieldContainer[int]
    deleted_bytes: _containers.RepeatedScalarFieldContainer[int]
    has_more: bool
    def __init__(self, prefixes: _Optional[_Iterable[str]] = ..., tensors: _Optional[_Iterable[int]] = ..., held_bytes: _Optional[_Iterable[int]] = ..., history_bytes: _Optional[_Iterable[int]] = ..., draft_bytes: _Optional[_Iterable[int]] = ..., deleted_bytes: _Optional[_Iterable[int]] = ..., has_more: bool = ...) -> None: ...

class SpacesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SpacesResponse(_message.Message):
    __slots__ = ("spaces",)
    SPACES_FIELD_NUMBER: _ClassVar[int]
    spaces: _containers.RepeatedCompositeFieldContainer[SpaceInfo]
    def __init__(self, spaces: _Optional[_Iterable[_Union[SpaceInfo, _Mapping]]] = ...) -> None: ...

class SpaceInfo(_message.Message):
    __slots__ = ("prefix", "quota", "evict", "charged_bytes", "evictions", "evicted_bytes", "refusals")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    CHARGED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    quota: int
    evict: bool
    charged_bytes: int
    evictions: int
    evicted_bytes: int
    refusals: int
    def __init__(self, prefix: _Optional[str] = ..., quota: _Optional[int] = ..., evict: bool = ..., charged_bytes: _Optional[int] = ..., evictions: _Optional[int] = ..., evicted_bytes: _Optional[int] = ..., refusals: _Optional[int] = ...) -> None: ...

class SetSpaceRequest(_message.Message):
    __slots__ = ("prefix", "quota", "evict")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    quota: int
    evict: bool
    def __init__(self, prefix: _Optional[str] = ..., quota: _Optional[int] = ..., evict: bool = ...) -> None: ...

class RemoveSpaceRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class RemoveSpaceResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
