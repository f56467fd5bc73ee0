"""Who may make which call. Every lane, and the HTTP page, asks here."""

import hashlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensord._common.addresses import split_address
from tensord._common.rpcs import Role
from tensord.credentials import Tls, check_token, read_pem
from tensord.errors import InvalidArgument, PermissionDenied


@dataclass(frozen=True)
class ServerTls:
    """Paths of PEM files. With `client_ca`, a client must show a certificate that it signed."""

    cert: str | os.PathLike[str]
    key: str | os.PathLike[str]
    client_ca: str | os.PathLike[str] | None = None

    def for_peers(self, ca: str | os.PathLike[str] | None) -> Tls:
        """How this server calls others that are set up as it is."""
        read_pem(ca)
        return Tls(ca or self.client_ca, *((self.cert, self.key) if self.client_ca else ()))

    def context(self) -> ssl.SSLContext:
        """For a server socket. Raises InvalidArgument if the files do not make one."""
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


class Access:
    """With no tokens at all, every caller is an admin."""

    def __init__(self, tokens: Mapping[str, str | Iterable[str]]) -> None:
        # Looked up by digest, so the time that a look-up takes says nothing about a token.
        self._roles: dict[bytes, Role] = {}
        self._firsts: dict[Role, str] = {}
        for name, given in tokens.items():
            if name not in Role.__members__:
                raise InvalidArgument("tokens are given by role: read, write or admin")
            listed = [given] if isinstance(given, str) else list(given)
            if not listed:
                raise InvalidArgument(f"the role {name} is given no token")
            self._firsts[Role[name]] = listed[0]
            for token in listed:
                if self._roles.setdefault(_digest(check_token(token)), Role[name]).name != name:
                    raise InvalidArgument("one token is given for two roles; give each its own")

    @property
    def is_open(self) -> bool:
        return not self._roles

    def peer_token(self) -> str | None:
        """What this server shows to the others of its cluster, which have the same tokens."""
        token = self._firsts.get(Role.write) or self._firsts.get(Role.admin)
        if token is None and not self.is_open:
            raise InvalidArgument("servers need a write token to share sets; give --token-file")
        return token

    def role_of(self, token: str) -> Role:
        if self.is_open:
            return Role.admin
        if not token:
            raise PermissionDenied(
                "this server needs a token; pass token=... or --token-file, or set TENSORD_TOKEN"
            )
        if (role := self._roles.get(_digest(token))) is None:
            raise PermissionDenied("the server does not know this token")
        return role

    def check(self, method: str, needed: Role, role: Role) -> None:
        if role < needed:
            hint = "" if max(self._roles.values()) >= needed else ", and the server was given none"
            raise PermissionDenied(
                f"{method} needs a token of the role {needed.name}{hint}; this one's is {role.name}"
            )

    def check_exposure(self, listen: str, *, insecure: bool) -> None:
        """Refuses to let other hosts in with no token, unless that is asked for."""
        if self.is_open and not insecure and not _is_loopback(split_address(listen)[0]):
            raise InvalidArgument(
                f"{listen} is open to other hosts and no token is set; "
                "give --token-file, or --insecure to let anyone in"
            )


def bearer(authorization: str) -> str:
    """The token of an `authorization` header."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot listen on {host}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
