"""Usage, quotas, eviction, `touch`, and a capacity that changes."""

import collections
import logging
import re
import threading
import urllib.request

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, ServerProcess, assert_same, random_bytes, until
from teams.support import SAMPLE, SIZE, check_filled, fill
from tensord import limits
from tensord_server import Server


@pytest.fixture
def server():
    with Server({"cpu": "32MiB"}, http="127.0.0.1:0") as server:
        yield server


@pytest.fixture
def store(server):
    with tensord.connect(server.address) as store:
        yield store


def test_a_holder_counts_once_and_whole(store):
    store.feed("a/table", np.zeros(6 * MIB, np.uint8))[:10].save("b/slice")
    store.delete("a/table")
    store.publish("m", {"embed": SAMPLE, "head": SAMPLE})
    words = store.feed("s", ["a", "b"])
    words[0] = "x" * 1000
    store.declare("d", 5, "uint8")
    found = store.usage()
    held = {name: (child.tensors, child.held_bytes) for name, child in found.children.items()}
    assert held == {"b": (1, 6 * MIB), "d": (1, 0), "m": (2, SIZE), "s": (1, 24 + 1001)}
    assert (found.tensors, found.held_bytes) == (5, 6 * MIB + SIZE + 1025)
    assert store.usage("m/").children["m/head"].held_bytes == SIZE
    assert store.usage("nothing")[:6] == ("nothing", 0, 0, 0, 0, 0)
    with store.open("m"):
        store.delete_all("m")
        assert store.usage("m")[1:6] == (0, 0, 0, 0, SIZE)


@pytest.mark.parametrize("most", [0, 1, 2, 3, 7, 500])
def test_children_are_right_wherever_the_list_is_cut(store, most):
    rng = np.random.default_rng(0)
    stems = ["p/a", "p/a.b", "p/a.b.c", "p/a0", *(f"p/k{n}" for n in range(100))]
    names = [f"{stem}/{n}" for stem in stems[:6] for n in range(rng.integers(1, 300))]
    sizes = {name: int(rng.integers(50)) for name in ("p", "o", "p.q", "p0", *stems, *names)}
    store.feed_many({name: np.zeros(size, np.uint8) for name, size in sizes.items()})
    found = store.usage("p", max_children=most)
    assert (len(found.children), found.has_more) == (min(most, len(stems)), most < len(stems))
    for one in (found, *found.children.values()):
        own = [size for name, size in sizes.items() if f"{name}/".startswith(f"{one.prefix}/")]
        assert (one.tensors, one.held_bytes) == (len(own), sum(own))


def test_a_quota_refuses_at_once_and_names_the_space(store, server, caplog):
    server._store.pool.heap.room_wait_s = 600
    store.feed("team/old", SAMPLE)
    assert store.set_space("team/", quota=3 * SIZE).charged_bytes == SIZE
    table = store.feed("team/table", np.zeros((2, SIZE), np.uint8))
    calls = [
        lambda: store.feed("team/x", [1]),
        lambda: store.create("team/x", 1, "uint8"),
        lambda: store.feed_many({"other": SAMPLE, "team/x": SAMPLE}),
        lambda: store.publish("team", {"x": SAMPLE}),
        lambda: store.publish("team/set", iter([("x", SAMPLE)])),
        lambda: table.resize((3, SIZE)),
        lambda: table.astype("float64").fetch(),
        lambda: table.copy().save("team/x"),
    ]
    with caplog.at_level(logging.WARNING):
        for call in calls * 5:
            with pytest.raises(tensord.OutOfMemory, match=r"the space 'team' needs.*'team/table'"):
                call()
    assert 0 < caplog.text.count("refused") < 20
    assert list(store) == ["team/old", "team/table"]
    assert store.spaces() == [tensord.SpaceInfo("team", 3 * SIZE, False, 3 * SIZE, 0, 0, 40)]
    assert_same(store.fetch("team/old"), SAMPLE)
    assert table.scatter_add([1], np.uint8(1))[[1]].sum().fetch() == SIZE  # With little scratch.
    store.feed("teamwork", SAMPLE)
    store.remove_space("team")
    store.feed("team/x", SAMPLE)
    with pytest.raises(tensord.NotFound):
        store.remove_space("team")


