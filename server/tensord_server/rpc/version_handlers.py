"""VersionService: drafts, open versions, history, and the leases that the first two rest on."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

from tensord._common import dtypes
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
from tensord_server.sets.drafts.meeting import Terms
from tensord_server.sets.drafts.table import Arrival, Drafts
from tensord_server.store.leases import GONE, Lease
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import on_holder

_CAUSE_CHARS = 300


def begin_draft(
    table: Drafts, store: Store, request: pb.BeginDraftRequest, caller: Caller
) -> pb.Lease:
    if request.set.members:
        raise InvalidArgument("a draft begins with no members; send them with PutDraft")
    terms = Terms(
        check_prefix(request.set.prefix),
        request.tag,
        request.writers if request.HasField("writers") else 1,
        dtypes.from_code(request.dtype) if request.dtype else None,
        decode.publish_options(request.set),
    )
    with _granting(store, request.lease, caller) as (lease, reply):
        now = time.monotonic()
        process_age_s = optional(request, "process_age_seconds") or math.inf
        arrival = Arrival(request.rank, now - process_age_s, now - request.client_age_seconds)
        writer = table.begin(terms, arrival, optional(request, "timeout_seconds"))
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
    with _granting(store, request.lease, caller) as (lease, reply):
        versions, revision = store.catalog.versions, optional(request, "revision")
        version = reads.open_version(store, request.prefix, revision, caller.is_there)
        with versions.releasing(version):
            store.leases.attach(
                lease, versions.acquire(version), lambda _: versions.release(version)
            )
            return pb.OpenVersionResponse(
                lease=reply, revision=version.revision, attrs=version.attrs, page=_page(version, "")
            )


def list_version(store: Store, request: pb.ListVersionRequest, caller: Caller) -> ListResponse:
    with _reading(store, request.lease) as version:
        return _page(version, request.page_token)


def read_version(store: Store, request: pb.ReadVersionRequest, caller: Caller) -> Readings:
    if (count := len(request.parts)) > MAX_INFOS:
        raise InvalidArgument(f"a read of {count} parts is over the limit of {MAX_INFOS}")
    parts = [(p.key, decode.basic_index(p.index) if p.index else ()) for p in request.parts]
    with _reading(store, request.lease) as version:
        return reads.read_parts(store, caller.owner, version, parts)


def history(store: Store, request: pb.HistoryRequest, caller: Caller) -> pb.HistoryResponse:
    prefix = check_prefix(request.prefix)
    response, filled = pb.HistoryResponse(), 0
    for version in set_history.history(store, prefix, caller.is_there):
        if filled > encode.PAGE_BYTES:
            response.next_page_token = response.versions[-1].revision
            break
        if not request.page_token or version.revision < request.page_token:
            filled += response.versions.add(**asdict(version.info())).ByteSize()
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
def _granting(
    store: Store, request: pb.LeaseRequest, caller: Caller
) -> Iterator[tuple[Lease, pb.Lease]]:
    with store.leases.granting(request.id, optional(request, "seconds"), caller.owner) as lease:
        yield lease, pb.Lease(id=lease.id, is_held=caller.watch(lease))


@contextmanager
def _reading(store: Store, lease_id: bytes) -> Iterator[Version]:
    """Uses a lease's version for the block, even if another call ends the lease."""
    catalog = store.catalog
    with store.leases.using(lease_id, Version) as (_, version):
        with catalog.transaction():
            if not version.users:
                raise Conflict(f"{version.label} has just been closed")
            catalog.versions.acquire(version)
        with catalog.versions.releasing(version):
            yield version


def _page(version: Version, after: str) -> ListResponse:
    return encode.list_page(map(encode.info, reads.listing(version, after, encode.PAGE_NAMES + 1)))
