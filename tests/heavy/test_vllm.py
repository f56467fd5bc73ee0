"""The real `vllm serve` on the CPU, beside itself with files. `make test-vllm` runs it."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import tensord
from clusters import free_port
from harness import ServerProcess, run_command, until
from tensord.integrations.transformers import publish_model

pytestmark = pytest.mark.timeout(1500)

SMOL = "HuggingFaceTB/SmolLM2-135M"
TRANSFER = "--weight-transfer-config", '{"backend": "tensord"}'
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(model, *options, **environment):
    """Gives a function that posts to the engine."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--served-model-name", "m"]
    command += ["--host", "127.0.0.1", "--port", port, "--max-model-len", 128, "--enforce-eager"]
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    engine = subprocess.Popen(
        list(map(str, [*command, *options])), env=os.environ | environment, start_new_session=True
    )

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
        with _opener.open(request) as reply:
            return json.loads(reply.read() or "null")

    def is_up():
        assert engine.poll() is None, "vLLM has exited"
        with suppress(OSError), _opener.open(f"{url}/health"):
            return True

    try:
        until(is_up, 600)
        post.url = url
        yield post
    finally:
        with suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
        engine.wait()


def greedy(post):
    options = {"model": "m", "temperature": 0, "max_tokens": 16, "return_token_ids": True}
    prompts = "The capital of France is", "def fibonacci(n):"
    return [
        post("/v1/completions", prompt=p, **options)["choices"][0]["token_ids"] for p in prompts
    ]


def reload(post, **options):
    post("/pause?mode=wait")
    try:
        post("/collective_rpc", method="reload_weights", kwargs=options)
    finally:
        post("/resume")


def transferred(post, model, is_alone):
    """Updates an engine that began from files, by vLLM's own routes. Returns its tokens then."""

    def update(revision):
        post("/pause?mode=wait")
        try:
            post("/start_weight_update")
            post("/update_weights", update_info={"revision": revision})
            post("/finish_weight_update")
        finally:
            post("/resume")

    with ServerProcess(capacity="2GiB") as server, tensord.connect(server.address) as store:
        post("/init_weight_transfer_engine", init_info={"prefix": "p", "address": server.address})
        update(publish_model(store, "p", model))
        if is_alone:  # In this release, an error of several workers upsets the engine's replies.
            with pytest.raises(urllib.error.HTTPError):
                update(store.publish("p", {"model.norm.weight": torch.zeros(3)}))
        return greedy(post)


def small(seed):
    """SmolLM2's 9 heads cannot be cut in two."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=2, initializer_range=0.3, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def smol(seed):
    model = AutoModelForCausalLM.from_pretrained(
        snapshot_download(SMOL, allow_patterns=["model.*", "*config.json"])
    )
    torch.manual_seed(seed)
    with torch.no_grad():
        for value in model.parameters() if seed else ():
            value.mul_(1 + 0.2 * torch.randn_like(value))
    return model


@pytest.mark.parametrize(("make", "workers"), [(smol, 1), (small, 2)])
def test_greedy_tokens_equal_a_normal_loads_before_and_after_an_update(tmp_path, make, workers):
    options, expected = ("--tensor-parallel-size", workers), []
    for seed, name in enumerate(("policy", "newer")):
        for part in (make(seed), AutoTokenizer.from_pretrained(SMOL)):
            part.save_pretrained(tmp_path / name)
        with serving(tmp_path / name, *options, *TRANSFER) as post:
            expected.append(greedy(post))
            if seed:
                assert transferred(post, make(0), is_alone=workers == 1) == expected[0]
    assert expected[0] != expected[1]

    with ServerProcess(capacity="2GiB") as server, tensord.connect(server.address) as store:
        folder = tmp_path / "policy"
        run_command("load", folder, "policy", "--keep", 3, "--address", server.address)
        first = store.wait("policy", timeout=0)
        (folder / "model.safetensors").unlink()
        options += "--load-format", "tensord"
        with serving(folder, *options, TENSORD_ADDRESS=server.address) as post:
            assert greedy(post) == expected[0]
            publish_model(store, "policy", make(1))
            reload(post)
            assert greedy(post) == expected[1]

            store.publish("policy", {"model.norm.weight": torch.zeros(3)})
            with pytest.raises(urllib.error.HTTPError):
                reload(post)
            assert greedy(post) == expected[1]
            sync = "sync-vllm", "policy", post.url, "--once", "--address", server.address
            assert "has refused revision" in run_command(*sync).stderr
            assert greedy(post) == expected[1]
            reload(post, weights_path=f"tensord:policy@{first}")
            assert greedy(post) == expected[0]
            revision = publish_model(store, "policy", make(1))
            assert f"has policy@{revision}" in run_command(*sync).stdout
            assert greedy(post) == expected[1]
