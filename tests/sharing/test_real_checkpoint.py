"""A real checkpoint, from its files through a cluster with a damaged replica into a model."""

import subprocess

import pytest

from clusters import Cluster, Etcd, holders
from harness import MIB, TENSORD, flip_a_bit_in, proc_status, until

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_smollm2_arrives_bit_for_bit(tmp_path):
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    import tensord

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["model.*", "config.*"])
    expected = load_file(f"{folder}/model.safetensors")

    def bits(tensor):
        return tensor.view(torch.uint8)

    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        first, replica = (cluster.spawn(lease=60) for _ in range(2))
        command = [TENSORD, "load", folder, "smol", "--replicas", "2", "--address", first.address]
        subprocess.run(command, check=True)
        flip_a_bit_in(replica.server.pid, bits(expected["model.embed_tokens.weight"]).numpy())
        reader = cluster.spawn(lease=60)
        for member in (reader, replica):
            found = member.store.fetch_all("smol", framework="torch")
            tokenizer = {key for key in found if key.startswith("tokenizer.safetensors/")}
            assert (found.keys() - tokenizer, len(tokenizer)) == (expected.keys(), 5)
            for key, value in expected.items():
                assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape)
                assert torch.equal(bits(found[key]), bits(value)), key
        assert (reader.metric("mismatches_total"), replica.metric("damaged_copies_total")) == (1, 1)
        until(lambda: len(holders(first, "smol")) == 3)

        normal = transformers.AutoModelForCausalLM.from_pretrained(folder)
        before = proc_status("self", "RssAnon")
        with tensord.meta_parameters():
            model = transformers.AutoModelForCausalLM.from_config(normal.config).eval()
        tensord.attach(model, found)
        assert proc_status("self", "RssAnon") - before < 20 * MIB
        tokens = torch.arange(4)[None]
        assert torch.equal(model(tokens).logits, normal(tokens).logits)
