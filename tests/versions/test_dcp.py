"""PyTorch's distributed checkpoints and DTensors, with the real packages."""

import itertools
import os
import random
import secrets
import threading

import numpy as np
import pytest

import tensord
from harness import ROOT, finish, python, until

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

_MODULES = (
    "pytest",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.llama.modeling_llama",
)


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def launch(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"sys.path.insert(0, {str(ROOT / 'tests')!r}); import versions.job as j; j.main()"
    started = []

    def start(transports, *names):
        meeting = tmp_path / secrets.token_hex(4)
        for rank, transport in enumerate(transports):
            arguments = store.address, transport, meeting, rank, len(transports), *names
            started.append(python(script, *arguments, modules=_MODULES))
        return started[-len(transports) :]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch has no FSDP2 on a CPU")
def test_a_killed_job_resumes_on_any_number_of_ranks(store, launch):
    for process in (first := launch(["local", "local"], "run_through")):
        assert process.stdout.readline() == "ready\n"
    for process in first:
        process.kill()
    for process in launch(["local", "remote", "grpc"], "resume", "save_alone"):
        finish(process)
    for process in launch(
        ["local", "remote"], "resume", "hand_over", "meet_trouble", "cache_plans", "save_alone"
    ):
        finish(process)
    until(lambda: not store.drafts())
    assert len({tag for tags in store.fetch_all("tags").values() for tag in tags}) == 4

    from versions.job import CONFIG, PROMPT, LlamaForCausalLM

    saved = store.fetch_all("async", framework="torch")
    weights = {k.removeprefix("model."): v for k, v in saved.items() if k.startswith("model.")}
    with tensord.meta_parameters():
        model = LlamaForCausalLM(CONFIG)
    tensord.attach(model, {key: value for key, value in weights.items() if key != "gain"})
    assert torch.equal(model(PROMPT).logits, store.fetch("logits/4", framework="torch"))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch has no src_data_rank")
def test_every_placement_of_a_dtensor_gives_torchs_own_boxes(store):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    kinds = [Replicate(), Shard(0), Shard(1)]
    layouts = [*itertools.product(kinds, kinds), (_StridedShard(0, split_factor=3), Shard(0))]
    layouts.append((_StridedShard(1, split_factor=2), Replicate()))
    wholes = [torch.arange(rows * 12.0).reshape(rows, 12) for rows in (1, 7, 12)]
    cases = {str(n): case for n, case in enumerate(itertools.product(wholes, layouts))}

    def spread(mesh, scale):
        return {
            key: distribute_tensor(whole * scale, mesh, layout, src_data_rank=None)
            for key, (whole, layout) in cases.items()
        }

    for rank in range(6):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
        try:
            mesh = dist.init_device_mesh("cpu", (2, 3))
            with store.draft("set", tag="t", writers=6, rank=rank, wait=False) as draft:
                draft.put_all(mine := spread(mesh, 1))
            unreduced = DTensor.from_local(wholes[0], mesh, [Partial(), Replicate()])
            with pytest.raises(tensord.InvalidArgument, match="redistribute"):
                store.publish("other", iter([("w", unreduced)]))
            if rank == 5:
                store.fetch_into("set", targets := spread(mesh, 0))
                for key, value in mine.items():
                    assert torch.equal(targets[key].to_local(), value.to_local())
        finally:
            dist.destroy_process_group()
    for key, found in store.fetch_all("set", framework="torch").items():
        assert torch.equal(found, cases[key][0]), cases[key][1]


def test_torch_targets_are_filled_in_place_and_autograd_knows(store):
    model = torch.nn.Linear(300, 300)
    weights = {key: torch.rand_like(value) for key, value in model.state_dict().items()}
    store.publish("set", weights)
    loss = model(torch.ones(300, requires_grad=True)).sum()
    store.fetch_into("set", dict(model.named_parameters()))
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("prefixes", [("a", "b"), ("a", "a")])
def test_saves_that_overlap_on_one_writer_each_commit_their_own_state(store, prefixes):
    import torch.distributed.checkpoint as dcp

    from tensord.integrations.dcp import TensordReader, TensordWriter

    written, begun, checked = (threading.Event() for _ in range(3))

    class Writer(TensordWriter):
        def finish(self, metadata, results):
            written.set()
            assert begun.wait(30)
            super().finish(metadata, results)

    class Slow(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            begun.set()
            assert checked.wait(30)
            return super().resolve_data(item)

    def save(step, planner):
        state = {"w": torch.full((2,), step), "step": step}
        options = {"checkpoint_id": prefixes[step - 1], "planner": planner}
        return dcp.async_save(state, storage_writer=writer, **options)

    writer = Writer(store, "unused")
    first = save(1, None)
    assert written.wait(30)
    for step, saving in enumerate([first, save(2, Slow())], 1):
        saving.result(30)
        state = {"w": torch.full((2,), 0), "step": 0}
        dcp.load(state, storage_reader=TensordReader(store, prefixes[step - 1]))
        checked.set()
        assert (state["w"].tolist(), state["step"]) == ([step, step], step)
    with pytest.raises(tensord.InvalidArgument, match="replaces its set"):
        TensordWriter(store, "a", replace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("writers", ["one", "several"])
@pytest.mark.parametrize("hold", ["before it starts", "in its data", "and then it fails"])
def test_saves_commit_in_the_order_in_which_they_were_called(store, writers, hold):
    import torch.distributed.checkpoint as dcp

    from tensord.integrations.dcp import TensordWriter

    go_on = threading.Event()

    class Held(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            assert hold != "before it starts" or go_on.wait(30)
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

        def resolve_data(self, item):
            assert go_on.wait(30)
            return 1 / 0 if "fails" in hold else super().resolve_data(item)

    class Writer(TensordWriter):
        def finish(self, metadata, results):
            go_on.set()  # The second save has come as far as it can by itself.
            super().finish(metadata, results)

    def save(step, planner=None):
        writer = shared if writers == "one" else Writer(store, "run", keep=9)
        return dcp.async_save({"step": torch.tensor(step)}, storage_writer=writer, planner=planner)

    shared = Writer(store, "run", keep=9)
    savings = [save(0, Held())]
    if (writers, hold) == ("one", "before it starts"):  # The next call waits for this one's start.
        go_on.set()
    savings += [save(step) for step in range(1, 6)]
    assert [saving.exception(30) is None for saving in savings] == ["fails" not in hold] + [
        True
    ] * 5
    steps = [store.fetch_all("run", revision=v.revision)["step"] for v in store.history("run")]
    assert steps == [5, 4, 3, 2, 1, 0][: 5 if "fails" in hold else 6]


def test_a_cast_checkpoint_keeps_its_step_counts(store):
    store.publish_tree("run", {"step": torch.tensor(257.0), "w": torch.ones(2)}, dtype="bfloat16")
    found = store.fetch_tree("run")
    assert (found["step"].item(), found["w"].dtype) == (257, torch.bfloat16)


def test_an_empty_shard_may_have_any_empty_shape(store):
    """FSDP2 over tensor parallelism gives such shards to a layer narrower than the mesh."""
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    whole = torch.arange(4.0).reshape(4, 1)
    for rank in range(4):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
        try:
            local = torch.empty(0, 0) if rank % 2 else whole[rank : rank + 2].clone()
            mesh, form = dist.init_device_mesh("cpu", (2, 2)), {"shape": (4, 1), "stride": (1, 1)}
            mine = {"w": DTensor.from_local(local, mesh, [Shard(0), Shard(1)], **form)}
            with store.draft("set", tag="t", writers=4, rank=rank, wait=False) as draft:
                draft.put_all(mine)
            if rank == 3:
                assert store.fetch_into("set", mine) == draft.revision
        finally:
            dist.destroy_process_group()
    assert torch.equal(store.fetch("set/w", framework="torch"), whole)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_runs_no_code_unless_its_reader_allows_that(store, tmp_path):
    import torch.distributed.checkpoint as dcp

    from tensord.integrations.dcp import TensordReader, TensordWriter

    usual = {"python": random.Random(0).getstate(), "numpy": np.random.RandomState(0).get_state()}
    usual |= {"best": np.float32(0.5), "betas": (0.9, 0.99)}
    dcp.save(usual | {"odd": Trap(str(tmp_path / "ran"))}, storage_writer=TensordWriter(store, "r"))
    dcp.load(state := dict.fromkeys(usual, 0), storage_reader=TensordReader(store, "r"))
    np.testing.assert_equal(state, usual)
    with pytest.raises(dcp.CheckpointException, match="'odd' is a pickle that could run code"):
        dcp.load({"odd": 0}, storage_reader=TensordReader(store, "r"))
    assert not (tmp_path / "ran").exists()
    dcp.load({"odd": 0}, storage_reader=TensordReader(store, "r", weights_only=False))
    assert (tmp_path / "ran").exists()
