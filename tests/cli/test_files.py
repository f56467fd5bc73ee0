"""`load` and `save`, checked against what NumPy and the safetensors library write and read."""

import json
import os
import subprocess
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from harness import MIB, assert_same, prepared, random_bytes
from tensord._common.dtypes import DENSE

# safetensors has no NumPy form of the FNUZ and E8M0 types; test_checkpoints.py has them.
SAFETENSORS_DTYPES = [d.name for d in DENSE if not d.name.endswith(("128", "fnuz", "fnu"))]
NUMPY_DTYPES = [dtype.name for dtype in DENSE if not dtype.name.startswith(("bfloat", "float8"))]
ONE = np.ones(3, np.float32)


def samples(names):
    """Random bits of each dtype, NaNs among them, and the odd shapes."""
    arrays = {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.int8), "a/b.é": ONE}
    arrays["large"] = random_bytes(3 * MIB + 1)
    for seed, name in enumerate(names):
        bits = random_bytes(3 * 87 * np.dtype(name).itemsize, seed)
        arrays[name] = (bits & 1 if name == "bool" else bits).view(name).reshape(3, 87)
    return arrays


def assert_same_set(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, array in expected.items():
        assert_same(actual[key], array)


def test_safetensors_both_ways(cli, store):
    arrays = samples(SAFETENSORS_DTYPES)
    save_file(arrays, "in.SafeTensors", {"step": "7"})
    store.feed("m/stale", 1)
    report = cli.json("load", "in.SafeTensors", "m", "--place", "CPU")
    found = store.fetch_all("m")
    assert_same_set(found, arrays)
    assert found.attrs == {"step": "7"}
    assert set(found.revisions.values()) == {report["revision"]}

    assert cli.json("save", "m", "out.SAFETENSORS")["nbytes"] == report["nbytes"]
    theirs, ours = (
        dict(safetensors.deserialize(Path(name).read_bytes()))
        for name in ("in.SafeTensors", "out.SAFETENSORS")
    )
    assert ours == theirs
    with safetensors.safe_open("out.SAFETENSORS", "numpy") as saved:
        assert saved.metadata() == {"step": "7", "format": "pt"}


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz_both_ways(cli, store, savez):
    arrays = samples(NUMPY_DTYPES)
    savez("in.npz", **arrays)
    cli("load", Path("in.npz").rename("IN.NPZ"), "m")
    assert_same_set(store.fetch_all("m"), arrays)
    cli("save", "m/", "out.NPZ")
    with np.load("out.NPZ") as saved:
        assert_same_set(saved, arrays)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i8", ">c16"])
def test_byte_order_and_fortran_order(cli, store, dtype, order):
    plain = np.arange(200 * 150).reshape(2, 100, 150).astype(np.dtype(dtype).newbyteorder("="))
    odd = plain.astype(dtype, order=order)
    np.save("x.npy", odd)
    np.savez("s.npz", x=odd)
    np.savez_compressed("c.npz", x=odd)
    for file, name in (("x.npy", "x"), ("s.npz", "s/x"), ("c.npz", "c/x")):
        cli("load", file, file[0])
        assert_same(store.fetch(name), plain)
    cli("save", "x", "out.npy")
    assert_same(np.load("out.npy"), plain)


@pytest.mark.parametrize(
    "array",
    [
        np.array([["é", ""], ["a\0b", "日本"]]),
        np.array(["ab", "c"], ">U2"),
        np.array([b"\xff\x00a", b""]),
        np.array("alone"),
        np.empty((0, 2), "S1"),
        np.empty(0, "U1"),
    ],
)
def test_strings_in_npy(cli, store, array):
    np.save("in.npy", array)
    cli("load", "in.npy", "s")
    assert store.fetch("s").tolist() == array.tolist()
    cli("save", "s", "out.npy")
    assert_same(np.load("out.npy"), array.astype(array.dtype.newbyteorder("=")))


def test_save_views_and_single_names(cli, store):
    matrix = np.arange(400 * 300).reshape(400, 300)
    store.feed("x", matrix).transpose((1, 0))[::2].save("m/view")
    for prefix in ("m", "m/view"):
        cli("save", prefix, "out.safetensors")
        assert_same_set(load_file("out.safetensors"), {"view": matrix.T[::2]})


def test_save_says_what_the_file_lacks(cli, store):
    store.feed("m", 1)
    store.feed("m/ragged", ONE, lod=[[0, 1, 3]])
    status, _, err = cli.run("save", "m", "out.npz")
    assert status == 0
    assert "LoD" in err
    assert "'m' itself" in err


@pytest.mark.parametrize("file", ["x.safetensors", "x.npz", "x.npy"])
def test_a_file_is_mapped_not_read_into_the_heap(cli, store, file):
    store.feed("x", random_bytes(48 * MIB))
    cli("save", "x", file)
    tracemalloc.start()
    try:
        assert cli.json("load", file, "y")["nbytes"] == 48 * MIB
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@pytest.fixture
def checkpoint(cli):
    """A Hugging Face snapshot: links to blobs, among other files."""
    folder = Path("snapshot")
    folder.mkdir()
    weight_map = {}
    for number, key in enumerate("ab", 1):
        save_file({key: ONE * number}, f"blob{number}", {"format": "pt"})
        weight_map[key] = f"model-0000{number}-of-00002.safetensors"
        (folder / weight_map[key]).symlink_to(f"../blob{number}")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for other in ("config.json", "pytorch_model.bin", "._model.safetensors"):
        (folder / other).write_text("{}")
    return folder


@pytest.mark.parametrize("way", ["folder", "index", "no index"])
def test_a_sharded_checkpoint(cli, store, checkpoint, way):
    index = checkpoint / "model.safetensors.index.json"
    if way == "no index":
        index.unlink()
        (checkpoint / "pytorch_model.bin").unlink()  # Or transformers would take that.
    else:
        save_file({"a": ONE * 9}, checkpoint / "consolidated.safetensors")
    cli("load", index if way == "index" else checkpoint, "m")
    found = store.fetch_all("m")
    assert_same_set(found, {"a": ONE, "b": ONE * 2})
    assert found.attrs == {"format": "pt", "tensord.config": "{}\n"}
    assert set(found.revisions.values()) == {found.revision}


def test_a_broken_checkpoint(cli, store, checkpoint):
    index = checkpoint / "model.safetensors.index.json"
    save_file({"other": ONE}, "blob2")
    assert "puts 'b' in model-00002" in cli.fails("load", checkpoint, "m")
    save_file({"b": ONE, "c": ONE}, "blob2")
    save_file({"a": ONE, "c": ONE}, "blob1")
    assert "'c' is in both" in cli.fails("load", checkpoint, "m")
    os.unlink("blob2")
    assert "model-00002-of-00002.safetensors: No such file" in cli.fails("load", checkpoint, "m")
    for text, cause in (
        ('{"weight_map": {', "not JSON"),
        ("[]", "weight_map"),
        ('{"weight_map": {"a": "../blob1"}}', "not in its folder"),
    ):
        index.write_text(text)
        assert cause in cli.fails("load", checkpoint, "m")
    index.unlink()
    (checkpoint / "pytorch_model.bin").unlink()
    (checkpoint / "model-00002-of-00002.safetensors").unlink()
    assert "shard 2 of 2" in cli.fails("load", checkpoint, "m")
    assert "no .safetensors" in cli.fails("load", ".", "m")
    assert store.list() == []


def test_save_to_a_folder(cli, store):
    arrays = {"a": ONE, "b": ONE * 2, "c": np.ones(100), "d": ONE * 3}
    store.publish("m", arrays, attrs={"format": "pt"})
    cli("save", "m", "out/", "--shard-bytes", "30")
    weight_map = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert [weight_map[key][6:11] for key in "abcd"] == ["00001", "00001", "00002", "00003"]
    assert_same_set({k: load_file(f"out/{shard}")[k] for k, shard in weight_map.items()}, arrays)
    assert "not empty" in cli.fails("save", "m", "out")
    os.mkdir("one")
    cli("save", "m", "one")
    assert os.listdir("one") == ["model.safetensors"]


@pytest.mark.parametrize(
    ("raw", "lines"),
    [
        (b"a\nb\n", ["a", "b"]),
        (b"\xef\xbb\xbfa\r\n\r\nb", ["a", "", "b"]),
        (b"a\rb\r", ["a", "b"]),
        (" é\x0b\x0c\x1c\x85\u2028\u2029\t\n".encode(), [" é\x0b\x0c\x1c\x85\u2028\u2029\t"]),
        ("\ufeff\ufeffa\n".encode(), ["\ufeffa"]),
        (b"\n", [""]),
        (b"", []),
    ],
)
def test_text_both_ways(cli, store, raw, lines):
    Path("in.TXT").write_bytes(raw)
    cli("load", "in.TXT", "t")
    assert (store["t"].dtype, store.fetch("t").tolist()) == ("string", lines)
    cli("save", "t", "out.txt")
    assert Path("out.txt").read_bytes().decode("utf-8-sig") == "".join(f"{x}\n" for x in lines)


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-16", "UTF-16"), ("utf-16-le", "UTF-16"), ("cp1252", "line 2 has the byte 0xe9")],
)
def test_text_in_another_encoding(cli, encoding, cause):
    Path("t.txt").write_bytes("tea\r\ncafé\r\n".encode(encoding))
    assert cause in cli.fails("load", "t.txt", "t")


