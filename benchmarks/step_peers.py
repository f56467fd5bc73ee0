"""Other ways to get a step's weights to a worker over the loopback. Each gives a function."""

import multiprocessing
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from benchmarks.steps import Weights

Sender = Callable[[Any, Any], None]  # It fills its second buffer with its first.


@contextmanager
def tcp() -> Iterator[Sender]:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
        ThreadPoolExecutor(1) as thread,
    ):

        def send(source: Any, target: Any) -> None:
            sending = thread.submit(near.sendall, source)
            if far.recv_into(target, 0, socket.MSG_WAITALL) != len(source):
                raise RuntimeError("the transfer was cut short")
            sending.result()

        yield send


@contextmanager
def bare(versions: Sequence[Weights]) -> Iterator[Callable[[], None]]:
    """The model's bytes on one connection, between two warm buffers."""
    source = np.ones(sum(value.nbytes for value in versions[0].values()), np.uint8)
    target = source.copy()
    with tcp() as send:
        yield lambda: send(source.data, target.data)


@contextmanager
def patch_files(versions: Sequence[Weights]) -> Iterator[Callable[[], None]]:
    """A safetensors file of the changed elements' indices and values, applied in place."""
    bits = [{k: x.view(torch.int16).view(-1) for k, x in one.items()} for one in versions]
    turns = cycle(bits)
    last = {key: value.clone() for key, value in next(turns).items()}
    served = {key: value.clone() for key, value in last.items()}
    with tcp() as send, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        written, arrived = Path(folder, "written"), Path(folder, "arrived")

        def step() -> None:
            patch = {}
            for key, value in next(turns).items():
                at = torch.nonzero(value != last[key]).view(-1)
                patch[f"{key}.indices"], patch[f"{key}.values"] = at.int(), value[at]
                last[key][at] = patch[f"{key}.values"]
            save_file(patch, written)
            send(data := written.read_bytes(), copy := bytearray(len(data)))
            arrived.write_bytes(copy)
            patch = load_file(arrived)
            for key, value in served.items():
                value[patch[f"{key}.indices"]] = patch[f"{key}.values"]

        yield step
    if not any(all(torch.equal(served[key], x) for key, x in one.items()) for one in bits):
        raise RuntimeError("the patches gave wrong weights")


def _gloo_rank(orders: Connection, meeting: str, rank: int, nbytes: int) -> None:
    """Ranks 0 and 1 each have half of the model, in one flat buffer. Rank 2 is the worker."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=3)
    trainers, serving = dist.new_group([0, 1]), dist.new_group([0, 2])
    shard = torch.full([nbytes // 2], rank + 1, dtype=torch.uint8)
    whole = torch.zeros(2, nbytes // 2, dtype=torch.uint8)
    while orders.recv():
        if rank < 2:
            dist.gather(shard, None if rank else list(whole), 0, trainers)
        if rank != 1:
            dist.broadcast(whole, 0, serving)
        orders.send(rank == 1 or whole[:, -1].tolist() == [1, 2])
    dist.destroy_process_group()


@contextmanager
def gloo(versions: Sequence[Weights]) -> Iterator[Callable[[], None]]:
    """A gather from a trainer's two hosts, and a broadcast to the worker."""
    context = multiprocessing.get_context("spawn")
    nbytes = sum(value.nbytes for value in versions[0].values())
    ours, theirs = zip(*(context.Pipe() for _ in range(3)), strict=True)

    def step() -> None:
        for end in ours:
            end.send(True)
        if not all([end.recv() for end in ours]):  # noqa: C419
            raise RuntimeError("the broadcast gave wrong bytes")

    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank, end in enumerate(theirs):
            given = end, f"{folder}/meeting", rank, nbytes
            ranks.append(context.Process(target=_gloo_rank, args=given, daemon=True))
            ranks[-1].start()
            end.close()
        yield step
        for end in ours:
            end.send(False)
        for process in ranks:
            process.join()
