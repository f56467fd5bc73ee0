"""Options, tokens and TLS, and what is refused."""

import json
import subprocess
import sys

import pytest

import tensord
from clusters import Cluster, Etcd, assert_set, free_port, weights
from harness import finish, python, until
from tensord.v1 import cluster_service_pb2 as pb
from tensord_server import Server, ServerTls

NOWHERE = "http://127.0.0.1:1"  # The options are refused before any call.


def test_a_server_alone_refuses_cluster_calls_and_loads_none_of_it():
    script = python(
        """
        import tensord_server
        with tensord_server.Server({"cpu": "8MiB"}, http="127.0.0.1:0") as server:
            store = tensord.connect(server.address)
            for call in (store.cluster, lambda: store.publish("m", {"w": [1]}, replicas=1)):
                try:
                    call()
                except tensord.Unavailable as error:
                    print(error, store.list())
        print({"etcd3gw", "requests", "tensord_server.cluster"} & set(sys.modules))
        """
    )
    refusal = "this server is in no cluster; start it with --head, --join or --etcd []\n"
    assert finish(script) == f"{refusal}{refusal}set()\n"


def test_without_the_extra_the_error_names_it():
    hide = "import sys; sys.modules['etcd3gw'] = None; from tensord_server.cli import main; main()"
    arguments = ["serve", "--listen", "127.0.0.1:0", "--place", "cpu=8MiB", "--etcd", NOWHERE]
    result = subprocess.run(
        [sys.executable, "-c", hide, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "extra `cluster`" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"etcd": None, "advertise": "127.0.0.1:1"}, "need --etcd"),
        ({"etcd": None, "lease": 5}, "need --etcd"),
        ({"etcd": []}, "needs a URL"),
        ({"etcd": "ftp://127.0.0.1"}, "not an etcd URL"),
        ({"etcd": "http://127.0.0.1:1/v3"}, "not an etcd URL"),
        ({"etcd": "http://127.0.0.1:port"}, "bad host or port"),
        ({"etcd": "http://root:secret@127.0.0.1:1"}, "cannot name a user"),
        ({"etcd_tls": tensord.Tls()}, "must begin with https"),
        ({"etcd_tls": tensord.Tls("absent.pem")}, "cannot read absent.pem"),
        ({"advertise": "127.0.0.1"}, "not HOST:PORT"),
        ({"advertise": "127.0.0.1:0"}, "give --advertise"),
        ({"listen": "0.0.0.0:0", "insecure": True}, "give --advertise"),
        ({"lease": 1}, "2 to 3600"),
        ({"cluster_name": "a/b"}, "letters, digits"),
        ({"tokens": {"read": "secret"}}, "need a write token"),
        ({"peer_ca": "ca.pem"}, "give --tls-cert"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause) as refusal:
        Server({"cpu": "8MiB"}, **{"etcd": NOWHERE, **options})
    assert "secret" not in str(refusal.value)


def test_bad_publishes_change_nothing(cluster):
    first, second = cluster.embed(max_tensors=8), cluster.embed()
    revision = first.store.publish("m", given := weights(1), replicas=2)
    for kind, cause, options in (
        (tensord.Unavailable, "the cluster has 2", {"replicas": 3}),
        (tensord.InvalidArgument, "1 to 64", {"replicas": 0}),
        (tensord.InvalidArgument, "replicas cannot be -1", {"replicas": -1}),
        (tensord.InvalidArgument, "replicas cannot be 1.5", {"replicas": 1.5}),
        (tensord.InvalidArgument, "replaced whole", {"replace": False}),
        (tensord.InvalidArgument, "ttl must be", {"ttl": 0}),
        (tensord.InvalidArgument, "no place gpu:0", {"place": "gpu"}),
        (tensord.InvalidArgument, "not a name", {"mapping": {"a//b": [1]}}),
        (tensord.OutOfMemory, "--max-tensors", {"mapping": weights(2, 8)}),
        (tensord.OutOfMemory, "whole capacity", {"mapping": weights(2, 1, 129 << 20)}),
    ):
        with pytest.raises(kind, match=cause):
            first.store.publish("m", **{"mapping": weights(2), "replicas": 1, **options})
    for method, request in (
        ("Hold", pb.HoldRequest(version={"prefix": "m", "version": "x"})),
        ("Describe", pb.DescribeRequest()),
        ("Pull", pb.PullRequest(version={"prefix": "m", "version": "x"})),
        ("JoinDraft", pb.JoinDraftRequest(writer={"set": {"prefix": "m"}})),
        ("ReportDraft", pb.DraftReport(draft="x")),
        ("SealShard", pb.SealShardRequest(draft="x")),
    ):
        link = first.store._link
        with pytest.raises(tensord.NotFound):
            link.download(method, request, "read") if method == "Pull" else link.call(
                method, request
            )
    for member in (first, second):
        assert_set(found := member.store.fetch_all("m"), given)
        assert (found.revision, member.allocated()) == (revision, 4 << 20)


