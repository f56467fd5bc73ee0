"""The image's health check: asks /healthz at $TENSORD_HTTP, with or without TLS."""

import os
import ssl
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection

TIMEOUT_S = 3


def main() -> str | None:
    host, _, port = os.environ["TENSORD_HTTP"].rpartition(":")
    address = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host) + f":{port}"
    # The certificate is for the server's public name, and nothing secret is sent or read.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    causes = []
    for connection in (
        HTTPConnection(address, timeout=TIMEOUT_S),
        HTTPSConnection(address, timeout=TIMEOUT_S, context=context),
    ):
        try:
            with closing(connection):
                connection.request("GET", "/healthz")
                if (status := connection.getresponse().status) == 200:
                    return None
                causes.append(f"status {status}")
        except (OSError, HTTPException) as error:
            causes.append(str(error))
    return f"{address} is not healthy: {causes[0]}; with TLS: {causes[1]}"


if __name__ == "__main__":
    sys.exit(main())
