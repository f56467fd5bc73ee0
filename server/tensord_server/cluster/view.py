"""What etcd holds of a cluster, at one of its revisions. docs/cluster.md specifies the keys."""

import hashlib
import json
import logging
import math
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from typing_extensions import Self

from tensord.results import ClusterInfo, ClusterSet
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
HELD, DECLINED = "held", "declined"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Member:
    """One run of a server."""

    instance: str
    lease: int
    is_leaving: bool = False  # It is stopping, and has not died.


@dataclass(frozen=True, slots=True)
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


def origin_of(version: str) -> str:
    return version[:ORIGIN_CHARS]


def server_key(address: str) -> str:
    return f"servers/{address}"


def set_key(prefix: str) -> str:
    return f"sets/{prefix}"


def proposal_key(version: str) -> str:
    return f"{_PROPOSALS}/{version}"


def state_key(version: str, address: str) -> str:
    return f"marks/{version}/{address}"


def to_json(value: Member | Record) -> str:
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
    # The replicas' states, by "version/address". The field has the name of their keys in etcd.
    marks: dict[str, str] = field(default_factory=dict)

    def after(self, changes: Iterable[Stored], revision: int) -> Self:
        tables: dict[str, Any] = {name: getattr(self, name).copy() for name in ("changed", *_READ)}
        for key, value, changed in changes:
            table, _, name = key.partition("/")
            table = "proposals" if table == _PROPOSALS else table
            if table not in _READ:
                continue
            tables["changed"].pop(key, None)
            tables[table].pop(name, None)
            if value is not None:
                tables["changed"][key] = changed
                try:
                    tables[table][name] = _READ[table](value)
                except (ValueError, TypeError, KeyError):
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

    def replica_state(self, version: str, address: str) -> str | None:
        return self.marks.get(f"{version}/{address}")

    def replicas(self, version: str) -> list[str]:
        return sorted(
            address for address in self.servers if self.replica_state(version, address) == HELD
        )

    def state(self, record: Record) -> str:
        replicas = len(self.replicas(record.version))
        return "ok" if replicas >= record.replicas else "short" if replicas else "lost"

    def summary(self) -> ClusterInfo:
        sets = (
            ClusterSet(
                prefix,
                record.revision,
                record.replicas,
                record.tensors,
                record.nbytes,
                holders=tuple(self.replicas(record.version)),
                state=self.state(record),
            )
            for prefix, record in sorted(self.sets.items())
        )
        return ClusterInfo(tuple(sorted(self.servers)), tuple(sets))

    def overdue(self) -> list[Record]:
        now = time.time()
        return [record for record in self.sets.values() if 0 < record.expires <= now]

    def seconds_to_expiry(self) -> float:
        """Returns the time until the next set is overdue."""
        left = (record.expires - time.time() for record in self.sets.values())
        return min((seconds for seconds in left if seconds > 0), default=math.inf)

    def repairers(self, record: Record) -> list[str]:
        """Returns the servers that are to make up a set's lost replicas.

        Every server finds the same.
        """
        replicas = self.replicas(record.version)
        if not 0 < len(replicas) < record.replicas:
            return []
        others = [
            address for address in self.servers if not self.replica_state(record.version, address)
        ]
        others.sort(key=lambda other: hashlib.sha256(f"{record.version}{other}".encode()).digest())
        return others[: record.replicas - len(replicas)]


def _from_json(kind: Any, value: bytes) -> Any:
    """Fields that a later release has added are passed over."""
    found = json.loads(value)
    types: dict[str, Any] = {known.name: known.type for known in fields(kind)}
    return kind(**{name: types[name](found[name]) for name in types if name in found})


_READ: dict[str, Any] = {
    CLOCK: int,
    ORIGIN: bytes.decode,
    GAPS: lambda value: [(int(low), int(high)) for low, high in json.loads(value)],
    "servers": lambda value: _from_json(Member, value),
    "sets": lambda value: _from_json(Record, value),
    "proposals": lambda value: _from_json(Record, value),
    "marks": bytes.decode,
}
