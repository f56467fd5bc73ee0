"""Results recorded from PaddlePaddle 3.3.1 on the CPU. Non-finite floats are spelled as strings."""

import json
from pathlib import Path

import numpy as np
import pytest

import tensord
from harness import assert_same

CASES = json.loads(Path(__file__).with_name("paddle.json").read_text(encoding="utf-8"))


def array(spec):
    if spec["dtype"] == "string":
        return np.array(spec["data"], object).reshape(spec["shape"])
    data = [float(item) if isinstance(item, str) else item for item in spec["data"]]
    return np.array(data, spec["dtype"]).reshape(spec["shape"])


def outputs(store, x, op, args):
    match op:
        case "slice":
            return [x[args["begin"] : args["end"]]]
        case "slice_axes":
            index = [slice(None)] * x.ndim
            for axis, start, end in zip(args["axes"], args["starts"], args["ends"], strict=True):
                index[axis] = slice(start, end)
            return [x[tuple(index)]]
        case "split":
            return x.split(args["sizes"], args["axis"], into="parts")
        case "chunk":
            return x.chunk(args["chunks"], args["axis"], into="parts")
        case "reshape":
            return [x.reshape(args["shape"])]
        case "transpose":
            return [x.transpose(args["perm"])]
        case "cast":
            return [x.astype(args["dtype"])]
        case "concat":
            others = [store.feed(f"other/{i}", array(o)) for i, o in enumerate(args["others"])]
            return [tensord.concat([x, *others], args["axis"])]
        case "lod":
            return [x.set_lod(args["offsets"])]
    return [getattr(x, op)(utf8=args["use_utf8_encoding"])]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(store, case):
    x = store.feed("x", array(case["input"]))
    expect = case["expect"]

    def run():
        return [result.fetch() for result in outputs(store, x, case["op"], case["args"])]

    if expect.get("error"):
        with pytest.raises(tensord.InvalidArgument):
            run()
    elif "lod" in expect:
        run()
        assert store["x"].lod == expect["lod"]
    else:
        for actual, spec in zip(run(), expect.get("outputs", [expect]), strict=True):
            assert_same(actual, array(spec))
