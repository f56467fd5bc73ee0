from tensord.v1 import version_service_pb2 as _version_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BeginFollowRequest(_message.Message):
    __slots__ = ("prefix", "name", "revision", "lease")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    name: str
    revision: int
    lease: _version_service_pb2.LeaseRequest
    def __init__(self, prefix: _Optional[str] = ..., name: _Optional[str] = ..., revision: _Optional[int] = ..., lease: _Optional[_Union[_version_service_pb2.LeaseRequest, _Mapping]] = ...) -> None: ...

class FollowReport(_message.Message):
    __slots__ = ("lease", "revision")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    lease: bytes
    revision: int
    def __init__(self, lease: _Optional[bytes] = ..., revision: _Optional[int] = ...) -> None: ...

class FollowReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("prefix", "is_local", "revisions", "followers_only")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    IS_LOCAL_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_ONLY_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    is_local: bool
    revisions: _containers.RepeatedScalarFieldContainer[int]
    followers_only: bool
    def __init__(self, prefix: _Optional[str] = ..., is_local: bool = ..., revisions: _Optional[_Iterable[int]] = ..., followers_only: bool = ...) -> None: ...

class SetStatus(_message.Message):
    __slots__ = ("prefix", "state", "versions", "hosts", "followers", "notice")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    state: str
    versions: _containers.RepeatedCompositeFieldContainer[VersionStatus]
    hosts: _containers.RepeatedCompositeFieldContainer[HostStatus]
    followers: _containers.RepeatedCompositeFieldContainer[FollowerInfo]
    notice: str
    def __init__(self, prefix: _Optional[str] = ..., state: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[VersionStatus, _Mapping]]] = ..., hosts: _Optional[_Iterable[_Union[HostStatus, _Mapping]]] = ..., followers: _Optional[_Iterable[_Union[FollowerInfo, _Mapping]]] = ..., notice: _Optional[str] = ...) -> None: ...

class VersionStatus(_message.Message):
    __slots__ = ("revision", "tag", "attrs", "nbytes", "is_kept")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    revision: int
    tag: str
    attrs: _containers.ScalarMap[str, str]
    nbytes: int
    is_kept: bool
    def __init__(self, revision: _Optional[int] = ..., tag: _Optional[str] = ..., attrs: _Optional[_Mapping[str, str]] = ..., nbytes: _Optional[int] = ..., is_kept: bool = ...) -> None: ...

class HostStatus(_message.Message):
    __slots__ = ("address", "revision", "lag_versions", "lag_seconds", "is_draining", "error", "pulls")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    LAG_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_DRAINING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    address: str
    revision: int
    lag_versions: int
    lag_seconds: float
    is_draining: bool
    error: str
    pulls: _containers.RepeatedCompositeFieldContainer[PullInfo]
    def __init__(self, address: _Optional[str] = ..., revision: _Optional[int] = ..., lag_versions: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., is_draining: bool = ..., error: _Optional[str] = ..., pulls: _Optional[_Iterable[_Union[PullInfo, _Mapping]]] = ...) -> None: ...

class FollowerInfo(_message.Message):
    __slots__ = ("name", "server", "revision", "seconds", "lag_versions", "lag_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAG_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    server: str
    revision: int
    seconds: float
    lag_versions: int
    lag_seconds: float
    def __init__(self, name: _Optional[str] = ..., server: _Optional[str] = ..., revision: _Optional[int] = ..., seconds: _Optional[float] = ..., lag_versions: _Optional[int] = ..., lag_seconds: _Optional[float] = ...) -> None: ...

class PullInfo(_message.Message):
    __slots__ = ("prefix", "revision", "cause", "is_running", "phases", "sources", "why_whole", "error")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    IS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    WHY_WHOLE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    revision: int
    cause: str
    is_running: bool
    phases: _containers.RepeatedCompositeFieldContainer[PullPhase]
    sources: _containers.RepeatedCompositeFieldContainer[PullSource]
    why_whole: str
    error: str
    def __init__(self, prefix: _Optional[str] = ..., revision: _Optional[int] = ..., cause: _Optional[str] = ..., is_running: bool = ..., phases: _Optional[_Iterable[_Union[PullPhase, _Mapping]]] = ..., sources: _Optional[_Iterable[_Union[PullSource, _Mapping]]] = ..., why_whole: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class PullPhase(_message.Message):
    __slots__ = ("name", "seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    seconds: float
    def __init__(self, name: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class PullSource(_message.Message):
    __slots__ = ("address", "is_delta", "nbytes", "seconds")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    IS_DELTA_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    address: str
    is_delta: bool
    nbytes: int
    seconds: float
    def __init__(self, address: _Optional[str] = ..., is_delta: bool = ..., nbytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...
