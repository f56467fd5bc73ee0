"""VersionService: drafts, open versions, history, and the leases that the first two rest on."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

from tensord.errors import Conflict, InvalidArgument
from tensord.limits import MAX_INFOS
from tensord.v1 import local_pb2
from tensord.v1 import version_service_pb2 as pb
from tensord.v1.tensor_service_pb2 import ListResponse, PublishResponse
from tensord_server.catalog import Version
from tensord_server.catalog.names import check_prefix
from tensord_server.rpc import decode, draft_parts, encode
from tensord_server.rpc.calls import Caller
from tensord_server.rpc.decode import optional
from tensord_server.sets import history as set_history
from tensord_server.sets import reads
from tensord_server.sets.drafts.draft import Writer, open_drafts
from tensord_server.sets.drafts.table import Drafts
from tensord_server.store.leases import GONE, Lease
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.resolver import Absent
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import on_holder

_CAUSE_CHARS = 300


def begin_draft(
    table: Drafts, store: Store, request: pb.BeginDraftRequest, caller: Caller
) -> pb.Lease:
    terms, arrival, timeout_s = draft_parts.joining(request)
    with granting(store, request.lease, caller) as (lease, reply):
        writer = table.begin(terms, arrival, timeout_s)
        store.leases.attach(lease, writer, partial(writer.draft.abandon, writer.rank))
    return reply


def put_draft(store: Store, request: pb.PutDraftRequest, caller: Caller) -> pb.PutDraftResponse:
    with store.leases.using(request.lease, Writer) as (_, writer):
        draft = writer.draft
        with draft.failing():
            parts = draft_parts.parts(draft.terms.prefix, writer.rank, request.parts)
        if request.coming_bytes and parts:
            draft.expect(parts[0].key, request.coming_bytes)
        draft.put(writer, parts, caller.receive, caller.is_there)
    return pb.PutDraftResponse()


def map_draft(store: Store, request: local_pb2.MapDraftRequest, caller: Caller) -> Readings:
    with store.leases.using(request.lease, Writer) as (_, writer):
        draft = writer.draft
        if not caller.maps_writable:  # It must send the bytes.
            return Readings(store, caller.owner)
        with draft.failing():
            part = draft_parts.mapped_part(draft.terms.prefix, writer.rank, request)
        if (mapped := draft.map(writer, part, caller.owner, caller.is_there)) is None:
            return Readings(store, caller.owner)
    (holder, pin), value = mapped, part.form.whole
    reading = Reading(on_holder(value.dtype, value.shape, holder), nbytes=value.nbytes, pin=pin)
    return Readings(store, caller.owner, [reading], [pin])


def finish_draft(store: Store, request: pb.FinishDraftRequest, caller: Caller) -> PublishResponse:
    with store.leases.using(request.lease, Writer) as (lease, writer):
        writer.draft.finish(writer, request.attrs)
        if not request.no_wait:
            store.leases.park(writer.draft.over, caller.is_there)
        revision = writer.draft.outcome()
        # A client that holds its lease may end this call and make it again, as across a fork.
        if not (revision or request.no_wait or lease.is_watched):
            store.leases.revoke(lease, GONE)
    return PublishResponse(revision=revision)


def drafts(store: Store, request: pb.DraftsRequest, caller: Caller) -> pb.DraftsResponse:
    visible = (draft for draft in open_drafts(store) if caller.grant.may_read(draft.terms.prefix))
    return pb.DraftsResponse(drafts=[asdict(draft.info()) for draft in visible])


def open_version(
    store: Store, request: pb.OpenVersionRequest, caller: Caller
) -> pb.OpenVersionResponse:
    with granting(store, request.lease, caller) as (lease, reply):
        prefix, revision = check_prefix(request.prefix), optional(request, "revision")
        stale = request.stale and reads.is_held(store, prefix, revision)
        if not stale and (
            absent := store.resolver.open_absent(prefix, revision, whole=request.whole)
        ):
            store.leases.attach(lease, absent, lambda _: absent.close())
            return _opened(reply, absent.description)
        versions = store.catalog.versions
        version = reads.open_version(store, prefix, revision, caller.is_there, stale=stale)
        with versions.releasing(version):
            store.leases.attach(
                lease, versions.acquire(version), lambda _: versions.release(version)
            )
            return _opened(reply, version)


def _opened(lease: pb.Lease, version: Version) -> pb.OpenVersionResponse:
    page = _page(version, "")
    return pb.OpenVersionResponse(
        lease=lease, revision=version.revision, attrs=version.attrs, page=page
    )


def list_version(store: Store, request: pb.ListVersionRequest, caller: Caller) -> ListResponse:
    with _reading(store, request.lease) as found:
        return _page(found.description if isinstance(found, Absent) else found, request.page_token)


def read_version(store: Store, request: pb.ReadVersionRequest, caller: Caller) -> Readings:
    if (count := len(request.parts)) > MAX_INFOS:
        raise InvalidArgument(f"a read of {count} parts is over the limit of {MAX_INFOS}")
    parts = decode.parts(request.parts)
    with _reading(store, request.lease) as found:
        if isinstance(found, Version):
            return reads.read_parts(store, caller.owner, found, parts)
        with found.reading(parts, caller.is_there) as pulled:
            readings = reads.read_parts(store, caller.owner, *pulled)
    for reading, (key, _) in zip(readings.items, parts, strict=True):
        reading.key = key
    return readings


def history(store: Store, request: pb.HistoryRequest, caller: Caller) -> pb.HistoryResponse:
    prefix = check_prefix(request.prefix)
    response, filled = pb.HistoryResponse(), 0
    for info in set_history.history(store, prefix, caller.is_there, request.page_token or math.inf):
        if filled > encode.PAGE_BYTES:
            response.next_page_token = response.versions[-1].revision
            break
        filled += response.versions.add(**asdict(info)).ByteSize()
    return response


def retained(store: Store, request: pb.RetainedRequest, caller: Caller) -> pb.RetainedResponse:
    response, filled, last = pb.RetainedResponse(), 0, request.page_token
    for version in store.catalog.retained():
        if (prefix := version.prefix) > last and filled > encode.PAGE_BYTES:
            response.next_page_token = last
            break
        if prefix > request.page_token and caller.grant.may_read(prefix):
            info, last = replace(version, attrs={}).info(), prefix
            filled += response.versions.add(**asdict(info)).ByteSize()
    return response


def rollback(store: Store, request: pb.RollbackRequest, caller: Caller) -> PublishResponse:
    terms = request.prefix, request.revision, optional(request, "if_revision")
    return PublishResponse(revision=set_history.rollback(store, *terms, caller.is_there))


def renew_lease(store: Store, request: pb.RenewLeaseRequest, caller: Caller) -> pb.LeaseResponse:
    hold_while = caller.is_there if request.hold else None
    store.leases.renew(request.lease, request.seconds, request.serial, hold_while)
    return pb.LeaseResponse()


def end_lease(store: Store, request: pb.EndLeaseRequest, caller: Caller) -> pb.LeaseResponse:
    store.leases.end(request.lease, request.cause[:_CAUSE_CHARS] or "it has given up")
    return pb.LeaseResponse()


@contextmanager
def granting(
    store: Store, request: pb.LeaseRequest, caller: Caller
) -> Iterator[tuple[Lease, pb.Lease]]:
    with store.leases.granting(request.id, optional(request, "seconds"), caller.owner) as lease:
        yield lease, pb.Lease(id=lease.id, is_held=caller.watch(lease))


@contextmanager
def _reading(store: Store, lease_id: bytes) -> Iterator[Version | Absent]:
    """Uses a lease's version for the block, even if another call ends the lease."""
    catalog = store.catalog
    if isinstance(store.leases.subject_of(lease_id), Absent):
        with store.leases.using(lease_id, Absent) as (_, absent):  # type: ignore[type-abstract]
            yield absent
        return
    with store.leases.using(lease_id, Version) as (_, version):
        with catalog.transaction():
            if not version.users:
                raise Conflict(f"{version.label} has just been closed")
            catalog.versions.acquire(version)
        with catalog.versions.releasing(version):
            yield version


def _page(version: Version, after: str) -> ListResponse:
    return encode.list_page(map(encode.info, reads.listing(version, after, encode.PAGE_NAMES + 1)))
