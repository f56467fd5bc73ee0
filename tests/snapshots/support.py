"""Servers on a data folder, and a store with one of everything that a snapshot must keep."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import tensord
from harness import assert_same
from tensord_server import Server

PLACES = {"cpu": "64MiB", "disk": "64MiB"}
CENTURIES_S = 1e10
BASE = np.arange(24, dtype="float32").reshape(4, 6)
WORDS = np.array([["héllo", "", "a\0b"], ["ß", "wide 世界", "z"]], object)
LOD = [[0, 1, 3], [0, 2, 2, 5]]


@contextmanager
def serving(folder, places=None, **options):
    """A client of a server in this process. Leaving stops the server, which takes a snapshot."""
    with (
        Server(places or {"cpu": "64MiB"}, data_dir=folder, **options) as server,
        tensord.connect(server.address) as store,
    ):
        yield store


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pack_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("data-*"))


def populate(store):
    """What the version1 folder holds, along with the expired `gone` and `old/w`."""
    base = store.feed("base", np.zeros((4, 6), "float32"), layout="NHWC")
    base[::-2, 1:].T.save("views/strided")
    base.view("uint8", into="views/raw")
    base[:] = BASE
    store.feed("tokens", np.arange(5), lod=LOD)
    store.feed("words", WORDS)[:, ::-2].save("views/words")
    store.feed("blob", [b"\xff\0", b""])
    store.feed("scalar", np.array(1.5, ml_dtypes.bfloat16))
    store.feed("empty", np.zeros((2, 0, 3), "int16"))
    store.feed("shrunk", np.arange(8)).resize((2,))
    store.feed("on disk/é", np.arange(3.0), place="disk")
    store.declare("declared", (-1, 3), "float16", place="disk", layout="NC")
    store.declare("bound", (-1,), "int64")
    store.feed("bound", np.arange(2))
    store.feed("cleared", np.arange(5), lod=LOD).clear()
    store.feed("mortal", 7, ttl=CENTURIES_S)
    tied = np.arange(4.0)
    store.publish("model", {"in": tied, "out": tied, "spare": 0}, attrs={"step": "12", "é": ""})
    store.publish("bare", {}, attrs={"why": "no members"})
    store.delete("model/spare")


def check_populated(store):
    expected = {
        "base": BASE,
        "views/strided": BASE[::-2, 1:].T,
        "views/raw": BASE.view("uint8"),
        "views/words": WORDS[:, ::-2],
        "tokens": np.arange(5),
        "words": WORDS,
        "blob": np.array([b"\xff\0", b""], object),
        "scalar": np.array(1.5, ml_dtypes.bfloat16),
        "empty": np.zeros((2, 0, 3), "int16"),
        "shrunk": np.arange(2),
        "on disk/é": np.arange(3.0),
        "bound": np.arange(2),
        "mortal": np.array(7),
        "model/in": np.arange(4.0),
        "model/out": np.arange(4.0),
    }
    assert set(store) == {*expected, "declared", "cleared"}
    for name, value in expected.items():
        assert_same(store.fetch(name), value)
    strided, declared, cleared = store["views/strided"], store["declared"], store["cleared"]
    assert (strided.strides, strided.offset) == ((4, -48), 76)
    assert (store["base"].layout, store["tokens"].lod) == ("NHWC", LOD)
    assert (store["base"].place, store["on disk/é"].place) == ("cpu", "disk")
    assert (declared.shape, declared.place, declared.layout) == ((-1, 3), "disk", "NC")
    assert (cleared.shape, cleared.lod, cleared.initialized) == ((5,), LOD, False)
    model = store.fetch_all("model")
    assert model.attrs == {"step": "12", "é": ""}
    assert model.revision == model.revisions["in"] + 2  # The loss of `spare`.
    assert store.fetch_all("bare").attrs == {"why": "no members"}
    assert store["model/in"].is_shared_with(store["model/out"])
    assert strided.revision == store["base"].revision == store["tokens"].revision - 1
    for name in ("declared", "bound"):
        with pytest.raises(tensord.InvalidArgument, match="is declared as"):
            store.feed(name, np.zeros((2, 2)))
    assert_same(store["shrunk"].resize((8,)).fetch(), np.arange(8))
    store["base"].fill(3)
    assert (strided.fetch() == 3).all()
    store["words"][0, 2] = "new"
    assert store.fetch("views/words")[0, 0] == "new"
