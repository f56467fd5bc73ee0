"""One of two ranks: `python trainer_job.py ADDRESS FOLDER`, with torchrun's variables."""

import copy
import sys

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments
from transformers.core_model_loading import revert_weight_conversion

import tensord
from sharing.models import adapted, build
from tensord.integrations.transformers import PublishCallback, publish_adapter, publish_model


class OfSharded(Trainer):
    """accelerate shards only on accelerators, so this gets a model that is sharded already."""

    def _wrap_model(self, model, *arguments, **options):
        self.accelerator.prepare_model = lambda model, **_: model
        return model


def train(model, folder, callback, kind=Trainer, **options):
    rows = [{"input_ids": (x := torch.arange(n, n + 6)), "labels": x} for n in range(2, 50)]
    options = {"max_steps": 3, "save_strategy": "no", "learning_rate": 0.01, **options}
    resumes, tokenizer = options.pop("resumes", None), options.pop("tokenizer", None)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        per_device_train_batch_size=2,
        **options,
    )
    kind(model, arguments, None, rows, rows[:2], tokenizer, callbacks=[callback]).train(resumes)
    return model


def shard(model):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for layer in (x for x in model.modules() if type(x).__name__.endswith("DecoderLayer")):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(store, prefix, expected):
    found = dict(store.fetch_all(prefix, framework="torch"))
    whole = {k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in expected.items()}
    torch.testing.assert_close(found, whole, rtol=0, atol=0)


def main(address, folder):
    torch.set_num_threads(1)
    store = tensord.connect(address)
    callback = PublishCallback(store, "replicated", every=2, keep=5)
    model = train(build("tied", 0), folder, callback, ddp_backend="gloo")
    torch.distributed.barrier()
    check(store, "replicated", model.state_dict())
    assert [x.attrs["step"] for x in store.history("replicated")] == ["3", "2"]
    rank = torch.distributed.get_rank()

    callback = PublishCallback(store, "sharded", keep=5)
    model = train(shard(build("dense", 0)), folder, callback, OfSharded, ddp_backend="gloo")
    check(store, "sharded", model.state_dict())
    assert [x.attrs["step"] for x in store.history("sharded")] == ["3", "2", "1"]

    terms, gathered = {"tag": "t", "writers": 2, "rank": rank}, []
    full_tensor = DTensor.full_tensor
    DTensor.full_tensor = lambda self: gathered.append(self.numel()) or full_tensor(self)
    for kind in ("experts", "float32 router", "square experts"):
        model = build(kind, 0)
        expected = revert_weight_conversion(model, copy.deepcopy(model.state_dict()))
        with torch.distributed.tensor.debug.CommDebugMode() as collectives:
            publish_model(store, "original", shard(model), original_format=True, **terms)
        assert not collectives.get_total_counts()
        check(store, "original", expected)

    model = adapted(build("experts", 0), targets=["q_proj", "embed_tokens"])
    plain = copy.deepcopy(model).merge_and_unload()
    publish_adapter(store, f"whole{rank}", model)
    shard(model.get_base_model())
    publish_model(store, "merged", model, merge=True, original_format=True, **terms)
    assert 0 < max(gathered) <= 4 * 64  # Only the adapter's own matrices.
    check(store, "merged", revert_weight_conversion(plain, plain.state_dict()))
    publish_adapter(store, "adapter", model, **terms)
    check(store, "adapter", store.fetch_all(f"whole{rank}", framework="torch"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.tensor.debug

    main(*sys.argv[1:])
