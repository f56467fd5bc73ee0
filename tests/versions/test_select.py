"""`select=` on a server's own sets."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest

import tensord
from clusters import assert_set, matrices, selected, stepped
from harness import assert_same

MINE = {"w0": np.s_[:, 256:512], "w1": np.s_[-100:], "words": np.s_[1:], "step": ...}


@pytest.fixture
def given(store):
    values = matrices(0, 3) | {"words": np.array(["a", "é", ""], object), "step": np.array(3)}
    values["tied"] = values["w0"]
    store.publish(
        "set", values, attrs={"is": "it"}, lod={"w1": [[0, 512]], "w2": [[0, 512]]}, keep=2
    )
    return values


def test_it_gives_those_boxes_alone(store, given):
    found = store.fetch_all("set", select=(mine := MINE | {"tied": MINE["w0"], "w2": np.s_[:]}))
    assert_set(found, selected(given, mine))
    assert (found.attrs, found.lod) == ({"is": "it"}, {"w2": [[0, 512]]})
    assert found["tied"] is found["w0"]
    assert_set(store.fetch_all("set", select=iter(["w1", "w1"])), {"w1": given["w1"]})
    assert store.fetch_all("set", select=[]) == {}
    apart = {"w0": np.s_[:8], "tied": np.s_[8:16], "w1": np.s_[900:, ..., 5:5]}
    assert_set(store.fetch_all("set", select=apart), selected(given, apart))


@pytest.mark.parametrize(
    ("key", "index"),
    [
        ("absent", ...),
        ("w0", np.s_[::2]),
        ("w0", np.s_[::-1]),
        ("w0", 3),
        ("w0", None),
        ("w0", np.s_[:, :, :]),
        ("w0", np.s_[..., ...]),
        ("w0", [1, 2]),
        ("w0", np.s_[0.5:]),
        ("step", np.s_[:1]),
    ],
)
def test_a_bad_selection_names_its_key(store, given, key, index):
    with pytest.raises(tensord.InvalidArgument, match=f"cannot select from '{key}'"):
        store.fetch_all("set", select={"w1": ..., key: index})
    with pytest.raises(tensord.InvalidArgument, match=f"cannot select from '{key}'"):
        next(tensord.follow(store, "set", select={key: index}, timeout=10))


@pytest.mark.parametrize("select", ["w0", 3, [3], {None: ...}])
def test_a_selection_of_another_form_is_refused(store, given, select):
    with pytest.raises(tensord.InvalidArgument, match="select"):
        store.fetch_all("set", select=select)


def test_since_needs_the_same_selection_and_spares_what_has_not_changed(store, given):
    first = store.fetch_all("set", select=MINE)
    store.feed("set/w1", changed := given["w1"] + 1)
    second = store.fetch_all("set", select=MINE, since=first)
    assert second["w0"] is first["w0"]
    assert_same(second["w1"], changed[-100:])
    for other in (None, MINE | {"w0": np.s_[:, :256]}):
        with pytest.raises(tensord.InvalidArgument, match="same options"):
            store.fetch_all("set", select=other, since=first)


@pytest.mark.parametrize("transport", ["remote", "grpc"])
def test_a_remote_follower_gets_deltas_of_its_boxes(store, monkeypatch):
    store.publish("set", values := matrices(0), keep=2)
    mine, download, sizes = {"w0": np.s_[:, 256:512], "w1": np.s_[100:]}, store._link.download, []

    def counting(*arguments):
        delivery = download(*arguments)
        sizes.append(sum(item.streamed_bytes for item in delivery.items))
        return delivery

    monkeypatch.setattr(store._link, "download", counting)
    with tensord.follow(store, "set", select=mine, timeout=30) as follower:
        for seed in range(3):
            assert_set(next(follower), selected(values, mine))
            store.publish("set", values := stepped(values, seed=seed))
    assert len(sizes) == 3
    assert max(sizes[1:]) < sizes[0] / 15


def test_asyncio(store, given):
    async def main():
        async with (
            tensord.aio.connect(store.address) as client,
            aclosing(tensord.aio.follow(client, "set", select=MINE)) as updates,
        ):
            return await anext(updates), await client.fetch_all("set", select=MINE)

    for found in asyncio.run(main()):
        assert_set(found, selected(given, MINE))
