"""A store with spaces, and what must hold of it after a restart."""

from harness import KIB, random_bytes

SAMPLE = random_bytes(100 * KIB)
SIZE = SAMPLE.nbytes


def fill(store):
    store.set_space("gone", quota=1)
    store.set_space("c", quota=3 * SIZE, evict=True)
    store.set_space("c/in")
    store.remove_space("gone")
    for _ in range(2):
        store.publish("c/in/set", {"k": SAMPLE}, keep=2)
    store.feed("c/x", SAMPLE)
    store.touch("c/x", ttl=500)
    store.touch("c/in/set", ttl=900)
    return store.spaces()


def check_filled(store, spaces):
    assert store.spaces() == spaces
    assert [round(store[name].info.ttl, -2) for name in ("c/x", "c/in/set/k")] == [500, 900]
    store.feed("c/y", SAMPLE)
    assert list(store) == ["c/in/set/k", "c/y"]
