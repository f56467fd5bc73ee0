"""The etcd that a cluster's head runs for itself. It listens only in a private folder."""

import logging
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

from tensord.errors import InvalidArgument, Unavailable
from tensord_server.cluster.etcd import Etcd
from tensord_server.cluster.view import CLOCK

_START_S = 60.0
_PAUSE_S = 0.25
_TRIES = 4  # At the start. The last head's etcd may take a moment to let go of the data.
# etcd wants a socket's name to look like HOST:PORT.
_CLIENT, _PEER = "client:0", "peer:0"
# A line on stdin dismisses the watchdog. The pipe's end says that the server has been killed.
_WATCHDOG = """exec 3<&0
(read -r _ <&3 || { kill -9 $$; rm -rf "$0"; }) 2>/dev/null &
exec "$@" 3<&- </dev/null"""

log = logging.getLogger(__name__)


class Head:
    """Starts etcd again whenever it exits. With no `data_dir`, the keys end with the server."""

    def __init__(self, data_dir: Path | None) -> None:
        if (program := shutil.which("etcd")) is None:
            raise InvalidArgument(
                "--head needs the program etcd, 3.4 or later, on the PATH. On Debian, run "
                "`apt install etcd-server`; elsewhere, see https://etcd.io/docs/latest/install"
            )
        self._folder = Path(tempfile.mkdtemp(prefix="tensord-etcd-"))
        options = {
            "data-dir": (data_dir or self._folder) / "etcd",
            "listen-client-urls": f"unix://{_CLIENT}",
            "advertise-client-urls": f"unix://{_CLIENT}",
            "listen-peer-urls": f"unix://{_PEER}",
            "initial-advertise-peer-urls": f"unix://{_PEER}",
            "initial-cluster": f"default=unix://{_PEER}",
            "heartbeat-interval": 50,  # With one member, these only set the time to start.
            "election-timeout": 500,
            "auto-compaction-retention": "10m",
            "logger": "zap",
            "log-level": "warn",
        }
        self._command = [os.path.abspath(program), *(f"--{k}={v}" for k, v in options.items())]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._exits = 0
        self._last_words = deque[str]([""], maxlen=1)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensord-etcd", daemon=True)
        self._thread.start()
        try:
            self._await_start()
        except BaseException:
            self.stop()
            raise

    def connect(self, namespace: str) -> Etcd:
        return Etcd(["http://head"], namespace, None, socket=self._folder / _CLIENT)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._process is not None:
                self._process.kill()  # All that etcd has acknowledged is on the disk.
        self._thread.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _await_start(self) -> None:
        deadline = time.monotonic() + _START_S
        with closing(self.connect("head")) as etcd:
            while self._exits < _TRIES and time.monotonic() < deadline:
                with suppress(Unavailable):
                    etcd.revision_of(CLOCK)
                    return
                time.sleep(_PAUSE_S / 10)
        raise Unavailable(f"etcd does not start: {self._last_words[0] or 'it says nothing'}")

    def _run(self) -> None:
        while True:
            try:
                status: object = self._run_once()
            except OSError as error:
                status = error
            if self._stopped.is_set():
                return
            self._exits += 1
            log.warning(
                "etcd has exited (%s), and is started again. %s", status, self._last_words[0]
            )
            self._stopped.wait(_PAUSE_S)

    def _run_once(self) -> int:
        with self._lock:
            if self._stopped.is_set():
                return 0
            for name in (_CLIENT, _PEER):  # etcd does not replace those of one that was killed.
                (self._folder / name).unlink(missing_ok=True)
            self._process = process = subprocess.Popen(
                ["sh", "-c", _WATCHDOG, self._folder, *self._command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._folder,
                env={
                    key: value for key, value in os.environ.items() if not key.startswith("ETCD_")
                },
                start_new_session=True,  # Ctrl-C must not stop it before the server.
            )
        with process:
            assert process.stdin is not None
            assert process.stderr is not None
            for line in process.stderr:
                self._last_words.append(line.decode(errors="replace").strip()[:500])
                log.debug("etcd: %s", self._last_words[0])
            process.stdin.write(b"\n")
        return process.returncode
