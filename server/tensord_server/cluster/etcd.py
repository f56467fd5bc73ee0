"""The few etcd calls that a cluster needs, on whichever of its endpoints answers.

Keys are text, relative to the cluster's namespace. Every failure is `Unavailable`. An unwatched key
that ends with "/", "." or "+" stands for all keys that begin so.
"""

import base64
import json
import logging
import os
import re
import socket as sockets
import ssl
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from tensord.credentials import Tls, read_pem
from tensord.errors import InvalidArgument, Unavailable

TIMEOUT_S = 3.0  # Of one request to one endpoint.
MAX_TRANSACTION_ITEMS = 128  # etcd's default.
UNWATCHED = "unwatched/"  # It sorts after all other keys. These are read only when they are needed.
QUIET_S = 5.0  # A watch that is silent so long is opened anew, in case its endpoint has frozen.
_DEFAULT_PORT = 2379
_SOCKETS_KEPT = 1024  # A head makes the requests of all its servers at once.
_REFUSAL = re.compile(r'"code": ?[58]\b')  # gRPC's NOT_FOUND, of a lease, and RESOURCE_EXHAUSTED.
_HINTS = {
    r"404 page not found": "has its JSON gateway off, which tensord needs; "
    "start it with --enable-grpc-gateway",
    r"user name is empty|permission denied\"|CommonName of client": "has users enabled, which "
    "tensord does not support; use an etcd that admits clients by their certificates alone",
}

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A key's value, None once deleted, and the etcd revision of that change."""

    key: str
    value: bytes | None
    revision: int


class Put(NamedTuple):
    key: str
    value: str
    lease: int = 0


class Refused(Unavailable):
    """etcd is in reach, and has not made the change: it is full, or a lease is gone."""


class Compacted(Exception):
    """etcd no longer has the changes that a watch asked for."""


