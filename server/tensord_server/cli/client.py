"""What all client commands share. Each field of `Client` is an option of every one of them."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tensord
from tensord._common.addresses import DEFAULT_ADDRESS
from tensord.credentials import read_tokens
from tensord_server.cli.output import printable


@dataclass(frozen=True)
class Client:
    address: Annotated[
        str,
        Option(envvar="TENSORD_ADDRESS", help="The server: HOST:PORT or unix:PATH."),
    ] = DEFAULT_ADDRESS
    as_json: Annotated[
        bool, Option("--json", envvar="TENSORD_JSON", help="Print the result as JSON.")
    ] = False
    token_file: Annotated[
        Path | None,
        Option(envvar="TENSORD_TOKEN_FILE", help="A file with the token. Or set TENSORD_TOKEN."),
    ] = None
    tls: Annotated[
        bool, Option("--tls", envvar="TENSORD_TLS", help="Use TLS with the system's authorities.")
    ] = False
    tls_ca: Annotated[
        Path | None, Option(envvar="TENSORD_TLS_CA", help="Use TLS, and trust this authority.")
    ] = None
    tls_client_cert: Annotated[
        Path | None, Option(envvar="TENSORD_TLS_CLIENT_CERT", help="For mutual TLS.")
    ] = None
    tls_client_key: Annotated[
        Path | None, Option(envvar="TENSORD_TLS_CLIENT_KEY", help="That certificate's key.")
    ] = None

    def connect(self, timeout: float | None = None) -> tensord.Store:
        files = self.tls_ca, self.tls_client_cert, self.tls_client_key
        return tensord.connect(
            self.address,
            token=read_tokens(self.token_file)[0] if self.token_file else None,
            tls=tensord.Tls(*files) if any(files) else self.tls,
            timeout=timeout,
        )

    @functools.cached_property
    def store(self) -> tensord.Store:
        """The connection, which is made when it is first used and closed after the command."""
        return self.connect()

    def report(self, data: object, lines: Iterable[str]) -> None:
        """Prints the data for a program, or the lines for a person."""
        if self.as_json:
            print(json.dumps(data), flush=True)
        else:
            for line in lines:
                print(printable(line))
            print(end="", flush=True)


def client_command(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the shared options in place of its first parameter, a `Client`."""
    shared = inspect.signature(Client).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        client = Client(**{name: options.pop(name) for name in shared})
        try:
            command(client, **options)
        finally:
            if "store" in vars(client):
                client.store.close()

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
