"""What etcd's watched keys hold, at one of its revisions. docs/cluster.md specifies them."""

import json
import logging
import math
import secrets
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from typing_extensions import Self

from tensord_server.cluster.etcd import Put, Stored

# Every publish and every delete rewrites this key, and so they happen one after another.
CLOCK = "clock"
# A random id, with which every version begins. It tells this cluster's sets from any other's.
ORIGIN = "origin"
ORIGIN_CHARS = 16
# Open ranges of revisions that this etcd has not issued, but that it may have before a restore.
GAPS = "gaps"
_MAX_GAPS = 64
_PROPOSALS = "drafts"  # The stored name of their keys.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Member:
    """One run of a server."""

    instance: str
    lease: int
    is_leaving: bool = False  # It is stopping, and has not died.
    is_draining: bool = field(default=False, compare=False)  # It takes no more replicas.


class Older(NamedTuple):
    """What a set's record has of a version that it retains."""

    version: str
    revision: int
    replicas: int
    tensors: int
    nbytes: int
    digest: str
    shards: int
    shards_of: str
    tag: str = ""


@dataclass(frozen=True)
class Record:
    """One version of a set. As a proposal, which no reader sees yet, it has no revision."""

    prefix: str
    version: str
    publisher: str
    replicas: int
    place: str
    tensors: int
    nbytes: int
    revision: int = 0
    lease: int = 0  # Of its time to live.
    keep: int = 1
    digest: str = ""
    base: str = ""  # The version that its deltas start from, if it has any.
    expires: float = 0.0  # In Unix seconds, if it has a lease. A restart of etcd renews all leases.
    since: int = 0  # The set's first revision. What is older has been deleted.
    shards: int = 0  # With 0, each replica is all of it.
    shards_of: str = ""  # After a rollback, the version for which the shards were made.
    restores: int = 0  # After a rollback, the revision that it has gone back to.
    older: tuple[Older, ...] = ()  # Newest first.
    kept_from: int = 0  # The set retains no version below this revision.
    tag: str = ""  # That of its draft.

    @property
    def content(self) -> str:
        """The id that its shards are named by."""
        return self.shards_of or self.version

    @cached_property
    def versions(self) -> dict[str, "Record"]:
        """Itself and the older ones by id, newest first, none with a history of its own."""
        itself = replace(self, older=())
        plain = replace(itself, base="", lease=0, expires=0.0, restores=0)
        older = {one.version: replace(plain, **one._asdict()) for one in self.older}
        return {self.version: itself} | older

    @cached_property
    def sharded(self) -> dict[str, "Record"]:
        """For each `content` of those that have shards, the newest."""
        return {one.content: one for one in reversed(self.versions.values()) if one.shards}

    def admits(self, digest: str) -> bool:
        """Says whether a whole copy may have this digest. With shards, `digest` is another kind."""
        return bool(self.shards) or self.digest in ("", digest)

    def after(self, last: "Record | None") -> tuple["Record", list["Record"]]:
        """Returns this record as the successor of `last`, and the versions that then leave."""
        if last is None:
            return replace(self, since=self.revision, older=(), kept_from=self.revision), []
        before = list(last.versions.values())
        kept, leaving = before[: self.keep - 1], before[self.keep - 1 :]
        older = tuple(Older(*(getattr(one, name) for name in Older._fields)) for one in kept)
        kept_from = [self, *kept][-1].revision if leaving else last.kept_from
        return replace(self, since=last.since, older=older, kept_from=kept_from), leaving


@dataclass(frozen=True, slots=True)
class Shortage:
    """A set's newest version has too few replicas, as its caretaker has found."""

    version: str
    state: str  # "short" or "lost".
    replicas: int


def origin_of(version: str) -> str:
    return version[:ORIGIN_CHARS]


def server_key(address: str) -> str:
    return f"servers/{address}"


def set_key(prefix: str) -> str:
    return f"sets/{prefix}"


def proposal_key(version: str) -> str:
    return f"{_PROPOSALS}/{version}"


def shortage_key(prefix: str) -> str:
    return f"shortages/{prefix}"


def opened_key(prefix: str) -> str:
    return f"opened/{prefix}"


def to_json(value: Member | Record | Shortage | Sequence[Record]) -> str:
    if isinstance(value, Sequence):
        return f"[{','.join(map(to_json, value))}]"
    given = {name: one for name, one in asdict(value).items() if one is not False}
    return json.dumps(given, separators=(",", ":"))


