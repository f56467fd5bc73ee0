"""Starts the image that build_image.sh left in a folder, and uses it from outside.

The container shares the host's network and processes, so the server is told to use loopback.
"""

import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tensord

SERVER_UID, CLIENT_UID = 10001, 10002
CLIENT = Path(__file__).resolve().parent.parent / "docker/client.py"
VALUE = np.random.default_rng(0).random(1 << 22)


class Container:
    def __init__(self, work: Path, folder: Path) -> None:
        self.buildah = ["buildah", "--storage-driver=vfs"]
        self.buildah += [f"--root={work}/storage", f"--runroot={work}/run"]
        self.config = json.loads(self.ask("inspect", "--type=image", "tensord"))["Docker"]["config"]
        self.name = self.ask("from", "--pull-never", "tensord").strip()
        self.socket = folder / "run/socket"
        self._options = [
            "--isolation=chroot",
            f"--volume={folder}/run:/run/tensord",
            f"--volume={folder}/data:/var/lib/tensord",
            f"--volume={folder}/token:/token:ro",
            f"--volume={CLIENT}:/client.py:ro",
        ]

    def ask(self, *arguments: str) -> str:
        return subprocess.check_output([*self.buildah, *arguments], text=True)

    def command(self, program: list[str], user: str = "", **variables: str) -> list[str]:
        options = [f"--env=TENSORD_{name}={value}" for name, value in variables.items()]
        options += [f"--user={user}"] if user else []
        return [*self.buildah, "run", *self._options, *options, self.name, "--", *program]

    def run(self, program: list[str], user: str = "", **variables: str) -> tuple[int, str]:
        command = self.command(program, user, **variables)
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
        return done.returncode, (done.stdout + done.stderr).strip()


def expect(holds: object, claim: str, seen: object = "") -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}\n{seen}")
    print(f"ok: {claim}", flush=True)


@contextmanager
def serving(container: Container) -> Iterator[tuple[str, str]]:
    """Runs the image's own command, and gives its gRPC and HTTP addresses."""
    command = container.command(
        container.config["Entrypoint"] + container.config["Cmd"],
        LISTEN="127.0.0.1:0",
        HTTP="127.0.0.1:0",
        DIRECT_PORT="0",
        TOKEN_FILE="/token",
        SOCKET_GROUP=str(SERVER_UID),
        DATA_DIR="/var/lib/tensord",
    )
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    pid = process.pid
    try:
        banner = process.stdout.readline().strip()
        expect(" serving " in banner, f"the server starts: {banner}")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(container.socket))
            credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("3i", credentials)
        expect(uid == SERVER_UID, f"it runs as uid {SERVER_UID}", uid)
        yield banner.partition(" on ")[2].split()[0], banner.partition("http://")[2].split()[0]
    finally:
        if process.poll() is None:
            os.kill(pid, signal.SIGTERM)
        status = process.wait(120)
    expect(status == 0, "SIGTERM stops it cleanly", status)


def check(container: Container, token: str) -> None:
    health = container.config["Healthcheck"]["Test"][1:]
    local = {"ADDRESS": "unix:/run/tensord/socket", "TOKEN_FILE": "/token"}
    client = ["python3", "/client.py"]
    with serving(container) as (address, http):
        status, output = container.run(health, HTTP=http)
        expect(status == 0, "the image's health check passes", output)
        for transport in ("grpc", "remote", "local"):
            # The host has the socket at another path than the server announces.
            where = f"unix:{container.socket}" if transport == "local" else address
            with tensord.connect(where, transport=transport, token=token) as store:
                same = np.array_equal(store.feed(transport, VALUE).fetch(), VALUE)
                expect(same, f"the host feeds and fetches with transport={transport!r}")
        status, output = container.run(client, f"{CLIENT_UID}:{SERVER_UID}", **local)
        expect(status == 0, f"in the socket's group, {output}")
        status, output = container.run(client, f"{CLIENT_UID}:{CLIENT_UID}", **local)
        expect(status and "Permission denied" in output, "outside it, that uid is refused", output)
    status, output = container.run(health, HTTP=http)
    expect(status and "not healthy" in output, "the health check then fails", output)
    with serving(container) as (address, _), tensord.connect(address, token=token) as store:
        expect(np.array_equal(store.fetch("grpc"), VALUE), "a restart restores the tensors")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="tensord-") as name:
        folder, token = Path(name), secrets.token_hex(16)
        for volume in (folder / "run", folder / "data"):
            volume.mkdir()
            volume.chmod(0o755)
            os.chown(volume, SERVER_UID, SERVER_UID)
        (folder / "token").write_text(token)
        (folder / "token").chmod(0o444)  # Outside the container, its folder keeps it private.
        container = Container(Path(sys.argv[1]).resolve(), folder)
        try:
            check(container, token)
        finally:
            container.ask("rm", container.name)


if __name__ == "__main__":
    main()
