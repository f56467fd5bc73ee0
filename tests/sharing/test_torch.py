"""Feeding and fetching torch tensors, and attaching a set to a module."""

import os

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, until

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES += " float8_e4m3fn float8_e5m2 complex64 complex128"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    flat = (torch.empty(t.numel(), dtype=t.dtype).copy_(t.reshape(-1)) for t in (actual, expected))
    assert torch.equal(*(t.view(torch.uint8) for t in flat))


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_and_bit_pattern(store, name):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    whole = patterns % 3 == 0 if name == "bool" else patterns.view(getattr(torch, name))
    values = {
        "whole": whole,
        "small": whole[:256],
        "turned": whole.reshape(64, -1).T,
        "stepped": whole[1::3],
        "scalar": whole[5],
        "empty": whole[:0].reshape(2, 0, 4),
    }
    store.publish("m", values)
    assert store["m/whole"].dtype.name == name
    for copy in (False, True):
        result = store.fetch_all("m", framework="torch", copy=copy)
        for key, value in values.items():
            assert_same_bits(result[key], value)


def test_every_kind_of_tensor(store):
    images, waves = torch.randn(4, 3, 64, 64), torch.randn(9, dtype=torch.complex64)
    values = {
        "parameter": nn.Parameter(images),
        "in_a_graph": nn.Parameter(images) * 2,
        "channels_last": images.to(memory_format=torch.channels_last),
        "broadcast": images[:1].expand(5, -1, -1, -1),
        "waves": waves,
        "conjugate": waves.conj(),
        "negated": waves.conj().imag,
        "sparse": torch.eye(5).to_sparse(),
    }
    store.publish("m", values)
    result = store.fetch_all("m", framework="torch")
    for key, value in values.items():
        assert torch.equal(result[key], value.to_dense()), key
        assert torch.equal(store.feed("x", value).fetch(framework="torch"), value.to_dense()), key


def test_what_torch_cannot_carry_is_refused(store):
    for value in (torch.empty(3, device="meta"), torch.empty(3, dtype=torch.bits16)):
        with pytest.raises(tensord.InvalidArgument, match="'w'"):
            store.publish("m", {"w": value})
    store.publish("m", {"big": np.zeros(MIB), "words": ["a"]})
    with pytest.raises(tensord.InvalidArgument, match="words"):
        store.fetch_all("m", framework="torch")
    until(lambda: not store.pins())


def test_views_on_the_server(store):
    value = np.arange(200_000.0).reshape(400, 500)
    handle = store.feed("x", value)
    for view in (lambda x: x.transpose(), lambda x: x[::-1], lambda x: x[100:, 7::2]):
        assert np.array_equal(view(handle).fetch(framework="torch").numpy(), view(value))