def test_spaces_come_and_go_around_their_tensors(store):
    def charged():
        return {space.prefix: space.charged_bytes // SIZE for space in store.spaces()}

    store.feed_many(dict.fromkeys(["a/b/c/1", "a/b/2", "a/3", "4"], SAMPLE))
    for prefix in ("a/b/c", "a", "a/b", ""):
        store.set_space(prefix)
    assert charged() == {"": 4, "a": 3, "a/b": 2, "a/b/c": 1}
    store.remove_space("a/b")
    store.remove_space("a/b/c")
    store.set_space("a/b/c")
    assert charged() == {"": 4, "a": 3, "a/b/c": 1}
    store.delete_all("a/b")
    assert charged() == {"": 2, "a": 1, "a/b/c": 0}


def test_what_is_on_its_way_is_charged_to_a_space_that_comes_meanwhile(store, server, monkeypatch):
    place = server._store.pool.heap
    allocate, prefixes = place.allocator.allocate, ["one", "set"]

    def after_the_charge(*args, **options):
        store.set_space(prefixes.pop(0))
        return allocate(*args, **options)

    monkeypatch.setattr(place.allocator, "allocate", after_the_charge)
    store.feed("one", SAMPLE)
    store.publish("set", {"k": SAMPLE})
    assert [space.charged_bytes for space in store.spaces()] == [SIZE, SIZE]


def test_the_limit_of_spaces(store, monkeypatch):
    monkeypatch.setattr("tensord_server.spaces.policies.MAX_SPACES", 2)
    for prefix in "abb":
        store.set_space(prefix)
    for prefix, options in [("c", {}), ("a", {"quota": -1}), ("a//b", {}), ("a", {"quota": 2**63})]:
        with pytest.raises(tensord.InvalidArgument):
            store.set_space(prefix, **options)
    with pytest.raises(tensord.InvalidArgument, match="over the limit"):
        store.usage(max_children=limits.MAX_CHILDREN + 1)


@pytest.mark.parametrize("nbytes", [KIB, SIZE])
def test_a_cache_is_an_exact_lru(store, nbytes, monkeypatch):
    monkeypatch.setattr("tensord_server.spaces.eviction._MIN_QUEUE", 4)
    store.set_space("cache", quota=20 * nbytes, evict=True)
    model = collections.OrderedDict()
    for key in np.random.default_rng(0).zipf(1.2, 500) % 60:
        name = f"cache/{key}"
        try:
            assert (store.fetch(name) == key).all()
            model.move_to_end(name)
        except tensord.NotFound:
            assert name not in model
            store.feed(name, np.full(nbytes, key, np.uint8))
            model[name] = None
            if len(model) > 20:
                model.popitem(last=False)
    assert set(store) == set(model)
    assert store.spaces()[0].evictions > 100


def test_eviction_takes_whole_entries_that_free_something(store):
    store.set_space("c", quota=7 * SIZE, evict=True)
    store.set_space("c/kept")
    store.feed("c/kept/x", SAMPLE)
    held = store.feed("c/pinned", SAMPLE).fetch()
    store.feed("c/aliased", SAMPLE)[:1].save("elsewhere")
    store.feed("c/twin", SAMPLE)[:1].save("c/twin2")
    store.publish("c/set", {"a": SAMPLE, "b": SAMPLE.copy()})
    store.feed("c/touched", SAMPLE)
    store.fetch("c/set/a")
    store.touch("c/touched")
    revision, stay = store.wait("c"), {"c/kept/x", "c/pinned", "c/aliased", "elsewhere"}

    with pytest.raises(tensord.OutOfMemory, match="the rest is in use"):
        store.create("c/hopeless", 5 * SIZE, "uint8")
    with pytest.raises(tensord.OutOfMemory, match=r"whole quota is [^;]*; have an admin"):
        store.publish("c/hopeless", {str(n): SAMPLE.copy() for n in range(8)})
    assert store.wait("c") == revision

    store.feed("c/1", SAMPLE)
    assert set(store) - stay == {"c/1", "c/set/a", "c/set/b", "c/touched"}
    store.feed("c/2", SAMPLE)
    assert set(store) - stay == {"c/1", "c/2", "c/touched"}
    assert store.set_space("c", quota=4 * SIZE, evict=True).evictions == 5
    assert set(store) - stay == {"c/2"}
    assert_same(held, SAMPLE)


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.publish("c/m", {"d": SAMPLE}, replace=False),
        lambda store: store.publish("c/m", [("d", SAMPLE)], replace=False),
        lambda store: store.feed("c/m/d", SAMPLE),
        lambda store: store.feed_many({"c/m/d": SAMPLE}),
        lambda store: store.feed("c/m/b", SAMPLE, if_revision=store["c/m/b"].revision),
        lambda store: store["c/m/b"].append(SAMPLE[:100]),
        lambda store: store["c/m/b"].copy().save("c/m/d"),
        lambda store: store.create("c/m/d", SIZE, "uint8"),
    ],
)
def test_a_request_does_not_evict_what_it_builds_on(store, change):
    store.set_space("c", quota=3 * SIZE, evict=True)
    store.publish("c/m", {"a": SAMPLE, "b": SAMPLE.copy()})
    store.feed("c/newer", SAMPLE)
    change(store)
    assert ("c/newer" in store, {"a", "b"} <= store.fetch_all("c/m").keys()) == (False, True)


