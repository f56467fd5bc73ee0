"""What a client proves itself with, and what it trusts. No message here ever shows a secret."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tensord.errors import InvalidArgument

_TOKEN = re.compile(r"[!-~]{1,4096}")


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca` the system's authorities are trusted.

    `cert` and `key` are for a server that asks for a client's certificate. `server_name` is the
    name in the server's certificate, where that differs from the host in the address.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgument("a client certificate needs both its cert and its key")


def parse_tls(tls: "Tls | str | os.PathLike[str] | bool | None") -> Tls | None:
    """Reads `connect`'s argument. None takes $TENSORD_TLS_CA, _CLIENT_CERT and _CLIENT_KEY."""
    if tls is None:
        paths = [
            os.environ.get(f"TENSORD_TLS_{n}") or None for n in ("CA", "CLIENT_CERT", "CLIENT_KEY")
        ]
        return Tls(*paths) if any(paths) else None
    if isinstance(tls, bool):
        return Tls() if tls else None
    if not isinstance(tls, Tls | str | os.PathLike):
        raise InvalidArgument("tls must be True, the path of an authority's PEM file, or a Tls")
    return tls if isinstance(tls, Tls) else Tls(tls)


def token_from_environment() -> str | None:
    if path := os.environ.get("TENSORD_TOKEN_FILE"):
        return read_tokens(path)[0]
    return os.environ.get("TENSORD_TOKEN", "").strip() or None


def check_token(token: str) -> str:
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise InvalidArgument("a token must be 1 to 4,096 ASCII characters, with no space in it")
    return token


def parse_token_line(line: str) -> tuple[str, list[tuple[str, str]]]:
    """A token, and the limits after it: each "read" or "write", and a prefix."""
    token, *rest = (line.split(None, 1) or [""]) if isinstance(line, str) else [line]
    if isinstance(token, str) and token.startswith(("#", "read=", "write=")):
        raise InvalidArgument("a token cannot begin with #, read= or write=; its limits follow it")
    try:
        limits = [word.partition("=") for word in shlex.split("".join(rest))]
    except ValueError:
        raise InvalidArgument("a quote in a token's limits is not closed") from None
    if any(kind not in ("read", "write") or not prefix for kind, _, prefix in limits):
        raise InvalidArgument(
            "a token has no space in it, and only read=PREFIX or write=PREFIX may follow it"
        )
    return check_token(token), [(kind, prefix) for kind, _, prefix in limits]


def read_tokens(path: str | os.PathLike[str]) -> list[str]:
    """The tokens of a file, one a line. A line that begins with # is a comment."""
    return [parse_token_line(line)[0] for line in read_token_lines(path)]


def read_token_lines(path: str | os.PathLike[str]) -> list[str]:
    """Returns the checked lines of a token file, each a token with its limits."""
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
    except OSError as error:  # What was given as its path may be the token itself.
        raise InvalidArgument(
            f"cannot read the token file: {error.strerror}; give the path of a file with the token"
        ) from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"the token file {path} is not UTF-8 text") from None
    stripped = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
    lines = {number: line for number, line in stripped if line and not line.startswith("#")}
    if not lines:
        raise InvalidArgument(f"the token file {path} is empty, or has only comments")
    for number, line in lines.items():
        try:
            parse_token_line(line)
        except InvalidArgument as error:
            raise InvalidArgument(f"bad token file {path}, line {number}: {error}") from None
    return list(lines.values())


def read_file(path: str | os.PathLike[str]) -> bytes:
    if "-----BEGIN " in str(path):
        raise InvalidArgument("give the path of a PEM file, and not its text")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None


def read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN " not in (data := read_file(path)):
        raise InvalidArgument(f"{path} is not a PEM file")
    return data
