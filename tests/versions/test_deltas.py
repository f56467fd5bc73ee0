"""A remote reader that has a retained version gets only the elements that have changed."""

import numpy as np
import pytest

import tensord
from clusters import assert_set, stepped, weights
from harness import MIB, until
from tensord._transport.link import Link

OLD = weights(0) | {"big": weights(1, 1, 5 * MIB)["w0"].view(np.float32).reshape(1024, -1)}
NEW = stepped(OLD)


@pytest.fixture(params=["remote", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def streamed(monkeypatch):
    """The bytes of each download."""
    sizes, download = [], Link.download

    def counted(*arguments):
        delivery = download(*arguments)
        sizes.append(sum(item.streamed_bytes for item in delivery.items))
        return delivery

    monkeypatch.setattr(Link, "download", counted)
    return sizes


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"framework": "torch"}], ids=str)
def test_since_gets_deltas_which_go_with_the_set(store, streamed, options):
    if options.get("framework"):
        pytest.importorskip("torch")
    store.publish("set", OLD, keep=2)
    old = store.fetch_all("set", **options)
    store.publish("set", new := NEW | {"tied": NEW["big"], "more": np.ones(MIB // 8)})
    for _ in range(2):
        found = store.fetch_all("set", since=old, **options)
        assert_set({key: np.asarray(value) for key, value in found.items()}, new)
        assert found["tied"] is found["big"]
        assert MIB < streamed[-1] < 1.3 * MIB
        assert 0 < store.stats().heap_bytes < 0.3 * MIB
    assert_set({key: np.asarray(value) for key, value in old.items()}, OLD)
    store.delete_all("set")
    until(lambda: store.stats().heap_bytes == 0)


def test_with_no_such_version_all_is_sent(store, streamed):
    store.publish("set", OLD)
    old = store.fetch_all("set")
    store.publish("set", NEW)
    assert_set(store.fetch_all("set", since=old), NEW)
    assert streamed == [9 * MIB] * 2


@pytest.mark.parametrize(
    "change", [lambda old: old["w1"].fill(0), lambda old: old.update(w1=None, w2=old["w2"][1:])]
)
def test_a_reader_that_has_changed_its_arrays_still_gets_the_right_ones(store, change):
    store.publish("set", OLD, keep=2)
    change(old := store.fetch_all("set", copy=True))
    store.publish("set", NEW)
    assert_set(store.fetch_all("set", since=old, copy=True), NEW)


def test_a_kept_delta_does_not_hide_a_later_change(store, server):
    store.publish("set", OLD, keep=2)
    old = store.fetch_all("set")
    store.publish("set", NEW)
    assert_set(store.fetch_all("set", since=old), NEW)
    store["set/w0"][:9] = 7
    store["set/w2"][::-1].save("set/w2")
    expected = NEW | {"w0": np.r_[np.full(9, 7, "uint8"), NEW["w0"][9:]], "w2": NEW["w2"][::-1]}
    assert_set(store.fetch_all("set", since=old), expected)
    with tensord.connect(server.address) as local:
        mapped = local["set/w1"].mutable_data()
        for value in (1, 2):
            mapped[0] = value
            assert_set(store.fetch_all("set", since=old), expected | {"w1": mapped})
        del mapped
