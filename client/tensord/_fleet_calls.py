"""The calls of `Store` that ask who has which version, and the one that empties a server."""

import math
import threading
import time

from tensord._requests import build
from tensord._transport.cancel import interruptible
from tensord._transport.link import Link
from tensord.errors import InvalidArgument, NotFound, Timeout
from tensord.results import DrainResult
from tensord.statuses import FollowerInfo, SetStatus, set_status
from tensord.v1.cluster_service_pb2 import DrainRequest
from tensord.v1.fleet_service_pb2 import StatusRequest

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _PAUSE_GROWTH = 0.005, 0.25, 1.2
_NAMED = 12


class FleetCalls:
    _link: Link

    def status(self, prefix: str) -> SetStatus:
        """Returns a set's versions, and the version, lag and pulls of each host and follower."""
        return set_status(self._link.call("Status", build(StatusRequest, prefix=prefix)))

    def followers(self, prefix: str) -> list[FollowerInfo]:
        """Returns the live followers of a prefix, on all of the cluster's servers that answer."""
        return list(self._following(prefix).followers)

    def wait_for_followers(
        self, prefix: str, revision: int, *, count: int | None = None, timeout: float | None = None
    ) -> list[FollowerInfo]:
        """Waits until `count` followers have that revision or a later one, and returns those.

        With no count it waits for all that there are, which may be none, and for every server to
        answer. After `timeout` seconds it raises Timeout, which names those that are behind.
        """
        for name, value in (("revision", revision), ("count", count), ("timeout", timeout)):
            is_number = isinstance(value, int | float) and value >= 0
            if not (is_number or (value is None and name != "revision")):
                raise InvalidArgument(f"{name} must be a number from 0 up, not {value!r:.80}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        pause_s = _FIRST_PAUSE_S
        while True:
            found = self._following(prefix)
            if count is None and found.state == "absent" and not found.followers:
                raise NotFound(f"there is no set {prefix!r}, and nobody follows it")
            ready = [one for one in found.followers if one.revision >= revision]
            behind = [
                f"the server {one.address}, which is silent" for one in found.hosts if one.error
            ]
            behind += (
                f"{one.name!r} at {one.revision}" + f" on {one.server}" * bool(one.server)
                for one in found.followers
                if one.revision < revision
            )
            if not behind if count is None else len(ready) >= count:
                return ready
            if (left_s := deadline - time.monotonic()) <= 0:
                more = f", and {len(behind) - _NAMED} more" * (len(behind) > _NAMED)
                raise Timeout(
                    f"after {timeout} s, {len(ready)} of {count or len(found.followers)} followers "
                    f"of {prefix!r} have revision {revision}. "
                    + (
                        f"Behind: {', '.join(behind[:_NAMED])}{more}"
                        if behind
                        else "No other has come"
                    )
                )
            with interruptible((woken := threading.Event()).set):
                woken.wait(min(pause_s, left_s))
            pause_s = min(pause_s * _PAUSE_GROWTH, _LONGEST_PAUSE_S)

    def drain(self, *, undo: bool = False) -> DrainResult:
        """Has other servers take over this one's copies of cluster sets, so that it can stop.

        It then takes no more, until it restarts or this is called with `undo`.
        """
        found = self._link.call("Drain", DrainRequest(undo=bool(undo)))
        return DrainResult(tuple(found.handed), tuple(found.left))

    def _following(self, prefix: str) -> SetStatus:
        request = build(StatusRequest, prefix=prefix, followers_only=True)
        return set_status(self._link.call("Status", request))
