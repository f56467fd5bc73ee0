"""A version's manifest: all of it but its bytes, as one server describes it to another."""

from tensord.v1.cluster_service_pb2 import Manifest
from tensord_server.catalog import Version
from tensord_server.memory.holders import Holder
from tensord_server.rpc.encode import lod_levels
from tensord_server.tensors.tensor import Tensor


def manifest_of(version: Version) -> Manifest:
    """Its holders must have their digests."""
    manifest = Manifest(set={"prefix": version.prefix, "attrs": dict(version.attrs)})
    positions: dict[Holder, int] = {}
    for position, (key, tensor) in enumerate(version.tensors()):
        member = manifest.set.members.add(key=key, lod=lod_levels(tensor.lod))
        manifest.digests.append(tensor.holder.digest)
        if (first := positions.setdefault(tensor.holder, position)) < position:
            member.same_as = first
        else:
            member.value.dtype, member.value.streamed_bytes = tensor.dtype.code, tensor.nbytes
            member.value.shape.extend(tensor.shape)
    return manifest


def distinct(version: Version) -> dict[str, Tensor]:
    """The first member on each holder, by key."""
    firsts: dict[Holder, tuple[str, Tensor]] = {}
    for key, tensor in version.tensors():
        firsts.setdefault(tensor.holder, (key, tensor))
    return dict(firsts.values())
