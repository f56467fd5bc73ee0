"""Serves one checkpoint from four worker processes that share one copy of its weights.

    python examples/serve_checkpoint.py [MODEL]

MODEL is a causal language model: a Hugging Face name or a folder. The example needs torch,
transformers and Linux, and starts a server of its own.
"""

import argparse
import multiprocessing
import os
import re
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import tensord
from tensord.integrations.transformers import from_store, publish_model
from tensord_server import Server

WORKERS = 4
MIB = 1 << 20


def logits_of(model: Any) -> Any:
    with torch.inference_mode():
        return model(torch.arange(16).unsqueeze(0)).logits.float().numpy()


def mappings(pid: int) -> list[tuple[range, int]]:
    """A process's mappings of tensord's memory: addresses, and proportional set size in bytes."""
    pattern = r"^(\w+)-(\w+) [^\n]*memfd:tensord.*?^Pss: +(\d+) kB"
    found = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.M | re.S)
    return [(range(int(low, 16), int(high, 16)), int(kib) << 10) for low, high, kib in found]


def unshared_bytes(model: Any) -> int:
    """The weights that lie in this process's own memory: the small ones, which come as copies."""
    shared = [addresses for addresses, _ in mappings(os.getpid())]
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    return sum(n for address, n in sizes.items() if not any(address in span for span in shared))


def work(store: tensord.Store, pipe: Connection) -> None:
    torch.set_num_threads(1)
    model = from_store(store, "model")
    for tensor in model.parameters():
        tensor.sum()  # Touch every page, as a long-lived worker would.
    pipe.send((logits_of(model), unshared_bytes(model)))
    pipe.recv()  # Stay until the memory has been measured.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    name = parser.parse_args().model

    torch.set_num_threads(1)  # As in the workers: the order of a sum decides its last bits.
    # Workers are forked from a process that has imported the libraries, but has no weights.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch", "transformers.modeling_utils"])
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    expected = logits_of(model)
    nbytes = sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())

    with Server({"cpu": 2 * nbytes + 64 * MIB}) as server, tensord.connect(server.address) as store:
        publish_model(store, "model", model)
        del model

        pipes, workers = [], []
        for _ in range(WORKERS):
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=work, args=(store, theirs), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
        answers = [pipe.recv() for pipe in pipes]
        pids = [os.getpid(), *(worker.pid for worker in workers if worker.pid)]
        held = sum(pss for pid in pids for _, pss in mappings(pid))
        held += sum(unshared for _, unshared in answers)
        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send("done")
            worker.join()

    difference = max(float(np.abs(logits - expected).max()) for logits, _ in answers)
    print(f"{name}: {nbytes / MIB:.1f} MiB of weights, {len(answers)} workers")
    print(f"largest difference from a normal load's logits: {difference}")
    print(f"held by the workers and the server: {held / MIB:.1f} MiB, {held / nbytes:.3f} copies")


if __name__ == "__main__":
    main()
