"""A sharded trainer saves to tensord, is killed, and resumes on another number of ranks.

It needs `pip install torch transformers`. The model is a small Llama, under FSDP2 on the CPU.
"""

import multiprocessing
import signal
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import tensord
from tensord.integrations.dcp import TensordReader, TensordWriter
from tensord_server import Server

CONFIG = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
TOKENS = torch.arange(32)[None]


def train(store: tensord.Store, meeting: str, rank: int, ranks: int, last_step: int) -> None:
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    model, mesh = LlamaForCausalLM(CONFIG), dist.init_device_mesh("cpu", (ranks,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved = state(0)
    if store.list("run"):
        dcp.load(saved, storage_reader=TensordReader(store, "run"))
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **parts)
    for step in range(saved["step"] + 1, last_step + 1):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        writer = TensordWriter(store, "run", keep=3, attrs={"step": str(step)})
        dcp.save(state(step), storage_writer=writer)
        if not rank:
            print(f"step {step} on {ranks} ranks: loss {loss.item():.3f}", flush=True)
    dist.barrier()
    signal.raise_signal(signal.SIGKILL)  # The job never ends in good order.


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama"])
    with Server({"cpu": "256MiB"}) as server, tensord.connect(server.address) as store:
        for ranks, last_step in ((2, 3), (3, 6)):
            with tempfile.TemporaryDirectory() as folder:
                jobs = [(store, f"{folder}/meeting", r, ranks, last_step) for r in range(ranks)]
                processes = [context.Process(target=train, args=job) for job in jobs]
                for process in processes:
                    process.start()
                for process in processes:
                    process.join()
        print("retained steps:", *(version.attrs["step"] for version in store.history("run")))

        saved = store.fetch_all("run", framework="torch")
        weights = {k.removeprefix("model."): v for k, v in saved.items() if k.startswith("model.")}
        with tensord.meta_parameters():
            model = LlamaForCausalLM(CONFIG)
        tensord.attach(model, weights)
        print(f"one plain process: loss {model(TOKENS, labels=TOKENS).loss.item():.3f}")


if __name__ == "__main__":
    main()
