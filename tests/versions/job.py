"""The ranks of a real FSDP2 job on gloo. Each function is what one job does."""

import hashlib
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

import tensord
from tensord.integrations.dcp import TensordReader, TensordWriter

STEPS = 6
SAVED_AT = {"sync": 2, "async": 4}
PROMPT = torch.arange(8)[None]
CONFIG = LlamaConfig(
    vocab_size=1001,
    hidden_size=64,
    intermediate_size=100,
    num_hidden_layers=2,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


class Trainer:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model, mesh = LlamaForCausalLM(CONFIG), dist.init_device_mesh("cpu", (world(),))
        self.model.gain = torch.nn.Parameter(torch.ones(1))  # Its other shards are empty.
        for part in (*self.model.model.layers, self.model):
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2 * (1 + seed))
        self.step = 0

    def train(self):
        random = torch.Generator().manual_seed(self.step * 10 + dist.get_rank())
        tokens = torch.randint(CONFIG.vocab_size, (2, 8), generator=random)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.model.gain.grad = torch.ones_like(self.model.gain)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load(self, store, prefix):
        dcp.load(state := self.state(), storage_reader=TensordReader(store, prefix))
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]


def world():
    return dist.get_world_size()


def gathered(state):
    def whole(value):
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    return torch.utils._pytree.tree_map(whole, state)


def run_through(store):
    trainer, losses, saving = Trainer(0), [], None
    while trainer.step < STEPS:
        if trainer.step in SAVED_AT.values():
            state = trainer.state()
            whole = gathered(state)
            with torch.no_grad():
                logits = trainer.model(PROMPT).logits
            trainer.model.reshard()
            if not dist.get_rank():
                store.publish_tree(f"expected/{trainer.step}", whole)
                store.feed(f"logits/{trainer.step}", logits)
        if trainer.step == SAVED_AT["sync"]:
            dcp.save(state, storage_writer=TensordWriter(store, "sync"))
        elif trainer.step == SAVED_AT["async"]:
            writer, group = TensordWriter(store, "async"), dist.new_group()
            saving = dcp.async_save(state, storage_writer=writer, process_group=group)
        losses.append(trainer.train())
    saving.result()
    store.feed(f"losses/{dist.get_rank()}", losses)
    print("ready", flush=True)
    input()


