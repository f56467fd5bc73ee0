"""A real model's shards from two ranks, distributed checkpoints, partial reads and rollback."""

import multiprocessing
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor

import tensord
from benchmarks.measure import GIB, MIB, Row, Sample, take_turns
from benchmarks.servers import Running, loopback_bytes, tensord_server
from tensord.integrations.dcp import TensordReader, TensordWriter

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANKS = 2


def _weights() -> dict[str, Any]:
    return {k: v.clone() for k, v in load_file(hf_hub_download(MODEL, "model.safetensors")).items()}


class _NoWriter(TensordWriter):
    """What is left of a save is PyTorch's own planning, which no back end can go below."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        (future := torch.futures.Future()).set_result([])
        return future

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        return


class _NoReader(TensordReader):
    def read_data(self, plan: Any, planner: Any) -> Any:
        self.reset()
        (future := torch.futures.Future()).set_result(None)
        return future


def _rank(orders: Connection, address: str, folder: str, rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    mesh, store = dist.init_device_mesh("cpu", (RANKS,)), tensord.connect(address)
    state = {
        key: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None)
        for key, value in _weights().items()
    }
    loaded, files = {key: torch.zeros_like(value) for key, value in state.items()}, f"{folder}/dcp"

    def draft() -> None:
        with store.draft("model", tag="bench", writers=RANKS, rank=rank) as mine:
            mine.put_all(state)

    def check() -> None:
        for key, value in loaded.items():
            assert torch.equal(value.to_local(), state[key].to_local())
            value.to_local().zero_()

    jobs: dict[str, Callable[[], object]] = {
        "draft": draft,
        "save": lambda: dcp.save(state, storage_writer=TensordWriter(store, "ckpt")),
        "FileSystemWriter": lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(files)),
        "load": lambda: dcp.load(loaded, storage_reader=TensordReader(store, "ckpt")),
        "FileSystemReader": lambda: dcp.load(loaded, storage_reader=dcp.FileSystemReader(files)),
        "no save": lambda: dcp.save(state, storage_writer=_NoWriter(store, "ckpt")),
        "no load": lambda: dcp.load(loaded, storage_reader=_NoReader(store, "ckpt")),
        "check": check,
    }
    orders.send(None)
    for job in iter(orders.recv, None):
        jobs[job]()
        orders.send(None)
    dist.destroy_process_group()


@contextmanager
def _job(address: str, folder: str) -> Iterator[tuple[Callable[[str], None], list[Running]]]:
    """Gives a function that has every rank do a job, and the ranks."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
    ranks = [
        context.Process(target=_rank, args=(end, address, folder, rank), daemon=True)
        for rank, end in enumerate(theirs)
    ]

    def order(job: str) -> None:
        for end in ours:
            end.send(job)
        for end in ours:
            end.recv()

    for process, end in zip(ranks, theirs, strict=True):
        process.start()
        end.close()
    for end in ours:
        end.recv()
    yield order, [Running("", process.pid or 0) for process in ranks]
    for process, end in zip(ranks, ours, strict=True):
        end.send(None)
        process.join()


def _growth(ranks: list[Running], work: Callable[[], None]) -> int:
    """The most that a rank's private memory rises during the work."""
    before, growth = [rank.status_bytes("RssAnon") for rank in ranks], 0
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        now = (rank.status_bytes("RssAnon") for rank in ranks)
        growth = max(growth, *(high - low for high, low in zip(now, before, strict=True)))
    return growth


def run() -> Iterator[Row]:
    arrays = {key: value.view(torch.int16).numpy() for key, value in _weights().items()}
    targets = {key: value.copy() for key, value in arrays.items()}
    nbytes = sum(value.nbytes for value in arrays.values())

    def copy() -> None:
        for key, value in arrays.items():
            np.copyto(targets[key], value)

    with (
        tensord_server("3GiB") as server,
        tensord.connect(server.address) as store,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        with _job(server.address, folder) as (order, ranks):
            grown = Sample("", [_growth(ranks, partial(order, "draft")) / MIB], "MiB")
            shard = Sample("its shard", [nbytes / RANKS / MIB], "MiB")
            yield Row("a rank's private memory grows in its first draft", grown, shard, 1)
            samples = take_turns({"": partial(order, "draft"), "one copy": copy})
            yield Row("draft SmolLM2-135M from 2 ranks", samples[""], samples["one copy"], 0.8)
            found = store.fetch_all("model", copy=True)
            if any(found[key].tobytes() != value.tobytes() for key, value in arrays.items()):
                raise RuntimeError("the draft's weights differ")

            def do(job: str) -> str:
                order(job)
                return job

            def check(job: str) -> bool:
                if job in ("load", "FileSystemReader"):
                    order("check")  # A rank that has wrong values dies of it.
                return True

            def tidy(job: str) -> None:
                if job == "FileSystemWriter":
                    shutil.rmtree(Path(folder, "dcp"), ignore_errors=True)

            for ours, peer, target in (
                ("save", "FileSystemWriter", 3),
                ("load", "FileSystemReader", 2),
            ):
                samples = take_turns(
                    {job: partial(do, job) for job in (ours, peer, f"no {ours}")},
                    between=tidy,
                    check=check,
                )
                work = f"`dcp.{ours}` of it on 2 ranks, beside files on a tmpfs"
                yield Row(work, Sample("", samples[ours].values), samples[peer], target)
                floor = Sample("", samples[f"no {ours}"].values)
                yield Row(
                    "the same with a back end that moves no bytes", floor, samples[peer], None
                )
        yield from _quarters(server.address, nbytes)
        store.delete_all("ckpt")
        yield _rollback(store)


def _quarters(address: str, nbytes: int) -> Iterator[Row]:
    with tensord.connect(address, transport="remote") as store:
        for axis, how in ((0, "rows"), (-1, "columns")):
            before = loopback_bytes()
            with store.open("model") as version:
                for key in version:
                    shape = version.info(key).shape
                    quarter = slice(shape[axis] // 4, shape[axis] // 2)
                    version.fetch(key, (..., quarter) if axis else quarter)
            moved = Sample("", [(loopback_bytes() - before) / MIB], "MiB")
            whole = Sample("the model", [nbytes / MIB], "MiB")
            yield Row(
                f"bytes on the wire for a quarter of each tensor, by {how}", moved, whole, 1 / 0.3
            )


def _rollback(store: tensord.Store) -> Row:
    sizes = {"": GIB, "1 MiB": MIB}
    for nbytes in sizes.values():
        for _ in range(2):
            parts = np.split(np.ones(nbytes, np.uint8), 16)
            store.publish(f"r{nbytes}", {str(n): part for n, part in enumerate(parts)}, keep=2)
    older: dict[str, int] = {}

    def look(label: str) -> None:
        older[label] = store.history(f"r{sizes[label]}")[1].revision

    def roll(label: str) -> int:
        return store.rollback(f"r{sizes[label]}", older[label])

    samples = take_turns({label: partial(roll, label) for label in sizes}, rounds=99, between=look)
    return Row("roll back 1 GiB in 16 tensors", samples[""], samples["1 MiB"], 0.9)
