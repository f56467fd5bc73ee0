"""From a draft's parts on the wire to the store's terms. What comes out has been checked."""

from collections.abc import Sequence

from tensord._common import dtypes
from tensord._common.dtypes import DType, Shape
from tensord.errors import InvalidArgument
from tensord.v1 import local_pb2
from tensord.v1 import version_service_pb2 as pb
from tensord_server.catalog.names import check_name, check_names
from tensord_server.rpc import decode
from tensord_server.sets.drafts.layout import BoxLayout, Part
from tensord_server.tensors.boxes import Box, check_box
from tensord_server.tensors.geometry import check_shape
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import check_lod
from tensord_server.tensors.tensor import payload_floor


def parts(prefix: str, rank: int, messages: Sequence[pb.DraftPart]) -> list[Part]:
    found: list[Part] = []
    forms: dict[
        bytes, BoxLayout
    ] = {}  # Those of streamed parts, by the part's bytes without its key.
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
    return BoxLayout(meta, Box((0,) * len(value.shape), value.shape), None, value.nbytes)