def test_a_name_past_the_limit_is_refused_before_its_prefixes_are_searched(cluster):
    store, name = cluster.embed().store, "a/" * 5_000_000 + "a"
    store.publish("m", {"w": [1]}, replicas=1)
    for call in (
        store.fetch,
        store.fetch_all,
        store.__getitem__,
        store.delete,
        store.list,
        store.wait,
    ):
        with pytest.raises(tensord.InvalidArgument, match="over the limit of 1024"):
            call(name)


def test_a_second_server_cannot_take_a_live_one_s_address(cluster):
    first = cluster.embed()
    with pytest.raises(tensord.InvalidArgument, match="another server advertises"):
        cluster.embed(advertise=first.address)
    first.store.publish("m", {"w": [1]}, replicas=1)


def test_two_servers_that_cannot_hear_each_other_do_not_fight_over_an_address(cluster, caplog):
    address = f"127.0.0.1:{free_port()}"
    cluster.embed(advertise=address, lease=2)
    cluster.embed(advertise=address)
    taken = cluster.keys("servers")
    until(lambda: "another server advertises" in caplog.text)
    assert cluster.keys("servers") == taken


def test_advertise_is_what_the_others_call(cluster):
    port = free_port()
    first = cluster.spawn("--advertise", f"localhost:{port}", listen=f"127.0.0.1:{port}", lease=20)
    second = cluster.embed()
    second.store.publish("m", {"w": [1]}, replicas=2)
    assert first.store.cluster().servers == (second.address, f"localhost:{port}")


def test_servers_use_their_tokens_on_each_other(cluster):
    tokens = {"read": "r", "write": ["w", "w2"]}
    first, second = (cluster.embed(tokens=tokens, connect={"token": t}) for t in ("w2", "r"))
    first.store.publish("m", given := weights(1), replicas=1)
    assert_set(second.store.fetch_all("m"), given)
    stranger = cluster.embed(tokens={"write": "secret"}, connect={"token": "secret"})
    with pytest.raises(tensord.Unavailable, match="refused this server's token"):
        stranger.store.fetch_all("m")


def test_mutual_tls_between_the_servers_and_to_etcd(tmp_path, pems, caplog):
    own = pems / "server.pem", pems / "server.key"
    client = pems / "client.pem", pems / "client.key"
    with Etcd(tmp_path, pems) as etcd, Cluster(etcd) as cluster:
        options = {"tls": ServerTls(*own, own[0]), "connect": {"tls": tensord.Tls(own[0], *own)}}
        first, second = (
            cluster.embed(etcd_tls=tensord.Tls(own[0], *client), **options) for _ in range(2)
        )
        first.store.publish("m", given := weights(1), replicas=2)
        assert_set(second.store.fetch_all("m"), given)
        plain = cluster.spawn(
            "--etcd-ca", own[0], "--etcd-cert", client[0], "--etcd-key", client[1]
        )
        with pytest.raises(tensord.Unavailable, match="--peer-ca"):
            plain.store.fetch_all("m")
        for tls in (tensord.Tls(own[0]), tensord.Tls(pems / "stranger.pem", *client)):
            with pytest.raises(tensord.Unavailable, match="out of reach"):
                cluster.embed(etcd_tls=tls).store.cluster()
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


def test_what_is_stored_has_the_documented_form(cluster, tmp_path):
    member = cluster.embed(data_dir=tmp_path)
    revision = member.store.publish("a/m", weights(1), replicas=1)
    member.store.snapshot()
    stored = cluster.etcd.read(f"/{cluster.name}/v1/")
    record = json.loads(stored.pop("sets/a/m"))
    version = record.pop("version")
    assert len(bytes.fromhex(record.pop("digest"))) == 16
    assert record == {
        "prefix": "a/m",
        "publisher": member.address,
        "replicas": 1,
        "place": "cpu",
        "tensors": 4,
        "nbytes": 4 << 20,
        "revision": revision,
        "lease": 0,
        "keep": 1,
        "base": "",
        "expires": 0,
        "since": revision,
        "shards": 0,
        "shards_of": "",
        "restores": 0,
        "older": [],
        "kept_from": revision,
        "tag": "",
    }
    assert json.loads(stored.pop(f"servers/{member.address}")).keys() == {"instance", "lease"}
    assert version.startswith(stored.pop("origin"))
    assert json.loads(stored.pop("gaps")) == [[0, revision]]
    mark = f"unwatched/marks/{version}/{member.address}"
    assert stored == {"clock": str(revision), mark: str(4 << 20)}
    assert (
        f'{{"sets":{{"a/m":[{revision},null,{{}},"{version}",1,[]]}}}}'
        in (tmp_path / "manifest").read_text().splitlines()
    )
