"""Mistakes raise a typed error, and change nothing."""

import numpy as np
import pyarrow as pa
import pytest

import tensord
from harness import MIB, ServerProcess
from tensord import limits
from tensord._common import dtypes
from tensord_server.memory.host import host_backing
from tensord_server.memory.place import Place
from tensord_server.memory.pool import Pool, Scope
from tensord_server.ops.program import Evaluation, Program, Result, Stored
from tensord_server.ops.registry import operation, write
from tensord_server.tensors.tensor import Blank, zeros

GRID = np.arange(12, dtype=np.int32).reshape(3, 4)


def deep(x, depth):
    for _ in range(depth):
        x = x + 1
    return x


# x is GRID with a LoD of two sequences, and s is three strings.
MISTAKES = """
x[3]
x[-4]
x[2**70]
x[0, 0, 0]
x[..., ...]
x[::0]
x[1.0]
x[1.5:]
x["a"]
x[True]
x[[True, False]]
x[x > 0]
x[s]
x[[0, 3]]
x[[0.5]]
x[[[0], [1, 2]]]
x[np.uint64([2**64 - 1])]
x[:, [0]]
x[(None,) * 31]
x[np.zeros((1,) * 32, int)]
x[0, 0][[0]]
s[[3]]
x + np.ones(3)
x + 2**40
x + 2**64
x + None
x + "a"
x @ x
x @ 2
x.reshape(5)
x.reshape(-1, -1)
x.reshape(-2, 6)
x.reshape(2**40, 2**40)
x.transpose(0)
x.sum(2)
x.sum((0, 0))
x[:0].min()
x[:0].argmax()
x.topk(5).values
x.topk(-1).values
x.topk(1, 2).values
(x * 1j).topk(1).values
x.astype("string")
x.astype("float128")
x.astype(object)
x.to("gpu:7")
x.lower()
x.lengths()
x.sequences([2])
x.sequences([[0]])
x.T.sequences([0])
s + 1
s == b"a"
s == 1
s.sum()
s.astype("int8")
s.topk(1).values
s.sequences([0])
s.view("uint8", into="y")
s.scatter_add([0], 1)
s.set_lod([[0, 3]])
s.fetch(framework="torch")
tensord.concat([])
tensord.concat([x, s])
tensord.concat([x, x.T])
tensord.concat([s, [b"a"]])
tensord.concat(x)
tensord.concat(3)
tensord.stack([x, x[0]])
x.assign([0, 1, 3], 9)
x.assign(0, [1, 2])
x.assign(0, np.ones((2, 4)))
x.assign(0, "a")
x.assign(0, [1, 2, 3, 2**40])
x.fill(2**40)
x.fill(float("nan"))
x.scatter_add([0, 1, 3], 1)
x.scatter_add([0, 1], np.ones((3, 4), int))
x.scatter_add([0], 0.5)
x.scatter_add([0], [1, 2, 3, 2**40])
x.scatter_add(slice(2), 1)
x.fill(1, if_revision=-1)
s.assign([0, 3], "z")
s.assign(0, 1)
s.assign(0, b"z")
s.assign(slice(None), ["y", "z"])
x.set_lod([[0, 2]])
x.set_lod([[1, 3]])
x.set_lod([[0, 2, 1, 3]])
x.set_lod([[0, 3], [0, 1, 3]])
x.set_lod([[]])
x.set_lod([0, 3])
x.set_lod([[0, 1.5, 3]])
x.set_lod([[0, 1]] * 32 + [[0, 3]])
x.resize(-1)
x.resize((2**40, 2**40))
x.resize((1,) * 33)
x.split(0, into="p")
x.split([], into="p")
x.split([1, 1], into="p")
x.split([-1, -1], into="p")
x.split([0] * limits.MAX_INFOS + [3], into="p")
x.chunk(0, into="p")
x.chunk(2, 2, into="p")
x.chunk(2, into="")
x.T.save("")
x.rename("a//b")
x.share_data_with(x + 1)
x.allocate("nowhere")
x.fetch(framework="jax")
deep(x, limits.MAX_OPERATIONS + 1)
tensord.stack([x + i for i in range(limits.MAX_OPERATIONS)])
tensord.concat([x] * limits.MAX_ARGUMENTS)
x + np.zeros(limits.MAX_OPERAND_BYTES + 1, np.int8)
tensord.concat([s, ["a" * limits.MAX_OPERAND_BYTES]])
tensord.concat([x, *[np.zeros((2 * MIB, 4), np.int32)] * 3])
store.feed("s", ["a", b"b"])
store.feed("s", ["a", None])
store.feed("s", ["a", 1])
store.feed("s", [1, "a"])
store.feed("s", [np.int8(1), "a"])
store.feed("s", [["a"], ["b", "c"]])
store.feed("s", ["\\ud800"])
store.feed("s", pa.array(["a", None]))
store.feed("s", pa.array([b"\\xff"]).view(pa.string()))
store.feed("x", GRID, lod=[[0, 4]])
""".strip().splitlines()