class Etcd:
    def __init__(
        self, urls: Sequence[str], namespace: str, tls: Tls | None, socket: Path | None = None
    ) -> None:
        """With a `socket`, every request goes there, whatever the URL."""
        self._session = _session(tls)
        if socket is not None:
            self._session.mount("http://", _unix_adapter(socket))
        self._clients = [_client(url, self._session, secure=tls is not None) for url in urls]
        if not self._clients:
            raise InvalidArgument("--etcd needs a URL, such as http://127.0.0.1:2379")
        self._current = self._clients[0]
        self.label = repr(namespace)  # Of its cluster, for the log.
        self._root = f"/{namespace}/v1/"
        self._watch: requests.Response | None = None
        self._closed = False

    def read_all(self) -> tuple[int, list[Stored]]:
        """Returns etcd's revision, and every watched key at that revision."""
        found = self._post("/kv/range", self._watched())
        return int(found["header"]["revision"]), [self._stored(kv) for kv in found.get("kvs", ())]

    def read(self, keys: Sequence[str], limit: int = 0) -> list[list[Stored]]:
        """Returns what each key stands for, up to a limit for each if there is one."""
        found: list[list[Stored]] = []
        for start in range(0, len(keys), MAX_TRANSACTION_ITEMS):
            some = keys[start : start + MAX_TRANSACTION_ITEMS]
            ranges = [{"request_range": {**self._range(key), "limit": limit}} for key in some]
            for one in self._post("/kv/txn", {"success": ranges})["responses"]:
                found.append([self._stored(kv) for kv in one["response_range"].get("kvs", ())])
        return found

    def keys_on(self, lease: int) -> list[str]:
        found = self._post("/kv/lease/timetolive", {"ID": lease, "keys": True})
        return [self._name(key) for key in found.get("keys", ())]

    def revision_of(self, key: str) -> int:
        """Returns the revision of the key's last change, or 0.

        A quorum answers, so it is never stale.
        """
        found = self._post("/kv/range", {"key": self._key(key), "keys_only": True})
        return int(found["kvs"][0]["mod_revision"]) if "kvs" in found else 0

    def transact(
        self, unchanged: Iterable[tuple[str, int]], puts: Iterable[Put], deletes: Iterable[str] = ()
    ) -> int | None:
        """Changes keys if some others are at these revisions (0: absent). Returns the new revision.

        No key of a range may have a later revision than the one given. It is sent to one endpoint
        and never again, since a failure may hide its success.
        """
        compare = [
            {**self._range(key), "target": "MOD", "result": "LESS", "mod_revision": revision + 1}
            if _is_range(key)
            else {**self._range(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
            for key, revision in unchanged
        ]
        success: list[Any] = [
            {"request_put": {"key": self._key(key), "value": _encode(value), "lease": lease}}
            for key, value, lease in puts
        ]
        success += ({"request_delete_range": {"key": self._key(key)}} for key in deletes)
        reply = self._post("/kv/txn", {"compare": compare, "success": success}, once=True)
        return int(reply["header"]["revision"]) if reply.get("succeeded") else None

    def grant(self, seconds: int) -> int:
        return int(self._post("/lease/grant", {"TTL": seconds})["ID"])

    def renew(self, lease: int) -> bool:
        """Renews an etcd lease, or returns False if it has lapsed."""
        return "TTL" in self._post("/lease/keepalive", {"ID": lease})["result"]

    def revoke(self, lease: int) -> None:
        with suppress(Refused):
            self._post("/kv/lease/revoke", {"ID": lease})

    def watch(self, after: int) -> Iterator[list[Stored]]:
        """Yields the changes after a revision, in whole revisions, and first an empty list.

        etcd3gw's own watcher would hide both a compaction and a lost connection.
        """
        client, created = self._current, False
        request = {"create_request": {**self._watched(), "start_revision": after + 1}}
        try:
            with self._session.post(
                client.get_url("/watch"), json=request, stream=True, timeout=(TIMEOUT_S, QUIET_S)
            ) as self._watch:
                for line in () if self._closed else self._watch.iter_lines(chunk_size=None):
                    result = json.loads(line)["result"] if line else {}
                    if "compact_revision" in result or result.get("canceled"):
                        raise Compacted
                    created = created or "created" in result
                    events = result.get("events", ())
                    yield [self._stored(e["kv"], e.get("type") == "DELETE") for e in events]
        except (OSError, ValueError, KeyError) as error:
            if not created:
                raise Unavailable(_failure(client, error)) from None
        if not created:
            raise Unavailable(f"etcd at {client.base_url} opens no watch")

    def close(self) -> None:
        """Ends the watch, and refuses later ones."""
        self._closed = True
        self.end_watch()
        self._session.close()

    def end_watch(self) -> None:
        if (watch := self._watch) is not None:
            with suppress(OSError, ValueError, RuntimeError):  # It has ended by itself.
                watch.raw.shutdown()

    def _post(self, path: str, request: dict[str, Any], *, once: bool = False) -> Any:
        failures = []
        first = self._clients.index(self._current)
        for client in [self._current] if once else self._clients[first:] + self._clients[:first]:
            try:
                reply = client.post(client.get_url(path), json=request)
                if "header" not in reply.get("result", reply):
                    raise ValueError(reply)
            except (Etcd3Exception, OSError, ValueError, AttributeError) as error:
                if _REFUSAL.search(text := _text(error)):
                    raise Refused(f"etcd refused a change: {text.strip():.200}") from None
                failures.append(_failure(client, error))
                continue
            if failures and client is not self._current:
                log.warning("%s; using %s", failures[0], client.base_url)
                self._current = client
                self.end_watch()
            return reply
        raise Unavailable("; ".join(failures))

    def _key(self, key: str) -> str:
        return _encode(self._root + key)

    def _watched(self) -> dict[str, Any]:
        return {"key": self._key(""), "range_end": self._key(UNWATCHED)}

    def _range(self, key: str) -> dict[str, Any]:
        if not _is_range(key):
            return {"key": self._key(key)}
        return {"key": self._key(key), "range_end": self._key(key[:-1] + chr(ord(key[-1]) + 1))}

    def _stored(self, kv: dict[str, Any], deleted: bool = False) -> Stored:
        value = None if deleted else base64.b64decode(kv.get("value", ""))
        return Stored(self._name(kv["key"]), value, int(kv["mod_revision"]))

    def _name(self, key: str) -> str:
        return base64.b64decode(key).decode(errors="replace").removeprefix(self._root)


def _is_range(key: str) -> bool:
    return key.startswith(UNWATCHED) and key.endswith(("/", ".", "+"))


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _text(error: BaseException) -> str:
    return str(getattr(error, "detail_text", None) or error)


def _failure(client: Etcd3Client, error: BaseException) -> str:
    for sign, hint in _HINTS.items():
        if re.search(sign, _text(error)):
            return f"etcd at {client.base_url} {hint}"
    while error.__context__ is not None:  # requests and urllib3 wrap the cause four times over.
        error = error.__context__
    return f"etcd at {client.base_url} is out of reach: {_text(error).strip():.200}"


def _session(tls: Tls | None) -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # $http_proxy would capture even 127.0.0.1.
    if tls is not None:
        for path in (tls.ca, tls.cert, tls.key):
            read_pem(path)
        try:
            context = ssl.create_default_context(cafile=tls.ca)
            if tls.cert and tls.key:
                context.load_cert_chain(tls.cert, tls.key, password="")
                session.cert = os.fspath(tls.cert), os.fspath(tls.key)
        except ssl.SSLError as error:
            raise InvalidArgument(
                f"cannot use the TLS files for etcd: {error.reason or 'bad PEM'}. "
                "The key must be the certificate's own, with no passphrase"
            ) from None
        session.verify = os.fspath(tls.ca) if tls.ca else True
    return session


def _unix_adapter(path: Path) -> HTTPAdapter:
    class Connection(HTTPConnection):
        def _new_conn(self) -> sockets.socket:
            connection = sockets.socket(sockets.AF_UNIX)
            try:
                connection.settimeout(TIMEOUT_S)
                connection.connect(os.fspath(path))
            except OSError:
                connection.close()
                raise
            return connection

    class Pool(HTTPConnectionPool):
        ConnectionCls = Connection

    adapter = HTTPAdapter(pool_maxsize=_SOCKETS_KEPT)
    adapter.poolmanager.pool_classes_by_scheme = {"http": Pool}
    return adapter


def _client(url: str, session: requests.Session, *, secure: bool) -> Etcd3Client:
    try:
        parts = urlsplit(url if "://" in url else f"{'https' if secure else 'http'}://{url}")
        port = parts.port or _DEFAULT_PORT
    except ValueError:
        raise InvalidArgument("an --etcd URL has a bad host or port") from None
    if "@" in parts.netloc:  # The URL is not shown: it may hold a password.
        raise InvalidArgument("an --etcd URL cannot name a user; use a client certificate")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.path.strip("/"):
        raise InvalidArgument(f"{url!r} is not an etcd URL, such as http://127.0.0.1:2379")
    if secure and parts.scheme == "http":
        raise InvalidArgument(f"TLS files are given for etcd, so {url!r} must begin with https://")
    return Etcd3Client(
        parts.hostname, port, parts.scheme, timeout=TIMEOUT_S, api_path="/v3/", session=session
    )