def test_ties_survive_a_reading_that_copies(store):
    """Reading a conjugate view copies it, as reading a GPU's tensor does."""
    waves = torch.randn(MIB // 8, dtype=torch.complex64)
    store.publish("m", {"a": waves.conj(), "b": waves.conj(), "c": waves})
    assert store.stats().allocated_bytes == 2 * MIB


def test_writes_stay_private(store):
    for size in (10, MIB):
        store.feed("x", torch.ones(size))
        mine, other = (store.fetch("x", framework="torch") for _ in range(2))
        mine.mul_(3)
        assert mine.sum() == 3 * size
        assert other.sum() == store.fetch("x").sum() == size
        assert store.fetch("x", framework="torch").sum() == size


@pytest.mark.parametrize("transport", ["local"])
def test_no_copy_and_no_descriptor_for_each_tensor(store):
    store.publish("m", {str(n): torch.full((32 * KIB,), n % 256).bfloat16() for n in range(1500)})
    descriptors = len(os.listdir("/proc/self/fd"))
    result = store.fetch_all("m", framework="torch")
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:tensord" in line]
    low, high = np.array([[int(edge, 16) for edge in span] for span in spans]).T
    for key, tensor in result.items():
        assert ((low <= tensor.data_ptr()) & (tensor.data_ptr() < high)).any()
        assert tensor[-1] == int(key) % 256
    piece = result["7"][5:].detach()
    del result, tensor
    store.delete_all("m")
    until(lambda: store.stats().allocated_bytes == 64 * KIB)
    store.compact()
    assert (piece == 7).all()


class Model(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad = False
        self.register_buffer("scale", torch.rand(width), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) * self.scale)


def skeleton(**options):
    with torch.device("meta"):
        return Model(**options).eval()


@pytest.fixture
def model():
    return Model().eval()


@pytest.fixture
def weights(store, model):
    store.publish("m", {**model.state_dict(), **dict(model.named_buffers())})
    return store.fetch_all("m", framework="torch")


@pytest.mark.parametrize("tie", ["both names", "first name", "second name", "two copies"])
def test_attach_keeps_ties_and_copies_nothing(model, weights, tie):
    if tie == "two copies":
        weights["head.weight"] = weights["head.weight"].clone()
    elif tie != "both names":
        del weights["head.weight" if tie == "first name" else "embed.weight"]
    served = tensord.attach(skeleton(), weights)
    assert served.head.weight is served.embed.weight
    addresses = {tensor.data_ptr() for tensor in weights.values()}
    assert {t.data_ptr() for t in (*served.parameters(), *served.buffers())} <= addresses
    assert [p.requires_grad for p in served.parameters()] == [True, True, False]
    assert list(served.state_dict()) == list(model.state_dict())
    assert torch.equal(served(torch.arange(9)), model(torch.arange(9)))


def test_attach_ties_nothing_that_the_module_does_not(weights):
    untied = skeleton()
    untied.head.weight = nn.Parameter(untied.head.weight.clone(), requires_grad=False)
    tensord.attach(untied, weights)
    assert untied.embed.weight.requires_grad
    assert not untied.head.weight.requires_grad


def test_attaching_the_next_version_lets_go_of_the_last(store, model):
    served = skeleton()
    for version in range(3):
        nn.init.constant_(model.embed.weight, version)
        store.publish("m", {**model.state_dict(), "scale": model.scale})
        tensord.attach(served, store.fetch_all("m", framework="torch"))
        assert (served.head.weight == version).all()
        until(lambda: store.stats().allocated_bytes < 256 * KIB)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w: w.pop("scale"), "scale would be left on the meta device"),
        (lambda w: w.pop("norm.bias"), "norm.bias would be left on the meta device"),
        (lambda w: w.update(scale=w["scale"].to("meta")), "scale would be left on the meta"),
        (lambda w: w.update(scale=torch.zeros(3)), r"scale \(\(3,\) for \(128,\)\)"),
        (lambda w: w.update(scale=np.zeros(128)), "scale are not torch tensors"),
        (lambda w: w.update({"head.weight": w["head.weight"] + 1}), "ties them"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_attach_fails_loudly_and_changes_nothing(weights, spoil, message, strict):
    spoil(weights)
    served = skeleton()
    with pytest.raises(tensord.InvalidArgument, match=message):
        tensord.attach(served, weights, strict=strict)
    assert all(tensor.is_meta for tensor in (*served.parameters(), *served.buffers()))


def test_strict_is_about_missing_and_unknown_keys(model, weights):
    bias = weights.pop("norm.bias")
    with pytest.raises(tensord.InvalidArgument, match=r"norm\.bias are missing"):
        tensord.attach(model, weights)
    with pytest.raises(tensord.InvalidArgument, match="extra are not in the module"):
        tensord.attach(model, {**weights, "norm.bias": bias, "extra": bias})
    own = model.norm.bias
    tensord.attach(model, {**weights, "extra": bias}, strict=False)
    assert model.norm.bias is own
    assert model.scale is weights["scale"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch has no FSDP2 on a CPU")
def test_attach_refuses_a_module_that_fsdp_manages(store, tmp_path):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sequential(torch.nn.Linear(4, 4)))
    store.publish("zeros", {key: value * 0 for key, value in model.state_dict().items()})
    zeros = store.fetch_all("zeros", framework="torch")
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        fully_shard(model)
        for _ in range(2):  # Its parameters are shards before a forward pass, and whole after it.
            with pytest.raises(tensord.InvalidArgument, match="sharded"):
                tensord.attach(model, zeros)
            with pytest.raises(tensord.InvalidArgument, match="sharded"):
                tensord.attach(model[1], store.fetch_all("zeros", framework="torch"), strict=False)
            assert model(torch.ones(2, 4)).any()
    finally:
        distributed.destroy_process_group()


def test_meta_parameters_take_no_memory_and_keep_ties_and_buffers(store):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        model.register_buffer("frequencies", torch.arange(3), persistent=False)
        return model

    store.publish("model", (trained := build()).state_dict())
    with tensord.meta_parameters():
        served = build()
    assert all(parameter.is_meta for parameter in served.parameters())
    assert not build()[0].weight.is_meta
    tensord.attach(served, store.fetch_all("model", framework="torch"))
    assert (served[1].weight is served[0].weight, served.frequencies.tolist()) == (True, [0, 1, 2])
    assert torch.equal(served(torch.arange(9)), trained(torch.arange(9)))
