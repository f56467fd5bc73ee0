"""What a pull is for: all of a version, a shard or a selection, and the pieces that make it up."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tensord._common import dtypes
from tensord.errors import InvalidArgument
from tensord.v1.cluster_service_pb2 import PullRequest
from tensord_server.cluster.manifests import Description, Manifest
from tensord_server.cluster.marks import hashed, shard_id
from tensord_server.cluster.view import Record
from tensord_server.defaults import SHARDS
from tensord_server.sets.members import Members
from tensord_server.tensors.boxes import Box, check_box
from tensord_server.tensors.incoming import Incoming

DESCRIPTION_KEY = "description"  # Of a shard's member. Those of its tiles have an "@".
_BYTES = dtypes.parse_dtype("uint8")


class Piece(NamedTuple):
    """A box of a tensor that lies within one tile."""

    tile: int
    box: Box


class Spot(NamedTuple):
    """Where a piece lies in a copy: a member's key, and a box of that member."""

    key: str
    box: Box


class Selected(NamedTuple):
    """A box of the member `key`, and the key that it has in a selection."""

    name: str
    key: str
    box: Box


@dataclass(frozen=True)
class Selection:
    boxes: Sequence[Selected]  # Sorted.

    @cached_property
    def id(self) -> str:
        return hashed(*((name, key, *box) for name, key, box in self.boxes))


@dataclass(slots=True)
class Plan:
    """A copy's members, and for each of their values its pieces."""

    members: Members
    pieces: list[list[tuple[Piece, Box]]] = field(default_factory=list)

    def add(self, value: Incoming, pieces: Iterable[tuple[int, Box]], box: Box) -> int:
        """Adds a value that is that box of a tensor. Returns its position."""
        self.pieces.append([(Piece(tile, common), common.inside(box)) for tile, common in pieces])
        if box.shape != value.shape:
            nbytes = math.prod(box.shape) * value.dtype.itemsize
            value = Incoming(value.dtype, box.shape, nbytes, None)
        self.members.values.append(value)
        return len(self.pieces) - 1

    def name(self, key: str, value: int) -> None:
        self.members.names.append(f"{self.members.prefix}/{key}")
        self.members.numbers.append(value)


class Series(NamedTuple):
    """What a copy has in common with the same copy of its set's other versions."""

    prefix: str
    shard: int | None = None
    selection: str = ""


@dataclass(frozen=True)
class Order:
    """A copy of a version that is to be pulled. With no shard and no selection, it is all of it."""

    record: Record
    shard: int | None = None
    selection: Selection | None = None

    @property
    def id(self) -> str:
        """The copy's id."""
        if self.shard is not None:
            return shard_id(self.record, self.shard)
        return self.record.version + (f"+{self.selection.id}" if self.selection else "")

    @property
    def series(self) -> Series:
        return Series(self.record.prefix, self.shard, self.selection.id if self.selection else "")

    def plan(self, description: Description) -> Plan:
        manifest = description.manifest
        if self.shard is not None:
            return _of_shard(description, f"{SHARDS}/{self.id}/{self.record.prefix}", self.shard)
        if self.selection is not None:
            return _of_selection(manifest, self.selection)
        boxes = (Box.whole(value.shape) for value in manifest.members.values)
        found = (manifest.meeting(value, box) for value, box in enumerate(boxes))
        return Plan(manifest.members, [[(Piece(*one), one[1]) for one in some] for some in found])


def _of_shard(description: Description, prefix: str, number: int) -> Plan:
    manifest, plan, size = description.manifest, Plan(Members(prefix)), len(description.data)
    for position in manifest.shards.get(number, ()):
        tile = manifest.tiles[position]
        value = manifest.members.values[tile.value]
        plan.name(tile.name, plan.add(value, [(position, tile.box)], tile.box))
    own = Incoming(_BYTES, (size,), size, description.data)
    plan.name(DESCRIPTION_KEY, plan.add(own, (), Box.whole(own.shape)))
    plan.members.check()
    return plan


def _of_selection(manifest: Manifest, selection: Selection) -> Plan:
    source, numbers = manifest.members, dict[tuple[int, Box], int]()
    plan = Plan(Members(source.prefix))
    for name, key, box in selection.boxes:
        if (position := manifest.positions.get(key)) is None:
            raise InvalidArgument(f"the version has no key {key!r:.200}")
        value = source.values[number := source.numbers[position]]
        if (number, box) not in numbers:
            if check_box(*box, value.shape).shape != value.shape and value.dtype.is_string:
                raise InvalidArgument(f"{key!r:.200} has strings, which are only pulled whole")
            numbers[number, box] = plan.add(value, manifest.meeting(number, box), box)
        if box.shape == value.shape and position in source.lods:
            plan.members.lods[len(plan.members)] = source.lods[position]
        plan.name(name, numbers[number, box])
    plan.members.check()
    return plan


def add_pieces(request: PullRequest, pieces: Sequence[Piece]) -> PullRequest:
    request.tiles.extend([piece.tile for piece in pieces])
    request.bounds.extend([n for piece in pieces for side in piece.box for n in side])
    return request


def pieces_in(request: PullRequest, manifest: Manifest) -> Iterator[Piece]:
    bounds, at = request.bounds[:], 0
    for number in request.tiles:
        if number >= len(manifest.tiles):
            raise InvalidArgument(f"the version has no tile {number}")
        tile = manifest.tiles[number]
        rank = len(tile.box.shape)
        box = Box(tuple(bounds[at : at + rank]), tuple(bounds[at + rank : (at := at + 2 * rank)]))
        is_cut = len(box.shape) == rank and not manifest.members.values[tile.value].dtype.is_string
        if box != tile.box and not (is_cut and box.intersection(tile.box) == box):
            raise InvalidArgument(f"the piece {tuple(box)} does not lie in its tile, {tile.box}")
        yield Piece(number, box)