def resume(store):
    for prefix, step in SAVED_AT.items():
        (trainer := Trainer(1)).load(store, prefix)
        found, expected = gathered(trainer.state()), store.fetch_tree(f"expected/{step}")
        assert found["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        if world() == 2:
            losses = [trainer.train() for _ in range(step, STEPS)]
            assert losses == store.fetch(f"losses/{dist.get_rank()}")[step:].tolist()


def hand_over(store):
    """With no process group in the way: a cast draft, and a read into other shards."""
    source, target = Trainer(0).model, Trainer(1).model
    for pairs in (source.state_dict(), iter(source.state_dict().items())):
        terms = {"tag": "t", "writers": world(), "rank": dist.get_rank()}
        with store.draft("policy", dtype=torch.bfloat16, **terms) as draft:
            draft.put_all(pairs)
        tied = store["policy/lm_head.weight"], store["policy/model.embed_tokens.weight"]
        assert tied[0].is_shared_with(tied[1])
        assert store.fetch_into("policy", target.state_dict(), cast=True) == draft.revision
        rounded = {k: v.bfloat16().float() for k, v in gathered(source.state_dict()).items()}
        torch.testing.assert_close(gathered(target.state_dict()), rounded, rtol=0, atol=0)


def meet_trouble(store):
    rank = dist.get_rank()

    class Overtaken(TensordReader):
        """A publish falls between the two ranks' reads."""

        def read_metadata(self):
            if rank:
                dist.barrier()
                store.publish("raced", self.next)
            found = super().read_metadata()
            if not rank:
                dist.barrier()
            return found

    for size in (2, 3):
        if not rank:
            store.publish("raced", {"w": torch.zeros(2)})
        dist.barrier()
        reader, state = Overtaken(store, "raced"), {"w": torch.full((2,), 7.0)}
        reader.next = {"w": torch.ones(2), **({"more": 1} if size == 3 else {})}
        if size == 2:
            dcp.load(state, storage_reader=reader)
            assert (state["w"].tolist(), reader.revision) == ([1, 1], store.wait("raced"))
        else:
            with pytest.raises(dcp.CheckpointException, match="published while the ranks began"):
                dcp.load(state, storage_reader=reader)
        dist.barrier()

    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return 1 / 0 if rank else super().resolve_data(item)

    state, writer = Trainer(0).state(), pickle.loads(pickle.dumps(TensordWriter(store, "again")))
    dcp.save(state, storage_writer=writer)
    before = store.wait("again")
    with pytest.raises(dcp.CheckpointException, match="ZeroDivisionError"):
        dcp.save(state, storage_writer=writer, planner=Failing())
    assert store.wait("again") == before
    dist.barrier()
    dcp.save(state, storage_writer=writer, use_collectives=False)
    assert store.wait("again") > before
    (trainer := Trainer(1)).load(store, "again")
    torch.testing.assert_close(gathered(trainer.state()["model"]), gathered(state["model"]))


def save_with_replicas(store):
    trainer = Trainer(0)
    losses = [trainer.train() for _ in range(2)]
    dcp.save(trainer.state(), storage_writer=TensordWriter(store, "ckpt", replicas=2))
    print([trainer.train() for _ in losses], fingerprint(trainer), flush=True)


def resume_from_replicas(store):
    (trainer := Trainer(1)).load(store, "ckpt")
    print([trainer.train() for _ in range(trainer.step)], fingerprint(trainer), flush=True)


def fingerprint(trainer):
    leaves = torch.utils._pytree.tree_leaves(gathered(trainer.state()))
    return hashlib.sha256(
        b"".join(x.numpy().tobytes() for x in leaves if torch.is_tensor(x))
    ).hexdigest()


def large_state(seed):
    """48 MiB, by rows."""
    mesh, random = dist.init_device_mesh("cpu", (world(),)), torch.Generator().manual_seed(seed)
    wholes = {f"w{n}": torch.rand(1024, 2048, generator=random) for n in range(6)}
    return {
        key: distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for key, x in wholes.items()
    }


def save_large(store):
    dcp.save(large_state(0), storage_writer=TensordWriter(store, "large", replicas=1))


def load_large(store):
    dcp.load(state := large_state(1), storage_reader=TensordReader(store, "large"))
    for key, expected in large_state(0).items():
        assert torch.equal(state[key].to_local(), expected.to_local())


class Tagged:
    """A store that notes the tag of each draft with several writers."""

    def __init__(self, store):
        self.store, self.tags = store, []

    def draft(self, prefix, **options):
        if "writers" in options:
            self.tags.append(options["tag"])
        return self.store.draft(prefix, **options)


def save_alone(store):
    """Each rank has keys of its own, as a pipeline's stages do, and hears of no other."""
    rank, tagged = dist.get_rank(), Tagged(store)
    for step in range(2):
        state = {f"stage{rank}": {"w": torch.full((2,), step), "note": f"step {step}"}}
        dcp.save(state, storage_writer=TensordWriter(tagged, "alone"), use_collectives=False)
    state = {f"stage{n}": {"w": torch.full((2,), 7), "note": ""} for n in range(world())}
    dcp.load(state, storage_reader=TensordReader(store, "alone"))
    assert [(x["w"].tolist(), x["note"]) for x in state.values()] == [([1, 1], "step 1")] * world()
    if not rank:
        store.feed(f"tags/{world()}", tagged.tags)


def cache_plans(store):
    """In the last save only one rank's plan has changed, and the other uses its cached one."""
    tagged = Tagged(store)
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        state = {f"w{dist.get_rank()}": torch.tensor(step)}
        if step == 2 and dist.get_rank() == 1:
            state["more"] = torch.tensor(step)
        dcp.save(state, storage_writer=TensordWriter(tagged, "cached", timeout=30), planner=planner)
    assert store.fetch_all("cached") == {"w0": 2, "w1": 2, "more": 2}
    assert len(set(tagged.tags)) == 3


def main():
    address, transport, meeting, rank, ranks, *names = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=int(ranks))
    with tensord.connect(address, transport=transport) as store:
        for name in names:
            globals()[name](store)
    dist.destroy_process_group()
