"""A real model from a store: its start, its copies among four workers, and a swap's pause."""

import gc
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import tensord
from benchmarks.measure import Row, Sample, take_turns
from benchmarks.servers import tensord_server
from benchmarks.steps import MODEL
from tensord.integrations.transformers import from_store, swap_weights

_EXAMPLE = Path(__file__).parents[1] / "examples/serve_checkpoint.py"


def _logits(model: Any) -> Any:
    with torch.inference_mode():
        return model(torch.arange(1, 2)[None]).logits


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run() -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    folder = snapshot_download(MODEL, allow_patterns=["model.safetensors", "*config.json"])
    with tensord_server("2GiB") as server, tensord.connect(server.address) as store:
        load = [str(Path(sys.executable).with_name("tensord")), "load", folder, "m"]
        subprocess.run([*load, "--address", server.address], check=True, capture_output=True)
        normal = transformers.AutoModelForCausalLM.from_pretrained
        expected = _logits(normal(folder))
        samples = take_turns(
            {
                "": lambda: _logits(from_store(store, "m")),
                "from_pretrained": lambda: _logits(normal(folder)),
            },
            rounds=21,
            check=expected.equal,
            between=lambda _: gc.collect(),
        )
        yield Row(
            "from `from_store` to the first logits", samples[""], samples["from_pretrained"], 1
        )
        yield from _swaps(store, normal(folder), Path(folder, "model.safetensors"), expected)
    output = subprocess.check_output([sys.executable, _EXAMPLE, MODEL], text=True)
    held = Sample("", [100 * float(re.findall(r"(\S+) copies", output)[0])], "%")
    yield Row(
        "memory of four workers and the server", held, Sample("one copy", [100], "%"), None, 105
    )


def _swaps(store: tensord.Store, plain: Any, source: Path, expected: Any) -> Iterator[Row]:
    model, given = from_store(store, "m"), store.fetch_all("m", copy=True)
    pauses, loads, first, later = (
        Sample(label, []) for label in ("", "load_state_dict", "", "the next")
    )
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        tensord.follow(store, "m", after=model.tensord_revision, framework="torch") as updates,
    ):
        file = shutil.copy(source, folder)
        for _ in range(15):
            loads.values.append(_seconds(lambda: plain.load_state_dict(load_file(file), False)))
            revision = store.publish("m", given, attrs=given.attrs)
            while model.tensord_revision < revision:
                _logits(model)
                start = time.perf_counter()
                if (weights := updates.poll()) is not None:
                    swap_weights(model, weights)
                    pauses.values.append(time.perf_counter() - start)
            for sample in (first, later):
                sample.values.append(_seconds(lambda: _logits(model)))
    if not expected.equal(_logits(model)):
        raise RuntimeError("the swapped model's logits differ")
    yield Row("a worker's pause to swap versions", pauses, loads, 10)
    yield Row("its first forward pass after that", first, later, None)
