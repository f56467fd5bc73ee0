"""A version without its bytes, as one server describes it to another.

Its *manifest* has the members, and the *tiles* in which their bytes are stored. A tile is a box
that one shard has. In a version with no shards, each tensor is one tile.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import xxhash
from google.protobuf.message import DecodeError

from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument, Unavailable
from tensord.limits import MAX_MESSAGE_BYTES
from tensord.v1 import cluster_service_pb2 as pb
from tensord.v1.tensor_service_pb2 import Member
from tensord_server.catalog import Version
from tensord_server.memory.holders import Holder
from tensord_server.rpc import decode
from tensord_server.rpc.encode import lod_levels
from tensord_server.sets.drafts.layout import Layout, Part
from tensord_server.tensors.boxes import Box, check_box
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.tensor import Tensor

_MAX_BYTES = MAX_MESSAGE_BYTES - (2 << 20)  # The attrs must fit beside it.
_FEW_TILES = 16  # More than so many are searched with NumPy.


class Tile(NamedTuple):
    key: str
    value: int  # The position of its tensor among the members' values.
    shard: int
    box: Box

    @property
    def name(self) -> str:
        """Its key in its shard."""
        return f"{self.key}@{','.join(map(str, self.box.start))}"


class Manifest:
    def __init__(self, message: pb.Manifest) -> None:
        self.members = members = decode.members(message.set.prefix, message.set)
        self.is_sharded = message.is_sharded
        keys = [member.key for member in message.set.members]
        self.positions = {key: position for position, key in enumerate(keys)}
        self.tiles: list[Tile] = []
        self._of_value: list[list[int]] = [[] for _ in members.values]
        self._bounds: dict[int, tuple[Array, Array]] = {}
        for tile in message.tiles:
            value = members.numbers[tile.members[0]]
            box = check_box(tuple(tile.start), tuple(tile.shape), members.values[value].shape)
            for position in tile.members:
                self._of_value[members.numbers[position]].append(len(self.tiles))
            self.tiles.append(Tile(keys[tile.members[0]], value, tile.shard, box))
        for value, key in enumerate(() if self.is_sharded else members.first_keys()):
            self._of_value[value].append(value)
            self.tiles.append(Tile(key, value, 0, Box.whole(members.values[value].shape)))

    @cached_property
    def shards(self) -> Mapping[int, list[int]]:
        """The positions of each shard's tiles."""
        found = defaultdict[int, list[int]](list)
        for position, tile in enumerate(self.tiles):
            found[tile.shard].append(position)
        return found

    def meeting(self, value: int, box: Box) -> list[tuple[int, Box]]:
        """Returns the tiles of a tensor that meet a box, each with what they have in common."""
        tiles, near = self.tiles, self._of_value[value]
        if len(near) == 1 and tiles[near[0]].box == box:
            return [(near[0], box)]
        if len(near) > _FEW_TILES:
            if value not in self._bounds:
                starts, shapes = np.array([tiles[at].box for at in near]).swapaxes(0, 1)
                self._bounds[value] = starts, starts + shapes
            starts, ends = self._bounds[value]
            meets = ((starts < np.add(*box)) & (ends > box.start)).all(axis=1)
            near = [near[at] for at in np.flatnonzero(meets)]
        return [(at, common) for at in near if (common := box.intersection(tiles[at].box))]


_parsed = WeakValueDictionary[bytes, Manifest]()  # Most versions of a set have the same.


@dataclass(frozen=True, eq=False)
class Description:
    data: bytes  # As it travels, and as a shard stores it.
    manifest: Manifest
    attrs: Mapping[str, str]

    @staticmethod
    def parse(data: bytes) -> "Description":
        try:
            message = pb.Description.FromString(data)
            if (manifest := _parsed.get(packed := message.manifest)) is None:
                size = min(message.manifest_bytes, _MAX_BYTES)
                plain = pa.Codec("zstd").decompress(packed, size, asbytes=True)
                manifest = _parsed[packed] = Manifest(pb.Manifest.FromString(plain))
        except (DecodeError, OSError, pa.ArrowException, InvalidArgument, IndexError) as error:
            raise Unavailable(f"its description of the version is damaged: {error}") from None
        return Description(data, manifest, dict(message.attrs))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.data)


def describe_whole(version: Version) -> bytes:
    """Describes a version that has no shards."""
    manifest, positions = pb.Manifest(set={"prefix": version.prefix}), dict[Holder, int]()
    for position, (key, tensor) in enumerate(version.tensors().items()):
        member = manifest.set.members.add(key=key, lod=lod_levels(tensor.lod))
        if (first := positions.setdefault(tensor.holder, position)) < position:
            member.same_as = first
        else:
            _add_value(member, tensor)
    return _packed(manifest, version.attrs)


def describe_shards(
    prefix: str, layout: Layout, server_of: Callable[[int], str], attrs: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """Describes a draft that has all of its parts. Returns also the server of each shard."""
    layout.check_tiling()
    layout.trust_likes()
    ties, tensors = layout.ties(), layout.tensors
    untied = sorted(tensors.keys() - ties.keys())
    positions = {key: position for position, key in enumerate([*untied, *sorted(ties)])}
    manifest = pb.Manifest(set={"prefix": prefix}, is_sharded=True)
    for key in positions:
        member = manifest.set.members.add(key=key, lod=lod_levels(tensors[key].lod))
        if key in ties:
            member.same_as = positions[ties[key]]
        else:
            stored = next(iter(tensors[key].parts.values()), tensors[key].first)
            source = tensors[layout.source_of(stored)].parts.get(stored.form.box, stored)
            _add_value(member, source.form.whole)  # Ranks may give strings of other lengths.
    parts: Sequence[Part] = [
        part for key in untied for _, part in sorted(tensors[key].parts.items())
    ]
    ranks = sorted({part.rank for part in parts if not part.same_as}) or [0]
    numbers = {server: n for n, server in enumerate(dict.fromkeys(map(server_of, ranks)))}
    tiles = {
        (part.key, part.form.box): manifest.tiles.add(
            members=[positions[part.key]],
            shard=numbers[server_of(part.rank)],
            start=part.form.box.start,
            shape=part.form.box.shape,
        )
        for part in parts
        if not part.same_as
    }
    for part in parts:
        if part.same_as:
            tiles[layout.source_of(part), part.form.box].members.append(positions[part.key])
    return _packed(manifest, attrs), list(numbers)


def _add_value(member: Member, value: Tensor | Incoming) -> None:
    member.value.dtype, member.value.streamed_bytes = value.dtype.code, value.nbytes
    member.value.shape.extend(value.shape)


def _packed(manifest: pb.Manifest, attrs: Mapping[str, str]) -> bytes:
    if len(plain := manifest.SerializeToString()) > _MAX_BYTES:
        raise InvalidArgument(
            f"the set's keys, shapes and LoDs take {len(plain)} bytes, more than one message holds"
        )
    packed = pa.Codec("zstd", 1).compress(plain, asbytes=True)
    return pb.Description(
        manifest=packed, manifest_bytes=len(plain), attrs=attrs
    ).SerializeToString()
