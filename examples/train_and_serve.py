"""A trainer on two hosts publishes each step, while two workers on a third generate text.

    python examples/train_and_serve.py [MODEL] [--steps N]

Each rank writes its shard to its own host's server. The three servers all run on this machine. One
worker is killed halfway, and comes back. MODEL is a causal language model: a Hugging Face name or a
folder. It needs Linux, the program `etcd`, and `pip install '.[cluster,transformers]'`.
"""

import argparse
import multiprocessing
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import tensord
from tensord.integrations.transformers import from_store, publish_model, swap_weights
from tensord_server import Server

RANKS = WORKERS = 2
PROMPT = "A tensor is"
MIB = 1 << 20


def train(pipe: Connection, store: tensord.Store, name: str, meeting: str, rank: int) -> None:
    """Takes a step whenever it is told to, and answers with its loss and its stall."""
    quiet_down()
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for part in (*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    text = Path(__file__).read_text()  # It learns this very file.
    batches = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    for step in iter(pipe.recv, None):
        tokens = batches.roll(-32 * (step * RANKS + rank))[:, :32]
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()  # So that the stall has no wait for a slower rank in it.
        start = time.perf_counter()
        terms: dict[str, Any] = {"tag": f"step-{step}", "writers": RANKS, "rank": rank}
        revision = publish_model(store, "policy", model, dtype="bfloat16", replicas=1, **terms)
        pipe.send((revision, loss.item(), time.perf_counter() - start))


def serve(pipe: Connection, store: tensord.Store, name: str) -> None:
    """Generates all the time. After a swap it reports the pause, and the next request's text."""
    quiet_down()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    store.wait("policy")
    model, pause_s, reported = from_store(store, "policy"), None, 0
    updates = tensord.follow(store, "policy", after=model.tensord_revision, framework="torch")
    while True:
        tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)
        if reported < (reported := model.tensord_revision):
            pipe.send((reported, pause_s, tokenizer.decode(tokens[0])))
        start = time.perf_counter()
        if (weights := updates.poll()) is not None:
            swap_weights(model, weights)
            pause_s = time.perf_counter() - start


def quiet_down() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6)
    name, steps = (arguments := parser.parse_args()).model, arguments.steps
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama"])

    with ExitStack() as stack:

        def start(job: Any, *given: object) -> tuple[Any, Connection]:
            ours, theirs = context.Pipe()
            (process := context.Process(target=job, args=(theirs, *given))).start()
            stack.callback(process.kill)
            theirs.close()
            return process, ours

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        servers = [head := stack.enter_context(Server({"cpu": "4GiB"}, head=True))]
        for _ in range(RANKS):
            servers.append(stack.enter_context(Server({"cpu": "4GiB"}, join=head.address)))
        *homes, far = (stack.enter_context(tensord.connect(server.address)) for server in servers)
        ranks = [
            start(train, homes[rank], name, f"{folder}/meeting", rank) for rank in range(RANKS)
        ]
        workers = {number: start(serve, far, name) for number in range(WORKERS)}
        print("step   loss   on the wire   of weights   trainer's stall   workers' pause   text")
        for step in range(steps):
            before = far.cluster().traffic.received_bytes
            for _, pipe in ranks:
                pipe.send(step)
            revisions, losses, stalls = zip(*(pipe.recv() for _, pipe in ranks), strict=True)
            if len(workers) < WORKERS and step > steps // 2:
                workers[1] = start(serve, far, name)
                print("worker 1 comes back")
            served, pauses, texts = zip(*(pipe.recv() for _, pipe in workers.values()), strict=True)
            assert len({*revisions, *served}) == 1, "every worker is on the step's version"
            found, known = far.cluster(), [pause for pause in pauses if pause is not None]
            wire, whole = (found.traffic.received_bytes - before) / MIB, found.sets[0].nbytes / MIB
            pause = f"{max(known) * 1e3:.1f} ms" if known else "-"
            print(
                f"{step:4} {sum(losses) / RANKS:6.3f} {wire:9.2f} MiB {whole:8.1f} MiB "
                f"{max(stalls) * 1e3:14.0f} ms {pause:>16}   {' '.join(map(repr, set(texts)))}",
                flush=True,
            )
            if step == steps // 2 - 1:
                workers.pop(1)[0].kill()
                print("worker 1 is killed")
        for process, _ in (*ranks, *workers.values()):
            process.kill()
            process.join()
        far.delete_all("policy")


if __name__ == "__main__":
    main()
