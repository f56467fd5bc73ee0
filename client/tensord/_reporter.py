"""Tells a follower's server which revision it has been given. The follower never waits for that."""

import threading
from contextlib import suppress
from contextvars import Context
from typing import Any

from tensord._transport.leases import Lease
from tensord._transport.link import Link
from tensord.errors import Conflict, TensordError
from tensord.v1 import fleet_service_pb2 as pb
from tensord.v1.version_service_pb2 import LeaseRequest

_REPEAT_S = 2.0  # So soon does a server that has restarted hear of the follower again.


class Reporter:
    def __init__(self, link: Link, prefix: str, name: str, revision: int) -> None:
        self._link = link
        self._prefix = prefix
        self._name = name
        self._revision = revision
        self._lease: Lease | None = None
        self._is_closed = False
        self._woken = threading.Event()
        threading.Thread(None, Context().run, "tensord-report", [self._run], daemon=True).start()

    def report(self, revision: int) -> None:
        self._revision = revision
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._is_closed or self._link.is_closed:
                break
            with suppress(TensordError):  # The follower's own calls tell its user of any trouble.
                self._send()
            self._woken.wait(_REPEAT_S)
        if self._lease is not None:
            self._lease.end()

    def _send(self) -> None:
        if self._lease is not None:
            with suppress(Conflict):
                report = pb.FollowReport(lease=self._lease.id, revision=self._revision)
                self._link.call("ReportFollow", report)
                return
            self._lease.forget()
            self._lease = None
        (lease := Lease(self._link)).obtain(self._begin, lambda granted: granted)
        self._lease = lease

    def _begin(self, lease: LeaseRequest) -> Any:
        request = pb.BeginFollowRequest(
            prefix=self._prefix, name=self._name, revision=self._revision, lease=lease
        )
        return self._link.call("BeginFollow", request)
