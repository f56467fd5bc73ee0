"""Fifty LoRA adapters on one base: their memory, their bytes, and their load beside PEFT's own."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers

import tensord
from benchmarks.measure import MIB, Row, Sample, take_turns
from benchmarks.servers import Running, loopback_bytes, tensord_server
from benchmarks.steps import MODEL
from tensord.integrations.transformers import (
    from_store,
    load_adapter,
    publish_adapter,
    publish_model,
)

ADAPTERS = 50


def _base() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL)


def _stepped(model: Any) -> Any:
    for value in model.parameters():
        if value.requires_grad:
            value.data.normal_(0, 0.02)
    return model


def _logits(model: Any) -> Any:
    with torch.inference_mode():
        return model(torch.arange(1, 4)[None]).logits


def run() -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with (
        tensord_server("2GiB") as server,
        tensord.connect(server.address) as store,
        tensord.connect(server.address, transport="grpc") as remote,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        publish_model(store, "base", base := _base())
        trained = peft.get_peft_model(
            base, peft.LoraConfig(r=16, target_modules="all-linear")
        ).eval()
        own = sum(value.nbytes for value in trained.parameters() if value.requires_grad) / MIB
        _stepped(trained).save_pretrained(folder)
        before = loopback_bytes()
        publish_adapter(remote, "adapter/0", trained)
        sent = Sample("", [(loopback_bytes() - before) / MIB], "MiB")
        yield Row(
            "bytes on the wire for a new adapter", sent, Sample("its own", [own], "MiB"), 0.95
        )

        served, peer = from_store(store, "base"), peft.PeftModel.from_pretrained(_base(), folder)
        fetch = partial(store.fetch_all, "adapter/0", framework="torch")
        weights = fetch()
        samples = take_turns(
            {
                "": lambda: load_adapter(served, fetch()),
                "fetched": lambda: load_adapter(served, weights),
                "PEFT": lambda: peer.load_adapter(folder, "default"),
            }
        )
        if not torch.equal(_logits(served), _logits(peer)):
            raise RuntimeError("the adapters' logits differ")
        pause = Sample("", samples["fetched"].values)
        yield Row("a worker's pause to replace an adapter's values", pause, samples["PEFT"], 10)
        yield Row("the same with the fetch", samples[""], samples["PEFT"], 10)

        worker = Running("", os.getpid())
        before = worker.status_bytes("RssAnon")
        for number in range(1, ADAPTERS):
            publish_adapter(store, prefix := f"adapter/{number}", _stepped(trained))
            load_adapter(served, store.fetch_all(prefix, framework="torch"), name=str(number))
        if not torch.equal(_logits(served), _logits(trained)):
            raise RuntimeError("the last adapter's logits differ")
        held = Sample("", [store.stats().allocated_bytes / MIB], "MiB")
        once = sum(x.nbytes for x in _base().parameters()) / MIB + ADAPTERS * own
        yield Row(
            f"the server's memory with {ADAPTERS} adapters",
            held,
            Sample("one base and those", [once], "MiB"),
            0.99,
        )
        grown = Sample(
            "", [(worker.status_bytes("RssAnon") - before) / MIB / (ADAPTERS - 1)], "MiB"
        )
        yield Row(
            "a worker's own memory for each", grown, Sample("the adapter", [own], "MiB"), None
        )
