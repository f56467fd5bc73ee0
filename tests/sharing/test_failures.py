"""Whatever goes wrong with a publish, the error is typed and the old set is whole."""

import numpy as np
import pytest

import tensord
from harness import MIB, ServerProcess, assert_same, python, random_bytes, until

OLD = {"a": random_bytes(MIB, 1), "b": random_bytes(MIB, 2)}
NEW = random_bytes(MIB, 3)


def publish_old(store):
    """Returns a check that nothing has changed since."""
    revision = store.publish("m", OLD, attrs={"step": "1"})

    def check():
        until(lambda: store.stats().allocated_bytes == 2 * MIB)
        result = store.fetch_all("m")
        assert (result.revision, result.attrs) == (revision, {"step": "1"})
        assert [info.name for info in store.list()] == ["m/a", "m/b"]
        for key, value in OLD.items():
            assert_same(result[key], value)

    return check


@pytest.mark.parametrize(
    "value", [object(), None, {"w": 1}, [[1], [1, 2]], ["a", 1], np.zeros(2, "M8[s]"), 2**80]
)
def test_one_unsupported_value_is_named(store, value):
    check = publish_old(store)
    with pytest.raises(tensord.InvalidArgument, match="'culprit'"):
        store.publish("m", {"a": NEW, "culprit": value, "z": NEW + 1})
    check()


BAD_ARGUMENTS = [
    *({"mapping": {"a": NEW, key: 1}} for key in (5, None, "", "x//y", "/x", "x\n", "x" * 2000)),
    *({"mapping": mapping} for mapping in (None, [NEW], NEW)),
    *({"prefix": prefix} for prefix in ("", "/", None, 5, "m//", "\ud800")),
    *({"attrs": attrs} for attrs in ({"step": 2}, {1: "a"}, "step", 5, {"k": "v" * 2 * MIB})),
    *({"lod": lod} for lod in ({"z": [[0, 1]]}, {"a": [[0, 5]]}, {"a": [0, 5]}, [[0, 5]], 5)),
    *({"ttl": ttl} for ttl in (0, -1, float("nan"), float("inf"), "1")),
    *({"if_revision": revision} for revision in (-1, 2**64, "1")),
    {"place": "moon"},
]


@pytest.mark.parametrize("arguments", BAD_ARGUMENTS, ids=lambda given: f"{given!a:.40}")
def test_a_bad_argument(store, arguments):
    check = publish_old(store)
    with pytest.raises(tensord.InvalidArgument):
        store.publish(**{"prefix": "m", "mapping": {"a": NEW}, **arguments})
    check()


def test_a_member_that_breaks_its_declaration(store):
    store.declare("m/w", (-1, 2), "float32")
    with pytest.raises(tensord.InvalidArgument, match="declared"):
        store.publish("m", {"a": NEW, "w": np.zeros(3)})
    assert [info.name for info in store.list()] == ["m/w"]


def test_a_stale_if_revision(store):
    stale = store.publish("m", {"a": 1})
    check = publish_old(store)
    for revision in (stale, 0):
        with pytest.raises(tensord.Conflict, match="if_revision"):
            store.publish("m", {"a": NEW}, if_revision=revision)
    check()


def test_a_set_that_does_not_fit_beside_the_old_one(transport):
    with (
        ServerProcess(capacity="16MiB") as server,
        tensord.connect(server.address, transport=transport) as store,
    ):
        check = publish_old(store)
        for count in (15, 40):
            values = {str(number): random_bytes(MIB, number) for number in range(count)}
            with pytest.raises(tensord.OutOfMemory, match="MiB"):
                store.publish("m", values)
            check()
        store.publish("m", {"a": random_bytes(8 * MIB)})


def test_a_publisher_killed_midway_leaves_nothing(store, transport):
    check = publish_old(store)
    script = python(
        """
        import signal
        from tensord._common import chunks
        from tensord._transport import local

        def stalling(function):
            def stall(first, *rest):
                if first is values["last"]:
                    print("midway", flush=True)
                    signal.pause()
                return function(first, *rest)
            return stall

        chunks.pieces = stalling(chunks.pieces)
        copy = stalling(lambda source, target: np.copyto(target, source))
        local.copy_all = lambda pairs: [copy(source, target) for target, source in pairs]
        values = {key: np.ones(8 << 20, np.uint8) for key in ("a", "b", "last")}
        tensord.connect(sys.argv[1], transport=sys.argv[2]).publish("m", values)
        """,
        store.address,
        transport,
    )
    with script:
        try:
            assert script.stdout.readline() == "midway\n"
            until(lambda: store.stats().allocated_bytes == 26 * MIB)
            assert_same(store.fetch_all("m")["a"], OLD["a"])
        finally:
            script.kill()
    check()
    store.publish("m", {"a": NEW})
    assert_same(store.fetch("m/a"), NEW)
