"""A draft's writers and parts, from the wire and back. What comes from it has been checked."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensord._common import dtypes
from tensord._common.dtypes import DType, Shape
from tensord.errors import InvalidArgument
from tensord.v1 import local_pb2
from tensord.v1 import version_service_pb2 as pb
from tensord.v1.cluster_service_pb2 import DraftReport
from tensord.v1.tensor_service_pb2 import PublishRequest
from tensord_server.catalog.names import check_name, check_names, check_prefix
from tensord_server.rpc import decode, encode
from tensord_server.rpc.decode import optional
from tensord_server.sets.drafts.layout import BoxLayout, Part
from tensord_server.sets.drafts.meeting import Arrival, Terms
from tensord_server.tensors.boxes import Box, check_box
from tensord_server.tensors.geometry import check_shape
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import check_lod
from tensord_server.tensors.tensor import payload_floor


def joining(request: pb.BeginDraftRequest, server: str = "") -> tuple[Terms, Arrival, float | None]:
    """Returns a writer's terms, arrival and timeout. `server` is another that it came to."""
    if request.set.members:
        raise InvalidArgument("a draft begins with no members; send them with PutDraft")
    terms = Terms(
        check_prefix(request.set.prefix),
        request.tag,
        request.writers if request.HasField("writers") else 1,
        dtypes.from_code(request.dtype) if request.dtype else None,
        replace(decode.publish_options(request.set), tag=request.tag),
    )
    now, process_age_s = time.monotonic(), optional(request, "process_age_seconds") or math.inf
    arrival = Arrival(request.rank, now - process_age_s, now - request.client_age_seconds, server)
    return terms, arrival, optional(request, "timeout_seconds")


def joining_message(
    terms: Terms, arrival: Arrival, timeout_s: float | None
) -> pb.BeginDraftRequest:
    """The inverse of `joining`, but for the attrs."""
    options, now = terms.options, time.monotonic()
    return pb.BeginDraftRequest(
        set=PublishRequest(
            prefix=terms.prefix,
            place=options.place,
            merge=options.merge,
            ttl_seconds=options.ttl_s,
            if_revision=options.if_revision,
            replicas=options.replicas,
            keep=options.keep,
        ),
        tag=terms.tag,
        writers=terms.writers,
        rank=arrival.rank,
        timeout_seconds=timeout_s,
        dtype=terms.dtype.code if terms.dtype else None,
        process_age_seconds=now - arrival.process_since,
        client_age_seconds=now - arrival.client_since,
    )


def add_messages(report: DraftReport, given: Iterable[Part]) -> None:
    """The inverse of `parts`, but for the elements."""
    for part in given:
        form, message = (
            part.form,
            report.parts.add(key=part.key, same_as=part.same_as, like=part.like),
        )
        message.value.dtype = form.whole.dtype.code
        message.value.shape.extend(form.box.shape)
        if not part.same_as:
            message.value.streamed_bytes = form.nbytes
        if form.view is not None:
            message.shape.extend(form.whole.shape)
            message.offset.extend(form.box.start)
        if part.lod:
            message.lod.extend(encode.lod_levels(part.lod))


def parts(prefix: str, rank: int, messages: Sequence[pb.DraftPart]) -> list[Part]:
    found: list[Part] = []
    forms: dict[bytes, BoxLayout] = {}  # Of streamed parts, by their bytes without the key.
    for message in messages:
        key = message.key
        try:
            if message.value.HasField("streamed_bytes") and not (message.lod or message.like):
                message.key = ""
                if (form := forms.get(text := message.SerializeToString())) is None:
                    form = forms[text] = _part(key, rank, message).form
                found.append(Part(key, form, rank))
            else:
                found.append(_part(key, rank, message))
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r:.200} of rank {rank}: {error}") from None
    check_names([f"{prefix}/{part.key}" for part in found])
    return found


def mapped_part(prefix: str, rank: int, request: local_pb2.MapDraftRequest) -> Part:
    check_name(f"{prefix}/{request.key}")
    if (dtype := dtypes.from_code(request.dtype)).is_string:
        raise InvalidArgument(f"{request.key!r} would hold {dtype}, which cannot be mapped")
    return Part(request.key, _whole(_bare(dtype, request.shape)), rank, is_mapped=True)


def _part(key: str, rank: int, message: pb.DraftPart) -> Part:
    if not message.same_as:
        given = decode.value(message.value)
    elif {field.name for field, _ in message.value.ListFields()} <= {"dtype", "shape"}:
        given = _bare(dtypes.from_code(message.value.dtype), message.value.shape)
    else:
        raise InvalidArgument("a part with same_as has no elements of its own")
    form = _whole(given)
    if message.shape or message.offset:
        whole = _bare(given.dtype, message.shape)
        box = check_box(tuple(message.offset), given.shape, whole.shape)
        if box != Box(form.box.start, whole.shape):
            if given.dtype.is_string:
                raise InvalidArgument("strings can only be put whole")
            form = BoxLayout(
                whole, box, box.within(whole.shape, given.dtype.itemsize), given.nbytes
            )
    lod = check_lod(decode.levels(message.lod), given.dtype, form.whole.shape)
    return Part(key, form, rank, given.data, message.same_as, message.like, lod)


def _bare(dtype: DType, dims: Sequence[int]) -> Incoming:
    shape: Shape = check_shape(dims, dtype.itemsize)
    return Incoming(dtype, shape, payload_floor(dtype, shape), None)


def _whole(value: Incoming) -> BoxLayout:
    meta = Incoming(value.dtype, value.shape, value.nbytes, None)
    return BoxLayout(meta, Box.whole(value.shape), None, value.nbytes)
