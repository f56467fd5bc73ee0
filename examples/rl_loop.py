"""Reinforcement learning: weights go out to the workers, and rollouts come back through a queue.

    python examples/rl_loop.py

A tiny model learns to count on from the digit that it is given. The trainer's two ranks and the two
workers each have a server, and all four run on this machine. One worker is killed on the way. It
needs Linux, the program `etcd`, and `pip install '.[cluster,transformers]'`.
"""

import multiprocessing
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, logging

import tensord
from tensord.integrations.transformers import from_store, publish_model, swap_weights
from tensord_server import Server

RANKS = WORKERS = 2
STEPS, MAX_LAG = 60, 2  # The trainer drops a rollout that is more steps old than that.
DIGITS, LENGTH, GROUP = 10, 4, 64  # An item is a group of so many sequences.


def train(store: tensord.Store, rank: int, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, num_hidden_layers=1, **sizes))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    queue = store.queue("rollouts")
    for step in range(STEPS + 1):
        terms: dict[str, Any] = {"tag": f"step-{step}", "writers": RANKS, "rank": rank}
        publish_model(store, "policy", model, attrs={"step": str(step)}, replicas=1, **terms)
        with queue.take(2, min_step=max(step - MAX_LAG, 0), framework="torch", timeout=60) as batch:
            tokens, rewards = batch["tokens"], batch["rewards"]
            scores = model(tokens[:, :-1]).logits.log_softmax(-1)
            chosen = scores.gather(-1, tokens[:, 1:, None])[..., 0]
            (-(rewards - rewards.mean()) * chosen).mean().backward()  # REINFORCE.
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            lag = step - min(made for made in batch.steps if made is not None)
            print(f"step {step:2}   reward {rewards.mean():.2f}   lag {lag}", flush=True)
    dist.destroy_process_group()


def roll_out(store: tensord.Store, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    torch.set_grad_enabled(False)
    logging.disable_progress_bar()
    store.wait("policy")
    model, queue = from_store(store, "policy"), store.queue("rollouts")
    updates = tensord.follow(store, "policy", after=model.tensord_revision, framework="torch")
    while True:
        if (weights := updates.poll()) is not None:
            swap_weights(model, weights)
        tokens = torch.randint(DIGITS, (GROUP, 1))
        for _ in range(LENGTH):
            chances = model(tokens).logits[:, -1].softmax(-1)
            tokens = torch.cat([tokens, chances.multinomial(1)], 1)
        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % DIGITS).float()
        # It waits while the queue is full.
        queue.put({"tokens": tokens, "rewards": rewards}, step=int(model.tensord_attrs["step"]))


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    with ExitStack() as stack:

        def start(job: Any, *given: object) -> Any:
            (process := context.Process(target=job, args=given)).start()
            stack.callback(process.kill)
            return process

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        servers = [head := stack.enter_context(Server({"cpu": "256MiB"}, head=True))]
        for _ in range(RANKS + WORKERS - 1):
            servers.append(stack.enter_context(Server({"cpu": "256MiB"}, join=head.address)))
        stores = [stack.enter_context(tensord.connect(server.address)) for server in servers]
        queue = stores[0].queue("rollouts", capacity=4)  # It lives on the trainer's first host.
        ranks = [start(train, stores[rank], rank, f"{folder}/meeting") for rank in range(RANKS)]
        workers = [start(roll_out, stores[RANKS + seed], seed) for seed in range(WORKERS)]

        while queue.stats().acknowledged < STEPS * RANKS and not wait([ranks[0].sentinel], 0.1):
            pass
        workers[1].kill()
        print("worker 1 is killed", flush=True)
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0, "the trainer has failed"
        stats = queue.stats()
        print(f"{stats.acknowledged} groups were learned from, and {stats.stale} were too old")
        workers[0].kill()
        stores[0].delete_all("policy")


if __name__ == "__main__":
    main()
