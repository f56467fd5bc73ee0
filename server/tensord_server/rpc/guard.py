"""Holds a limited token to its prefixes. Every RPC has a row here, and one without is refused.

A refusal comes before the handler, and repeats only what the caller has sent.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensord.errors import PermissionDenied
from tensord.v1.expression_pb2 import Expression
from tensord_server.catalog import Version
from tensord_server.queues.queue import Batch
from tensord_server.rpc.access import Grant
from tensord_server.sets.drafts.draft import Writer
from tensord_server.store.followers import Follower
from tensord_server.store.resolver import Absent
from tensord_server.store.store import Store


class _Check:
    def __init__(self, store: Store, method: str, grant: Grant) -> None:
        self._store, self._method, self._grant = store, method, grant

    def read(self, names: Iterable[str]) -> None:
        self._each(names, self._grant.may_read, "read")

    def write(self, *names: str, and_read: Iterable[str] = ()) -> None:
        self._each(names, self._grant.may_write, "change")
        self.read(and_read)

    def survey(self, prefix: str) -> None:
        """Checks the prefix of a listing, whose handler keeps to `Grant.roots`."""
        self._each([prefix], lambda name: bool(self._grant.roots(name.removesuffix("/"))), "read")

    def lease(self, id: bytes) -> None:
        subject, grant = self._store.leases.subject_of(id), self._grant
        subject = subject.description if isinstance(subject, Absent) else subject
        if (
            (isinstance(subject, Version | Follower) and not grant.may_read(subject.prefix))
            or (isinstance(subject, Writer) and not grant.may_write(subject.draft.terms.prefix))
            or (isinstance(subject, Batch) and not grant.may_write(subject.queue.name))
        ):
            raise PermissionDenied("that lease is for a set outside this token's prefixes")

    def begin(self, id: bytes, check: Callable[[], None]) -> None:
        """Checks a call that begins a lease, which would end an older one that has its id."""
        check()
        self.lease(id)

    def never(self, reason: str) -> None:
        raise PermissionDenied(f"{self._method} needs a token with no limits, because {reason}")

    def _each(self, names: Iterable[str], is_allowed: Callable[[str], bool], verb: str) -> None:
        for name in names:
            if not is_allowed(name):
                own = self._grant.writable if verb == "change" else self._grant.readable
                allowed = f"only {', '.join(map(repr, own)):.500}" if own else "nothing"
                raise PermissionDenied(
                    f"this token may not {verb} {name!r:.200}; it may {verb} {allowed}"
                )


def _operands(expression: Expression) -> Iterator[str]:
    arguments = [
        *expression.results,
        *(a for step in expression.operations for a in step.arguments),
    ]
    while arguments:
        if (argument := arguments.pop()).HasField("tensor"):
            yield argument.tensor
        elif argument.HasField("list"):
            arguments += argument.list.items


def _fetch(check: _Check, request: Any) -> None:
    if not request.HasField("expression"):
        check.read([request.name])
    elif names := list(_operands(request.expression)):
        check.read(names)
    else:
        check.never("no space would pay for work on no stored tensor")


def _touch(check: _Check, request: Any) -> None:
    check.write(request.name) if request.HasField("ttl_seconds") else check.read([request.name])


_Row = Callable[[_Check, Any], None]


def _rows(methods: str, row: _Row) -> dict[str, _Row]:
    return dict.fromkeys(methods.split(), row)


ROWS: dict[str, _Row] = {
    **_rows("Hello Places Stats Map", lambda check, r: None),  # They tell no name.
    **_rows("Pins Drafts Retained Spaces Cluster", lambda check, r: None),  # The handlers filter.
    **_rows("List Usage", lambda check, r: check.survey(r.prefix)),
    **_rows("Fetch FetchStream", _fetch),
    **_rows("FetchMany Stat", lambda check, r: check.read(r.names)),
    **_rows("FetchAll History Status", lambda check, r: check.read([r.prefix])),
    "Wait": lambda check, r: check.read([r.name]),
    "Touch": _touch,
    **_rows(
        "Create Declare Feed Delete Resize Allocate SetLod Clear",
        lambda check, r: check.write(r.name),
    ),
    **_rows("Publish Rollback DropReplica", lambda check, r: check.write(r.prefix)),
    "FeedMany": lambda check, r: check.write(*(x for column in r.columns for x in column.names)),
    "Append": lambda check, r: check.write(*(part.name for part in r.parts)),
    "Save": lambda check, r: check.write(r.name, and_read=_operands(r.expression)),
    "Write": lambda check, r: check.write(r.name, and_read=_operands(r.operands)),
    # A write through an alias changes its source.
    "ShareData": lambda check, r: check.write(r.name, r.source),
    "Split": lambda check, r: check.write(r.name, r.into),
    "Rename": lambda check, r: check.write(r.name, r.new_name),
    "BeginDraft": lambda check, r: check.begin(r.lease.id, lambda: check.write(r.set.prefix)),
    **_rows(
        "OpenVersion BeginFollow",
        lambda check, r: check.begin(r.lease.id, lambda: check.read([r.prefix])),
    ),
    **_rows(
        "PutDraft MapDraft FinishDraft ListVersion ReadVersion RenewLease EndLease ReportFollow",
        lambda check, r: check.lease(r.lease),
    ),
    **_rows("OpenQueue PutItems AckItems DeleteQueue", lambda check, r: check.write(r.name)),
    "TakeItems": lambda check, r: check.begin(r.lease.id, lambda: check.write(r.name)),
    "WaitQueue": lambda check, r: check.read([r.name]),
    "Queues": lambda check, r: check.read(filter(None, [r.name])),  # The handler filters.
    "MutableData": lambda check, r: check.never("shared memory exposes a whole place"),
    **_rows(
        "Verify Hold Confirm Refer Describe Digests Pull PullDeltas "
        "JoinDraft ReportDraft AwaitDraft SealShard Relay",
        lambda check, r: check.never("it is for a cluster's own servers"),
    ),
    **_rows(
        "Release Compact Snapshot SetCapacity SetSpace RemoveSpace Drain",
        lambda check, r: check.never("it concerns the whole server"),
    ),
}


def check_limits(store: Store, method: str, request: Any, grant: Grant) -> None:
    ROWS[method](_Check(store, method, grant), request)
