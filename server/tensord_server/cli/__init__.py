"""The `tensord` command. However it ends, it prints no traceback."""

import os
import signal
import sys


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach the user as our errors.
    try:
        # Imported here, so that Ctrl-C is quiet while the libraries load too.
        from tensord_server.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
