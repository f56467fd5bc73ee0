"""Checkpoints as they are published: quantized, in several variants, and with leftovers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensord
from harness import assert_same

ONE = np.ones(3, "f4")


@pytest.mark.parametrize(
    "dtype", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
)
def test_quantized_dtypes_keep_every_bit(cli, store, dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    bits = torch.arange(256, dtype=torch.uint8).repeat(512, 1)
    given = {
        "large": bits.view(getattr(torch, dtype)),
        "row": bits[0].clone().view(getattr(torch, dtype)),
    }
    save_file(given, "in.safetensors")
    cli("load", "in.safetensors", "m")
    store.publish("from numpy", store.fetch_all("m"))
    store.publish("from torch", store.fetch_all("from numpy", framework="torch"))
    cli("save", "from torch", "out.safetensors")
    for found in (store.fetch_all("m", framework="torch"), load_file("out.safetensors")):
        for key, value in given.items():
            assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape)
            assert torch.equal(found[key].view(torch.uint8), value.view(torch.uint8))
    assert dtype in cli("ls", "m").splitlines()[1].split()
    x = store["m/large"]
    moved = tensord.concat([x.T[[3, 1]].T, x[:, :1]], 1).fetch()
    assert_same(moved.view("u1"), bits.numpy()[:, [3, 1, 0]])


def test_packed_numbers_are_not_computed_with(store):
    x = store.create("x", (2, 2), "float4_e2m1fn_x2")
    for work in (x + x, x == x, x.astype("uint8"), x.sum(), x.argmax(), x @ x, x.topk(1)):
        with pytest.raises(tensord.InvalidArgument, match="two numbers"):
            work.fetch()
    for write in (lambda: x.fill(1), lambda: x.fill([1, 2]), lambda: x.scatter_add([0], x[0])):
        with pytest.raises(tensord.InvalidArgument, match="two numbers"):
            write()
    x.view("uint8", into="bytes").fill(0x21)
    assert x.fetch().tobytes() == b"\x21" * 4


def folder_of(files):
    """Each file has its keys with its own number; an index maps keys to files."""
    (folder := Path("model")).mkdir()
    for number, (name, content) in enumerate(files.items()):
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": content}))
        else:
            save_file(dict.fromkeys(content, ONE * number), folder / name)
    return folder


FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
HALF = {f"model.fp16-0000{n}-of-00002.safetensors": key for n, key in ((1, "a"), (2, "b"))}
HALF_INDEX = {key: name for name, key in HALF.items()}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "numbers", "passed_over"),
    [
        ({"model.fp16.safetensors": "ab", "model.safetensors": "ab"}, [1, 1], ""),
        ({"model.fp16.safetensors": "ab"}, [0, 0], ""),
        ({"unet.fp16.safetensors": "ab", "unet.safetensors": "ab"}, [1, 1], ""),
        ({FIRST: "ab", SECOND: "b", INDEX: {"a": FIRST, "b": SECOND}}, [0, 1], ""),
        ({FIRST: "a", SECOND: "b", INDEX: {"a": FIRST}, "model.safetensors": "ab"}, [3, 3], ""),
        ({**HALF, FIRST: "a", SECOND: "b"}, [2, 3], ""),
        ({**HALF, "model.safetensors.index.fp16.json": HALF_INDEX}, [0, 1], ""),
        (
            {**HALF, "model.safetensors.index.fp16.json": HALF_INDEX, FIRST: "a", SECOND: "b"},
            [3, 4],
            "",
        ),
        ({"encoder.safetensors": "a", "decoder.safetensors": "b"}, [0, 1], ""),
        ({"adapter_model.safetensors": "c", "model.safetensors": "ab"}, [1, 1], "adapter_model"),
        ({"consolidated.safetensors": "c", FIRST: "a", SECOND: "b"}, [1, 2], "consolidated"),
    ],
)
def test_a_folder_is_the_checkpoint_that_transformers_means(
    cli, store, files, numbers, passed_over
):
    status, _, warning = cli.run("load", folder_of(files), "m")
    assert (status, bool(warning), passed_over in warning) == (0, bool(passed_over), True)
    found = store.fetch_all("m")
    assert {key: value[0] for key, value in found.items()} == dict(zip("ab", numbers, strict=True))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model.fp16.safetensors": "a", "model.bf16.safetensors": "b"}, "several checkpoints"),
        (
            {"consolidated.safetensors": "a", "adapter_model.safetensors": "b"},
            "several checkpoints",
        ),
        ({FIRST: "a", SECOND: "b", "model-00001-of-00001.safetensors": "c"}, "several checkpoints"),
        ({"old.safetensors": "a", "new.safetensors": "a"}, "'a' is in both"),
    ],
)
def test_two_checkpoints_are_never_merged(cli, store, files, cause):
    assert cause in cli.fails("load", folder_of(files), "m")
    assert store.list() == []
