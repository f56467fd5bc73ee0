"""A version's manifest: all of it but its bytes, as one server describes it to another."""

from tensord.v1.cluster_service_pb2 import Manifest
from tensord_server.catalog import Version
from tensord_server.memory.holders import Holder
from tensord_server.rpc.encode import lod_levels


def manifest_of(version: Version) -> Manifest:
    """Describes a sealed version."""
    manifest = Manifest(set={"prefix": version.prefix, "attrs": dict(version.attrs)})
    positions: dict[Holder, int] = {}
    for position, (key, tensor) in enumerate(version.tensors().items()):
        member = manifest.set.members.add(key=key, lod=lod_levels(tensor.lod))
        manifest.digests.append(version.digests[tensor.holder])
        if (first := positions.setdefault(tensor.holder, position)) < position:
            member.same_as = first
        else:
            member.value.dtype, member.value.streamed_bytes = tensor.dtype.code, tensor.nbytes
            member.value.shape.extend(tensor.shape)
    return manifest


def digests_in(manifest: Manifest) -> dict[str, bytes]:
    """Returns the digest of each holder, by the first key that has it."""
    named = zip(manifest.set.members, manifest.digests, strict=True)
    return {member.key: digest for member, digest in named if member.HasField("value")}