def test_lods_and_attrs_count_against_a_quota(store):
    store.set_space("a", quota="64KiB")
    lod, text = [[0] * 5000], "x" * 40_000
    store.feed("a/x", [], lod=lod)
    for call in (
        lambda: store.feed("a/y", [], lod=lod),
        lambda: store.feed("a/y", []).set_lod(lod),
        lambda: store.publish("a/s", {"k": []}, lod={"k": lod}),
        lambda: store.publish("a/s", {}, attrs={"k": text}),
    ):
        with pytest.raises(tensord.OutOfMemory, match="the space 'a'"):
            call()
    store.delete_all("a")
    until(lambda: store.spaces()[0].charged_bytes == 0)


def test_a_reader_has_nothing_evicted():
    with Server({"cpu": "32MiB"}, tokens={"read": "r", "admin": "a"}) as server:
        reader, admin = (tensord.connect(server.address, token=token) for token in "ra")
        admin.set_space("c", quota=30 * SIZE, evict=True)
        admin.feed_many({f"c/{n}": SAMPLE for n in range(30)})
        with pytest.raises(tensord.OutOfMemory):
            reader["c/0"].astype("complex128").fetch()
        assert admin.usage().tensors == 30
        assert admin["c/0"].astype("complex128").fetch().size == SIZE


def test_nothing_is_evicted_for_what_pins_keep_out(store, server):
    server._store.pool.heap.room_wait_s = 0
    store.set_space("cache", evict=True)
    held = []
    for n in range(5):
        held.append(store.feed(f"pinned/{n}", SAMPLE).fetch())
        store.create(f"gap/{n}", 2 * MIB - SIZE, "uint8")
    store.delete_all("gap")
    store.create("large", 10 * MIB, "uint8")
    store.feed_many({f"cache/{n}": np.ones(2 * MIB, np.uint8) for n in range(4)})
    for call in (
        lambda: store.create("x", 15 * MIB, "uint8"),
        lambda: store.set_capacity("cpu", "12MiB"),
    ):
        with pytest.raises(tensord.OutOfMemory):
            call()
        assert store.usage("cache").tensors == 4
    store.create("x", 8 * MIB, "uint8")


