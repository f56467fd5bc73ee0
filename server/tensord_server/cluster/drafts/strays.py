"""Ends a draft with no `replicas` whose missing ranks have gone to other servers.

Two jobs on two servers may well use one prefix and tag. So it takes drafts that have each waited a
while, and that together have every rank exactly once, at two looks in a row.
"""

import json
import time
from collections.abc import Iterable

from tensord.errors import InvalidArgument
from tensord_server.cluster.marks import STRAYS, Marks, hashed
from tensord_server.cluster.membership import Membership
from tensord_server.sets.drafts.draft import Draft
from tensord_server.sets.drafts.meeting import SPREAD_HINT, name_ranks

_WAITED_S = 1.0
_LINGER_S = 5.0  # The key of a draft that has been ended stays so long, for the other servers.


class Strays:
    def __init__(self, marks: Marks, membership: Membership) -> None:
        self._marks = marks
        self._membership = membership
        self._suspects: set[Draft] = set()
        self._lingering: dict[str, tuple[str, float]] = {}  # By key, its value and its end.

    def look(self, drafts: Iterable[Draft]) -> None:
        now, address = time.monotonic(), self._membership.address
        waiting = {
            f"{STRAYS}{hashed(x.terms.prefix, x.terms.tag, x.terms.writers)}/": x
            for x in drafts
            if not x.terms.options.replicas and len(x.meeting.joined) < x.terms.writers
            if now > x.meeting.since + _WAITED_S
        }
        self._lingering = {key: one for key, one in self._lingering.items() if now < one[1]}
        notes = {key: value for key, (value, _) in self._lingering.items()}
        notes |= {
            start + address: json.dumps(sorted(x.meeting.joined)) for start, x in waiting.items()
        }
        if notes != self._marks.notes:
            self._marks.notes = notes
            self._marks.report()
        suspects, self._suspects = self._suspects, set()
        for (start, draft), found in zip(
            waiting.items(), self._marks.read(list(waiting)), strict=True
        ):
            ranks = {key.removeprefix(start): json.loads(value or b"[]") for key, value, _ in found}
            if sorted(sum(ranks.values(), [])) != list(range(draft.terms.writers)):  # noqa: RUF017
                continue
            self._suspects.add(draft)
            if draft in suspects:
                self._lingering[start + address] = notes[start + address], now + _LINGER_S
                where = ", ".join(
                    f"{name_ranks(some)} to {server}" for server, some in list(ranks.items())[:4]
                )
                draft.fail(
                    InvalidArgument(
                        f"{draft.terms} has ended: it has no replicas, and came with {where}. "
                        f"{SPREAD_HINT}"
                    )
                )
