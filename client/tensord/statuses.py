"""The results that say who has which version of a set, and their making from messages."""

from dataclasses import dataclass

from tensord.results import PullInfo, from_message, pull_info
from tensord.v1 import fleet_service_pb2 as pb


@dataclass(frozen=True, slots=True)
class FollowerInfo:
    """A live follower, which was given `revision` so many `seconds` ago."""

    name: str
    server: str
    revision: int
    seconds: float
    lag_versions: int  # How many later versions there have been.
    lag_seconds: float  # The age of the first of those.


@dataclass(frozen=True, slots=True)
class HostStatus:
    """One server's part in a set. With an `error` it has not answered, and nothing is known."""

    address: str
    revision: int  # The newest of which it has a copy, or 0.
    lag_versions: int
    lag_seconds: float
    is_draining: bool
    error: str
    pulls: tuple[PullInfo, ...]  # Those under way, and then the last that has ended.


@dataclass(frozen=True, slots=True)
class VersionStatus:
    revision: int
    tag: str
    attrs: dict[str, str]  # A few short ones. `history` has them all.
    nbytes: int
    is_kept: bool  # The set retains it. Of any other, only the revision and the tag are known.


@dataclass(frozen=True, slots=True)
class SetStatus:
    prefix: str
    state: str  # That of a cluster set, "local" for a server's own, or "absent".
    versions: tuple[VersionStatus, ...]  # Newest first.
    hosts: tuple[HostStatus, ...]
    followers: tuple[FollowerInfo, ...]
    notice: str  # Why etcd is out of reach, if it is.

    def label(self, revision: int) -> str:
        """Returns a version's tag if that is known, and else its revision."""
        tag = next((one.tag for one in self.versions if one.revision == revision), "")
        return tag or (str(revision) if revision else "none")


def set_status(message: pb.SetStatus) -> SetStatus:
    return from_message(
        SetStatus,
        message,
        versions=tuple(
            from_message(VersionStatus, x, attrs=dict(x.attrs)) for x in message.versions
        ),
        hosts=tuple(
            from_message(HostStatus, x, pulls=tuple(map(pull_info, x.pulls))) for x in message.hosts
        ),
        followers=tuple(from_message(FollowerInfo, x) for x in message.followers),
    )
