"""Clusters that are formed with --head and --join."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import tensord
from clusters import assert_set, free_port, matrices, publish_from, weights
from harness import TENSORD, ServerProcess, until
from tensord_server import Server
from tensord_server.cluster import relay

pytestmark = pytest.mark.skipif(not shutil.which("etcd"), reason="--head needs the etcd program")

PLACES = {"cpu": "64MiB"}
# The head has the address .1, and each of the others a link to it. None is told its own address.
HOSTS = """
set -e
mount -t tmpfs none /run
ip link set lo up && ip link add hub type bridge && ip addr add 10.7.0.1/24 dev hub
ip link set hub up
for n in 2 3; do
    ip netns add h$n && ip link add v$n type veth peer name eth0 netns h$n
    ip link set v$n master hub up && ip -n h$n addr add 10.7.0.$n/24 dev eth0
    ip -n h$n link set eth0 up && ip -n h$n link set lo up
done
serve="$TENSORD serve --place cpu=64MiB --token-file token"
mkfifo started && exec 3<> started
$serve --head >&3 & read -r _ <&3
for n in 2 3; do ip netns exec h$n $serve --join 10.7.0.1:7465 >&3 & done
read -r _ <&3 && read -r _ <&3
export TENSORD_TOKEN=secret
ip netns exec h2 $PYTHON -c '
import numpy as np, tensord
tensord.connect().publish("m", {"w": np.arange(1 << 20)}, replicas=1)'
ip netns exec h3 $PYTHON -c '
import tensord
print(tensord.connect().fetch_all("m")["w"][-1], *tensord.connect().cluster().servers)'
"""


class Host:
    def __init__(self, stack, server):
        self.server, self.address = server, server.address
        self.store = stack.enter_context(tensord.connect(server.address))


def processes_in(folder):
    """The ids of the processes that work in a folder, as etcd and its watchdog do."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(path / "cwd").startswith(f"{folder}/"):
                found[(path / "comm").read_text().strip()] = int(path.name)
    return found


def succeeds(call):
    with suppress(tensord.Unavailable):
        return call()


def test_the_head_and_its_etcd_come_back_with_nothing_lost(tmp_path_factory):
    folder, private = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("t")
    address, environment = f"127.0.0.1:{free_port()}", os.environ | {"TMPDIR": str(private)}
    with ExitStack() as stack:

        def start_head():
            head = ServerProcess("--head", "--data-dir", folder, listen=address, env=environment)
            stack.callback(head.stop, signal.SIGKILL)
            return head

        head = start_head()
        hosts = [Host(stack, stack.enter_context(Server(PLACES, join=address))) for _ in range(2)]
        revision = publish_from(hosts, given := matrices(1))

        os.kill(before := processes_in(private)["etcd"], signal.SIGKILL)
        until(lambda: processes_in(private).get("etcd", before) != before)
        until(lambda: succeeds(lambda: hosts[0].store.fetch_all("m")))

        head.stop(signal.SIGKILL)
        until(lambda: not processes_in(private) and not list(private.glob("tensord-etcd-*")))
        assert_set(hosts[0].store.fetch_all("m", stale=True), given)

        with tensord.connect(start_head().address) as store:
            until(lambda: succeeds(lambda: store.fetch_all("m")))
            found = store.fetch_all("m")
            assert found.revision == revision
            assert_set(found, given)
            until(lambda: succeeds(lambda: hosts[1].store.publish("m", weights(2), replicas=3)))
            assert hosts[0].store.wait("m", after=revision, timeout=30)
            assert_set(store.fetch_all("m"), weights(2))


def test_a_wrong_token_or_address_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(relay, "JOIN_S", 0.1)
    with Server(PLACES, head=True, tokens={"write": "right"}) as head, Server(PLACES) as alone:
        for address, token, kind, cause in (
            (head.address, "wrong", tensord.PermissionDenied, "the same --token-file"),
            (alone.address, "right", tensord.InvalidArgument, "neither --head nor --etcd"),
            (f"127.0.0.1:{free_port()}", "right", tensord.Unavailable, "check --join"),
        ):
            with pytest.raises(kind, match=f"cannot join {address}.*{cause}"):
                Server(PLACES, join=address, tokens={"write": token})
        with pytest.raises(tensord.InvalidArgument, match="neither --head nor --etcd, and joins"):
            Server(PLACES, listen=(own := f"127.0.0.1:{free_port()}"), join=own)
        with pytest.raises(tensord.InvalidArgument, match="only one of"):
            Server(PLACES, head=True, join=head.address)


def test_a_head_says_why_it_has_no_etcd(tmp_path, monkeypatch):
    (tmp_path / "etcd").write_text("This is no folder.")
    with pytest.raises(tensord.Unavailable, match=r"etcd does not start: .*directory"):
        Server(PLACES, head=True, data_dir=tmp_path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tensord.InvalidArgument, match="apt install etcd-server"):
        Server(PLACES, head=True)


def test_a_server_can_join_one_that_has_an_etcd_of_the_users(cluster):
    with ExitStack() as stack:
        first = cluster.embed()
        second = Host(stack, stack.enter_context(Server(PLACES, join=first.address)))
        second.store.publish("m", given := weights(1), replicas=2)
        assert set(cluster.keys("servers")) == {first.address, second.address}
        assert_set(first.store.fetch_all("m"), given)


def test_a_token_is_all_that_hosts_need(tmp_path):
    apart = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
    probe = "mount -t tmpfs none /run && ip netns add x && ip link add type bridge"
    if subprocess.run(
        f"{' '.join(apart)} sh -c '{probe}'", shell=True, capture_output=True
    ).returncode:
        pytest.skip("it needs the program ip, and namespaces")
    (tmp_path / "token").write_text("secret")
    environment = os.environ | {
        "PYTHON": sys.executable,
        "TENSORD": TENSORD,
        "TMPDIR": str(tmp_path),
    }
    environment.pop("XDG_RUNTIME_DIR", None)
    done = subprocess.run(
        [*apart, "--mount-proc", "sh", "-c", HOSTS],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.stdout == "1048575 10.7.0.1:7465 10.7.0.2:7465 10.7.0.3:7465\n", done.stderr