def test_mistakes(store):
    x, s = store.feed("x", GRID, lod=[[0, 1, 3]]), store.feed("s", ["a", "b", "c"])
    before = store.list(), store.stats().allocated_bytes
    names = {**globals(), "limits": limits, "pa": pa, "store": store, "x": x, "s": s}
    for mistake in MISTAKES:
        if mistake == "x + 2**40" and np.__version__ < "2":  # NumPy 1 widens the result instead.
            assert eval(mistake, names).fetch().tolist() == (GRID + 2**40).tolist()
            continue
        print(mistake)  # Shown on a failure.
        with pytest.raises(tensord.InvalidArgument):
            eval(mistake, names).fetch()
        assert (store.list(), store.stats().allocated_bytes) == before
    assert (x.fetch().tolist(), s.fetch().tolist()) == (GRID.tolist(), ["a", "b", "c"])


def test_the_deepest_expression_runs(store):
    assert deep(store.feed("x", 0), limits.MAX_OPERATIONS).fetch() == limits.MAX_OPERATIONS


def test_a_vast_empty_tensor_costs_nothing(store):
    x, s = store.create("x", (2**40, 0, 0), "float32"), store.create("s", (2, 2**40, 0), "string")
    for result in (x @ x, x + x, x.sum(1), x.topk(0).values, s[[1]], s.T.upper(), s.fill("a")):
        assert result.save("y").shape.count(0)


def test_a_write_that_cannot_leave_its_readers_changes_nothing():
    with ServerProcess(capacity="16MiB") as server, tensord.connect(server.address) as store:
        x = store.create("x", 10 * MIB, "uint8")
        pinned, revision = x.fetch(), x.revision
        with pytest.raises(tensord.OutOfMemory):
            x[0] = 1
        with pytest.raises(tensord.OutOfMemory):
            x.resize(20 * MIB)
        assert (x.fetch().any(), x.revision, x.shape) == (False, revision, pinned.shape)


def test_operands_on_different_places():
    pool = Pool({"cpu": 8 * MIB})
    pool.places["disk"] = Place("disk", host_backing(8 * MIB), 8 * MIB, pool.ledger)
    with Scope(pool) as held:
        stored = {p: zeros(held, Blank(dtypes.INT64, (2,), p)) for p in ("cpu", "disk")}

        def place_of(*steps):
            with Scope(pool) as scope:
                evaluation = Evaluation(
                    Program([*steps], [], [Result(len(steps) - 1)]), scope, stored
                )
                evaluation.run()
                return evaluation.results()[0].place

        add, here, there = operation.find("add"), Stored("cpu"), Stored("disk")
        for step in (
            (add, [here, there]),
            (operation.find("concat"), [[here, there]]),
            (operation.find("index"), [here, [there]]),
            (write.find("assign"), [here, [], there]),
        ):
            with pytest.raises(tensord.InvalidArgument, match=r'cpu and disk.*\.to\("cpu"\)'):
                place_of(step)
        assert place_of((operation.find("to"), [here, "disk"]), (add, [Result(0), there])) == "disk"
    pool.close()