@pytest.mark.parametrize("file", ["x.safetensors", "x.npy", "x.npz", "z.npz"])
def test_a_file_cut_short_changes_nothing(cli, store, file):
    array = np.arange(100)
    save_file({"x": array}, "x.safetensors")
    np.save("x.npy", array)
    np.savez("x.npz", x=array)
    np.savez_compressed("z.npz", x=array)
    revision = store.publish("m", {"old": 1})
    whole = Path(file).read_bytes()
    for length in (0, 3, 40, len(whole) // 2, len(whole) - 1):
        Path(file).write_bytes(whole[:length])
        assert f"cannot load {file}: it is" in cli.fails("load", file, "m")
    assert [(info.name, info.revision) for info in store.list()] == [("m/old", revision)]


@pytest.mark.parametrize("position", [50_000, -3], ids=["elements", "directory offset"])
@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive(cli, savez, position):
    savez("x.npz", x=random_bytes(100_000))
    raw = bytearray(Path("x.npz").read_bytes())
    raw[position] ^= 1
    Path("x.npz").write_bytes(raw)
    assert "damaged" in cli.fails("load", "x.npz", "m")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_files_that_are_refused(cli, store):
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", fine=ONE, trap=np.array([Trap()]))
    Path("model.PT").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    np.save("void.npy", ONE.astype(ml_dtypes.bfloat16))
    np.save("dates.npy", np.zeros(2, "datetime64[s]"))
    np.savez("none.npz")
    save_file({"a//b": ONE}, "key.safetensors")
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("notes.txt", "not an array")
    for file, cause in {
        "objects.npy": "pickle",
        "objects.npz": "trap.npy: it holds pickled",
        "model.PT": "pickle",
        "void.npy": "bfloat16",
        "dates.npy": "datetime64",
        "none.npz": "no tensors",
        "key.safetensors": "a//b",
        "other.npz": "notes.txt",
        "absent.safetensors": "No such file",
        "": "empty",
    }.items():
        assert cause in cli.fails("load", file, "m")
    assert not Path("unpickled").exists()
    assert store.list() == []


@pytest.mark.parametrize(
    ("value", "file", "cause"),
    [
        (ONE.astype(ml_dtypes.bfloat16), "f.npy", "bfloat16"),
        (ONE.astype(ml_dtypes.float8_e5m2), "f.npz", "float8_e5m2"),
        (ONE.astype(np.complex128), "f.safetensors", "complex128"),
        (["a"], "f.safetensors", "strings"),
        (["a\0"], "f.npy", "NUL"),
        (["a", "b\nc"], "f.txt", "element 1"),
        ([["a"]], "f.txt", "one dimension"),
        ([b"a"], "f.txt", "string tensor"),
        (ONE, "f.txt", "string tensor"),
        (ONE, "f.pt", ".safetensors"),
    ],
)
def test_a_refused_save_keeps_the_old_file(cli, store, value, file, cause):
    store.feed("x", value)
    Path(file).write_text("old")
    assert cause in cli.fails("save", "x", file)
    assert (os.listdir(), Path(file).read_text()) == ([file], "old")


def test_saves_that_cannot_start(cli, store):
    store.feed("m/x", ONE)
    assert "'nope'" in cli.fails("save", "nope", "f.npz")
    assert "prefix" in cli.fails("save", "m", "f.npy")
    assert "absent/f.npz: No such file" in cli.fails("save", "m", "absent/f.npz")
    assert os.listdir() == []


def test_a_write_that_fails_midway_keeps_the_old_file(cli, store):
    store.feed("x", random_bytes(4 * MIB))
    file = Path("f.safetensors")
    file.write_text("old")
    file.chmod(0o600)
    limited = prepared(f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{MIB}] * 2)")
    done = subprocess.run([*limited, "save", "x", file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        f"tensord: cannot save to {file}: File too large\n",
    )
    assert (os.listdir(), file.read_text()) == ([file.name], "old")
    cli("save", "x", file)
    assert file.stat().st_mode & 0o777 == 0o600
