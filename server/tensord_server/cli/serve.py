"""`tensord serve`: runs a server until a signal stops it."""

import logging
import os
import re
import signal
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tensord_server
from tensord._common.addresses import DEFAULT_ADDRESS
from tensord._common.sizes import format_size
from tensord.credentials import Tls, read_token_lines
from tensord.errors import InvalidArgument
from tensord.limits import MAX_TENSORS
from tensord_server.cli import tuning
from tensord_server.cli.logs import LogFormat, LogLevel, start_logging
from tensord_server.defaults import DEFAULT_CLUSTER_NAME, DEFAULT_LEASE_S

_EVERYWHERE, _DIRECT_PORT = "0.0.0.0:7465", 7467

log = logging.getLogger(__name__)


def _option(name: str, text: str, **more: Any) -> Any:
    variable = "TENSORD_" + name.upper().replace("-", "_")
    return Option(f"--{name}", envvar=variable, help=text, **more)


def serve(
    listen: Annotated[
        str | None,
        _option(
            "listen",
            "Where gRPC listens.",
            metavar="HOST:PORT",
            show_default=f"{DEFAULT_ADDRESS}; with a token and --head or --join, {_EVERYWHERE}",
        ),
    ] = None,
    direct_port: Annotated[
        int | None,
        _option(
            "direct-port",
            "The TCP port for large payloads.",
            show_default=f"any free one; {_DIRECT_PORT} where --listen defaults to {_EVERYWHERE}",
        ),
    ] = None,
    place: Annotated[
        list[str] | None,
        _option(
            "place",
            "A place and its capacity, such as cpu=8GiB. Repeat it for more places.",
            metavar="PLACE=SIZE",
            show_default="cpu, with half of the memory",
        ),
    ] = None,
    socket: Annotated[
        Path | None,
        _option("socket", "The Unix socket for local clients.", show_default="a private path"),
    ] = None,
    socket_mode: Annotated[
        str | None,
        _option("socket-mode", "Who may use it, in octal.", show_default="600; with a group, 660"),
    ] = None,
    socket_group: Annotated[str | None, _option("socket-group", "Its group.")] = None,
    max_tensors: Annotated[int, _option("max-tensors", "Refuse names past this.")] = MAX_TENSORS,
    release_after: Annotated[
        float | None,
        _option("release-after", "Release pages that stay empty this long.", metavar="SECONDS"),
    ] = None,
    compact_after: Annotated[
        float | None,
        _option(
            "compact-after", "Compact once fragmentation has lasted so long.", metavar="SECONDS"
        ),
    ] = None,
    data_dir: Annotated[
        Path | None, _option("data-dir", "The folder for snapshots and the disk place.")
    ] = None,
    memory_dir: Annotated[
        Path | None,
        _option("memory-dir", "A folder on a tmpfs, in which the memory outlives the server."),
    ] = None,
    snapshot_every: Annotated[
        float | None, _option("snapshot-every", "Take snapshots this often.", metavar="SECONDS")
    ] = None,
    http: Annotated[
        str | None, _option("http", "Serve metrics, health and a page here.", metavar="HOST:PORT")
    ] = None,
    read_token_file: Annotated[
        Path | None, _option("read-token-file", "Tokens that may read, one a line.")
    ] = None,
    token_file: Annotated[Path | None, _option("token-file", "Tokens that may also write.")] = None,
    admin_token_file: Annotated[
        Path | None, _option("admin-token-file", "Tokens that may also release, compact, snapshot.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _option("tls-cert", "Serve TLS with this certificate.")
    ] = None,
    tls_key: Annotated[Path | None, _option("tls-key", "That certificate's key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _option("tls-client-ca", "Admit only clients that this authority signed.")
    ] = None,
    insecure: Annotated[
        bool, _option("insecure", "With no token, serve every user and host.")
    ] = False,
    head: Annotated[bool, _option("head", "Start a cluster, with an etcd of its own.")] = False,
    join: Annotated[
        str | None, _option("join", "Join the cluster of that server.", metavar="HOST:PORT")
    ] = None,
    grace: Annotated[
        float,
        _option(
            "grace",
            "On SIGTERM, hand cluster sets over for so long.",
            metavar="SECONDS",
            min=0,
            max=86_400,
        ),
    ] = 20,
    etcd: Annotated[
        list[str] | None,
        _option(
            "etcd",
            "Join a cluster on an etcd of yours. Repeat it for more endpoints.",
            metavar="URL",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        _option(
            "advertise",
            "Where other servers reach this one.",
            metavar="HOST:PORT",
            show_default="--listen, or this host's address",
        ),
    ] = None,
    cluster_name: Annotated[
        str, _option("cluster-name", "Keeps clusters on one etcd apart.")
    ] = DEFAULT_CLUSTER_NAME,
    lease: Annotated[
        int, _option("lease", "A server that is silent so long is lost.", metavar="SECONDS")
    ] = DEFAULT_LEASE_S,
    etcd_ca: Annotated[Path | None, _option("etcd-ca", "Trust this authority for etcd.")] = None,
    etcd_cert: Annotated[Path | None, _option("etcd-cert", "Show etcd this certificate.")] = None,
    etcd_key: Annotated[Path | None, _option("etcd-key", "That certificate's key.")] = None,
    peer_ca: Annotated[
        Path | None,
        _option(
            "peer-ca", "Trust this authority for the other servers.", show_default="--tls-client-ca"
        ),
    ] = None,
    log_level: Annotated[
        LogLevel,
        _option("log-level", "At debug, each failed call is logged.", case_sensitive=False),
    ] = LogLevel.info,
    log_format: Annotated[
        LogFormat, _option("log-format", "How the log is written.", case_sensitive=False)
    ] = LogFormat.text,
) -> None:
    """Run a server until SIGINT or SIGTERM. SIGHUP reads the token files again, or stops it too."""
    start_logging(log_level, log_format)
    token_files = {"read": read_token_file, "write": token_file, "admin": admin_token_file}

    def tokens() -> dict[str, list[str]]:
        return {role: read_token_lines(path) for role, path in token_files.items() if path}

    signals = _catch_signals(reloads=(reloads := any(token_files.values())))
    is_public = listen is None and (head or join is not None) and (reloads or insecure)
    tuning.before_boot()
    with tensord_server.Server(
        _parse_places(place or []),
        listen=(_EVERYWHERE if is_public else DEFAULT_ADDRESS) if listen is None else listen,
        direct_port=_DIRECT_PORT * is_public if direct_port is None else direct_port,
        socket=socket,
        socket_mode=None if socket_mode is None else _parse_mode(socket_mode),
        socket_group=socket_group,
        max_tensors=max_tensors,
        release_after=release_after,
        compact_after=compact_after,
        data_dir=data_dir,
        memory_dir=memory_dir,
        snapshot_every=snapshot_every,
        http=http,
        tokens=tokens(),
        tls=_parse_tls(tls_cert, tls_key, tls_client_ca),
        insecure=insecure,
        head=head,
        join=join,
        etcd=etcd or None,
        advertise=advertise,
        cluster_name=cluster_name,
        lease=lease,
        etcd_tls=Tls(etcd_ca, etcd_cert, etcd_key) if etcd_ca or etcd_cert or etcd_key else None,
        peer_ca=peer_ca,
    ) as server:
        tuning.after_boot()
        sizes = ", ".join(f"{name} {format_size(size)}" for name, size in server.capacities.items())
        where = server.address
        if server.socket_path:
            where += f" and unix:{server.socket_path}"
        if server.http_address:
            where += f" with its page at http{'s' * bool(tls_cert)}://{server.http_address}"
        print(f"tensord {version('tensord')} serving {sizes} on {where}", flush=True)
        while (received := signal.Signals(os.read(signals, 1)[0])) is signal.SIGHUP and reloads:
            try:
                server.set_tokens(tokens())
                log.info("read the token files again")
            except InvalidArgument as error:
                log.error("the tokens stay as they were: %s", error)
        log.info("stopping on %s", received.name)
        if received is signal.SIGTERM:
            server.hand_over(grace)
    log.info("stopped")


def _parse_mode(text: str) -> int:
    if not re.fullmatch(r"(0o?)?[0-7]{3}", text):
        raise InvalidArgument(f"--socket-mode takes three octal digits, such as 660, not {text!r}")
    return int(text, 8)


def _parse_tls(
    cert: Path | None, key: Path | None, client_ca: Path | None
) -> "tensord_server.ServerTls | None":
    if cert and key:
        return tensord_server.ServerTls(cert, key, client_ca)
    if cert or key or client_ca:
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    return None


def _parse_places(options: list[str]) -> dict[str, str]:
    places: dict[str, str] = {}
    for option in options:
        name, equals, size = option.partition("=")
        if not equals:
            raise InvalidArgument(f"--place {option!r} lacks a capacity; write it like cpu=8GiB")
        if name in places:
            raise InvalidArgument(f"the place {name!r} is given twice")
        places[name] = size
    return places


def _catch_signals(*, reloads: bool) -> int:
    """A descriptor that gives each signal's number, whichever thread it reaches."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    hears_hangup = reloads or signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN  # As by nohup.
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hears_hangup):
        signal.signal(number, lambda *_: None)
    return reader
