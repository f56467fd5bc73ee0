"""The three paths, and who may ask for them. One request a connection, and nothing is changed.

No part of a request is ever logged or echoed: a careless client may have put its token there.
"""

import base64
import ipaddress
import socket
import ssl
import threading
import time
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, NamedTuple

from tensord._common.addresses import split_address
from tensord.errors import PermissionDenied
from tensord.statuses import set_status
from tensord.v1.fleet_service_pb2 import StatusRequest
from tensord_server.monitor import page
from tensord_server.monitor.listener import Listener
from tensord_server.monitor.metrics import CONTENT_TYPE, Metrics
from tensord_server.monitor.status_page import render_status
from tensord_server.monitor.survey import Surveyor
from tensord_server.rpc import owners
from tensord_server.rpc.access import ServerTls, bearer, digest
from tensord_server.rpc.service import Service

if TYPE_CHECKING:
    from tensord_server.cluster import Node

_SHOWN_SETS = 3
_CHEAP_S, _REUSE_FACTOR = 0.1, 3  # Statuses that took longer are reused for so many times as long.

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": page.POLICY,
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Reply(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class Monitor:
    """Serves from its making until `stop`."""

    def __init__(
        self, service: Service, listen: str, tls: ServerTls | None, node: "Node | None" = None
    ) -> None:
        context = None if tls is None else tls.context()
        self._needs_certificate = tls is not None and tls.client_ca is not None
        if context is not None and self._needs_certificate:
            # A probe has no certificate. One that is shown must still be the authority's.
            context.verify_mode = ssl.CERT_OPTIONAL
        self._service = service
        self._node = node
        self._asking, self._status_html, self._statuses_due = threading.Lock(), "", 0.0
        self._metrics = Metrics(service, node)
        self._surveyor = Surveyor(service.store)
        self._listener = Listener(listen, context, self._serve)
        self._own_names = {"localhost", split_address(listen)[0].lower()}
        # Otherwise a web page could point a name of its own at loopback, and read the replies.
        self._checks_host = service.access.is_open and _is_loopback(self._listener.ip)
        self.address = self._listener.address
        service.observer = self._metrics.observe
        self._listener.start()

    def stop(self) -> None:
        self._listener.stop()

    def _serve(self, connection: socket.socket) -> None:
        _Exchange(connection, self)

    def answer(self, path: str, headers: Message, connection: socket.socket) -> _Reply:
        certified = isinstance(connection, ssl.SSLSocket) and bool(connection.getpeercert())
        if self._service.access.is_for_owner and not owners.is_own(connection):
            return _Reply(HTTPStatus.FORBIDDEN, f"{owners.REFUSAL}\n".encode())
        if self._checks_host and not self._is_own(headers.get("Host", "localhost")):
            return _Reply(HTTPStatus.FORBIDDEN, b"with no token set, ask for localhost\n")
        if path == "/healthz":
            if self._service.problem:  # Anybody may ask, so it names no path.
                return _Reply(
                    HTTPStatus.SERVICE_UNAVAILABLE, b"the memory folder has been removed\n"
                )
            return _Reply(HTTPStatus.OK, f"ok\n{self._service.notice}".strip().encode() + b"\n")
        if path not in ("/", "/metrics"):
            return _Reply(HTTPStatus.NOT_FOUND, b"the paths are /, /metrics and /healthz\n")
        if self._needs_certificate and not certified:
            return _Reply(HTTPStatus.FORBIDDEN, b"this server needs a client certificate\n")
        try:
            key = digest(_token(headers.get("Authorization", "")))
            if self._service.authenticate(key, "http").is_limited:
                return _Reply(HTTPStatus.FORBIDDEN, b"this needs a token with no limits\n")
        except PermissionDenied:
            return _Reply(
                HTTPStatus.UNAUTHORIZED,
                b"give one of this server's tokens, as a bearer token or as the password\n",
            )
        if path == "/metrics":
            return _Reply(HTTPStatus.OK, self._metrics.render(), CONTENT_TYPE)
        cluster = ""
        if (node := self._node) is not None:
            cluster = page.render_cluster(node.recent_summary(), node.mirror.failure)
        cluster += page.render_queues([queue.stats() for queue in self._service.queues.all()])
        survey, clients = self._surveyor.survey(), self._service.clients.all()
        html = page.render(survey, self._service.hello.version, cluster, clients, self._statuses())
        return _Reply(HTTPStatus.OK, html.encode(), "text/html; charset=utf-8")

    def _statuses(self) -> str:
        """Renders the first few sets. However many browsers ask, the cluster is asked rarely."""
        with self._asking:
            if time.monotonic() >= self._statuses_due:
                fleet, start = self._service.fleet, time.monotonic()
                asked = (StatusRequest(prefix=prefix) for prefix in fleet.prefixes()[:_SHOWN_SETS])
                self._status_html = "".join(
                    render_status(set_status(fleet.survey(x))) for x in asked
                )
                took_s = time.monotonic() - start
                self._statuses_due = time.monotonic() + _REUSE_FACTOR * took_s * (took_s > _CHEAP_S)
            return self._status_html

    def _is_own(self, header: str) -> bool:
        header = header.strip().lower()
        host = header[1:].partition("]")[0] if header[:1] == "[" else header.partition(":")[0]
        return host in self._own_names or _is_loopback(host)


class _Exchange(BaseHTTPRequestHandler):
    """Reads one request and answers it, as it is made."""

    def __init__(self, connection: socket.socket, monitor: Monitor) -> None:
        self._monitor = monitor
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        self._send(self._monitor.answer(self.path.partition("?")[0], self.headers, self.connection))

    do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        status = HTTPStatus(code)
        if status is HTTPStatus.NOT_IMPLEMENTED:
            status = HTTPStatus.METHOD_NOT_ALLOWED
        self.request_version = "HTTP/1.0"  # After a bad request line, no status would be sent.
        self._send(_Reply(status, f"{status.phrase}\n".encode()))

    def _send(self, reply: _Reply) -> None:
        self.send_response_only(reply.status)
        own = {"Content-Type": reply.content_type, "Content-Length": str(len(reply.body))}
        if reply.status is HTTPStatus.UNAUTHORIZED:
            own["WWW-Authenticate"] = 'Basic realm="tensord"'
        if reply.status is HTTPStatus.METHOD_NOT_ALLOWED:
            own["Allow"] = "GET, HEAD"
        for name, value in (own | _HEADERS).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    def log_message(self, format: str, *args: object) -> None:
        """The base class would write the request line to standard error."""


def _token(authorization: str) -> str:
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer(authorization)
    try:
        return base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return ""


def _is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:
        return False
