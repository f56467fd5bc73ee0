"""A token that is limited to prefixes, for every RPC on every lane, and tokens that change."""

import contextlib
import os
import signal
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest

import tensord
from clusters import Etcd
from harness import MIB, ServerProcess, assert_same, random_bytes, run_command, until
from tensord._common.rpcs import RPCS, Role
from tensord.credentials import read_tokens
from tensord.v1 import tensor_pb2, tensor_service_pb2
from tensord_server import Server
from tensord_server.rpc.guard import ROWS

TOKENS = {
    "read": "t-viewer read=mine",
    "write": ["t-peer", "t-team write=mine/ 'read=open to all'"],
    "admin": "t-admin",
}
LARGE = random_bytes(MIB)
ONE = {"dtype": tensor_pb2.DTYPE_UINT8, "shape": [1], "data": b"\1"}
OWN, OPEN = "mine/x", "open to all/x"
LANES = ["local", "remote", "grpc"]


def reading(name):
    return {
        "operations": [{"name": "concat", "arguments": [{"list": {"items": [{"tensor": name}]}}]}]
    }


def requests(name, prefix, leases):
    """By RPC, the fields of each request in which one name lies outside, and which would work."""
    named, made = [{"name": name}], [{"name": f"{name}2", "dtype": ONE["dtype"]}]
    reads = [*named, {"expression": reading(name)}, {"expression": {"results": [{"tensor": name}]}}]
    reads.append({"expression": {"arrays": [ONE], "results": [{"array": 0}]}})  # Nobody would pay.
    fill = {"operation": "assign", "operands": {"results": [{"list": {}}, {"integer": 0}]}}
    operand = {"results": [{"list": {}}, {"tensor": name}]}
    on_set, version = [{"prefix": prefix}], [{"version": {"prefix": "mine"}}]
    by_lease = [{"lease": lease} for lease in leases]
    return {
        "Fetch": reads,
        "FetchStream": reads,
        "FetchMany": [{"names": [OWN, name]}],
        "Stat": [{"names": [OWN, name]}],
        **dict.fromkeys(["FetchAll", "List", "Usage", "History", "Status"], on_set),
        "Wait": named,
        **dict.fromkeys(["WaitQueue", "Queues"], named),
        "Touch": named,
        "BeginFollow": [*on_set, *({"prefix": "mine", "lease": {"id": x}} for x in leases)],
        **{method: [{}] for method in ("Drain", "Relay")},
        "OpenVersion": [*on_set, *({"prefix": "mine", "lease": {"id": x}} for x in leases)],
        **dict.fromkeys(
            ["ListVersion", "ReadVersion", "RenewLease", "EndLease", "ReportFollow"], by_lease
        ),
        **dict.fromkeys(["PutDraft", "MapDraft", "FinishDraft"], by_lease),
        **dict.fromkeys(
            ["Hold", "Describe", "Digests", "Pull", "PullDeltas", "SealShard"], version
        ),
        **{
            method: [{}]
            for method in ("Verify", "Confirm", "Refer", "JoinDraft", "ReportDraft", "AwaitDraft")
        },
        "Save": [{"name": OWN, "expression": reading(name)}],
        "Write": [{"name": OWN, "operation": "assign", "operands": operand}],
        "BeginDraft": [{"set": {"prefix": "mine/d"}, "lease": {"id": x}} for x in leases],
        "MutableData": [{"name": OWN}],
        "SetSpace": [{"prefix": "mine"}],
        "RemoveSpace": [{"prefix": "mine"}],
        **{method: [{}] for method in ("Release", "Compact", "Snapshot", "SetCapacity")},
    }, {
        "Create": made,
        "Declare": made,
        "Feed": [{"name": name, "value": ONE}],
        "FeedMany": [{"columns": [{"names": [x], "value": ONE} for x in (OWN, name)]}],
        **dict.fromkeys(["Resize", "Allocate", "SetLod", "Clear", "MutableData"], named),
        "Append": [{"parts": [{"name": x, "rows": ONE} for x in (OWN, name)]}],
        "Delete": [*named, {"name": prefix, "recursive": True}],
        "Touch": [{"name": name, "ttl_seconds": 0.001}],
        "Save": [{"name": name, "expression": reading(OWN)}],
        "Write": [{"name": name, **fill}],
        "ShareData": [{"name": name, "source": OWN}, {"name": OWN, "source": name}],
        "Split": [
            {"name": name, "into": "mine/p", "size": 9999},
            {"name": OWN, "into": prefix, "size": 9999},
        ],
        "Rename": [{"name": name, "new_name": "mine/n"}, {"name": OWN, "new_name": f"{name}2"}],
        **dict.fromkeys(["Publish", "Rollback", "DropReplica"], on_set),
        "BeginDraft": [{"set": {"prefix": prefix}}],
        **dict.fromkeys(["OpenQueue", "PutItems", "AckItems", "DeleteQueue"], named),
        "TakeItems": [*named, *({"name": OWN, "lease": {"id": x}} for x in leases)],
    }


