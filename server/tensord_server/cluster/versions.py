"""One publication of a set: its tensors, their digests, and the manifest that describes them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tensord.v1.cluster_service_pb2 import Manifest
from tensord_server.cluster.digests import version_digest
from tensord_server.memory.holders import Holder
from tensord_server.rpc.encode import lod_levels
from tensord_server.store.feeds import Feed
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import Tensor, on_holder


@dataclass(slots=True, eq=False)
class Version:
    """Each member is all of its holder, which is sealed. Those with one holder are tied."""

    id: str
    prefix: str
    attrs: Mapping[str, str]
    members: dict[str, Tensor]  # By key.
    is_own: bool = False  # It was published here, and so replaces this server's local names.
    is_replaced: bool = False
    is_orphan: bool = False  # etcd knows nothing of it.
    is_leaving: bool = False  # It will be dropped once the calls on it have ended.
    firsts: dict[Holder, str] = field(init=False)  # Each holder's first key.
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        self.digest = version_digest(self.members, self.attrs)
        self.firsts = {}
        for key, tensor in self.members.items():
            self.firsts.setdefault(tensor.holder, key)

    def manifest(self) -> Manifest:
        manifest = Manifest(set={"prefix": self.prefix, "attrs": dict(self.attrs)})
        positions: dict[Holder, int] = {}
        for position, (key, tensor) in enumerate(self.members.items()):
            member = manifest.set.members.add(key=key, lod=lod_levels(tensor.lod))
            manifest.digests.append(tensor.holder.digest)
            if (first := positions.setdefault(tensor.holder, position)) < position:
                member.same_as = first
            else:
                member.value.dtype, member.value.streamed_bytes = tensor.dtype.code, tensor.nbytes
                member.value.shape.extend(tensor.shape)
        return manifest


def first_keys(prefix: str, items: Iterable[Feed]) -> dict[Incoming, str]:
    """Each distinct value of a set, with the first key that has it."""
    keys: dict[Incoming, str] = {}
    for item in items:
        keys.setdefault(item.value, item.name[len(prefix) + 1 :])
    return keys


def members_on(
    prefix: str, items: Iterable[Feed], holders: dict[Incoming, Holder]
) -> dict[str, Tensor]:
    return {
        item.name[len(prefix) + 1 :]: on_holder(
            item.value.dtype, item.value.shape, holders[item.value], lod=item.lod
        )
        for item in items
    }
