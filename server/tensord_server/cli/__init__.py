"""The `tensord` command. However it ends, it prints no traceback."""

import signal
import sys


def main() -> None:
    try:
        # Imported here, so that Ctrl-C is quiet while the libraries load too.
        from tensord_server.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