# These name nothing, and so are answered. No answer may tell another team's name.
ANSWERED = ["Hello", "Places", "Stats", "Map", "Pins", "Drafts", "Retained", "Spaces", "Cluster"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A server on which every kind of listing has the word "hidden" in it."""
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path_factory.mktemp("etcd")))
        options = {"tokens": TOKENS, "http": "127.0.0.1:0", "etcd": etcd.url}
        server = stack.enter_context(Server({"cpu": "32MiB"}, **options))
        admin = stack.enter_context(tensord.connect(server.address, token="t-admin"))
        for prefix in ("theirs/hidden", "theirs/hidden", "mine2/hidden", "open to all/set"):
            admin.publish(prefix, {"k": LARGE}, keep=2)
        admin.publish("hidden-set", {"k": LARGE}, replicas=1)
        admin.feed_many(dict.fromkeys([OWN, OPEN, "theirs/x", "mine2/x"], LARGE))
        admin.set_space("theirs/hidden", quota="16MiB")
        admin.set_space("mine", quota="1GiB")
        draft = stack.enter_context(admin.draft("theirs/hidden-draft"))
        draft.put("k", LARGE)
        version = stack.enter_context(admin.open("theirs/hidden"))
        pinned = admin.fetch("theirs/hidden/k")
        (queue := admin.queue("theirs/hidden-queue")).put({"k": 1})
        batch = stack.enter_context(queue.take(1))
        yield server, admin, [draft._lease.id, version._lease.id, batch._lease.id]
        del pinned


def send(store, method, fields):
    rpc = RPCS[method]
    if rpc.response is tensor_service_pb2.Download:
        return store._link.download(method, rpc.request(**fields), "read").first
    return store._link.call(method, rpc.request(**fields))


def state(admin):
    infos = [(info.name, info.revision, info.ttl) for info in admin.list()]
    drafts = [(draft.prefix, draft.joined, draft.finished) for draft in admin.drafts()]
    return infos, drafts, admin.retained(), [s.prefix for s in admin.spaces()], len(admin.pins())


def test_every_rpc_has_a_row_and_a_case():
    reads, writes = requests("", "", [])
    assert ROWS.keys() == RPCS.keys() == {*reads, *writes, *ANSWERED}


@pytest.mark.parametrize("lane", LANES)
def test_each_call_outside_is_refused_changes_nothing_and_tells_no_name(shared, lane):
    server, admin, leases = shared
    before, cases = state(admin), []
    for prefix in ("theirs", "mine2"):
        cases += (one for table in requests(f"{prefix}/x", prefix, leases) for one in table.items())
    cases += requests(OPEN, "open to all", leases)[1].items()  # It may only read these.
    for token in ("t-team", "t-viewer"):
        with tensord.connect(server.address, transport=lane, token=token) as store:
            for method, some in cases:
                rpc = RPCS[method]
                for fields in some if lane == "local" or rpc.path or rpc.upload_path else ():
                    with pytest.raises(tensord.PermissionDenied) as refusal:
                        send(store, method, fields)
                    assert "hidden" not in str(refusal.value)
            for method in (*ANSWERED, "List", "Usage", "Queues"):
                assert b"hidden" not in send(store, method, {}).SerializeToString(), method
    assert state(admin) == before
    for method in (*ANSWERED[4:], "List", "Queues"):
        assert b"hidden" in send(admin, method, {}).SerializeToString(), method
    assert all(RPCS[method].role is Role.read for method in ANSWERED)


@pytest.mark.parametrize("lane", LANES)
def test_inside_its_prefixes_it_does_all_but_map(shared, lane):
    server, admin, _ = shared
    with tensord.connect(server.address, transport=lane, token="t-team") as store:
        store.feed("mine/w/a", LARGE)
        with store.draft("mine/w/set") as draft:
            draft.empty("zeros", MIB, "uint8")[:] = 7
            draft.put("k", LARGE)
        assert_same(store.fetch_all("mine/w/set")["zeros"], np.full(MIB, 7, np.uint8))
        held = store.fetch(OPEN)  # A mapping would keep its pin. A copy's ends after the reply.
        until(lambda: all(pin.name != OPEN for pin in admin.pins()))
        assert_same(held, LARGE)
        assert {name.partition("/")[0] for name in store} == {"mine", "open to all"}
        assert list(store.usage().children) == ["mine", "open to all"]
        assert [space.prefix for space in store.spaces()] == ["mine"]

        store[OPEN][:100].save("mine/w/part").fill(0)  # A copy, where a write would reach others.
        assert store["mine/w/a"][:100].save("mine/w/view").is_shared_with("mine/w/a")
        assert_same(admin.fetch(OPEN), LARGE)

        with pytest.raises(tensord.OutOfMemory, match="Most is held by 'mine'") as refusal:
            store.create("mine/w/huge", 33 * MIB, "uint8")
        assert "theirs" not in str(refusal.value)
        store.delete_all("mine/w")


def test_it_gets_no_descriptor_and_no_page(shared):
    server, _, _ = shared
    before = set(os.listdir("/proc/self/fd"))
    with tensord.connect(server.address, transport="local", token="t-team") as store:
        for fd in set(os.listdir("/proc/self/fd")) - before:
            with contextlib.suppress(FileNotFoundError):
                assert "memfd" not in os.readlink(f"/proc/self/fd/{fd}")
        assert store.fetch(OWN).base is None or not store._link.transport()._session.regions
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in ("/", "/metrics"):
        url, headers = f"http://{server.http_address}{path}", {"Authorization": "Bearer t-team"}
        with pytest.raises(urllib.error.HTTPError, match="403"):
            opener.open(urllib.request.Request(url, headers=headers))


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ({"admin": "secret read=a"}, "admin token can have no limits"),
        ({"read": "secret write=a"}, "only read=PREFIX"),
        ({"write": "secret delete=a"}, "only read=PREFIX or write=PREFIX"),
        ({"write": "secret write="}, "only read=PREFIX or write=PREFIX"),
        ({"write": "secret write=a//b"}, "not a name"),
        ({"write": "secret 'write=a"}, "not closed"),
        ({"write": ["secret write=a", "secret"]}, "two sets of limits"),
    ],
)
def test_bad_limits_are_refused(tokens, cause):
    with pytest.raises(tensord.InvalidArgument, match=cause) as refusal:
        Server({"cpu": "8MiB"}, tokens=tokens)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("line", ["secret # note", "  write=secret", "secret wirte=a"])
def test_a_wrapped_or_mistyped_line_is_refused_by_its_number(tmp_path, line):
    (file := tmp_path / "tokens").write_text(f"one write=a\n\n{line}\n")
    with pytest.raises(tensord.InvalidArgument, match="line 3: ") as refusal:
        read_tokens(file)
    assert "secret" not in str(refusal.value).replace(str(file), "")


def test_a_comment_is_no_token(tmp_path):
    (file := tmp_path / "tokens").write_text("#staging\n  # old write=a\nplain\n")
    assert read_tokens(file) == ["plain"]
    with ServerProcess("--token-file", file) as server, pytest.raises(tensord.PermissionDenied):
        tensord.connect(server.address, token="#staging")
    file.write_text("#staging\n")
    with pytest.raises(tensord.InvalidArgument, match="only comments"):
        read_tokens(file)
    with pytest.raises(tensord.InvalidArgument, match="cannot begin with #"):
        Server({"cpu": "8MiB"}, tokens={"write": "#staging"})


@pytest.mark.parametrize(
    "arguments",
    [
        ("ls", "--token-file", "secret"),
        ("ls", "--token-file", "secret" * 100),
        ("ls", "--tls-ca", "-----BEGIN CERTIFICATE-----secret"),
        *(("serve", f"--{role}token-file", "secret") for role in ("", "read-", "admin-")),
    ],
    ids=lambda arguments: "".join(arguments[:2]),
)
def test_a_secret_in_place_of_its_file_is_not_shown(arguments):
    done = run_command(*arguments)
    assert (done.returncode, "give the path" in done.stderr) == (1, True)
    assert "secret" not in done.stdout + done.stderr


def test_with_no_token_files_sighup_is_a_clean_stop_unless_it_is_ignored(tmp_path):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with ServerProcess("--data-dir", tmp_path, preexec_fn=terminal) as server:
        with tensord.connect(server.address) as store:
            store.feed("x", 1)
        assert server.stop(signal.SIGHUP) == 0
    with ServerProcess("--data-dir", tmp_path, preexec_fn=nohup, stderr=subprocess.PIPE) as server:
        server.process.send_signal(signal.SIGHUP)
        with tensord.connect(server.address) as store:
            assert store.fetch("x") == 1
    with server.process.stderr as log:
        assert "stopping on SIGTERM" in log.read()


def test_sighup_reads_the_files_again(tmp_path):
    def reload(text, outcome="read the token files again"):
        file.write_bytes(text.encode())
        server.process.send_signal(signal.SIGHUP)
        while outcome not in server.process.stderr.readline():
            continue

    (file := tmp_path / "tokens").write_text("kept\nrevoked\nnarrowed\nwidened write=a\n")
    with ServerProcess("--token-file", file, stderr=subprocess.PIPE) as server:
        kept, revoked, narrowed, widened = stores = [
            tensord.connect(server.address, token=token)
            for token in ("kept", "revoked", "narrowed", "widened")
        ]
        kept.feed_many({"a/small": [1], "b/small": [2], "b/large": LARGE})
        held = [store.fetch(name) for store in stores[:3] for name in ("b/small", "b/large") * 2]

        reload("new\nbroken line\n", "the tokens stay as they were")
        assert revoked.fetch("b/small") == 2
        reload("\ufeffkept\r\nnarrowed  write=a\r\nwidened\r\nnew\r\n")
        for store in (revoked, narrowed):
            for name in ("b/small", "b/large"):
                assert kept.fetch(name).size
                with pytest.raises(tensord.PermissionDenied):
                    store.fetch(name)
        assert narrowed.fetch("a/small") == 1
        assert_same(widened.feed("b/other", LARGE).fetch(), LARGE)
        with tensord.connect(server.address, token="new", transport="grpc") as new:
            new.delete_all("b")
            new.feed("filler", LARGE[::-1])
        assert_same(held[3 + 4], LARGE)  # What a revoked client has fetched stays.
        index = kept._link.transport().index
        until(lambda: index is None or (kept.fetch("a/small") and index.has("a/small")))


def test_a_slice_that_is_saved_for_another_team_brings_no_more_of_its_tensor():
    with (
        Server({"cpu": "8MiB"}, tokens=TOKENS) as server,
        tensord.connect(server.address, token="t-admin") as admin,
        tensord.connect(server.address, token="t-team") as team,
    ):
        private = admin.feed("private/x", np.arange(1, 5))
        private[:2].save("mine/part")
        assert team["mine/part"].resize(4).fetch().tolist() == [1, 2, 0, 0]
        assert private[:2].save("private/part").is_shared_with(private)
        assert team["mine/part"][:1].save("mine/less").is_shared_with(team["mine/part"])
