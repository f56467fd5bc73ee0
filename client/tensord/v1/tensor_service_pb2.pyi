from tensord.v1 import expression_pb2 as _expression_pb2
from tensord.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HelloRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HelloResponse(_message.Message):
    __slots__ = ("version", "instance", "socket_path", "host_id", "outlives_server", "protocol")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    OUTLIVES_SERVER_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    version: str
    instance: str
    socket_path: str
    host_id: str
    outlives_server: bool
    protocol: int
    def __init__(self, version: _Optional[str] = ..., instance: _Optional[str] = ..., socket_path: _Optional[str] = ..., host_id: _Optional[str] = ..., outlives_server: bool = ..., protocol: _Optional[int] = ...) -> None: ...

class CreateRequest(_message.Message):
    __slots__ = ("name", "dtype", "shape", "place", "layout")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    place: str
    layout: str
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., place: _Optional[str] = ..., layout: _Optional[str] = ...) -> None: ...

class FeedRequest(_message.Message):
    __slots__ = ("name", "value", "place", "if_revision", "lod", "layout", "ttl_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: _tensor_pb2.Value
    place: str
    if_revision: int
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    layout: str
    ttl_seconds: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Value, _Mapping]] = ..., place: _Optional[str] = ..., if_revision: _Optional[int] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ..., layout: _Optional[str] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class FeedStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: FeedRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[FeedRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class FeedManyRequest(_message.Message):
    __slots__ = ("columns", "place", "ttl_seconds")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    place: str
    ttl_seconds: float
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., place: _Optional[str] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("names", "value", "lod")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    value: _tensor_pb2.Value
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., value: _Optional[_Union[_tensor_pb2.Value, _Mapping]] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ...) -> None: ...

class FeedManyStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: FeedManyRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[FeedManyRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class FetchManyRequest(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("name", "expression", "with_info")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    WITH_INFO_FIELD_NUMBER: _ClassVar[int]
    name: str
    expression: _expression_pb2.Expression
    with_info: bool
    def __init__(self, name: _Optional[str] = ..., expression: _Optional[_Union[_expression_pb2.Expression, _Mapping]] = ..., with_info: bool = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("values", "info")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Value]
    info: _tensor_pb2.TensorInfo
    def __init__(self, values: _Optional[_Iterable[_Union[_tensor_pb2.Value, _Mapping]]] = ..., info: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class Download(_message.Message):
    __slots__ = ("items", "chunk", "item_count", "info", "revision", "attrs", "instance", "note")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ITEM_COUNT_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    chunk: _tensor_pb2.Chunk
    item_count: int
    info: _tensor_pb2.TensorInfo
    revision: int
    attrs: _containers.ScalarMap[str, str]
    instance: str
    note: bytes
    def __init__(self, items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ..., item_count: _Optional[int] = ..., info: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ..., revision: _Optional[int] = ..., attrs: _Optional[_Mapping[str, str]] = ..., instance: _Optional[str] = ..., note: _Optional[bytes] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("key", "dtype", "shape", "revision", "data", "streamed_bytes", "same_as", "unchanged", "pin", "region", "offset", "nbytes", "strides", "lod", "gpu", "tag", "delta_digest", "positions", "is_stack")
    KEY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    STREAMED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    DELTA_DIGEST_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    IS_STACK_FIELD_NUMBER: _ClassVar[int]
    key: str
    dtype: _tensor_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    revision: int
    data: bytes
    streamed_bytes: int
    same_as: int
    unchanged: bool
    pin: int
    region: int
    offset: int
    nbytes: int
    strides: _containers.RepeatedScalarFieldContainer[int]
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    gpu: int
    tag: bytes
    delta_digest: bytes
    positions: _containers.RepeatedScalarFieldContainer[int]
    is_stack: bool
    def __init__(self, key: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., revision: _Optional[int] = ..., data: _Optional[bytes] = ..., streamed_bytes: _Optional[int] = ..., same_as: _Optional[int] = ..., unchanged: bool = ..., pin: _Optional[int] = ..., region: _Optional[int] = ..., offset: _Optional[int] = ..., nbytes: _Optional[int] = ..., strides: _Optional[_Iterable[int]] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ..., gpu: _Optional[int] = ..., tag: _Optional[bytes] = ..., delta_digest: _Optional[bytes] = ..., positions: _Optional[_Iterable[int]] = ..., is_stack: bool = ...) -> None: ...

class StatRequest(_message.Message):
    __slots__ = ("names", "whole_lod")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    WHOLE_LOD_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    whole_lod: bool
    def __init__(self, names: _Optional[_Iterable[str]] = ..., whole_lod: bool = ...) -> None: ...

class TensorInfos(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("prefix", "page_token")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_token: str
    def __init__(self, prefix: _Optional[str] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("tensors", "next_page_token")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    next_page_token: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("name", "if_revision", "recursive")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    RECURSIVE_FIELD_NUMBER: _ClassVar[int]
    name: str
    if_revision: int
    recursive: bool
    def __init__(self, name: _Optional[str] = ..., if_revision: _Optional[int] = ..., recursive: bool = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class TouchRequest(_message.Message):
    __slots__ = ("name", "ttl_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ttl_seconds: float
    def __init__(self, name: _Optional[str] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class TouchResponse(_message.Message):
    __slots__ = ("touched",)
    TOUCHED_FIELD_NUMBER: _ClassVar[int]
    touched: int
    def __init__(self, touched: _Optional[int] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("name", "expression", "if_revision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    expression: _expression_pb2.Expression
    if_revision: int
    def __init__(self, name: _Optional[str] = ..., expression: _Optional[_Union[_expression_pb2.Expression, _Mapping]] = ..., if_revision: _Optional[int] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("name", "operation", "operands", "if_revision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    operation: str
    operands: _expression_pb2.Expression
    if_revision: int
    def __init__(self, name: _Optional[str] = ..., operation: _Optional[str] = ..., operands: _Optional[_Union[_expression_pb2.Expression, _Mapping]] = ..., if_revision: _Optional[int] = ...) -> None: ...

class WriteStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: WriteRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[WriteRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class AppendRequest(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[AppendPart]
    def __init__(self, parts: _Optional[_Iterable[_Union[AppendPart, _Mapping]]] = ...) -> None: ...

class AppendPart(_message.Message):
    __slots__ = ("name", "rows", "lod")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: _tensor_pb2.Value
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[_Union[_tensor_pb2.Value, _Mapping]] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ...) -> None: ...

class AppendStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: AppendRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[AppendRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class AppendResponse(_message.Message):
    __slots__ = ("first_rows", "tensors")
    FIRST_ROWS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    first_rows: _containers.RepeatedScalarFieldContainer[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    def __init__(self, first_rows: _Optional[_Iterable[int]] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ...) -> None: ...

class ResizeRequest(_message.Message):
    __slots__ = ("name", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("name", "place")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    place: str
    def __init__(self, name: _Optional[str] = ..., place: _Optional[str] = ...) -> None: ...

class ShareDataRequest(_message.Message):
    __slots__ = ("name", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class SplitRequest(_message.Message):
    __slots__ = ("name", "into", "axis", "size", "sizes", "chunks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    into: str
    axis: int
    size: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    chunks: int
    def __init__(self, name: _Optional[str] = ..., into: _Optional[str] = ..., axis: _Optional[int] = ..., size: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., chunks: _Optional[int] = ...) -> None: ...

class SetLodRequest(_message.Message):
    __slots__ = ("name", "lod")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    name: str
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    def __init__(self, name: _Optional[str] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RenameRequest(_message.Message):
    __slots__ = ("name", "new_name", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEW_NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    new_name: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., new_name: _Optional[str] = ..., replace: bool = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("prefix", "members", "place", "merge", "attrs", "ttl_seconds", "if_revision", "replicas", "keep")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IF_REVISION_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    members: _containers.RepeatedCompositeFieldContainer[Member]
    place: str
    merge: bool
    attrs: _containers.ScalarMap[str, str]
    ttl_seconds: float
    if_revision: int
    replicas: int
    keep: int
    def __init__(self, prefix: _Optional[str] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., place: _Optional[str] = ..., merge: bool = ..., attrs: _Optional[_Mapping[str, str]] = ..., ttl_seconds: _Optional[float] = ..., if_revision: _Optional[int] = ..., replicas: _Optional[int] = ..., keep: _Optional[int] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("key", "value", "same_as", "lod")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: _tensor_pb2.Value
    same_as: int
    lod: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.LodLevel]
    def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Value, _Mapping]] = ..., same_as: _Optional[int] = ..., lod: _Optional[_Iterable[_Union[_tensor_pb2.LodLevel, _Mapping]]] = ...) -> None: ...

class PublishStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: PublishRequest
    chunk: _tensor_pb2.Chunk
    def __init__(self, header: _Optional[_Union[PublishRequest, _Mapping]] = ..., chunk: _Optional[_Union[_tensor_pb2.Chunk, _Mapping]] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("revision",)
    REVISION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    def __init__(self, revision: _Optional[int] = ...) -> None: ...

class FetchAllRequest(_message.Message):
    __slots__ = ("prefix", "known", "known_instance", "known_tags", "revision", "deltas_from", "select", "stale")
    class KnownEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class KnownTagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    KNOWN_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_TAGS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FROM_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    known: _containers.ScalarMap[str, int]
    known_instance: str
    known_tags: _containers.ScalarMap[str, bytes]
    revision: int
    deltas_from: int
    select: Selection
    stale: bool
    def __init__(self, prefix: _Optional[str] = ..., known: _Optional[_Mapping[str, int]] = ..., known_instance: _Optional[str] = ..., known_tags: _Optional[_Mapping[str, bytes]] = ..., revision: _Optional[int] = ..., deltas_from: _Optional[int] = ..., select: _Optional[_Union[Selection, _Mapping]] = ..., stale: bool = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("boxes",)
    BOXES_FIELD_NUMBER: _ClassVar[int]
    boxes: _containers.RepeatedCompositeFieldContainer[SelectedBox]
    def __init__(self, boxes: _Optional[_Iterable[_Union[SelectedBox, _Mapping]]] = ...) -> None: ...

class SelectedBox(_message.Message):
    __slots__ = ("key", "index")
    KEY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    key: str
    index: _containers.RepeatedCompositeFieldContainer[_expression_pb2.Argument]
    def __init__(self, key: _Optional[str] = ..., index: _Optional[_Iterable[_Union[_expression_pb2.Argument, _Mapping]]] = ...) -> None: ...

class WaitRequest(_message.Message):
    __slots__ = ("name", "after", "timeout_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    after: int
    timeout_seconds: float
    def __init__(self, name: _Optional[str] = ..., after: _Optional[int] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class WaitResponse(_message.Message):
    __slots__ = ("revision",)
    REVISION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    def __init__(self, revision: _Optional[int] = ...) -> None: ...