@dataclass(frozen=True, slots=True)
class View:
    """The keys at one revision. A view never changes, so any thread may keep one."""

    revision: int = 0  # etcd's, as are those in `changed`.
    changed: dict[str, int] = field(default_factory=dict)  # By key.
    clock: dict[str, int] = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    servers: dict[str, Member] = field(default_factory=dict)  # By address.
    sets: dict[str, Record] = field(default_factory=dict)  # By prefix.
    proposals: dict[str, Record] = field(default_factory=dict)  # By version.
    shortages: dict[str, Shortage] = field(default_factory=dict)  # By prefix, as is the next.
    # The versions that a set has let go of, and that a reader on some server still has open.
    opened: dict[str, list[Record]] = field(default_factory=dict)

    def after(self, changes: Iterable[Stored], revision: int) -> Self:
        tables: dict[str, Any] = {"changed": self.changed.copy()}
        for key, value, changed in changes:
            table, _, name = key.partition("/")
            table = "proposals" if table == _PROPOSALS else table
            if table not in _READ:
                continue
            if table not in tables:
                tables[table] = getattr(self, table).copy()
            tables["changed"].pop(key, None)
            tables[table].pop(name, None)
            if value is not None:
                tables["changed"][key] = changed
                try:
                    tables[table][name] = _READ[table](value)
                except (ValueError, TypeError, msgspec.MsgspecError):
                    log.warning("etcd has a malformed value at %r, which is ignored", key)
        return replace(self, revision=revision, **tables)

    @property
    def last_revision(self) -> int:
        """The highest that any set has had."""
        return self.clock.get("", 0)

    def new_version(self) -> str:
        return self.origin.get("", "") + secrets.token_hex(12)

    def has_issued(self, version: str, revision: int) -> bool:
        """Says whether this etcd has committed a version, and so would know of its deletion."""
        is_ours = origin_of(version) == self.origin.get("") and revision <= self.last_revision
        return is_ours and not any(low < revision < high for low, high in self.gaps.get("", ()))

    def gaps_after(self, clock: int | None, issued: int) -> Put:
        """Returns the key `gaps` with a new gap up to `clock`, and with `issued` cut out of any.

        The oldest gaps are joined to keep the key small, but never across a present set's revision.
        """
        gaps: list[tuple[int, int]] = []
        for low, high in [
            *self.gaps.get("", ()),
            *([(self.last_revision, clock)] if clock else []),
        ]:
            gaps += [(low, issued), (issued, high)] if low < issued < high else [(low, high)]
        present = [issued, *(record.revision for record in self.sets.values())]
        at = 0
        while len(gaps) > _MAX_GAPS and at + 1 < len(gaps):
            if any(gaps[at][1] <= revision <= gaps[at + 1][0] for revision in present):
                at += 1
            else:
                gaps[at : at + 2] = [(gaps[at][0], gaps[at + 1][1])]
        return Put(GAPS, json.dumps(gaps, separators=(",", ":")))

    def as_it_is(self, *keys: str) -> list[tuple[str, int]]:
        """Returns the condition of a transaction that the keys have not changed since."""
        return [(key, self.changed.get(key, 0)) for key in keys]

    def is_newest(self, prefix: str, version: str) -> bool:
        return prefix in self.sets and self.sets[prefix].version == version

    def wants(self, prefix: str, version: str) -> bool:
        return version in self.proposals or self.is_newest(prefix, version)

    def find(self, prefix: str, version: str) -> Record | None:
        """Returns a version that is proposed, retained or open."""
        newest, opened = self.sets.get(prefix), self.opened.get(prefix, ())
        found = (newest and newest.versions.get(version)) or self.proposals.get(version)
        return found or next((one for one in opened if one.version == version), None)

    def find_sharded(self, prefix: str, content: str) -> Record | None:
        """Returns such a version that has those shards."""
        if (newest := self.sets.get(prefix)) and content in newest.sharded:
            return newest.sharded[content]
        others = (self.proposals.get(content), *self.opened.get(prefix, ()))
        return next((one for one in others if one and one.shards and one.content == content), None)

    def known_since(self, record: Record) -> int:
        """Returns an etcd revision at which another server's view has the version too."""
        keys = proposal_key(record.version), set_key(record.prefix), opened_key(record.prefix)
        return max(self.changed.get(key, 0) for key in keys)

    def state(self, record: Record) -> str:
        found = self.shortages.get(record.prefix)
        return found.state if found and found.version == record.version else "ok"

    def cared_for_by(self, address: str) -> list[str]:
        """Returns the prefixes whose caretaker that server is. Every server finds the same."""
        servers, prefixes = sorted(self.servers), {*self.sets, *self.shortages, *self.opened}
        if address not in self.servers:
            return []
        return [p for p in prefixes if servers[zlib.crc32(p.encode()) % len(servers)] == address]

    def overdue(self) -> list[Record]:
        now = time.time()
        return [record for record in self.sets.values() if 0 < record.expires <= now]

    def seconds_to_expiry(self) -> float:
        """Returns the time until the next set is overdue."""
        left = (record.expires - time.time() for record in self.sets.values())
        return min((seconds for seconds in left if seconds > 0), default=math.inf)


_READ: dict[str, Any] = {  # Fields that a later release has added are passed over.
    CLOCK: int,
    ORIGIN: bytes.decode,
    GAPS: msgspec.json.Decoder(list[tuple[int, int]]).decode,
    "servers": msgspec.json.Decoder(Member).decode,
    "sets": msgspec.json.Decoder(Record).decode,
    "proposals": msgspec.json.Decoder(Record).decode,
    "shortages": msgspec.json.Decoder(Shortage).decode,
    "opened": msgspec.json.Decoder(list[Record]).decode,
}
