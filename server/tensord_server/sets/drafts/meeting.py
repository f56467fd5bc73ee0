"""The meeting of a draft's writers: who has come and finished, by when, and with which attrs.

It takes no lock. Its draft has one.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from tensord._common.dtypes import DType
from tensord.errors import Conflict, InvalidArgument, Timeout
from tensord.limits import MAX_TAG_BYTES, MAX_WRITERS
from tensord_server.sets.building import check_attrs
from tensord_server.store.resolver import PublishOptions

SPREAD_HINT = "Ranks that write to several servers need a cluster, and replicas=N"
_RANKS_NAMED = 8
_ATTR_BYTES = 32  # Of an entry, besides its texts.


@dataclass(frozen=True, slots=True)
class Terms:
    """What the writers of a draft must agree on. The options have no attrs."""

    prefix: str
    tag: str
    writers: int
    dtype: DType | None
    options: PublishOptions

    def __str__(self) -> str:
        return f"the draft of {self.prefix!r}" + f" with the tag {self.tag!r}" * bool(self.tag)

    def flat(self) -> dict[str, object]:
        options = {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        return {"writers": self.writers, "dtype": self.dtype, **options}

    def check(self, rank: int, timeout_s: float | None) -> None:
        if not 1 <= self.writers <= MAX_WRITERS or rank >= self.writers:
            raise InvalidArgument(
                f"writers must be 1 to {MAX_WRITERS} and rank below that, "
                f"not writers={self.writers} and rank={rank}"
            )
        if self.writers > 1 and not self.tag:
            raise InvalidArgument(
                f"a draft with {self.writers} writers needs a tag that names its step, such as "
                'tag=f"step-{step}", or the ranks of two steps could build one version'
            )
        if len(self.tag.encode()) > MAX_TAG_BYTES:
            raise InvalidArgument(
                f"the tag {self.tag!r:.80} is over the limit of {MAX_TAG_BYTES} bytes"
            )
        if timeout_s is not None and not timeout_s > 0:
            raise InvalidArgument(f"timeout must be seconds above 0, or None, not {timeout_s}")
        if self.dtype is not None and self.dtype.kind != "f":
            raise InvalidArgument(
                f"dtype is what floating values become, so it cannot be {self.dtype}"
            )


class Arrival(NamedTuple):
    """A writer's rank, and when its process and its client started, on the monotonic clock."""

    rank: int
    process_since: float
    client_since: float
    server: str = ""  # The other server that it writes to, if it does not write here.


class Meeting:
    def __init__(self, terms: Terms) -> None:
        self.joined: dict[int, dict[str, str]] = {}  # The attrs of each rank that has come.
        self.finished: set[int] = set()
        self.servers: dict[int, str] = {}  # Of the ranks that write elsewhere.
        self.attr_bytes = 0
        self.since = time.monotonic()
        self._terms = terms
        self._texts: dict[str, str] = {}  # Those of the attrs, each once.
        self._timeout_s = self._deadline = math.inf

    def join(self, terms: Terms, arrival: Arrival, timeout_s: float) -> None:
        rank = arrival.rank
        if terms != self._terms:
            ours, theirs = terms.flat(), self._terms.flat()
            option = next(option for option in ours if ours[option] != theirs[option])
            raise InvalidArgument(
                f"the writers disagree on {option.removesuffix('_s')}: rank {rank} has "
                f"{ours[option]}, and rank {next(iter(self.joined))} has {theirs[option]}"
            )
        if rank in self.joined:
            raise Conflict(
                f"rank {rank} has come twice. Give each writer its own rank, and stop the ranks "
                "of an earlier attempt"
            )
        if (deadline := time.monotonic() + timeout_s) < self._deadline:
            self._timeout_s, self._deadline = timeout_s, deadline
        self.joined[rank] = {}
        if arrival.server:
            self.servers[rank] = arrival.server

    def add_attrs(self, rank: int, attrs: Mapping[str, str]) -> None:
        """Notes more of a writer's attrs. The writers' equal texts are kept and counted once."""
        own, texts = self.joined[rank], self._texts
        for key, value in attrs.items():
            self.attr_bytes += sum(len(text) for text in {key, value} if text not in texts)
            self.attr_bytes += _ATTR_BYTES * (key not in own)
            own[texts.setdefault(key, key)] = texts.setdefault(value, value)
        check_attrs(own)

    def take_attrs(self) -> list[dict[str, str]]:
        """Returns the writers' attrs in the order of their ranks, and forgets them."""
        by_rank = [self.joined[rank] for rank in sorted(self.joined)]
        self.joined, self._texts = {rank: {} for rank in self.joined}, {}
        return by_rank

    def overdue(self) -> Timeout | None:
        if time.monotonic() < self._deadline:
            return None
        absent = [rank for rank in range(self._terms.writers) if rank not in self.joined]
        busy = sorted(self.joined.keys() - self.finished)
        causes = [f"{name_ranks(absent)} never came"] * bool(absent)
        causes += [f"{name_ranks(busy)} had not finished"] * bool(busy)
        hint = f". {SPREAD_HINT}" if absent and not self._terms.options.replicas else ""
        return Timeout(
            f"{self._terms} has ended after {self._timeout_s:g} s: {', and '.join(causes)}{hint}"
        )


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
