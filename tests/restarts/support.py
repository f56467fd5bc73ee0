"""Servers that follow one another on a memory folder, and can be told where to die."""

import dataclasses
import os
import re
import signal
import subprocess
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensord
from clusters import free_port
from forkserver import Forked
from harness import SERVER_MODULES, until

# A line on stdin, or the first argument, is "COUNT PREFIX": the server is to kill itself when it
# has reached so many crash points whose names start so.
_SERVER = """
import os, signal, sys, threading
from tensord_server import crash_points
from tensord_server.cli import main

def plan(line):
    global left, prefix
    count, _, prefix = line.strip().partition(" ")
    left = int(count)

def hook(point):
    global left
    if point.startswith(prefix) and (left := left - 1) == 0:
        os.write(1, f"{point}\\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

def listen():
    while line := os.read(0, 100).decode():
        plan(line)
        os.write(1, b"planned\\n")

plan(sys.argv.pop(1))
crash_points.hook = hook
threading.Thread(target=listen, daemon=True).start()
main()
"""


class Host:
    """One server at a time, always at the same address."""

    def __init__(self, folder, log, *arguments, capacity="64MiB"):
        self.folder, self.log, self.arguments, self.capacity = folder, log, arguments, capacity
        self.address = f"127.0.0.1:{free_port()}"
        self.process = None

    def start(self, doom="0"):
        """Returns the crash point if it has died on the way up."""
        serve = ["serve", "--listen", self.address, "--place", f"cpu={self.capacity}"]
        serve += ["--memory-dir", self.folder, "--log-level", "warning", *self.arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.log.open("a") as log:
            self.process = Forked(SERVER_MODULES, _SERVER, [doom, *serve], stderr=log, **pipes)
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        if re.fullmatch(r"\w+\.\w+\n", line):
            self.stop(signal.SIGKILL)
            return line.strip()
        return None

    def doom(self, count, prefix=""):
        self.process.stdin.write(f"{count} {prefix}\n")
        self.process.stdin.flush()
        return self.process.stdout.readline()

    def stop(self, how=signal.SIGTERM):
        """Returns the crash point at which it has died, if any."""
        process, self.process = self.process, None
        if process is None:
            return ""
        process.send_signal(how)
        with process.stdout, process.stdin:
            output = process.stdout.read()
        assert process.wait(60) in (-signal.SIGKILL, 0), self.log.read_text()
        return output.replace("planned", "").strip()

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()

    def run_until_killed(self, change, count, prefix=""):
        """Returns the crash point, or nothing if the change has fewer. The server is gone then."""
        with ThreadPoolExecutor(1) as pool, self.connect() as doomed:
            self.doom(count, prefix)
            done = pool.submit(change, doomed)
            until(lambda: done.done() or self.process.poll() is not None)
            point = self.stop(signal.SIGKILL)
            doomed.close()
            if (error := done.exception()) is not None:
                assert point, error
                assert isinstance(error, tensord.TensordError)
                traceback.clear_frames(
                    error.__traceback__
                )  # They would keep the old session's pins.
        return point

    def connect(self, **options):
        return tensord.connect(self.address, **options)

    def kernel_bytes(self):
        return (self.folder / "cpu").stat().st_blocks * 512


def files(folder):
    """Each file's bytes, with those of holes left out."""
    found = {}
    for path in (path for path in Path(folder).iterdir() if path.is_file()):
        with path.open("rb", 0) as file:
            pieces, end = [path.stat().st_size], 0
            while True:
                try:
                    start = file.seek(end, os.SEEK_DATA)
                except OSError:
                    break
                end = file.seek(start, os.SEEK_HOLE)
                pieces.append((start, os.pread(file.fileno(), end - start, start)))
        found[path.name] = pieces
    return found


def dump(store, base=0):
    """All that a client can see of a store, with revisions counted from `base`."""

    def value(array):
        return array.tolist() if array.dtype == object else hash(array.tobytes())

    def members(version):
        values = {key: value(array) for key, array in version.items()}
        return version.revision - base, version.attrs, values, version.lod

    seen, holders = {}, {}
    for info in store.list():
        same = holders.setdefault(info.holder_id, info.name) if info.initialized else None
        meta = dataclasses.replace(
            info, revision=info.revision - base, holder_id=same, ttl=bool(info.ttl), spilled=False
        )
        seen[info.name] = meta, info.initialized and value(store.fetch(info.name, copy=True))
    prefixes = {version.prefix for version in store.retained()}
    for prefix in prefixes | {name.rpartition("/")[0] for name in seen} - {""}:
        seen[f"{prefix}/"] = [
            members(store.fetch_all(prefix, revision=one.revision, copy=True))
            for one in store.history(prefix)
        ]
    return seen
