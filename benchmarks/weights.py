"""Publishing and fetching a real checkpoint, beside copying its tensors once."""

from collections.abc import Iterator

import ml_dtypes  # noqa: F401  It teaches NumPy the checkpoint's bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tensord
from benchmarks.measure import Row, Sample, take_turns
from benchmarks.servers import tensord_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run() -> Iterator[Row]:
    weights = {
        k: v.copy() for k, v in load_file(hf_hub_download(MODEL, "model.safetensors")).items()
    }
    targets = {key: value.copy() for key, value in weights.items()}

    def copy() -> None:
        for key, value in weights.items():
            np.copyto(targets[key], value)

    with tensord_server("1GiB") as server, tensord.connect(server.address) as store:
        samples = take_turns(
            {
                "publish": lambda: store.publish("model", weights),
                "one copy": copy,
                "fetch_all": lambda: store.fetch_all("model"),
            }
        )
        fetched = store.fetch_all("model")
        if any(fetched[key].tobytes() != value.tobytes() for key, value in weights.items()):
            raise RuntimeError("the fetched weights differ")
    what = f"the {len(weights)} tensors of SmolLM2-135M"
    yield Row(f"fetch {what}", Sample("", samples["fetch_all"].values), samples["one copy"], 4)
    yield Row(
        f"publish {what} into warm pages",
        Sample("", samples["publish"].values),
        samples["one copy"],
        0.5,
    )