def test_feeders_of_a_small_cache_meet_no_error(server, store):
    def feed(worker):
        with tensord.connect(server.address) as own:
            for n in range(100):
                own.feed(f"c/{worker}/{n}", SAMPLE)
        done.append(worker)

    store.set_space("c", quota=3 * SIZE, evict=True)
    done, threads = [], [threading.Thread(target=feed, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert store.spaces()[0].charged_bytes <= 3 * SIZE
    assert len(done) == 4


def test_a_full_place_evicts_before_it_spills_or_refuses(tmp_path):
    value = random_bytes(MIB)
    places = {"cpu": "16MiB", "disk": "8MiB"}
    with Server(places, data_dir=tmp_path) as server, tensord.connect(server.address) as store:
        store.feed("old", value)
        store.set_space("cache", evict=True)
        for n in range(40):
            store.feed(f"cache/{n}", value)
        assert "cache/39" in store
        for n in range(14):
            store.feed(f"weights/{n}", value)
        assert store.stats().spilled_bytes == 0
        for n in range(14, 20):
            store.feed(f"weights/{n}", value)
        assert (store.list("cache"), store["old"].info.spilled) == ([], True)


def test_out_of_memory_names_the_largest_and_a_small_view(store, server):
    server._store.pool.heap.room_wait_s = 0
    store.create("a/table", 20 * MIB, "uint8")[:10].save("b/slice")
    store.delete("a/table")
    store.create("c/x", 8 * MIB, "uint8")
    with pytest.raises(tensord.OutOfMemory) as refusal:
        store.create("d", 8 * MIB, "uint8")
    assert "Most is held by 'b' (20.0 MiB), 'c' (8.0 MiB)" in str(refusal.value)
    assert "'b/slice' is a view of 10 B that keeps 20.0 MiB" in str(refusal.value)


def test_touch_starts_a_time_to_live_again_and_keeps_revisions(store):
    store.publish("s", {str(n): [n] for n in range(200)}, ttl=0.5, attrs={"k": "v"})
    store.feed("s.other", [1], ttl=0.5)
    before = store.feed("s", [1]).revision, store.fetch_all("s").revisions
    assert store["s"].info.ttl is None
    assert store.touch("s/", ttl=500) == 201
    until(lambda: "s.other" not in store)
    assert all(400 < info.ttl <= 500 for info in [*store.list("s"), store["s"].info])
    after = store.fetch_all("s")
    assert (store["s"].revision, after.revisions, after.attrs) == (*before, {"k": "v"})
    store.touch("s", ttl=0.01)
    until(lambda: not store.list())
    for options, error in [({}, tensord.NotFound), ({"ttl": 0}, tensord.InvalidArgument)]:
        with pytest.raises(error):
            store.touch("s", **options)


def test_halving_a_place_under_load_returns_its_memory():
    def load():
        while not stop.is_set():
            assert_same(store.feed("load", value).fetch(), value)
        done.set()

    value, stop, done = random_bytes(256 * KIB), threading.Event(), threading.Event()
    with ServerProcess(capacity="64MiB") as server, tensord.connect(server.address) as store:
        store.feed_many({f"{n % 5 < 3}/{n}": value for n in range(240)})
        store.delete_all("True")
        (thread := threading.Thread(target=load)).start()
        try:
            assert store.set_capacity("cpu", "32MiB").capacity_bytes == 32 * MIB
            assert server.kernel_bytes() <= 32 * MIB
        finally:
            stop.set()
            thread.join()
        assert done.is_set()
        assert all((x == value).all() for x in store.fetch_all("False").values())
        store.set_capacity("cpu", "256MiB")
        store.create("large", 200 * MIB, "uint8")


def test_a_shrink_evicts_or_changes_nothing(store, server):
    server._store.pool.heap.room_wait_s = 0
    store.set_space("cache", evict=True)
    store.feed_many(
        {f"{top}/{n}": np.ones(MIB, np.uint8) for top in ("cache", "w") for n in range(12)}
    )
    with pytest.raises(tensord.OutOfMemory, match=r"cannot shrink to 8\.0 MiB.*stays 32\.0 MiB"):
        store.set_capacity("cpu", "8MiB")
    for size in ("1MiB", "1TiB"):
        with pytest.raises(tensord.InvalidArgument):
            store.set_capacity("cpu", size)
    assert (store.stats().capacity_bytes, store.usage().tensors) == (32 * MIB, 24)
    stats = store.set_capacity("cpu", "17MiB")
    assert (stats.capacity_bytes, stats.heap_bytes) == (16 * MIB, 0)
    assert stats.reserved_bytes <= 16 * MIB
    assert (store.usage("w").tensors, 0 < store.usage("cache").tensors <= 4) == (12, True)


def test_spaces_survive_a_snapshot(tmp_path):
    with Server({"cpu": "8MiB"}, data_dir=tmp_path) as old, tensord.connect(old.address) as store:
        spaces = fill(store)
    with Server({"cpu": "8MiB"}, data_dir=tmp_path) as new, tensord.connect(new.address) as store:
        check_filled(store, spaces)


def test_spaces_clients_and_their_traffic_are_on_the_page_and_in_the_metrics(store, server):
    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{server.http_address}{path}") as reply:
            return reply.read().decode()

    store.set_space('<b>"', quota="2MiB", evict=True)
    with tensord.connect(server.address, transport="grpc") as remote:
        for n in range(3):
            remote.feed(f'<b>"/{n}', np.zeros(MIB, np.uint8))
        store.fetch('<b>"/2')
        rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in get("/").split("<tr>")]
    assert ["<code>&lt;b&gt;&quot;</code>", "2", *["2.0 MiB"] * 3, "1, 1.0 MiB", "0"] in rows
    assert any(row[2:5:2] == ["grpc", "3.0 MiB"] and row[6].endswith("/s") for row in rows)
    assert any(row[2:6:3] == ["local", "1.0 MiB"] for row in rows)
    assert 'tensord_space_evictions_total{space="<b>\\""} 1.0' in get("/metrics")
