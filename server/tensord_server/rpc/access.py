"""Who may make which call. Every lane, and the HTTP page, asks here."""

import hashlib
import ipaddress
import os
import socket
import ssl
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensord._common.addresses import split_address
from tensord._common.rpcs import Role
from tensord.credentials import Tls, parse_token_line, read_pem
from tensord.errors import InvalidArgument, PermissionDenied
from tensord_server.catalog.names import check_prefix, covers


@dataclass(frozen=True)
class ServerTls:
    """Paths of PEM files. With `client_ca`, a client must show a certificate that it signed."""

    cert: str | os.PathLike[str]
    key: str | os.PathLike[str]
    client_ca: str | os.PathLike[str] | None = None

    def for_peers(self, ca: str | os.PathLike[str] | None) -> Tls:
        """Returns the TLS settings for calling other servers that are set up as this one is."""
        read_pem(ca)
        return Tls(ca or self.client_ca, *((self.cert, self.key) if self.client_ca else ()))

    def context(self) -> ssl.SSLContext:
        """Makes the context for a server socket, or raises InvalidArgument for bad files."""
        for path in (self.cert, self.key, self.client_ca):
            read_pem(path)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca is not None:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise InvalidArgument(
                f"cannot serve TLS with {self.cert} and {self.key}: {error.reason or 'bad PEM'}. "
                "The key must be the certificate's own, with no passphrase"
            ) from None
        return context


_ALL = ("",)


@dataclass(frozen=True, slots=True)
class Grant:
    """A token's role, and the prefixes that it may read and write. None covers another."""

    role: Role
    readable: tuple[str, ...] = _ALL
    writable: tuple[str, ...] = _ALL
    teams: list["Grant"] = field(
        default_factory=list, compare=False, repr=False
    )  # All limited ones.

    @property
    def is_limited(self) -> bool:
        return self.readable is not _ALL

    def may_read(self, name: str) -> bool:
        return any(covers(prefix, name) for prefix in self.readable)

    def may_write(self, name: str) -> bool:
        return self.role >= Role.write and any(covers(prefix, name) for prefix in self.writable)

    def may_alias(self, source: str, *, name: str) -> bool:
        """An alias opens its source's whole holder to whoever may use its name."""
        return self.may_write(source) and not any(
            (team.may_read(name) and not team.may_read(source))
            or (team.may_write(name) and not team.may_write(source))
            for team in self.teams
        )

    def roots(self, prefix: str) -> list[str]:
        """The prefixes that cover all that it may read of this one."""
        return (
            [prefix] if self.may_read(prefix) else [p for p in self.readable if covers(prefix, p)]
        )


_ANYBODY = Grant(Role.admin)


class Access:
    """The server's tokens. With none, every caller whom `owners` admits is an admin."""

    def __init__(self, tokens: Mapping[str, str | Iterable[str]], insecure: bool = False) -> None:
        """A token may be followed by its limits, as in a token file."""
        self._insecure = insecure
        # Looked up by digest, so the time that a look-up takes says nothing about a token.
        self._grants: dict[bytes, Grant] = {}
        self._firsts: dict[Role, str] = {}  # Of those with no limits.
        for name, given in tokens.items():
            if name not in Role.__members__:
                raise InvalidArgument("tokens are given by role: read, write or admin")
            listed = [given] if isinstance(given, str) else list(given)
            if not listed:
                raise InvalidArgument(f"the role {name} is given no token")
            for token, limits in map(parse_token_line, listed):
                grant = _grant(Role[name], limits)
                if (other := self._grants.setdefault(digest(token), grant)) != grant:
                    what = (
                        "for two roles" if other.role != grant.role else "with two sets of limits"
                    )
                    raise InvalidArgument(f"one token is given {what}; give each its own")
                if not limits:
                    self._firsts.setdefault(grant.role, token)
        teams = [grant for grant in self._grants.values() if grant.is_limited]
        self._grants = {key: replace(grant, teams=teams) for key, grant in self._grants.items()}

    @property
    def is_open(self) -> bool:
        return not self._grants

    def peer_token(self) -> str | None:
        """Returns the token that this server shows to the others, which have the same tokens."""
        token = self._firsts.get(Role.write) or self._firsts.get(Role.admin)
        if token is None and not self.is_open:
            raise InvalidArgument(
                "servers need a write token with no limits to share sets; give --token-file"
            )
        return token

    def grant_of(self, key: bytes) -> Grant:
        """`key` is a token's `digest`."""
        if (grant := self._grants.get(key)) is not None:
            return grant
        if self.is_open:
            return _ANYBODY
        if key == _NO_TOKEN:
            raise PermissionDenied(
                "this server needs a token; pass token=... or --token-file, or set TENSORD_TOKEN"
            )
        raise PermissionDenied("the server does not know this token")

    def check(self, method: str, needed: Role, role: Role) -> None:
        if role < needed:
            has_one = any(grant.role >= needed for grant in self._grants.values())
            hint = "" if has_one else ", and the server was given none"
            raise PermissionDenied(
                f"{method} needs a token of the role {needed.name}{hint}; this one's is {role.name}"
            )

    @property
    def is_for_owner(self) -> bool:
        """True if the ports serve only the server's own user and root."""
        return self.is_open and not self._insecure

    def check_exposure(self, listen: str) -> None:
        """Refuses to let other hosts in with no token, unless that is asked for."""
        if self.is_for_owner and sys.platform != "linux":
            raise InvalidArgument(
                "only Linux tells which user is calling; "
                "give --token-file, or --insecure to let anyone in"
            )
        if self.is_for_owner and not _is_loopback(split_address(listen)[0]):
            raise InvalidArgument(
                f"{listen} is open to other hosts and no token is set; "
                "give --token-file, or --insecure to let anyone in"
            )


def bearer(authorization: str) -> str:
    """The token of an `authorization` header."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


_NO_TOKEN = digest("")


def _grant(role: Role, limits: list[tuple[str, str]]) -> Grant:
    if not limits:
        return Grant(role)
    readable = {check_prefix(prefix) for _, prefix in limits}
    writable = {check_prefix(prefix) for kind, prefix in limits if kind == "write"}
    if role is Role.admin or (role is Role.read and writable):
        raise InvalidArgument(
            "an admin token can have no limits, and a read token only read=PREFIX; "
            "put this one among the write tokens"
        )
    return Grant(role, _outermost(readable), _outermost(writable))


def _outermost(prefixes: set[str]) -> tuple[str, ...]:
    return tuple(p for p in sorted(prefixes) if not any(covers(q, p) for q in prefixes - {p}))


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot listen on {host}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
